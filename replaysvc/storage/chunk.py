"""A sealed chunk's bytes: a header of offsets and checksums, and then its parts, column after column.

So one column of a window is one read. The header has the running CRC at the edge of every part, so that
read is checked by one CRC call, however many parts it spans. The manifest has the CRC of the header.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import zstandard

from replaysvc.codec import BadPart, Bytes, Run, many, zstd
from replaysvc.codec.checksum import crc32
from replaysvc.core import limits
from replaysvc.core.ranges import groups, owners, spread
from replaysvc.core.schema import Array
from replaysvc.storage.arrays import require
from replaysvc.storage.blocks import Blocks, as_objects
from replaysvc.storage.filesystem import File
from replaysvc.storage.format import Damage

# A chunk's row in the manifest and in the index.
CHUNK = np.dtype(
    [
        ("stream", "<u4"),
        ("start", "<i8"),
        ("steps", "<u4"),
        ("segment", "<u4"),
        ("offset", "<i8"),
        ("size", "<i8"),
        ("header_size", "<u4"),
        ("checksum", "<u4"),  # of the header
        ("first_arrival", "<i8"),
        ("last_arrival", "<i8"),
        ("even", "?"),  # its arrivals are evenly spaced, and so are not stored
    ]
)
NO_CHUNKS = np.empty(0, CHUNK)

_new_run = partial(tuple.__new__, Run)  # half the cost of Run(...)


def stops_of(chunks: Array) -> Array:
    stops: Array = chunks["start"] + chunks["steps"]
    return stops


def check_rows(chunks: Array) -> Array:
    require(
        (chunks["start"] >= 0) & (chunks["start"] <= limits.STREAM_STEPS - chunks["steps"].astype(int)),
        "a start",
    )
    require((chunks["steps"] > 0) & (chunks["steps"] <= 2 * limits.CHUNK_STEPS), "a chunk's length")
    require((chunks["offset"] >= 0) & (chunks["size"] >= chunks["header_size"]), "a chunk's place")
    require((chunks["offset"] < 1 << 48) & (chunks["size"] < 1 << 48), "a chunk's size")
    require(
        (chunks["first_arrival"] >= 0) & (chunks["first_arrival"] <= chunks["last_arrival"]), "an arrival"
    )
    require(chunks["last_arrival"] < 1 << 62, "an arrival")
    return chunks


def estimate_arrivals(chunks: Array, positions: Array) -> Array:
    """Of one step in each chunk. It is exact where the chunk's arrivals are even."""
    spacing = (chunks["last_arrival"] - chunks["first_arrival"]) // np.maximum(chunks["steps"] - 1, 1)
    arrivals: Array = chunks["first_arrival"] + (positions - chunks["start"]) * spacing
    return arrivals


class Built(NamedTuple):
    """Chunks that are ready to be written. Their offsets count from the first."""

    rows: Array
    pieces: list[Bytes]
    edges: Array  # where each chunk's pieces begin, and then their number

    def some(self, slab: slice) -> "Built":
        rows, edges = self.rows[slab].copy(), self.edges[slab.start : slab.stop + 1]
        rows["offset"] -= rows["offset"][0]
        return Built(rows, self.pieces[edges[0] : edges[-1]], edges - edges[0])


def build(blocks: Blocks, begins: Array) -> Built:
    """`begins` is True for each block that starts a chunk."""
    firsts, counts = groups(begins)
    width, chunk = blocks.parts.shape[1], owners(counts)
    rows = np.zeros(len(firsts), CHUNK)
    rows["stream"], rows["start"] = blocks.streams[firsts], blocks.starts[firsts]
    rows["steps"] = blocks.stops[firsts + counts - 1] - blocks.starts[firsts]

    # Each chunk's pieces: its header, its parts and its arrivals.
    lengths = counts * width + 2
    heads = lengths.cumsum() - lengths
    pieces = np.full(int(lengths.sum()), b"", object)
    within = np.arange(len(chunk)) - firsts[chunk]
    pieces[(heads[chunk] + 1 + within)[:, None] + counts[chunk, None] * np.arange(width)] = blocks.parts
    _pack_arrivals(blocks.arrivals, rows, pieces, heads + lengths - 1)
    listed, checksum = pieces.tolist(), 0
    checksums = [checksum := crc32(piece, checksum) for piece in listed]
    ends = many.sizes_of(listed).cumsum()

    sizes = 3 + counts + 2 * lengths  # of the headers, in words
    origins = sizes.cumsum() - sizes
    words = np.zeros(int(sizes.sum()), "<u4")
    words[origins], words[origins + 1] = counts, width
    words[spread(origins + 3, counts)] = blocks.stops - rows["start"][chunk]
    words[spread(origins + 3 + counts, lengths)] = ends - ends[heads].repeat(lengths)
    words[spread(origins + 3 + counts + lengths, lengths)] = checksums
    headers = many.split(words.tobytes(), 4 * sizes)
    pieces[heads] = as_objects(headers)
    rows["header_size"], rows["checksum"] = 4 * sizes, list(map(crc32, headers))
    rows["size"] = 4 * sizes + ends[heads + lengths - 1] - ends[heads]
    rows["offset"] = rows["size"].cumsum() - rows["size"]
    return Built(rows, pieces.tolist(), np.append(heads, len(pieces)))


