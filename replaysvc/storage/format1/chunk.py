"""A chunk file: the preamble, a compressed header, and then the parts, column after column."""

import json
import struct
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import zstandard

from replaysvc.core.schema import Array
from replaysvc.storage import format
from replaysvc.storage.blocks import STEP_MARK
from replaysvc.storage.chunk import SealedChunk
from replaysvc.storage.filesystem import File
from replaysvc.storage.format import Damage

_SIZE_BYTES = 4
_COUNTS = struct.Struct("<IIII")  # bytes of JSON, blocks, columns, steps
_MAX_HEADER_BYTES = 1 << 30
FIRST_READ = 4096  # holds most headers whole


class Header(NamedTuple):
    about: dict[str, Any]  # the table, the stream and the fields
    edges: list[int]  # of the blocks, from 0
    offsets: list[int]  # of the parts in the file, and then its size
    checksums: list[int]
    marks: Array


def read_header(file: File, name: str) -> Header:
    file_size, data = file.size(), file.read(0, FIRST_READ)
    format.check_preamble(data, format.FORMAT_1_CHUNK, name)
    at = format.PREAMBLE_BYTES
    lead = at + _SIZE_BYTES + int.from_bytes(data[at : at + _SIZE_BYTES], "little") + 4
    if len(data) < lead <= file_size:
        data = file.read(0, lead)
    checked = format.without_checksum(data[at:lead]) if lead <= file_size else None
    if checked is None:
        raise Damage(name, "has a damaged header")
    try:
        header = _parse(checked[_SIZE_BYTES:], lead)
    except (ValueError, struct.error, zstandard.ZstdError) as error:
        raise Damage(name, f"has a malformed header ({error})") from None
    if header.about.get("name") != name:
        raise Damage(name, "holds another chunk than its name says")
    if header.offsets[-1] != file_size:
        raise Damage(name, f"has {file_size} bytes in place of {header.offsets[-1]}")
    return header


def _parse(packed: bytes, lead: int) -> Header:
    if not 0 < zstandard.frame_content_size(packed) <= _MAX_HEADER_BYTES:
        raise ValueError("bad size")
    header = zstandard.decompress(packed)
    text_bytes, blocks, columns, steps = _COUNTS.unpack_from(header)
    at = _COUNTS.size + text_bytes
    about = json.loads(header[_COUNTS.size : at].decode())
    parts = blocks * columns
    words = np.frombuffer(header, "<u4", blocks + 2 * parts + 1, at).tolist()
    planes = np.frombuffer(header, np.uint8, offset=at + 4 * len(words)).reshape(9, steps)
    rows, sizes, checksums = words[:blocks], words[blocks : blocks + parts], words[blocks + parts :]
    if not isinstance(about, dict) or not parts or 0 in rows or sum(rows) != steps:
        raise ValueError("its counts disagree")
    marks = np.empty(steps, STEP_MARK)
    marks["arrival"] = np.ascontiguousarray(planes[:8].T).view("<i8").cumsum()
    marks["flags"] = planes[8]
    if (
        (marks["arrival"] < 0).any()
        or (np.diff(marks["arrival"]) <= 0).any()
        or marks["arrival"][-1] >= 1 << 62
    ):
        raise ValueError("its arrivals do not rise")
    return Header(about, [0, *accumulate(rows)], list(accumulate(sizes, initial=lead)), checksums, marks)


class Format1Chunk(SealedChunk):
    __slots__ = ("_arrivals",)

    def __init__(self, file: Callable[[], File], name: str, row: tuple[Any, ...]) -> None:
        _, self._edges, self._offsets, self._checksums, marks = read_header(file(), name)
        self._file, self._name, self._row, self._start, self._origin = file, name, row, row[1], 0
        self.header = b""  # it has none in the present format
        self.columns = (len(self._offsets) - 1) // (len(self._edges) - 1)
        self._arrivals: Array = marks["arrival"].copy()

    def arrivals(self) -> Array:
        return self._arrivals
