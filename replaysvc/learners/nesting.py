"""Records on a table how a transition's values were nested, where their fields' names do not show it."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

from replaysvc.client import values
from replaysvc.client.table import Table
from replaysvc.core.errors import Unavailable
from replaysvc.core.nested import KeyPath, name_of
from replaysvc.core.threads import waiting_pool


class Nesting:
    """So that learners in other processes get the values back as they were given."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.key_paths: list[KeyPath] = []
        self._recording: Future[bool] | None = None  # the latest try, unless one succeeded

    def record(self, named: Mapping[str, Any], fields: Collection[str]) -> None:
        paths = (path for name, value in named.items() for path, _ in values.leaves(name, value, fields))
        self.key_paths = [path for path in paths if path != tuple(name_of(path).split("/"))]
        if self.key_paths and not self._try():
            self._recording = waiting_pool.get().submit(self._try)

    def retry(self) -> None:
        """In the background, since a shard may stay down."""
        if self._recording and self._recording.done():
            failed = self._recording.exception() or not self._recording.result()
            self._recording = waiting_pool.get().submit(self._try) if failed else None

    def _try(self) -> bool:
        """False if it is worth another try."""
        try:
            self._table._adopt_key_paths(self.key_paths)
        except Unavailable:  # shards take no setting while one is down
            return False
        return True
