"""Where a table's steps are stored: in sealed chunks or in the head, and under patches."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaysvc.core.grid import Grid
from replaysvc.core.ranges import changes, groups, joined
from replaysvc.core.schema import Array, Column, Schema
from replaysvc.engine.table.chunks import Chunks
from replaysvc.engine.table.files import Files
from replaysvc.engine.table.head import Head
from replaysvc.engine.table.patches import Patches
from replaysvc.sampling.index import Spans
from replaysvc.storage.block_reading import DecodedBlocks, Found, distinct, in_slabs, read_sealed
from replaysvc.storage.format import Damage
from replaysvc.storage.reading import HeadBlocks, Reader

Piece = tuple[int, int, int, Any]  # a range's index; the start and stop of a piece of it; its source


class Stored:
    """A step is stored from when it is accepted until nobody needs its block or its chunk."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.chunks = Chunks(files)
        self.head = Head()
        self.patches = Patches()

    @property
    def steps(self) -> int:
        return self.chunks.steps + self.head.steps

    @property
    def bytes(self) -> int:
        return self.chunks.bytes + self.head.bytes + self.patches.bytes

    def spans(self, slots: Array, starts: Array, stops: Array) -> Spans:
        """The unbroken pieces of some ranges that are stored."""
        sealed, head = (held.lists.overlapping(slots, starts, stops) for held in (self.chunks, self.head))
        which, _, lows, highs = (np.concatenate(pair) for pair in zip(sealed, head, strict=True))
        order = np.lexsort((lows, which))
        return Spans(*joined(which[order], lows[order], highs[order]))

    def count(self, slots: Array, starts: Array, stops: Array) -> Array:
        """The stored steps of each range."""
        counts = np.zeros(len(slots), np.int64)
        for held in (self.chunks, self.head):
            found = held.lists.overlapping(slots, starts, stops)
            counts += np.bincount(found.which, found.stops - found.starts, len(slots)).astype(np.int64)
        return counts

    def sizes(self, slots: Array, starts: Array, stops: Array) -> tuple[Array, Array]:
        """The bytes of the chunks that each range meets, and those of its blocks in the head."""
        sealed, head = (held.lists.overlapping(slots, starts, stops) for held in (self.chunks, self.head))
        return (
            np.bincount(sealed.which, self.chunks.rows(sealed.at)["size"], len(slots)),
            np.bincount(head.which, self.head.lists.get("size", head.at), len(slots)),
        )


class Located:
    """Where some ranges of steps were stored when it was made, which takes either of the table's locks.

    It can be read with no lock, for as long as a pin that was taken before it is held.
    """

    def __init__(
        self, stored: Stored, schema: Schema, numbers: Array, slots: Array, starts: Array, stops: Array
    ) -> None:
        self.numbers = numbers
        self._sealed = stored.chunks.lists.overlapping(slots, starts, stops)
        self.chunks = stored.chunks.rows(self._sealed.at)
        self._unsealed = unsealed = stored.head.lists.overlapping(slots, starts, stops)
        self._head = stored.head.rows(unsealed.which, unsealed.at) if len(unsealed.at) else None
        known = stored.patches.by_stream
        patches = {number: known[number] for number in known.keys() & numbers.tolist()} if known else {}
        self.reader = Reader(schema, stored.files.readable, patches)

    def pieces(self, grid: Grid | None = None) -> list[Piece]:
        """In order. With a `grid`, no piece of the head spans two of its chunks."""
        which, _, starts, stops = self._sealed
        pieces = list(zip(which.tolist(), starts.tolist(), stops.tolist(), self.chunks.tolist(), strict=True))
        if (head := self._head) is None:
            return pieces
        which, _, starts, stops = self._unsealed
        begins = changes(which, *([grid.chunk_spans(head.starts)[0]] if grid else []))
        begins[1:] |= head.starts[1:] != head.stops[:-1]
        for first, count in zip(*(array.tolist() for array in groups(begins)), strict=True):
            source = self._head_blocks(first, first + count)
            pieces.append((which.item(first), starts.item(first), stops.item(first + count - 1), source))
        pieces.sort(key=lambda piece: piece[:2])
        return pieces

    def _head_blocks(self, first: int, stop: int) -> HeadBlocks:
        head = self._head
        assert head is not None
        edges = [*head.starts[first:stop].tolist(), head.stops.item(stop - 1)]
        return HeadBlocks(edges, head.parts[first:stop], head.arrivals[first:stop].tolist())

    def single_steps(self, column: Column) -> Iterator[Found]:
        """For sorted ranges of one step each: those steps, in decoded blocks. Some may come twice."""
        if len(self._sealed.at) + len(self._unsealed.at) != len(self.numbers):
            raise AssertionError("the index holds a step that is not stored")
        if not self.reader.patches:
            with contextlib.suppress(Damage, OSError):  # the slow way tells where it is
                firsts, ranks = distinct(self._sealed.at)
                rows = self.chunks.take(firsts)
                chunks = [self.reader.segments[row[3]].chunk(row) for row in rows.tolist()]
                if all(chunk.header and column.index < chunk.columns for chunk in chunks):
                    if chunks:
                        steps = self._sealed.which, ranks, self._sealed.starts
                        yield from read_sealed(chunks, rows, column, steps)
                    yield from self._steps_in_head(column)
                    return
        yield from self._steps_one_by_one(column)

    def _steps_in_head(self, column: Column) -> Iterable[Found]:
        if (head := self._head) is None:
            return ()
        (which, _, positions, _), (firsts, ranks) = self._unsealed, distinct(self._unsealed.at)
        counts, parts = (head.stops - head.starts)[firsts], head.parts[firsts, column.index].tolist()
        blocks = (
            self.numbers[which[firsts]],
            head.starts[firsts],
            counts,
            counts < self.reader.schema.block_steps,
        )
        return in_slabs(blocks, parts.__getitem__, column, (which, ranks, positions))

    def _steps_one_by_one(self, column: Column) -> Iterator[Found]:
        """For all that needs more than a plain read: patches, added columns, format 1 and damage."""
        size, blocks = self.reader.schema.block_steps, {}  # type: ignore[var-annotated]
        for which, position, _, source in self.pieces():
            head = isinstance(source, HeadBlocks)
            start, stop = source.edges if head else (source[1], source[1] + source[2])
            aligned = position - position % size
            key = self.numbers.item(which), max(start, aligned), min(stop, aligned + size), head
            blocks.setdefault(key, (source, []))[1].append((which, position - key[1]))
        for (number, start, stop, head), (source, steps) in blocks.items():
            rows = self.reader.rows(number, source, column, start, stop)
            about = map(np.atleast_1d, (np.int64(number), np.int64(start), np.int64(stop - start), head))
            yield Found._make([*np.array(steps).T, DecodedBlocks._make([*about, rows])])

    def rows(self, column: Column, start: int, stop: int) -> Array:
        """The decoded rows of its only range, with zeros for steps that are not stored."""
        rows = np.zeros((stop - start, column.row_bytes), np.uint8)
        for _, low, high, source in self.pieces():
            rows[low - start : high - start] = self.reader.rows(
                self.numbers.item(0), source, column, low, high
            )
        return rows
