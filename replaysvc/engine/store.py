"""The tables of one data directory."""

import contextlib
import os
import re
import secrets
import threading
import time
from collections.abc import Mapping

from replaysvc import limits
from replaysvc.engine.recovery import recover
from replaysvc.engine.resources import Resources
from replaysvc.engine.state import logger
from replaysvc.engine.table import EngineTable
from replaysvc.errors import (
    Closed,
    InvalidRequest,
    SettingsError,
    StorageError,
    TableNotFound,
    quoted,
    suggestion,
)
from replaysvc.schema import Schema, Spec
from replaysvc.settings import TableSettings
from replaysvc.storage import format, log, meta, records
from replaysvc.storage.directory import TEMPORARY, Directory, remove_tree
from replaysvc.storage.filesystem import FileSystem, storage_error
from replaysvc.storage.lock import DirectoryLock
from replaysvc.storage.meta import TableMeta
from replaysvc.storage.survey import Survey, survey

DEFAULT_CACHE_SIZE = 256 << 20
# Named by a random id, so that no name from a user ever becomes a path.
TABLE_DIRECTORY = re.compile(r"table-[0-9a-f]{16}")


class Engine:
    """Locks the directory when it is made. Call `recover` before anything else."""

    def __init__(
        self,
        path: str,
        *,
        cache_size: int = DEFAULT_CACHE_SIZE,
        reserve: int | None = None,
        fs: FileSystem | None = None,
    ) -> None:
        self.path = os.path.abspath(path)
        self.resources = Resources(self.path, fs or FileSystem(), cache_size, reserve)
        self._tables: dict[str, EngineTable] = {}  # replaced whole, so lookups need no lock
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._make_directory(self.path)
            self._directory_lock = DirectoryLock(self.path)
        except OSError as error:
            raise storage_error(error, f"open the data directory {self.path}") from None

    def _make_directory(self, path: str) -> None:
        fs = self.resources.fs
        if not fs.is_directory(path):
            self._make_directory(os.path.dirname(path))
            fs.make_directory(path)
            fs.sync_directory(os.path.dirname(path))

    def recover(self) -> None:
        try:
            self._recover()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise storage_error(error, f"open the data directory {self.path}") from None
            raise

    def _recover(self) -> None:
        fs, began = self.resources.fs, time.monotonic()
        names = fs.list(self.path)
        # Every table is read before any is changed, so that a newer format is refused untouched.
        surveys = [self._survey(name) for name in names if TABLE_DIRECTORY.fullmatch(name)]
        for name in names:
            if name.endswith(TEMPORARY) and TABLE_DIRECTORY.fullmatch(name.removesuffix(TEMPORARY)):
                remove_tree(fs, f"{self.path}/{name}")
        fs.sync_directory(self.path)
        while surveys:
            found = surveys.pop()
            if found.meta is None:
                logger.error("%s is too damaged to open, and is left as it is", found.directory.path)
            elif found.meta.name in self._tables:
                raise StorageError(
                    f"Two folders of {self.path} hold the table {quoted(found.meta.name)}. Move one out."
                )
            else:
                state = self._start(found).state
                logger.info(
                    "%s: opened with %d steps in %d chunks after %.2f s",
                    *(
                        state.label,
                        state.contents.steps,
                        state.contents.chunk_count,
                        time.monotonic() - began,
                    ),
                )

    def _survey(self, name: str) -> Survey:
        try:
            return survey(Directory(f"{self.path}/{name}", self.resources.open_files))
        except StorageError as error:
            raise StorageError(f"{self.path}/{name}/{error}") from None

    def _start(self, found: Survey) -> EngineTable:
        table = EngineTable(recover(found, self.resources))
        table.start()
        self._publish(self._tables | {table.state.meta.name: table})
        return table

    def _publish(self, tables: dict[str, EngineTable]) -> None:
        self._tables = tables
        self.resources.contents = tuple(table.state.contents for table in tables.values())

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("The store is closed.")

    def names(self) -> list[str]:
        self._check_open()
        return sorted(self._tables)

    def table(self, name: str) -> EngineTable:
        self._check_open()
        if (table := self._tables.get(name)) is None:
            raise TableNotFound(f"There is no table {quoted(name)}. {suggestion(name, self._tables)}")
        return table

    def create_table(
        self, name: str, settings: TableSettings, fields: Mapping[str, Spec] | None
    ) -> EngineTable:
        limits.check_name("table name", name)
        with self._lock:
            self._check_open()
            table = self._tables.get(name) or self._create(name, settings, fields)
        differences = [
            f"{key} is {quoted(ours)}, not {quoted(theirs)}"
            for key, ours, theirs in table.state.meta.settings.changes_to(settings)
        ]
        if fields and not differences:
            table.declare_fields(fields)
            differences += filter(None, [table.state.schema.difference(fields)])
        if differences:
            raise SettingsError(
                f"The table {quoted(name)} exists with other settings: {'; '.join(differences)}. "
                "Use store.table() to take it as it is, or table.configure() to change it."
            )
        return table

    def _create(self, name: str, settings: TableSettings, fields: Mapping[str, Spec] | None) -> EngineTable:
        if len(self._tables) >= limits.TABLES:
            raise InvalidRequest(
                f"The store has {limits.TABLES} tables, which is the limit. Delete one first."
            )
        fs = self.resources.fs
        schema = Schema.lay_out(fields, settings.is_mutable) if fields else None
        described = TableMeta(secrets.randbits(64), name, settings, schema)
        folder = f"table-{described.id:016x}"
        draft = Directory(f"{self.path}/{folder}{TEMPORARY}", self.resources.open_files)
        try:
            fs.make_directory(draft.path)
            draft.write_whole(log.NAME, [records.header(format.LOG)])
            meta.write(draft, described)
            fs.rename(draft.path, f"{self.path}/{folder}")
            fs.sync_directory(self.path)
            table = self._start(self._survey(folder))
        except OSError:
            # Left behind, it would come back beside the table that a second try makes.
            with contextlib.suppress(OSError):
                fs.rename(f"{self.path}/{folder}", draft.path)
            with contextlib.suppress(OSError):
                remove_tree(fs, draft.path)
            raise
        logger.info("%s: created with capacity %d", table.state.label, settings.capacity)
        return table

    def delete_table(self, name: str) -> None:
        fs = self.resources.fs
        with self._lock:
            table = self.table(name)
            path = table.state.directory.path
            table.abandon(TableNotFound(f"The table {quoted(name)} was deleted."))
            fs.rename(path, path + TEMPORARY)
            self._publish({other: kept for other, kept in self._tables.items() if other != name})
            fs.sync_directory(self.path)
            remove_tree(fs, path + TEMPORARY)
        logger.info("%s: deleted", table.state.label)

    def refuse_calls(self) -> None:
        """Wake every call that waits, and turn away new ones."""
        self._closed = True
        for table in self._tables.values():
            table.state.end()

    def close(self) -> None:
        with self._lock:
            self.refuse_calls()
            for table in self._tables.values():
                table.close()
            self._publish({})
            self._directory_lock.release()
