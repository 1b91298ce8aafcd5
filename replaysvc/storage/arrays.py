"""The body of most records: a JSON object and some arrays, in one zstd frame."""

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from replaysvc.codec import Bytes, zstd
from replaysvc.core.schema import Array

# What parsing a record can raise if its checksums hold, but no store wrote it.
MALFORMED = (
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    OverflowError,
    struct.error,
    zstandard.ZstdError,
)

_MAX_BYTES = 1 << 34
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def pack(facts: Any, arrays: Sequence[Array] = ()) -> bytes:
    sections = [_to_json(facts).encode(), *(array.tobytes() for array in arrays)]
    return zstd.compress(b"".join((struct.pack(f"<{len(sections)}Q", *map(len, sections)), *sections)), 1)


def unpack(packed: Bytes, dtypes: Sequence[Any] = ()) -> tuple[Any, list[Array]]:
    if not 0 < (size := zstandard.frame_content_size(packed)) <= min(_MAX_BYTES, len(packed) << 16):
        raise ValueError("it states a bad size")
    data = memoryview(zstd.decompress(packed, size))
    sections, at = [], 8 * (1 + len(dtypes))
    for length in struct.unpack_from(f"<{1 + len(dtypes)}Q", data):
        sections.append(data[at : at + length])
        at += length
    if at != size:
        raise ValueError("its sections do not fill it")
    return json.loads(bytes(sections[0])), list(map(np.frombuffer, sections[1:], dtypes))


def require(condition: Any, what: str) -> None:
    if not (condition.all() if isinstance(condition, np.ndarray) else condition):
        raise ValueError(f"{what} is out of range")
