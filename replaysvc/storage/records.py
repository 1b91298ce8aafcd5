"""Append-only files of checksummed records: the form of every file but `meta` and `imports`.

The header holds the committed size, rewritten after each fsync. A bad record before it is
damage. A bad record after it is the torn end that a crash leaves, and nobody was promised it.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from replaysvc.codec import Bytes
from replaysvc.codec.checksum import crc32
from replaysvc.storage import format
from replaysvc.storage.directory import Directory
from replaysvc.storage.filesystem import File
from replaysvc.storage.format import Damage

_COMMITTED = struct.Struct("<Q")
HEADER_BYTES = format.PREAMBLE_BYTES + _COMMITTED.size + 4
_MARKER = b"\xf5REC"
# Marker, label size, payload size, payload CRC; then the CRC of those and the label.
_SIZES = struct.Struct("<4sIQI")
_FRAME_BYTES = _SIZES.size + 4
_READ_AHEAD = 256
_JOIN_BELOW = 32 << 10  # a smaller piece costs less to copy than to checksum and write by itself


class Entry(NamedTuple):
    """A record to be written. Its small label can be read without its payload."""

    label: bytes
    payload: Sequence[Bytes] = ()
    checksum: int | None = None  # of the payload, if the caller has it already

    @property
    def size(self) -> int:
        return _FRAME_BYTES + len(self.label) + sum(map(len, self.payload))


class Record(NamedTuple):
    """A record that was found."""

    label: bytes
    offset: int  # of the payload
    size: int
    checksum: int

    def payload(self, file: File) -> bytes | None:
        data = file.read(self.offset, self.size)
        return data if len(data) == self.size and crc32(data) == self.checksum else None


def header(kind: bytes, committed: int = HEADER_BYTES) -> bytes:
    return format.preamble(kind) + format.with_checksum(_COMMITTED.pack(committed))


def mark_committed(file: File, size: int) -> None:
    """Call after an fsync. The mark need not be synced itself: an older one is true as well."""
    file.write(format.PREAMBLE_BYTES, [format.with_checksum(_COMMITTED.pack(size))])


def read_header(file: File, kind: bytes, name: str) -> int:
    """Return the committed size."""
    data = file.read(0, HEADER_BYTES)
    format.check_preamble(data, kind, name)
    committed = format.without_checksum(data[format.PREAMBLE_BYTES :])
    if committed is None or len(committed) != _COMMITTED.size:
        raise Damage(name, "has a damaged header")
    return int(_COMMITTED.unpack(committed)[0])


def append(file: File, offset: int, entries: Sequence[Entry]) -> int:
    """Write records at `offset`, and return where they end."""
    pieces, end = _framed(offset, entries)
    file.write(offset, pieces)
    return end


def write_file(directory: Directory, name: str, kind: bytes, entries: Sequence[Entry]) -> int:
    """Make or replace a file all at once, and return its size. It is durable after the directory's sync."""
    directory.write_whole(name, pieces := whole_file(kind, entries))
    return sum(map(len, pieces))


def whole_file(kind: bytes, entries: Sequence[Entry]) -> list[Bytes]:
    pieces, size = _framed(HEADER_BYTES, entries)
    return [header(kind, size), *pieces]


def _framed(offset: int, entries: Sequence[Entry]) -> tuple[list[Bytes], int]:
    pieces: list[Bytes] = []
    for label, payload, checksum in entries:
        size = sum(map(len, payload))
        if size < _JOIN_BELOW * len(payload):
            payload = [b"".join(payload)]
        if checksum is None:
            checksum = 0
            for piece in payload:
                checksum = crc32(piece, checksum)
        sizes = _SIZES.pack(_MARKER, len(label), size, checksum)
        pieces += [sizes + _frame_checksum(sizes, label, offset) + label, *payload]
        offset += _FRAME_BYTES + len(label) + size
    return pieces, offset


def _frame_checksum(sizes: bytes, label: bytes, offset: int) -> bytes:
    # Seeded with the offset, so that a record inside some step's data never passes for a real one.
    return crc32(label, crc32(sizes, offset & 0xFFFFFFFF)).to_bytes(4, "little")


def read_at(file: File, offset: int, file_size: int) -> Record | None:
    data = file.read(offset, _FRAME_BYTES + _READ_AHEAD)
    if len(data) < _FRAME_BYTES:
        return None
    marker, label_size, size, checksum = _SIZES.unpack_from(data)
    payload_at = offset + _FRAME_BYTES + label_size
    if marker != _MARKER or payload_at + size > file_size:
        return None
    label = data[_FRAME_BYTES : _FRAME_BYTES + label_size]
    if label_size > _READ_AHEAD:
        label = file.read(offset + _FRAME_BYTES, label_size)
    if data[_SIZES.size : _FRAME_BYTES] != _frame_checksum(data[: _SIZES.size], label, offset):
        return None
    return Record(label, payload_at, size, checksum)


def salvage(file: File, committed: int, limit: int = 1 << 62) -> Iterator[tuple[bytes, bytes] | None]:
    """Yield (label, payload) for each whole record, and None for each damaged stretch."""
    offset, size = HEADER_BYTES, min(file.size(), limit)
    while offset < max(size, committed):
        record = read_at(file, offset, size)
        payload = record.payload(file) if record else None
        if record and payload is not None:
            yield record.label, payload
            offset = record.offset + record.size
        elif offset >= committed:
            return
        else:
            yield None
            following = record.offset + record.size if record else _next_record(file, offset + 1, size)
            if following is None:
                return
            offset = following


def _next_record(file: File, offset: int, size: int) -> int | None:
    stride = 1 << 20
    for base in range(offset, size, stride):
        data = file.read(base, stride + len(_MARKER) - 1)
        at = -1
        while (at := data.find(_MARKER, at + 1)) >= 0:
            if read_at(file, base + at, size):
                return base + at
    return None
