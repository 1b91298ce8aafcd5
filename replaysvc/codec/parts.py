"""Packs rows into parts, and checks, decodes, cuts and joins parts of any encoding."""

import struct
from collections.abc import Iterable, Sequence

import numpy as np
import zstandard

from replaysvc.codec import zstd
from replaysvc.codec.framing import (
    HALVED,
    HEADER,
    ZSTD,
    BadPart,
    Bytes,
    Encoding,
    Output,
    Run,
    framed,
    rows_in,
)
from replaysvc.codec.halved import Halved, high_halves
from replaysvc.codec.plain import Plain
from replaysvc.core.schema import Array, Column

ENCODINGS: dict[int, Encoding] = {
    0: Plain(),
    ZSTD: zstd.Zstd(),
    HALVED: Halved(Plain(), lambda payload, _: payload),
    HALVED | ZSTD: Halved(zstd.Zstd(), zstd.decompress),
}
_PROBE_BYTES = 1 << 14
PLAIN_BYTES = 384  # such as a block of actions, rewards and flags, for which a call to zstd is not worth it


def encode(rows: Array, column: Column, *, quick: bool = False) -> bytes:
    """Pack `rows`, a uint8 array of shape (steps, row bytes).

    `quick` is for columns that are rewritten often: it compresses only what shrinks a lot.
    """
    flat, encoding = np.ascontiguousarray(rows).reshape(-1), 0
    is_float32 = len(column.fields) == 1 and column.fields[0].dtype_name == "float32"
    if is_float32 and (halves := high_halves(flat)) is not None:
        flat, encoding = halves, HALVED
    payload: Bytes = flat.data
    if flat.size > PLAIN_BYTES and (not quick or flat.size < 2 * _PROBE_BYTES or _shrinks_a_lot(payload)):
        packed = zstd.compress(payload, 1 if quick else 3)
        # Noise-like floats shrink by a few percent, which is not worth decoding in every batch.
        if len(packed) < 0.88 * flat.size:
            payload, encoding = packed, encoding | ZSTD
    return framed(len(rows), encoding, payload)


def _shrinks_a_lot(data: Bytes) -> bool:
    probe = data[:_PROBE_BYTES]
    return len(zstd.compress(probe, 1)) < len(probe) / 2


def encode_plain(rows: Array) -> bytes:
    return framed(len(rows), 0, np.ascontiguousarray(rows).reshape(-1).data)


def verify(part: Bytes, row_bytes: int, rows: int) -> None:
    """Raise BadPart unless every reader will decode `part` to exactly `rows` rows."""
    if rows_in(part) != rows:
        raise BadPart(f"it states {rows_in(part)} rows in place of {rows}")
    size, _, encoding = HEADER.unpack_from(part)
    payload = memoryview(part)[HEADER.size :]
    if size != len(payload):
        raise BadPart(f"it states {size} bytes and has {len(payload)}")
    if encoding not in ENCODINGS:
        raise BadPart(f"its encoding {encoding} does not apply")
    ENCODINGS[encoding].check(payload, rows * row_bytes, row_bytes)


def decode_into(data: memoryview, runs: Iterable[tuple[Bytes, int, int]], row_bytes: int) -> None:
    """Fill `data`, a flat byte view, with the rows of consecutive runs."""
    out, filled = Output(data), 0
    unpack, header_bytes = HEADER.unpack_from, HEADER.size
    try:
        for parts, skip, take in runs:
            source, end = memoryview(parts), 0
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
                ENCODINGS[encoding].decode(source[at:end], whole, skip, out, low, filled)
                skip = 0
        if filled != len(data):
            raise BadPart("its runs hold another number of rows than was asked for")
        if out.deferred:
            zstd.decompress_deferred(out)
    except KeyError as error:
        raise BadPart(f"its encoding {error} is unknown") from None
    except (struct.error, ValueError, zstandard.ZstdError) as error:
        raise BadPart(f"it is cut short or malformed ({error})") from None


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
    if not ENCODINGS[encoding].fixed_width:
        return encode(decode([Run(part, skip, take)], column.row_bytes), column, quick=True)
    width = size // rows
    return framed(take, encoding, memoryview(part)[HEADER.size + skip * width :][: take * width])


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
            return framed(sum(run.take for run in runs), HALVED, *payloads)
    return encode(decode(runs, column.row_bytes), column, quick=quick)
