"""Images in memory, each as a base and the words in which it differs from that.

A block of zstd must be decoded from its start, whereas one of these costs a copy and a few stores. It is
never sent or stored. A stack of frames is cut into its planes, and a plane that recurs is kept once.
"""

import math
from typing import Any

import numpy as np

from replaysvc.codec import many
from replaysvc.codec.checksum import crc32
from replaysvc.core.schema import OWN_COLUMN_BYTES, Array, Column, Field

_MAX_PLANES = 32
_MAX_BASES = 4  # of one block: enough for three colours, or for a change of scene
_OBJECT_BYTES = 56  # what Python and the allocator add to a bytes object


def holds_images(column: Column) -> bool:
    field = column.fields[0]
    return len(column.fields) == 1 and len(field.shape) > 1 and field.nbytes >= OWN_COLUMN_BYTES


class FrameCodec:
    """A packed row is an array of objects, with two bytes for each plane: its base and its changes."""

    def __init__(self, field: Field) -> None:
        stacked = len(field.shape) > 2 and field.shape[0] <= min(_MAX_PLANES, field.nbytes // 256)
        self.planes = field.shape[0] if stacked else 1
        self._row = np.dtype(f"V{field.nbytes}")
        self._plane_bytes = field.nbytes // self.planes
        self._word = np.dtype(f"u{math.gcd(self._plane_bytes, 4)}")
        self._words = self._plane_bytes // self._word.itemsize
        self._change = np.dtype([("at", "u2" if self._words <= 1 << 16 else "u4"), ("word", self._word)])

    def wrap(self, rows: Array) -> Array:
        """uint8 rows in the packed form, with no attempt to make them smaller."""
        packed = np.full((len(rows) * self.planes, 2), b"", object)
        packed[:, 0] = np.fromiter(
            map(bytes, rows.reshape(len(packed), -1).view(np.uint8)), object, len(packed)
        )
        return packed.reshape(len(rows), self.planes, 2)

    def pack(self, rows: Array) -> tuple[Array, int]:
        """Consecutive uint8 rows in the packed form, and the memory that its objects take."""
        planes, which = _distinct(rows.reshape(-1, self._plane_bytes).view(self._word))
        packed, left, size = np.full((len(planes), 2), b"", object), np.arange(len(planes)), 0
        for _ in range(_MAX_BASES):
            if len(left) < 2:
                break
            # Where two of three agree, that is most likely the background.
            first, middle, last = planes[left[[len(left) // 6, len(left) // 2, -1 - len(left) // 6]]]
            base = np.where(first == last, first, middle)
            differs = planes[left] != base
            counts = np.count_nonzero(differs, axis=1)
            close = counts * self._change.itemsize < self._plane_bytes // 2
            if np.count_nonzero(close) < 2:
                break
            own, at = np.divmod(differs[close].reshape(-1).nonzero()[0], self._words)
            changes = np.empty(len(at), self._change)
            changes["at"], changes["word"] = at, planes[left[close][own], at]
            pieces = many.split(changes.tobytes(), counts[close] * self._change.itemsize)
            packed[left[close], 0] = np.array([base.tobytes()], object)
            packed[left[close], 1] = np.array(pieces, object)
            size += self._plane_bytes + changes.nbytes + _OBJECT_BYTES * (len(pieces) + 1)
            left = left[~close]
        packed[left, 0] = np.array([planes[plane].tobytes() for plane in left.tolist()], object)
        size += len(left) * (self._plane_bytes + _OBJECT_BYTES)
        return packed[which].reshape(len(rows), self.planes, 2), size

    def unpack(self, packed: Array) -> Array:
        """Packed rows as opaque items, in new memory."""
        objects = packed.reshape(-1).tolist()
        words = np.frombuffer(bytearray().join(objects[::2]), self._word)
        if len(changes := np.frombuffer(b"".join(pieces := objects[1::2]), self._change)):
            places = np.arange(0, len(words), self._words).repeat(
                many.sizes_of(pieces) // self._change.itemsize
            )
            places += changes["at"]
            words[places] = changes["word"].copy()
        return words.view(self._row)


def _distinct(planes: Array) -> tuple[Array, Array]:
    """The planes without repeats, and where among those each one is."""
    seen: dict[Any, int] = {}
    firsts = np.array([seen.setdefault(crc32(plane), number) for number, plane in enumerate(planes)])
    if len(seen) == len(planes):
        return planes, firsts
    unlike = (planes != planes[firsts]).any(axis=1).nonzero()[0]  # equal checksums prove nothing
    firsts[unlike] = unlike
    kept, which = np.unique(firsts, return_inverse=True)
    return planes[kept], which
