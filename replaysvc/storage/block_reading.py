"""Reads and decodes the blocks that hold many single steps, with little Python work for each."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from replaysvc.codec import many
from replaysvc.core.ranges import changes, owners, slabs, spread
from replaysvc.core.schema import Array, Column
from replaysvc.storage.chunk import SealedChunk

_SLAB_BYTES = 512 << 10  # decoded at once, so that it stays in the processor's cache


class DecodedBlocks(NamedTuple):
    streams: Array
    starts: Array
    counts: Array
    fragments: Array  # whether each may yet be joined with its neighbours
    rows: Array  # uint8, block after block


class Found(NamedTuple):
    """Some of the wanted steps, in their blocks."""

    which: Array  # of the wanted steps
    at: Array  # where each is in the blocks' rows
    blocks: DecodedBlocks


def distinct(ids: Array) -> tuple[Array, Array]:
    """For ids whose repeats lie together: the first entry with each, and for every entry which that is."""
    begins = changes(ids)
    return begins.nonzero()[0], begins.cumsum() - 1


def in_slabs(
    blocks: Sequence[Array], parts: Callable[[slice], list[bytes]], column: Column, steps: Sequence[Array]
) -> Iterator[Found]:
    """Decode `blocks`, which has all arrays of DecodedBlocks but the rows.

    `steps` has three arrays: which of the wanted steps each is, its block and its position. They are in
    the order of their blocks.
    """
    (which, block, positions), (_, starts, counts, _) = steps, blocks
    origins = counts.cumsum() - counts
    at = (origins - starts).take(block) + positions
    for some in slabs(counts * column.row_bytes, _SLAB_BYTES):
        own = slice(*block.searchsorted([some.start, some.stop]).tolist())
        rows = many.decode_many(parts(some), column.row_bytes)
        decoded = DecodedBlocks._make([*(array[some] for array in blocks), rows])
        yield Found(which[own], at[own] - origins[some.start], decoded)


def read_sealed(
    chunks: Sequence[SealedChunk], rows: Array, column: Column, steps: Sequence[Array]
) -> Iterator[Found]:
    """As `in_slabs`, where the steps name their chunks in place of their blocks. `rows` are the chunks'."""
    which, chunk, positions = steps
    words = np.frombuffer(b"".join([one.header for one in chunks]), "<u4")
    origins = (rows["header_size"].cumsum(dtype=np.int64) - rows["header_size"]) // 4
    counts, widths = words.take(origins).astype(np.int64), words.take(origins + 1)
    # One sorted list has the edges of all blocks, each with its chunk in the high bits.
    places = spread(origins + 2, counts + 1)
    edges = owners(counts + 1) << 32 | words.take(places)
    found = edges.searchsorted(chunk << 32 | positions - rows["start"].take(chunk), "right") - 1
    firsts, block = distinct(found)
    found, own = found.take(firsts), chunk.take(firsts)
    places, counts, widths = places.take(found), counts.take(own), widths.take(own)
    lows, highs = words.take(places).astype(np.int64), words.take(places + 1)

    offsets = places + (counts + 1) + column.index * counts
    checksums = offsets + counts * widths + 2
    sizes = words.take(offsets + 1) - words.take(offsets)
    offsets = (rows["offset"] + rows["header_size"]).take(own) + words.take(offsets)
    listed = [array.tolist() for array in (offsets, sizes, words.take(checksums), words.take(checksums + 1))]
    segments = rows["segment"].take(own)

    def parts(some: slice) -> list[bytes]:
        edges = [*(some.start + changes(segments[some]).nonzero()[0]).tolist(), some.stop]
        read: list[bytes] = []
        for low, high in pairwise(edges):
            read += chunks[own.item(low)].read_beside(*(values[low:high] for values in listed))
        return read

    blocks = rows["stream"].take(own).astype(np.int64), rows["start"].take(own) + lows, highs - lows
    return in_slabs((*blocks, np.zeros(len(own), bool)), parts, column, (which, block, positions))
