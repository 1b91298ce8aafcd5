"""A block in memory: consecutive steps of one stream, with one part for each column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaysvc import codec
from replaysvc.core.grid import Grid
from replaysvc.core.schema import Schema

# What the index needs to know of a step: when the table took it in, and its episode flags.
MARK = np.dtype([("arrival", "<i8"), ("flags", "u1")])


class Block(NamedTuple):
    start: int
    stop: int
    parts: tuple[bytes, ...]
    marks: bytes  # one MARK a step

    @property
    def size(self) -> int:
        return sum(map(len, self.parts)) + len(self.marks)


def merge(blocks: Sequence[Block], schema: Schema, grid: Grid, quick: Sequence[bool]) -> list[Block]:
    """Join neighbours that lie in one cell of the grid. A step or two alone compress badly."""
    groups: list[list[Block]] = []
    for block in blocks:
        if groups and block.stop <= grid.block_end(groups[-1][0].start):
            groups[-1].append(block)
        else:
            groups.append([block])
    return [group[0] if len(group) == 1 else _join(group, schema, quick) for group in groups]


def _join(group: list[Block], schema: Schema, quick: Sequence[bool]) -> Block:
    parts = tuple(
        codec.join([block.parts[column.index] for block in group], column, quick=quick[column.index])
        for column in schema.columns
    )
    return Block(group[0].start, group[-1].stop, parts, b"".join(block.marks for block in group))
