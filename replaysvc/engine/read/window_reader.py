"""Reads the runs of windows that were picked. No lock is held, only a pin."""

import time
from collections.abc import Sequence

from replaysvc.core.schema import Schema
from replaysvc.engine.read.request import ColumnRuns
from replaysvc.storage.chunk_series import ChunkSeries

_COLD_SECONDS = 150e-6  # a read from the page cache takes a tenth of this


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

    def read(self, windows: Sequence[tuple[ChunkSeries, int]], length: int, out: list[ColumnRuns]) -> None:
        """Append the runs of each (stream's chunks, start) to the columns of `out`."""
        pieces = []
        for chunks, start in windows:
            position, stop = start, start + length
            for chunk in chunks.overlapping(start, stop):
                if chunk.start > position:
                    break
                end = stop if stop < chunk.stop else chunk.stop
                pieces.append((chunk, start, position, end))
                position = end
            if position != stop:
                raise AssertionError("the index holds a window that the chunks do not")
        began = time.perf_counter()
        if self._cold:
            # The last batch waited for the disk, so have it fetch all of this one at once.
            for chunk, start, low, high in pieces:
                for column, steps, _ in out:
                    if low < start + steps:
                        chunk.will_read(column.index, low, min(high, start + steps))
        wanted = [(column.index, column.row_bytes, steps, runs) for column, steps, runs in out]
        for chunk, start, low, high in pieces:
            chunk.read(wanted, start, low, high)
        self._cold = time.perf_counter() - began > _COLD_SECONDS * len(pieces) * len(out)