def _pack_arrivals(arrivals: Array, rows: Array, pieces: Array, places: Array) -> None:
    steps = rows["steps"].astype(np.int64)
    firsts, gaps = steps.cumsum() - steps, np.diff(arrivals, prepend=0)
    rows["first_arrival"], rows["last_arrival"] = arrivals[firsts], arrivals[firsts + steps - 1]
    gaps[firsts] = gaps[firsts + (steps > 1)]
    rows["even"] = np.minimum.reduceat(gaps, firsts) == np.maximum.reduceat(gaps, firsts)
    for number in (~rows["even"]).nonzero()[0].tolist():
        own = gaps[firsts[number] + 1 : firsts[number] + steps[number]].astype("<i8")
        # By byte planes, most of which are zero.
        pieces[places[number]] = zstd.compress(own.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)


class SealedChunk:
    """A chunk whose header has been read. In a large table that is done for every window, so it is cheap."""

    __slots__ = (
        "_checksums",
        "_edges",
        "_file",
        "_name",
        "_offsets",
        "_origin",
        "_row",
        "_start",
        "columns",
        "header",
    )

    def __init__(self, file: Callable[[], File], name: str, row: tuple[Any, ...]) -> None:
        """`row` is its CHUNK, as a tuple. It asks for its `file` at each read, and so keeps none open."""
        _, self._start, steps, _, offset, _, size, checksum, _, _, _ = self._row = row
        self._file, self._name, self._origin = file, name, offset + size
        header = file().read(offset, size)
        if crc32(header) != checksum or len(header) != size or size < 8 or size % 4:
            raise Damage(name, f"has a damaged chunk header at byte {offset}")
        self.header = header
        words = memoryview(header).cast("I")
        blocks, self.columns = words[0], words[1]
        pieces = blocks * self.columns + 2
        if size != 4 * (3 + blocks + 2 * pieces) or words[2 + blocks] != steps:
            raise Damage(name, f"has a malformed chunk header at byte {offset}")
        self._edges: Sequence[int] = words[2 : 3 + blocks]
        self._offsets: Sequence[int] = words[3 + blocks : 3 + blocks + pieces]
        self._checksums: Sequence[int] = words[3 + blocks + pieces :]

    def _locate(self, column: int, start: int, stop: int) -> tuple[int, int, int]:
        """The first part that holds some of [start, stop), the one after the last, and the rows to skip."""
        edges = self._edges
        start -= self._start
        block, base = bisect_right(edges, start) - 1, column * (len(edges) - 1)
        return base + block, base + bisect_left(edges, stop - self._start, block), start - edges[block]

    def _read(self, first: int, last: int) -> bytes:
        offset, size = self._origin + self._offsets[first], self._offsets[last] - self._offsets[first]
        data = self._file().read(offset, size)
        if len(data) != size:
            raise Damage(self._name, "is cut short")
        if crc32(data, self._checksums[first]) != self._checksums[last]:
            raise Damage(self._name, f"fails its checksum between bytes {offset} and {offset + size}")
        return data

    def read(self, column: int, start: int, stop: int) -> Run:
        """The parts that hold [start, stop)."""
        first, last, skip = self._locate(column, start, stop)
        return _new_run((self._read(first, last), skip, stop - start))

    def read_beside(
        self, offsets: list[int], sizes: list[int], seeds: list[int], sums: list[int]
    ) -> list[bytes]:
        """Parts of any chunks in its segment, each with the running CRCs before and after it."""
        parts = self._file().read_many(offsets, sizes)
        if list(map(crc32, parts, seeds)) != sums or list(map(len, parts)) != sizes:
            raise Damage(self._name, "fails a checksum")
        return parts

    def will_read(self, column: int, start: int, stop: int) -> None:
        first, last, _ = self._locate(column, start, stop)
        self._file().will_read(
            self._origin + self._offsets[first], self._offsets[last] - self._offsets[first]
        )

    def arrivals(self) -> Array:
        row, steps = np.array([self._row], CHUNK), self._edges[-1]
        if row["even"][0]:
            return estimate_arrivals(row, self._start + np.arange(steps))
        packed = self._read(len(self._offsets) - 2, len(self._offsets) - 1)
        try:
            planes = np.frombuffer(zstd.decompress(packed, 8 * (steps - 1)), np.uint8).reshape(8, -1)
        except (BadPart, zstandard.ZstdError):
            raise Damage(self._name, "has malformed arrivals") from None
        return np.concatenate((row["first_arrival"], planes.T.copy().view("<i8").reshape(-1))).cumsum()

    def blocks(self) -> Blocks:
        """Read and check all of it."""
        count = (len(self._edges) - 1) * self.columns
        data = memoryview(self._read(0, count))
        offsets = [offset - self._offsets[0] for offset in self._offsets[: count + 1]]
        parts = list(map(data.__getitem__, map(slice, offsets, offsets[1:])))
        edges = self._start + np.array(self._edges, np.int64)
        return Blocks.of_stream(
            self._row[0], edges, as_objects(parts).reshape(self.columns, -1).T, self.arrivals()
        )
