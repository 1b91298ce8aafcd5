"""Checks every byte of a data directory, offline, and changes nothing."""

import contextlib
import os
from dataclasses import dataclass, field

from replaysvc import codec
from replaysvc.core.errors import InvalidRequest, StorageError
from replaysvc.core.schema import Schema
from replaysvc.engine.offline import OfflineDirectory, no_tables
from replaysvc.storage.chunk import OpenBlocks
from replaysvc.storage.directory import DAMAGED, Directory
from replaysvc.storage.filesystem import FileSystem, storage_error
from replaysvc.storage.format import Damage
from replaysvc.storage.recovery_scan import Found, scan_table


@dataclass
class TableReport:
    path: str
    name: str | None = None
    chunks: int = 0
    steps: int = 0  # in the chunks that are whole
    problems: list[str] = field(default_factory=list)
    quarantined_earlier: int = 0


def verify(path: str, fs: FileSystem | None = None) -> list[TableReport]:
    if not os.path.isdir(path):
        raise InvalidRequest(f"{path} is not a directory.")
    try:
        with contextlib.closing(OfflineDirectory(path, fs)) as directory:
            if directory.names and not directory.folders:
                raise no_tables(path)
            return [_verify_table(folder) for folder in directory.folders]
    except OSError as error:
        raise storage_error(error, f"read {path}") from None


def _verify_table(directory: Directory) -> TableReport:
    report = TableReport(directory.path)
    try:
        found = scan_table(directory)
    except StorageError as error:
        report.problems.append(str(error))
        return report
    except OSError as error:
        report.problems.append(f"a file cannot be read: {error}")
        return report
    report.name = found.meta.name if found.meta else None
    report.problems += map(str, found.damage)
    for chunk in found.chunks:
        assert found.meta is not None and found.meta.schema is not None
        try:
            _verify_chunk(chunk, found.meta.schema)
        except Damage as damage:
            report.problems.append(str(damage))
        except (codec.BadPart, OSError, IndexError) as error:
            report.problems.append(f"{chunk.chunk.name.file('chunk')} or its patch cannot be read: {error}")
        else:
            report.chunks += 1
            report.steps += len(chunk.marks)
    if DAMAGED in directory.names():
        report.quarantined_earlier = len(directory.fs.list(f"{directory.path}/{DAMAGED}"))
    return report


def _verify_chunk(found: Found, schema: Schema) -> None:
    body, patch = found.chunk.version
    for block in body.blocks if isinstance(body, OpenBlocks) else body.blocks(found.marks):
        for column in schema.columns:
            codec.verify(block.parts[column.index], column.row_bytes, block.stop - block.start)
    if patch:
        for row in patch.index().tolist():
            start, stop, column = row[:3]
            codec.verify(patch.read_part(row), schema.columns[column].row_bytes, stop - start)
