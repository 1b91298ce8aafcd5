"""Reads the runs of windows that were picked. No lock is held, only a pin."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from replaysvc import codec
from replaysvc.codec import Run
from replaysvc.schema import Column, Schema
from replaysvc.storage.chunk import Chunk

_COLD_SECONDS = 150e-6  # a read from the page cache takes a tenth of this
_TRIM_ABOVE_BYTES = 4096
_START = attrgetter("start")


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
        pieces = []
        for chunks, start in windows:
            position, stop = start, start + length
            at = bisect_right(chunks, start, key=_START) - 1
            while position < stop:
                chunk = chunks[at]
                end = stop if stop < chunk.stop else chunk.stop
                if not chunk.start <= position < end:
                    raise AssertionError("the index holds a window that the chunks do not")
                pieces.append((chunk, start, position, end))
                position, at = end, at + 1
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
                # A few rows of a large block are smaller decoded than the block is packed.
                if runs and len((run := runs[-1]).data) > 2 * run.take * column.row_bytes + _TRIM_ABOVE_BYTES:
                    runs[-1] = Run(codec.encode_plain(codec.decode([run], column.row_bytes)), 0, run.take)
        self._cold = time.perf_counter() - began > _COLD_SECONDS * len(pieces) * len(out)
