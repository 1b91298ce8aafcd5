"""The state of one table, which its writers, readers and maintenance share."""

import logging
import threading

from replaysvc.core.errors import Closed, ReplayError, SchemaError, quoted
from replaysvc.core.locks import TableLocks
from replaysvc.core.schema import Schema
from replaysvc.engine.resources import Resources
from replaysvc.engine.table.contents import Contents
from replaysvc.engine.table.counters import Counters, WriteBack
from replaysvc.engine.table.pins import Pins
from replaysvc.engine.table.selection import Selection
from replaysvc.engine.table.waiting import WaitingRoom
from replaysvc.storage.directory import Directory
from replaysvc.storage.log import Log
from replaysvc.storage.meta import TableMeta

logger = logging.getLogger("replaysvc.engine")


class TableState:
    """Each member states its own invariant and lock. `meta` is replaced whole, under both locks."""

    def __init__(
        self, meta: TableMeta, directory: Directory, resources: Resources, counters: Counters
    ) -> None:
        self.meta = meta
        self.directory = directory
        self.resources = resources
        self.counters = counters
        self.locks = TableLocks()
        self.log = Log(directory, self.locks)
        self.pins = Pins()
        self.contents = Contents(self.locks)
        self.selection = Selection(self.contents, counters, meta.settings)
        self.write_back = WriteBack()
        self.learners, self.writers = WaitingRoom(), WaitingRoom()
        self.work_due = threading.Event()  # wakes the maintenance thread
        self.wants_snapshot = False  # the log lacks something, and must be written anew
        self.writer_needs_room = False  # in a Fifo table: the last steps that were offered did not fit
        self.ended: ReplayError | None = None  # what calls raise once the table is closed or deleted

    @property
    def label(self) -> str:
        return f"table {quoted(self.meta.name)}"

    def check_open(self) -> None:
        if self.ended is not None:
            raise type(self.ended)(*self.ended.args)

    def end(self, reason: ReplayError | None = None) -> None:
        """Turn away further calls, and wake those that wait."""
        with self.locks.mutex:
            self.ended = self.ended or reason or Closed("The store is closed.")
        self.learners.signal.notify()
        self.writers.signal.notify()

    @property
    def schema(self) -> Schema:
        if self.meta.schema is None:
            raise SchemaError(f"The {self.label} has no fields yet: nothing was written to it.")
        return self.meta.schema
