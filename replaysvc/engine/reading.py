"""Reads the runs of windows that were picked. No lock is held, only a pin."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from replaysvc import codec
from replaysvc.codec import Run
from replaysvc.schema import Column, Schema
from replaysvc.storage.chunk import Chunk, overlapping

_COLD_SECONDS = 150e-6  # a read from the page cache takes a tenth of this
_TRIM_ABOVE_BYTES = 4096


class ColumnRuns(NamedTuple):
    column: Column
    steps: int  # of each window
    runs: list[Run]


def plan_columns(
    schema: Schema, keys: Sequence[str], context_keys: Sequence[str], length: int, context: int
) -> list[ColumnRuns]:
    """The columns that hold `keys`, or all for none, each with the steps that its fields need."""
    short = {field.name for field in schema.select(context_keys)}
    steps: dict[int, int] = {}
    for field in schema.select(keys or None):
        steps[field.column] = max(steps.get(field.column, 0), context if field.name in short else length)
    return [ColumnRuns(schema.columns[column], count, []) for column, count in steps.items()]


class WindowReader:
    def __init__(self) -> None:
        self._cold = False

    def read(
        self, windows: Sequence[tuple[Sequence[Chunk], int]], length: int, out: list[ColumnRuns]
    ) -> None:
        """Append the runs of each (stream's chunks, start) to the columns of `out`."""
        pieces = [
            (chunk, start, max(start, chunk.start), min(start + length, chunk.stop))
            for chunks, start in windows
            for chunk in overlapping(chunks, start, start + length)
        ]
        if sum(high - low for *_, low, high in pieces) != len(windows) * length:
            raise AssertionError("the index holds a window that the chunks do not")
        began = time.perf_counter()
        if self._cold:
            # The last batch waited for the disk, so have it fetch all of this one at once.
            for chunk, start, low, high in pieces:
                for column, steps, _ in out:
                    if low < start + steps:
                        chunk.will_read(column.index, low, min(high, start + steps))
        for chunk, start, low, high in pieces:
            chunk.read([(column.index, start + steps, runs) for column, steps, runs in out], low, high)
            for column, _, runs in out:
                if runs and len(runs[-1].data) > _TRIM_ABOVE_BYTES:
                    runs[-1] = _trimmed(runs[-1], column.row_bytes)
        self._cold = time.perf_counter() - began > _COLD_SECONDS * len(pieces) * len(out)


def _trimmed(run: Run, row_bytes: int) -> Run:
    """A few rows of a large block are smaller decoded than the block is packed."""
    if len(run.data) <= 2 * run.take * row_bytes + _TRIM_ABOVE_BYTES:
        return run
    return Run(codec.encode_plain(codec.decode([run], row_bytes)), 0, run.take)
