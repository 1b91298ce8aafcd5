"""Sealed chunks: immutable, self-describing files.

A file is the preamble, a compressed header, and then the parts, column after column. So one
column of a window is one read. The header has the running CRC at the edge of every part, so
that read is checked by one CRC call, however many parts it spans.
"""

import json
import struct
import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import zstandard

from replaysvc.codec import Run
from replaysvc.codec.checksum import crc32
from replaysvc.core.schema import Array
from replaysvc.storage import format
from replaysvc.storage.block import MARK, Block
from replaysvc.storage.directory import ChunkName, Directory
from replaysvc.storage.filesystem import File
from replaysvc.storage.format import Damage

_HEADER_SIZE = struct.Struct("<I")
_COUNTS = struct.Struct("<IIII")  # bytes of JSON, blocks, columns, steps
_MAX_HEADER_BYTES = 1 << 30
FIRST_READ = 4096  # holds most headers whole
_new_run = partial(tuple.__new__, Run)  # half the cost of Run(...)


class ChunkFile:
    __slots__ = ("_checksums", "_directory", "_edges", "_file", "_offsets", "name", "size")

    def __init__(
        self, directory: Directory, name: ChunkName, lead: int, rows: Array, sizes: Array, checksums: Array
    ) -> None:
        self._directory = directory
        self.name = name.file("chunk")
        self._edges = array("q", list(accumulate(rows.tolist(), initial=name.start)))  # of the blocks
        self._offsets = array("q", list(accumulate(sizes.tolist(), initial=lead)))
        self._checksums = array("I", checksums.tolist())
        self.size = self._offsets[-1]
        self._file: weakref.ref[File] | None = None  # saves a lookup while the store keeps the file open

    @property
    def stop(self) -> int:
        return self._edges[-1]

    def _locate(self, column: int, start: int, stop: int) -> tuple[int, int, int]:
        """The first part that holds some of [start, stop), the one after the last, and the rows to skip."""
        edges = self._edges
        block, base = bisect_right(edges, start) - 1, column * (len(edges) - 1)
        return base + block, base + bisect_left(edges, stop, block), start - edges[block]

    def will_read(self, column: int, start: int, stop: int) -> None:
        first, last, _ = self._locate(column, start, stop)
        offset = self._offsets[first]
        self._directory.open(self.name).will_read(offset, self._offsets[last] - offset)

    def read(self, column: int, start: int, stop: int) -> Run:
        """The parts that hold [start, stop). It runs for every window, so it calls little."""
        first, last, skip = self._locate(column, start, stop)
        offset = self._offsets[first]
        size = self._offsets[last] - offset
        if (file := self._file() if self._file else None) is None:
            file = self._directory.open(self.name)
            self._file = weakref.ref(file)
        data = file.read(offset, size)
        if len(data) != size:
            raise Damage(self.name, "is cut short")
        if crc32(data, self._checksums[first]) != self._checksums[last]:
            raise Damage(self.name, f"fails its checksum between bytes {offset} and {offset + size}")
        return _new_run((data, skip, stop - start))

    def blocks(self, marks: Array) -> list[Block]:
        """Read and check the whole file."""
        edges = self._edges
        columns = range((len(self._offsets) - 1) // (len(edges) - 1))
        return [
            Block(
                start,
                stop,
                tuple(bytes(self.read(column, start, stop).data) for column in columns),
                marks[start - edges[0] : stop - edges[0]].tobytes(),
            )
            for start, stop in pairwise(edges)
        ]


class Loaded(NamedTuple):
    file: ChunkFile
    about: dict[str, Any]  # the table, the stream and the fields
    marks: Array


def write(directory: Directory, name: ChunkName, about: dict[str, Any], blocks: Sequence[Block]) -> ChunkFile:
    """Write a chunk. It is durable after the directory's next sync."""
    columns = len(blocks[0].parts)
    parts = [block.parts[column] for column in range(columns) for block in blocks]
    checksums = [0]
    for part in parts:
        checksums.append(crc32(part, checksums[-1]))
    rows = np.array([block.stop - block.start for block in blocks], "<u4")
    sizes = np.array([len(part) for part in parts], "<u4")
    marks = np.frombuffer(b"".join(block.marks for block in blocks), MARK)
    text = json.dumps({**about, "name": name.file("chunk")}, separators=(",", ":")).encode()
    gaps = np.diff(marks["arrival"], prepend=0).astype("<i8")
    header = zstandard.compress(
        _COUNTS.pack(len(text), len(blocks), columns, len(marks))
        + text
        + rows.tobytes()
        + sizes.tobytes()
        + np.array(checksums, "<u4").tobytes()
        + gaps.view(np.uint8).reshape(-1, 8).T.tobytes()  # by byte planes, most of which are zero
        + marks["flags"].tobytes()
    )
    lead = format.preamble(format.CHUNK) + format.with_checksum(_HEADER_SIZE.pack(len(header)) + header)
    directory.write_whole(name.file("chunk"), [lead, *parts])
    return ChunkFile(directory, name, len(lead), rows, sizes, np.array(checksums))


def load(directory: Directory, name: ChunkName) -> Loaded:
    """Read a chunk's header. Its parts are checked when they are read."""
    file_name = name.file("chunk")
    file = directory.open_once(file_name)
    file_size = file.size()
    data = file.read(0, FIRST_READ)
    format.check_preamble(data, format.CHUNK, file_name)
    at = format.PREAMBLE_BYTES
    lead = at + _HEADER_SIZE.size + int.from_bytes(data[at : at + _HEADER_SIZE.size], "little") + 4
    if len(data) < lead <= file_size:
        data = file.read(0, lead)
    checked = format.without_checksum(data[at:lead]) if lead <= file_size else None
    if checked is None:
        raise Damage(file_name, "has a damaged header")
    try:
        about, rows, sizes, checksums, marks = _parse_header(checked[_HEADER_SIZE.size :])
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise Damage(file_name, f"has a malformed header ({error})") from None
    if about.get("name") != file_name:
        raise Damage(file_name, "holds another chunk than its name says")
    chunk = ChunkFile(directory, name, lead, rows, sizes, checksums)
    if chunk.size != file_size:
        raise Damage(file_name, f"has {file_size} bytes in place of {chunk.size}")
    return Loaded(chunk, about, marks)


def _parse_header(packed: bytes) -> tuple[dict[str, Any], Array, Array, Array, Array]:
    if not 0 < zstandard.frame_content_size(packed) <= _MAX_HEADER_BYTES:
        raise ValueError("bad size")
    header = zstandard.decompress(packed)
    text_bytes, blocks, columns, steps = _COUNTS.unpack_from(header)
    at = _COUNTS.size + text_bytes
    about = json.loads(header[_COUNTS.size : at].decode())
    parts = blocks * columns
    words = np.frombuffer(header, "<u4", blocks + 2 * parts + 1, at)
    planes = np.frombuffer(header, np.uint8, offset=at + words.nbytes).reshape(9, steps)
    rows, sizes, checksums = words[:blocks], words[blocks : blocks + parts], words[blocks + parts :]
    lengths = rows.tolist()
    if not isinstance(about, dict) or not parts or 0 in lengths or sum(lengths) != steps:
        raise ValueError("its counts disagree")
    marks = np.empty(steps, MARK)
    marks["arrival"] = np.ascontiguousarray(planes[:8].T).view("<i8").cumsum()
    marks["flags"] = planes[8]
    return about, rows, sizes, checksums, marks
