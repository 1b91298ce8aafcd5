"""Gives each writer of a table the sender that it shares with the others."""

import threading
import time

from replaysvc.client.write.destination import Destination
from replaysvc.client.write.outbox import Outbox
from replaysvc.client.write.route import Route
from replaysvc.client.write.table_sender import Source, TableSender
from replaysvc.v1 import replay_pb2 as pb

_FRESH_SECONDS = 0.1
_LINGER_SECONDS = 0.03  # how long a step waits for company, since a request costs more than a step


class Senders:
    """One process's senders to a table: one for each shard that has writers, so a dead one holds up no other.

    They go by the table's id, so the writers of a table that was deleted do not trouble its successor's.
    """

    def __init__(self, route: Route, *, imports: bool = False) -> None:
        """With `imports`, the rate limit ignores the steps, and a stream resumes by its key."""
        self.route = route
        self.changed = threading.Condition(threading.RLock())  # notified after every reply and failure
        self.linger = _LINGER_SECONDS
        self._imports = imports
        self._running: dict[int, TableSender] = {}

    def latest_home(self) -> pb.TableInfo | None:
        """The table as a sender has just seen it. That spares a call to each writer of a series."""
        for table_id, sender in self._running.copy().items() if self.route.has_one_home else ():
            fresh = time.monotonic() < sender.answered_at + _FRESH_SECONDS
            if (
                fresh
                and not (sender.stopped or sender.stuck)
                and sender.destination.info.table_id == table_id
            ):
                return sender.destination.info
        return None

    def join(self, home: pb.TableInfo, outbox: Outbox, source: Source) -> None:
        with self.changed:
            self._running = {table_id: one for table_id, one in self._running.items() if not one.stopped}
            sender = self._running.get(home.table_id) or TableSender(
                Destination(self.route, home, imports=self._imports), self.changed, self.linger
            )
            sender.join(outbox, source)
            self._running[home.table_id] = sender
