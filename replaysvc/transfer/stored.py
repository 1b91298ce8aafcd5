"""Reads a table from a data directory, or from the directories of its shards, and changes nothing."""

import contextlib
import dataclasses
import errno
import re
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from replaysvc import codec
from replaysvc.client.values import count_steps
from replaysvc.engine.backup import Frozen, FrozenChunk, Part
from replaysvc.engine.recovery import recover
from replaysvc.engine.resources import Resources
from replaysvc.engine.stats import list_streams
from replaysvc.engine.store import DEFAULT_CACHE_SIZE, TABLE_DIRECTORY
from replaysvc.errors import InvalidRequest, SchemaError, StorageError, TableNotFound, quoted, suggestion
from replaysvc.schema import Schema
from replaysvc.settings import TableSettings
from replaysvc.storage import meta
from replaysvc.storage.block import Block
from replaysvc.storage.directory import Directory
from replaysvc.storage.filesystem import FileSystem
from replaysvc.storage.format import Damage
from replaysvc.storage.lock import DirectoryLock
from replaysvc.storage.survey import survey
from replaysvc.transfer.pieces import SLICE_BYTES, Steps, joined, part_of
from replaysvc.transfer.report import Tally
from replaysvc.v1 import replay_pb2 as pb

SHARD_FOLDER = "shard-{}"


class _ReadOnly(FileSystem):
    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise OSError(errno.EROFS, "a transfer never changes its source")

    create = rename = remove = make_directory = remove_directory = _refuse

    def sync_directory(self, path: str) -> None:
        pass


def _table_folders(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("table-*") if TABLE_DIRECTORY.fullmatch(path.name))


def find_directories(directory: Path) -> list[Path]:
    """The data directory itself, or those in a backup of shards."""
    if _table_folders(directory):
        return [directory]
    shards = [path for path in directory.glob("*") if re.fullmatch(SHARD_FOLDER.format("[0-9]+"), path.name)]
    return sorted(filter(_table_folders, shards), key=lambda path: (len(path.name), path.name))


def _tables(directory: Path, resources: Resources) -> dict[str, Directory]:
    tables = {}
    for path in _table_folders(directory):
        folder = Directory(str(path), resources.open_files, read_only=True)
        try:
            described: meta.TableMeta | None = meta.load(folder)
        except (Damage, OSError):
            described = survey(folder).meta
        if described:
            tables[described.name] = folder
    return tables


class StoredShard:
    def __init__(self, directory: Path, name: str, *, or_only_table: bool) -> None:
        resources = Resources(str(directory), _ReadOnly(), DEFAULT_CACHE_SIZE, None)
        tables = _tables(directory, resources)
        if name not in tables and not (or_only_table and len(tables) == 1):
            raise TableNotFound(f"{directory} has no table {quoted(name)}. {suggestion(name, tables)}")
        found = survey(tables.get(name) or next(iter(tables.values())))
        self.damage = [f"{found.directory.path}/{damage}" for damage in found.damage]
        # With nothing to tidy up, recovery only reads.
        replayed = dataclasses.replace(found.log, damage=None)
        tidy = dataclasses.replace(found, log=replayed, damage=[], lost=[], set_aside=[], leftovers=[])
        tidy.meta_file_is_current = True
        self.state = recover(tidy, resources)
        with self.state.changing():
            self.state.evict()
        self.frozen = Frozen(self.state, contextlib.nullcontext())

    def parts(self) -> Iterator[Part]:
        return self.frozen.parts(self.damage)


class Stretch(NamedTuple):
    """Consecutive steps of one chunk that are in the FIFO or in the reservoir."""

    shard: StoredShard
    stream: pb.StreamState
    chunk: FrozenChunk
    start: int
    stop: int


