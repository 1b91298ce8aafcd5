"""Reads a table from a data directory, or from the directories of its shards, and changes nothing."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from replaysvc.client.values import count_steps
from replaysvc.core.errors import SchemaError, StorageError
from replaysvc.core.schema import Schema
from replaysvc.core.settings import TableSettings
from replaysvc.engine.offline import OfflineDirectory, OfflineTable, Stretch, no_tables, table_folders
from replaysvc.transfer.pieces import SLICE_BYTES, Steps, joined, part_of
from replaysvc.transfer.report import Tally

SHARD_FOLDER = "shard-{}"


def find_directories(directory: Path) -> list[Path]:
    """The data directory itself, or those in a backup of shards."""
    if table_folders(directory):
        return [directory]
    shards = [path for path in directory.glob("*") if re.fullmatch(SHARD_FOLDER.format("[0-9]+"), path.name)]
    return sorted(filter(table_folders, shards), key=lambda path: (len(path.name), path.name))


class StoredTable:
    def __init__(self, shards: list[OfflineTable]) -> None:
        self.shards = shards

    @property
    def settings(self) -> TableSettings:
        return self.shards[0].state.meta.settings

    @cached_property
    def schema(self) -> Schema:
        """With every added field, though one may have reached only some shards."""
        schemas = [schema for shard in self.shards if (schema := shard.state.meta.schema)]
        schemas.sort(key=lambda schema: -len(schema.defaults))
        if difference := next(filter(None, (schemas[0].difference(other.specs) for other in schemas)), None):
            raise SchemaError(f"The shards have different fields: {difference}.")
        return schemas[0] if schemas else self.shards[0].state.schema

    def stretches(self) -> Iterator[Stretch]:
        """In order of shard, stream and position."""
        return (stretch for shard in self.shards for stretch in shard.stretches())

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
        return stretch.shard.age(stretch.stream.id, position) * len(self.shards)

    def read(self, stretch: Stretch, tally: Tally) -> Iterator[Steps] | None:
        """In slices. None if its chunk is damaged."""
        try:
            return map(self._with_defaults, stretch.shard.read(stretch, SLICE_BYTES))
        except StorageError as damage:
            tally.skip(str(damage))
            return None

    def _with_defaults(self, steps: Steps) -> Steps:
        missing = self.schema.select(name for name in self.schema.defaults if name not in steps)
        rows = {field: self.schema.default_rows(field.column, count_steps(steps)) for field in missing}
        return steps | {field.name: field.view(np.array(own, order="C")) for field, own in rows.items()}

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


@contextlib.contextmanager
def open_table(directory: Path, name: str, *, or_only_table: bool = False) -> Iterator[StoredTable]:
    if not (directories := find_directories(directory)):
        raise no_tables(directory)
    with contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(contextlib.closing(OfflineDirectory(str(path)))) for path in directories
        ]
        yield StoredTable([one.table(name, or_only_table=or_only_table) for one in opened])
