"""The store that a DreamerV3 replay lives in: shared, temporary or on a server."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable

import replaysvc
from replaysvc import ReplayError, Store
from replaysvc.dreamer_table import Wanted, WindowTable


class Home:
    """A store and its tables. A directory has one in each process, which its last user closes."""

    _lock = threading.RLock()  # reentrant, since a finaliser may call `leave`
    _by_directory: dict[tuple[int, str], "Home"] = {}  # noqa: RUF012

    def __init__(self, store: Store, clean_up: Callable[[], object] = lambda: None) -> None:
        self.store = store
        self._clean_up = clean_up
        self._pid = os.getpid()
        self._users = 1
        self._tables: dict[str, WindowTable] = {}

    @classmethod
    def in_directory(cls, directory: str) -> "Home":
        key = os.getpid(), os.path.realpath(directory)
        with cls._lock:
            if home := cls._by_directory.get(key):
                home._users += 1
                return home
            home = cls._by_directory[key] = cls(replaysvc.open(directory), lambda: cls._by_directory.pop(key))
            return home

    @classmethod
    def temporary(cls) -> "Home":
        directory = tempfile.mkdtemp(prefix="replaysvc-")
        return cls(replaysvc.open(directory), lambda: shutil.rmtree(directory, ignore_errors=True))

    @classmethod
    def on_server(cls, connect: Callable[[], Store], temporary_table: str | None) -> "Home":
        def clean_up() -> None:
            # Once the store is closed, or its writers would warn that their table is gone.
            if temporary_table:
                with contextlib.suppress(ReplayError), connect() as store:
                    store.delete_table(temporary_table)

        return cls(connect(), clean_up)

    def table(self, name: str, wanted: Wanted) -> WindowTable:
        table = self._tables.get(name) or self._tables.setdefault(name, WindowTable(self.store, name, wanted))
        table.want(wanted)
        return table

    def leave(self) -> None:
        if os.getpid() != self._pid:
            return
        if threading.current_thread().name.startswith("replaysvc"):
            # The collector ran on a thread that closing the store would wait for.
            threading.Thread(target=self.leave).start()
            return
        with self._lock:
            self._users -= 1
            if self._users:
                return
            try:
                self.store.close()
            finally:
                self._clean_up()
