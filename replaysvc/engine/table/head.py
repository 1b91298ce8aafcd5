"""The head: each stream's newest blocks, which are in memory and in the log until they are sealed."""

from typing import NamedTuple

import numpy as np

from replaysvc.codec import many
from replaysvc.core.schema import Array, Schema
from replaysvc.sampling.lists import Lists
from replaysvc.storage.blocks import Blocks, as_objects, default_parts

# What a block takes in memory beside its bytes: its row, and a Python object for each part and its arrivals.
_ROW_OVERHEAD, _OBJECT_OVERHEAD = 64, 56


class HeadRows(NamedTuple):
    """Some of the head's blocks. They stay readable after the lock is let go."""

    streams: Array
    starts: Array
    stops: Array
    parts: Array
    arrivals: Array  # as bytes
    sizes: Array

    def blocks(self, some: slice = slice(None)) -> Blocks:
        arrivals = np.frombuffer(b"".join(self.arrivals[some].tolist()), np.int64)
        return Blocks(self.streams[some], self.starts[some], self.stops[some], self.parts[some], arrivals)


class Head:
    """Changes take both of the table's locks."""

    def __init__(self) -> None:
        self.lists = Lists(("start", "stop"), parts=object, arrivals=object, size=np.int64)
        self.lists.columns["parts"] = np.zeros((1, 0), object)  # with a column for each of the schema's
        self.bytes = self.steps = 0

    @property
    def memory(self) -> int:
        return self.cost(self.bytes, self.steps, self.lists.count)

    def cost(self, size: int, steps: int, blocks: int) -> int:
        """The memory of so many blocks."""
        objects = 1 + int(self.lists.columns["parts"].shape[1])
        return size + 8 * steps + blocks * (_ROW_OVERHEAD + objects * _OBJECT_OVERHEAD)

    def widen(self, schema: Schema) -> None:
        """Give its blocks the columns that the schema has gained."""
        lists, old = self.lists, self.lists.columns["parts"]
        lists.columns["parts"] = parts = np.zeros((len(old), len(schema.columns)), object)
        if lists.count:
            _, at = lists.rows_of(lists.occupied())
            added = default_parts(schema, old.shape[1], lists.get("stop", at) - lists.get("start", at))
            parts[at] = np.hstack((old[at], added))
            sizes = many.sizes_of(added.reshape(-1).tolist()).reshape(added.shape).sum(axis=1)
            lists.columns["size"][at] += sizes
            self.bytes += int(sizes.sum())

    def append(self, slots: Array, blocks: Blocks, sizes: Array) -> None:
        arrivals = as_objects(many.split(blocks.arrivals.tobytes(), 8 * blocks.counts))
        self.lists.append(
            slots, start=blocks.starts, stop=blocks.stops, parts=blocks.parts, arrivals=arrivals, size=sizes
        )
        self.bytes += int(sizes.sum())
        self.steps += len(blocks.arrivals)

    def remove(self, slots: Array, at: Array) -> None:
        lists = self.lists
        self.bytes -= int(lists.get("size", at).sum())
        self.steps -= int((lists.get("stop", at) - lists.get("start", at)).sum())
        lists.remove(slots, at)

    def starts(self, slots: Array, otherwise: Array) -> Array:
        """Where each stream's blocks begin, if it has any."""
        low = self.lists.low[slots]
        return np.where(low < self.lists.high[slots], self.lists.get("start", low), otherwise)

    def rows(self, numbers: Array, at: Array) -> HeadRows:
        return HeadRows(
            numbers, *(self.lists.get(name, at) for name in ("start", "stop", "parts", "arrivals", "size"))
        )