class StoredTable:
    def __init__(self, shards: list[StoredShard]) -> None:
        self.shards = shards

    @property
    def settings(self) -> TableSettings:
        return self.shards[0].state.meta.settings

    @property
    def schema(self) -> Schema:
        schemas = [schema for shard in self.shards if (schema := shard.state.meta.schema)]
        if difference := next(filter(None, (schemas[0].difference(other.specs) for other in schemas)), None):
            raise SchemaError(f"The shards have different fields: {difference}.")
        return schemas[0] if schemas else self.shards[0].state.schema

    def stretches(self) -> Iterator[Stretch]:
        """In order of shard, stream and position."""
        for shard in self.shards:
            streams = {stream.id: stream for stream in shard.frozen.streams}
            splices = {summary.number: summary.long_term for summary in list_streams(shard.state)}
            for chunk in shard.frozen.chunks:
                stream, reached = streams[chunk.name.stream], chunk.name.start
                kept = splices.get(stream.id, [])
                kept = kept[max(0, bisect_left(kept, (reached,)) - 1) : bisect_left(kept, (chunk.stop,))]
                for start, stop in sorted([*kept, (stream.first, stream.next)]):
                    if (start := max(start, reached)) < (stop := min(stop, chunk.stop)):
                        yield Stretch(shard, stream, chunk, start, stop)
                        reached = stop

    def runs(self) -> Iterator[list[Stretch]]:
        """The stretches, joined wherever one continues another."""
        run: list[Stretch] = []
        for stretch in self.stretches():
            if run and (run[-1].stream is not stretch.stream or run[-1].stop != stretch.start):
                yield run
                run = []
            run.append(stretch)
        if run:
            yield run

    def age(self, stretch: Stretch, position: int) -> int:
        """About how many steps the table took in after this one of the stretch's stream."""
        index = stretch.shard.state.contents.index
        return (index.next_arrival - index.arrival(stretch.stream.id, position)) * len(self.shards)

    def read(self, stretch: Stretch, tally: Tally) -> Iterator[Steps] | None:
        """In slices. None if its chunk is damaged."""
        shard, chunk = stretch.shard, stretch.chunk
        try:
            blocks = [
                b for b in shard.frozen.blocks(chunk) if b.start < stretch.stop and b.stop > stretch.start
            ]
        except Damage as damage:
            tally.skip(f"{shard.state.directory.path}/{damage}")
            return None
        return (_decode(group, stretch) for group in shard.frozen.grouped(blocks, SLICE_BYTES))

    def read_run(self, run: list[Stretch], steps: int, tally: Tally) -> Iterator[tuple[int, Steps | None]]:
        """Yield (position, slice), with slices of `steps` except before an end. None marks a gap."""
        held: list[Steps] = []
        start = reached = run[0].start
        for stretch in run:
            if (slices := self.read(stretch, tally)) is None:
                if reached > start:
                    yield start, joined(held)
                yield stretch.start, None
                held, start, reached = [], stretch.stop, stretch.stop
                continue
            for arrays in slices:
                held.append(arrays)
                reached += count_steps(arrays)
                while reached - start >= steps:
                    whole = joined(held)
                    yield start, part_of(whole, 0, steps)
                    held, start = [part_of(whole, steps)], start + steps
        if reached > start:
            yield start, joined(held)


def _decode(blocks: list[Block], stretch: Stretch) -> Steps:
    start, stop = max(stretch.start, blocks[0].start), min(stretch.stop, blocks[-1].stop)
    schema = stretch.shard.state.schema
    rows = []
    for column in schema.columns:
        data = b"".join(block.parts[column.index] for block in blocks)
        try:
            rows.append(
                codec.decode([codec.Run(data, start - blocks[0].start, stop - start)], column.row_bytes)
            )
        except codec.BadPart as error:  # its checksums hold, so no store wrote it
            raise StorageError(f"{stretch.chunk.name.file('chunk')} has a bad part: {error}.") from None
    return {
        name: np.ascontiguousarray(field.view(rows[field.column])) for name, field in schema.fields.items()
    }


@contextlib.contextmanager
def open_table(directory: Path, name: str, *, or_only_table: bool = False) -> Iterator[StoredTable]:
    if not (directories := find_directories(directory)):
        raise InvalidRequest(
            f"{directory} holds no replaysvc tables. Give the directory that `serve --data` uses."
        )
    with contextlib.ExitStack() as locks:
        for path in directories:
            locks.callback(DirectoryLock(str(path), reading=True).release)
        yield StoredTable([StoredShard(path, name, or_only_table=or_only_table) for path in directories])
