"""Parts: a few rows of one column, packed. The same bytes are sent, logged and stored.

A part is an 8-byte header (payload size, rows, encoding) and its payload. A run is
consecutive parts, with the number of rows to skip and to take.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import zstandard

from replaysvc.schema import Array, Column

Bytes: TypeAlias = bytes | memoryview

HEADER = struct.Struct("<IHH")
ZSTD = 1
HALVED = 2  # every 32-bit word had a zero low half, which was dropped

_MAX_WINDOW_LOG = 27
_DEFAULT_WINDOW_BYTES = 1 << 19
_PROBE_BYTES = 1 << 14
_PLAIN_BYTES = 384  # such as a block of actions, rewards and flags, for which a call to zstd is not worth it
_SMALL_BYTES = 1 << 15
_IDLE_CONTEXTS = 16  # those of a burst of threads are let go
_READ_INTO = zstandard.ZstdDecompressionReader.readinto
# Before 0.26, which needs Python 3.11, the one-shot decoder takes some frames that the streaming one refuses.
_ONE_SHOT_IS_LAX = tuple(map(int, zstandard.__version__.split(".")[:2])) < (0, 26)

# A zstd context crashes if two threads share it, and one for each of a server's threads
# would cost more than its cache. So they are borrowed from these lists.
_compressors: defaultdict[tuple[int, bool], list[zstandard.ZstdCompressor]] = defaultdict(list)
_decompressors: list[zstandard.ZstdDecompressor] = []


class BadPart(Exception):
    """Bytes that are not the part they claim to be."""


class Run(NamedTuple):
    data: Bytes
    skip: int
    take: int


def encode(rows: Array, column: Column, *, quick: bool = False) -> bytes:
    """Pack `rows`, a uint8 array of shape (steps, row bytes).

    `quick` is for columns that are rewritten often: it compresses only what shrinks a lot.
    """
    flat = np.ascontiguousarray(rows).reshape(-1)
    encoding = 0
    if len(column.fields) == 1 and column.fields[0].dtype_name == "float32" and flat.size:
        halves = flat.view(np.uint16)
        if not halves[:64:2].any() and not np.bitwise_or.reduce(flat.view(np.uint32)) & 0xFFFF:
            flat, encoding = halves[1::2].copy().view(np.uint8), HALVED
    payload: Bytes = flat.data
    if flat.size > _PLAIN_BYTES and (not quick or flat.size < 2 * _PROBE_BYTES or _shrinks_a_lot(payload)):
        packed = _compress(payload, 1 if quick else 3)
        # Noise-like floats shrink by a few percent, which is not worth decoding in every batch.
        if len(packed) < 0.88 * flat.size:
            payload, encoding = packed, encoding | ZSTD
    return b"".join((HEADER.pack(len(payload), len(rows), encoding), payload))


def _shrinks_a_lot(data: Bytes) -> bool:
    probe = data[:_PROBE_BYTES]
    return len(_compress(probe, 1)) < len(probe) / 2


def encode_plain(rows: Array) -> bytes:
    return b"".join((HEADER.pack(rows.size, len(rows), 0), np.ascontiguousarray(rows).reshape(-1).data))


def _compress(data: Bytes, level: int) -> bytes:
    large = len(data) > _DEFAULT_WINDOW_BYTES
    idle = _compressors[level, large]
    try:
        compressor = idle.pop()
    except IndexError:
        wide = zstandard.ZstdCompressionParameters(compression_level=level, window_log=_MAX_WINDOW_LOG)
        compressor = zstandard.ZstdCompressor(level, compression_params=wide if large else None)
    packed = compressor.compress(data)
    _give_back(idle, compressor)
    return packed


def _give_back(idle: list[Any], context: Any) -> None:
    if len(idle) < _IDLE_CONTEXTS:
        idle.append(context)


def _borrow_decompressor() -> zstandard.ZstdDecompressor:
    try:
        return _decompressors.pop()
    except IndexError:
        return zstandard.ZstdDecompressor()


def rows_in(part: Bytes) -> int:
    if len(part) < HEADER.size:
        raise BadPart("it is shorter than its header")
    return int(HEADER.unpack_from(part)[1])


def verify(part: Bytes, row_bytes: int, rows: int) -> None:
    """Raise BadPart unless every reader will decode `part` to exactly `rows` rows."""
    if rows_in(part) != rows:
        raise BadPart(f"it states {rows_in(part)} rows in place of {rows}")
    size, _, encoding = HEADER.unpack_from(part)
    payload = memoryview(part)[HEADER.size :]
    if size != len(payload):
        raise BadPart(f"it states {size} bytes and has {len(payload)}")
    if encoding > ZSTD | HALVED or (encoding & HALVED and row_bytes % 4):
        raise BadPart(f"its encoding {encoding} does not apply")
    expected = rows * row_bytes // (2 if encoding & HALVED else 1)
    if encoding & ZSTD:
        size = _decoded_size(payload, expected)
    if size != expected:
        raise BadPart(f"it holds {size} bytes, but its rows need {expected}")


def _decoded_size(frame: Bytes, expected: int) -> int:
    if not 0 < len(frame) <= expected + 1024 or frame[:4] != zstandard.FRAME_HEADER or not expected:
        raise BadPart("it is not a zstd frame of a fitting size")
    try:
        # zstd allocates the size that a frame states, so look at it first.
        stated = zstandard.get_frame_parameters(frame)
        if stated.content_size != expected:
            raise BadPart(f"its zstd frame must state the {expected} bytes that its rows need")
        # With a smaller window, streaming and one-shot decoders can disagree about a frame.
        if not expected <= stated.window_size <= 1 << _MAX_WINDOW_LOG:
            raise BadPart("its zstd window must span the whole frame")
        decompressor = _borrow_decompressor()
        size = len(decompressor.decompress(frame, allow_extra_data=False))
        if _ONE_SHOT_IS_LAX:
            reader = decompressor.stream_reader(frame)
            size = len(reader.read(1)) + len(reader.read(expected))  # one read would decode in one shot
    except zstandard.ZstdError as error:
        raise BadPart(f"zstd cannot decode it ({error})") from None
    _give_back(_decompressors, decompressor)
    return size


def decode_into(out: memoryview, runs: Iterable[tuple[Bytes, int, int]], row_bytes: int) -> None:
    """Fill `out`, a flat byte view, with the rows of consecutive runs."""
    decompressor = _borrow_decompressor()
    try:
        frames, targets = _decode_all_but_large_frames(decompressor, out, runs, row_bytes)
        # Last first, since a target may reach back over those before it. No bytecode runs between
        # frames, so decoding threads seldom meet at the GIL. A cut frame returns short, with no error.
        readers = map(decompressor.stream_reader, reversed(frames))
        if sum(map(_READ_INTO, readers, reversed(targets))) != sum(map(len, targets)):
            raise BadPart("its zstd frame is cut short")
    except (struct.error, ValueError, zstandard.ZstdError) as error:
        raise BadPart(f"it is cut short or malformed ({error})") from None
    _give_back(_decompressors, decompressor)


def _decode_all_but_large_frames(
    decompressor: zstandard.ZstdDecompressor,
    out: memoryview,
    runs: Iterable[tuple[Bytes, int, int]],
    row_bytes: int,
) -> tuple[list[Bytes], list[memoryview]]:
    """Return the frames that are left, each with the place that its first bytes decode to.

    A frame's skipped rows must be decoded too. Where the bytes before its place are still to
    be filled, they land there, which saves a copy.
    """
    frames: list[Bytes] = []
    targets: list[memoryview] = []
    unpack, header_bytes = HEADER.unpack_from, HEADER.size
    filled = final = 0  # nothing in out[final:filled] has been written yet
    for data, skip, take in runs:
        source, end = memoryview(data), 0
        skip *= row_bytes
        stop = filled + take * row_bytes
        while filled < stop:
            size, rows, encoding = unpack(source, end)
            at = end + header_bytes
            end = at + size
            whole = rows * row_bytes
            if skip >= whole:
                skip -= whole
                continue
            low = filled
            filled += whole - skip
            if filled > stop:
                filled = stop
            if encoding == 0 and size == whole:
                out[low:filled] = source[at + skip : at + skip + filled - low]
                final = filled
            elif encoding == ZSTD and whole > _SMALL_BYTES and low - skip >= final:
                frames.append(_of_size(source[at:end], whole))
                targets.append(out[low - skip : filled])
            else:
                _decode_part(decompressor, out[low:filled], source[at:end], encoding, skip, whole)
                final = filled
            skip = 0
    if filled != len(out):
        raise BadPart("its runs hold another number of rows than was asked for")
    return frames, targets


def _of_size(frame: Bytes, size: int) -> Bytes:
    if zstandard.frame_content_size(frame) != size:
        raise BadPart("its zstd frame has another size than its rows")
    return frame


def _decode_part(
    decompressor: zstandard.ZstdDecompressor,
    target: memoryview,
    payload: Bytes,
    encoding: int,
    skip: int,
    whole: int,
) -> None:
    if encoding > ZSTD | HALVED:
        raise BadPart(f"its encoding {encoding} is unknown")
    size = whole // 2 if encoding & HALVED else whole
    if encoding & ZSTD:
        payload = decompressor.decompress(_of_size(payload, size))
    if len(payload) != size:
        raise BadPart("it has another size than its rows")
    if encoding & HALVED:
        words = np.frombuffer(target, np.uint32)
        halves = np.frombuffer(payload, np.uint16, len(words), skip // 2)
        np.left_shift(halves, np.uint32(16), out=words, dtype=np.uint32)
    else:
        target[:] = memoryview(payload)[skip : skip + len(target)]


def decode(runs: Sequence[Run], row_bytes: int) -> Array:
    """The rows of `runs`, as a uint8 array of shape (steps, row bytes)."""
    rows = np.empty((sum(run.take for run in runs), row_bytes), np.uint8)
    decode_into(rows.reshape(-1).data, runs, row_bytes)
    return rows


def cut(part: Bytes, column: Column, skip: int, take: int) -> Bytes:
    """Some rows of a part, as a part."""
    size, rows, encoding = HEADER.unpack_from(part)
    if take == rows:
        return part
    if encoding & ZSTD:
        return encode(decode([Run(part, skip, take)], column.row_bytes), column, quick=True)
    width = size // rows
    payload = memoryview(part)[HEADER.size + skip * width :][: take * width]
    return b"".join((HEADER.pack(len(payload), take, encoding), payload))


def join(parts: list[Bytes], column: Column, *, quick: bool) -> bytes:
    """Consecutive parts as one."""
    return join_runs([Run(part, 0, rows_in(part)) for part in parts], column, quick=quick)


def join_runs(runs: list[Run], column: Column, *, quick: bool = True) -> bytes:
    """Runs of one part each, as one part."""
    headers = [HEADER.unpack_from(run.data) for run in runs]
    if len(runs) == 1 and runs[0].take == headers[0][1]:
        return bytes(runs[0].data)
    if quick and all(header[2] == HALVED for header in headers):
        width = column.row_bytes // 2
        payloads = [
            memoryview(data)[HEADER.size + skip * width :][: take * width] for data, skip, take in runs
        ]
        largest = max(payloads, key=len)
        if len(largest) >= _PROBE_BYTES // 4 and not _shrinks_a_lot(largest):
            header = HEADER.pack(sum(map(len, payloads)), sum(run.take for run in runs), HALVED)
            return b"".join((header, *payloads))
    return encode(decode(runs, column.row_bytes), column, quick=quick)
