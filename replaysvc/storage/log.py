"""A table's write-ahead log: everything that the manifest lacks, with group commit."""

import contextlib
import errno
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from replaysvc.core.locks import TableLocks, requires
from replaysvc.storage import format, names, records
from replaysvc.storage.directory import TEMPORARY, Directory
from replaysvc.storage.filesystem import File
from replaysvc.storage.format import Damage
from replaysvc.storage.journal import ERA
from replaysvc.storage.records import Entry

NAME = names.LOG


class Log:
    """One file that starts with a snapshot of what the manifest lacks, and is replaced whole when it grows.

    Appends are numbered, and `synced` is the last that is durable. A log is `broken` before
    its first rewrite and after a failed fsync, when the kernel may have dropped its pages
    and a second fsync would lie. Only a rewrite from memory repairs it.

    `check`, `sync` and `rewrite` are called without the table's mutex.
    """

    def __init__(
        self, directory: Directory, locks: TableLocks, era: int, on_append: Callable[[], object]
    ) -> None:
        """Each record states the `era`, so that the manifest of a restored checkpoint disowns them all."""
        self._era = ERA.pack(era)
        self._on_append = on_append
        self._directory = directory
        self.locks = locks
        self._sync_lock = threading.Lock()  # taken before `mutex`
        self._file: File | None = None
        self._during_rewrite: list[Entry] | None = None
        self._failure = OSError(errno.EIO, "the log is not open")
        self.size = 0
        self.snapshot_size = 0
        self.records_since_snapshot = 0
        self.appended = 1  # what recovery found counts as an append, and is durable once rewritten
        self.synced = 0
        self.syncs = 0
        self.sync_seconds = 0.0

    @property
    def broken(self) -> bool:
        return self._file is None

    @requires("mutex")
    def append(self, entries: Sequence[Entry]) -> None:
        """Hand records to the kernel: all of them, or none."""
        file, entries = self._usable_file(), self._in_era(entries)
        self._on_append()
        try:
            self.size = records.append(file, self.size, entries)
        except OSError as error:
            # A short write can leave whole records, which must never come to follow newer ones.
            try:
                file.truncate(self.size)
            except OSError:
                self.invalidate(error)
            raise
        self.appended += 1
        self.records_since_snapshot += len(entries)
        if self._during_rewrite is not None:
            self._during_rewrite += entries

    def _in_era(self, entries: Sequence[Entry]) -> list[Entry]:
        return [Entry(self._era + entry.label, entry.payload) for entry in entries]

    @requires("mutex")
    def invalidate(self, failure: OSError) -> None:
        """Declare that the file no longer matches the table, so that it is rewritten before use."""
        self._failure, self._file = failure, None
        self.appended += 1

    def check(self) -> None:
        """Raise Damage, once, if the file was deleted or cut while in use. The log is then broken."""
        # Queueing here would break up a group commit, and whoever is syncing has just checked.
        if not self._sync_lock.acquire(blocking=False):
            return
        try:
            if not self.broken:
                self._directory.check_size(NAME, self.size)
        except Damage as damage:
            with self.locks.mutex:
                self._directory.mark_for_quarantine([NAME], keep_original=True)
                self.invalidate(OSError(errno.EIO, str(damage)))
            raise
        finally:
            self._sync_lock.release()

    def _usable_file(self) -> File:
        if self._file is None:
            raise OSError(*self._failure.args)
        return self._file

    def sync(self) -> None:
        """Make every append so far durable. Callers that queue up here share one fsync."""
        wanted = self.appended
        with self._sync_lock:
            if self.synced >= wanted:
                return
            with self.locks.mutex:
                file, size, appended = self._usable_file(), self.size, self.appended
            began = time.monotonic()
            try:
                file.sync()
                records.mark_committed(file, size)
            except OSError as error:
                with self.locks.mutex:
                    self.invalidate(error)
                raise
            self.synced = appended
            self.syncs += 1
            self.sync_seconds += time.monotonic() - began

    def rewrite(self, snapshot: Callable[[], Iterable[Entry]]) -> None:
        """Replace the log with `snapshot()`, which is called under the mutex and walked without it.

        Appends go on while the bulk is written.
        """
        with self.locks.mutex:
            entries = snapshot()
            since = self._during_rewrite = []
            expected = self.appended
        try:
            file = self._directory.create(NAME + TEMPORARY)
            snapshot_size = records.HEADER_BYTES
            for entry in entries:
                snapshot_size = records.append(file, snapshot_size, self._in_era([entry]))
            file.write(0, [records.header(format.LOG, snapshot_size)])
            file.sync()
            with self._sync_lock, self.locks.mutex:
                if self.broken and self.appended != expected:
                    raise OSError(*self._failure.args)  # invalidated after the snapshot was taken
                size = records.append(file, snapshot_size, since)
                if since:
                    file.sync()
                    records.mark_committed(file, size)
                # From here on it is unknown which file a crash would leave, until both steps succeed.
                self._file = None
                self._directory.rename(NAME + TEMPORARY, NAME)
                self._directory.sync()
                self._file, self.size, self.synced = file, size, self.appended
                self.snapshot_size, self.records_since_snapshot = snapshot_size, len(since)
        except OSError as error:
            self._failure = error
            with contextlib.suppress(OSError):
                self._directory.remove(NAME + TEMPORARY)
            raise
        finally:
            with self.locks.mutex:
                self._during_rewrite = None

    def close(self) -> None:
        with self.locks.mutex:
            self.invalidate(OSError(errno.EBADF, "the table is closed"))
