"""Moves steps between tables and files: backups, DreamerV3's replay folders, episodes and Minari datasets."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from replaysvc.client.table import Table
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, ReplayError, StorageError, quoted, suggestion
from replaysvc.core.interrupts import check_interrupt, shield
from replaysvc.core.paths import FilePath, as_path
from replaysvc.protocol.wire import CopyMessage
from replaysvc.transfer import dreamer, episodes, foreign, minari, native, stored
from replaysvc.transfer.importer import import_source
from replaysvc.transfer.places import Place, directory_of, reach, table_name
from replaysvc.transfer.report import Report, Tally

__all__ = ["Place", "Report", "export_data", "import_data"]

_EXPORT_FORMATS = ("native", "dreamer", "minari")
# In the order in which they are tried: any .npz could be an episode.
_FINDERS = {
    "dreamer": dreamer.find_folders,
    "native": stored.find_directories,
    "minari": minari.find_data,
    "episodes": episodes.find_files,
}


@shield
def import_data(
    source: FilePath,
    target: Place,
    table: str | None = None,
    *,
    format: str | None = None,
    capacity: int | None = None,
    source_table: str | None = None,
    progress: bool = False,
) -> Report:
    """Add the steps in a directory to a table, which is created if need be.

    Damaged files are skipped and reported. Calling it again adds only what is missing.

    Args:
        source: A backup, DreamerV3's chunks, a folder of episodes or a Minari dataset. It is never changed.
        target: A `Table`, or else a `Store`, an address, a list of shards or a data directory.
        table: The table's name, unless `target` is a `Table`.
        format: "native", "dreamer", "episodes" or "minari". None detects it.
        capacity: That of a table that is created. None is a backup's own, or else enough for the data.
        source_table: Which of a backup's tables to read. None is the one called `table`, or the only one.
        progress: Whether to show a progress bar.

    Returns:
        A `Report`.

    Raises:
        InvalidRequest: `source` holds no such data, or an argument is malformed.
        SchemaError: A backup's fields differ from the table's.
        SettingsError: The source and the table differ in which action a row holds.
        StorageError: A directory is locked, or a file cannot be read or written.
    """
    name, directory = table_name(target, table), as_path(source)
    if capacity is not None:
        capacity = limits.check_int("capacity", capacity, 1, limits.CAPACITY)
    with _file_errors(), Tally(progress=progress) as tally:
        format = _choose_format(
            directory, format, table_is_open=isinstance(target, Table) or _same(directory, target)
        )
        if format == "native":
            with (
                stored.open_table(directory, source_table or name, or_only_table=not source_table) as backup,
                reach(target, name) as endpoint,
            ):
                native.restore(backup, endpoint, capacity, tally)
        else:
            scanners = {"dreamer": dreamer.scan, "episodes": episodes.scan}
            found = scanners[format](directory) if format in scanners else minari.scan(directory, tally)
            with reach(target, name) as endpoint:
                import_source(found, endpoint, capacity, tally)
        return tally.report(format)


@shield
def export_data(
    source: Place, to: FilePath, table: str | None = None, *, format: str = "native", progress: bool = False
) -> Report:
    """Write a table, as it is now, to a directory.

    Args:
        source: A `Table`, or else a `Store`, an address, a list of shards or a data directory.
        to: A new or empty directory. For a backup, it may hold backups of other tables.
        table: The table's name, unless `source` is a `Table`.
        format: "native" for a backup, "dreamer" or "minari".
        progress: Whether to show a progress bar.

    Returns:
        A `Report`.

    Raises:
        InvalidRequest: `to` holds something else, or the format is unknown or lacks its extra.
        TableNotFound: There is no such table.
        SchemaError: The table lacks the fields that Minari needs.
        StorageError: A directory is locked, or a file cannot be read or written.
    """
    name, directory = table_name(source, table), as_path(to)
    _check_format(format, _EXPORT_FORMATS)
    if format == "minari":
        minari.require_package()
    if _same(directory, source):
        raise InvalidRequest(f"{directory} is the source itself. Export to another directory.")
    with _file_errors(), Tally(progress=progress) as tally, contextlib.ExitStack() as stack:
        copies: list[Iterator[CopyMessage]]
        if data := directory_of(source):
            offline = stack.enter_context(stored.open_table(data, name))
            copies = [shard.messages() for shard in offline.shards]
        else:
            live = stack.enter_context(reach(source, name))
            if held_back := live.check_and_deliver():
                tally.warn(f"{held_back:,} steps are left out: the table holds their writers back.")
            copies = [
                stack.enter_context(contextlib.closing(native.download(shard))) for shard in live.shards
            ]
        check_interrupt()  # the caller may have left while the server was silent
        if format == "native":
            native.back_up(copies, name, directory, tally)
            return tally.report(format)
        draft = stack.enter_context(foreign.drafting(directory))
        if not data:  # a backup holds still, while a live table would evict what is yet to be read
            native.back_up(copies, name, draft / "backup", tally)
            offline = stack.enter_context(stored.open_table(draft / "backup", name))
        foreign.export(offline, format, draft, tally)
        return tally.report(format)


def _check_format(format: str, known: tuple[str, ...]) -> None:
    if format not in known:
        raise InvalidRequest(f"There is no format {quoted(format)} here. {suggestion(format, known)}")


def _choose_format(directory: Path, given: str | None, *, table_is_open: bool) -> str:
    if given is not None:
        _check_format(given, tuple(_FINDERS))
    if not directory.is_dir():
        raise InvalidRequest(f"{directory} is not a directory.")
    found = [format for format, find in _FINDERS.items() if given in (None, format) and find(directory)]
    if not found:
        wanted = (
            f"data in the format {given!r}"
            if given
            else "DreamerV3 chunks, .npz episodes, Minari dataset or backup"
        )
        raise InvalidRequest(f"{directory} holds no {wanted}.")
    # A run that switched to replaysvc keeps its table beside its old chunks, and takes those in itself.
    if found[:2] == ["dreamer", "native"] and not table_is_open:
        raise InvalidRequest(
            f"{directory} holds both DreamerV3 chunks and tables. Give the format: dreamer or native."
        )
    return found[0]


def _same(directory: Path, place: Place) -> bool:
    other = directory_of(place)
    return other is not None and other.resolve() == directory.resolve()


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except ReplayError:
        raise
    except OSError as error:
        where = f" {error.filename}" if error.filename else " a file"
        raise StorageError(f"Could not read or write{where}: {error.strerror or error}.") from None
