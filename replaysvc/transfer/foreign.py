"""Exports to other tools' formats. They are written in a draft folder, and moved up once complete."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from replaysvc.core.errors import InvalidRequest, quoted
from replaysvc.storage.filesystem import FileSystem
from replaysvc.storage.lock import LOCK_FILE, DirectoryLock
from replaysvc.transfer import dreamer, minari_export
from replaysvc.transfer.report import Tally
from replaysvc.transfer.stored import StoredTable

_DRAFT = ".replaysvc-export"


@contextlib.contextmanager
def drafting(directory: Path) -> Iterator[Path]:
    """A scratch folder in `directory`, which must hold nothing else. One that a kill left is replaced."""
    directory.mkdir(parents=True, exist_ok=True)
    lock, draft = DirectoryLock(str(directory)), directory / _DRAFT
    try:
        if others := sorted(set(os.listdir(directory)) - {_DRAFT, LOCK_FILE, "lost+found"}):
            raise InvalidRequest(
                f"{directory} holds {quoted(others[0])}. Export to a new or empty directory."
            )
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release(leave_no_file=True)


def export(table: StoredTable, format: str, draft: Path, tally: Tally) -> None:
    directory, files = draft.parent, draft / "files"
    files.mkdir()
    for shard in table.shards:
        for problem in shard.damage:
            tally.skip(problem)
    tally.begin("Exporting", sum(stretch.stop - stretch.start for stretch in table.stretches()))
    if format == "dreamer":
        dreamer.export(table, files, tally)
    else:
        minari_export.export(table, files, directory.resolve().name, tally)
    fs = FileSystem()
    for path in files.rglob("*"):
        if path.is_dir():
            fs.sync_directory(str(path))
        else:
            fs.open(str(path)).sync()
    for path in list(files.iterdir()):
        path.rename(directory / path.name)
    fs.sync_directory(str(directory))
