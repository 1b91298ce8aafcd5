"""Decoded rows of one column, for gathering single steps with no Python work per row."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from replaysvc.core.schema import Array

# Takes the index and position of a row. Returns the rows around it in its unit, and where they start.
Loader = Callable[[int, int], tuple[Array, int]]
_UNIT_OVERHEAD = 400  # its entry in the dict and in the arrays
_STREAM_STRIDE = 2654435761  # odd, and spreads the streams evenly over the hints


class RowCache:
    """Holds units of `unit` aligned rows in one array, and replaces them in turn."""

    def __init__(self, row_bytes: int, unit: int, max_bytes: int) -> None:
        self._row_bytes = row_bytes
        self._unit = unit
        self._lock = threading.Lock()
        self.hits = 0
        self.misses = 0
        self.reset(max_bytes)

    def reset(self, max_bytes: int) -> None:
        with self._lock:
            self.max_bytes = max_bytes
            self._slots = max_bytes // (self._unit * self._row_bytes + _UNIT_OVERHEAD)
            # Untouched memory costs nothing. The extra slot is never filled, and answers every miss.
            self._rows = np.empty((self._slots + 1, self._unit, self._row_bytes), np.uint8)
            self._filled = np.zeros((self._slots + 1, self._unit), bool)
            self._slot_of: OrderedDict[tuple[int, int], int] = OrderedDict()
            # Guesses at slots, by a hash of (stream, unit). `_owners` tells which are right, so that
            # only the rest need the dict.
            self._hints = np.zeros(1 << (4 * self._slots).bit_length(), np.int32)
            self._owners = np.full((2, self._slots + 1), -1, np.int64)

    @property
    def size(self) -> int:
        return len(self._slot_of) * self._unit * self._row_bytes

    def gather(self, streams: Array, positions: Array, load: Loader) -> Array:
        units, offsets = np.divmod(positions, self._unit)
        with self._lock:
            slots = self._find(streams, units)
            rows: Array = self._rows[slots, offsets]
            missed = np.flatnonzero(~self._filled[slots, offsets]).tolist()
            self.hits += len(rows) - len(missed)
            self.misses += len(missed)
        keys = {row: (int(streams[row]), int(units[row])) for row in missed}
        loaded, first, loaded_key = rows[:0], 0, None
        for row in sorted(missed, key=keys.__getitem__):
            position = int(positions[row])
            if keys[row] != loaded_key or not 0 <= position - first < len(loaded):
                loaded, first = load(row, position)
                loaded_key = keys[row]
                self._store(keys[row], first % self._unit, loaded)
            rows[row] = loaded[position - first]
        return rows

    def _find(self, streams: Array, units: Array) -> Array:
        places = (streams.astype(np.int64) * _STREAM_STRIDE + units) & len(self._hints) - 1
        slots: Array = self._hints[places]
        wrong = np.flatnonzero((self._owners[0, slots] != streams) | (self._owners[1, slots] != units))
        if len(wrong):
            keys = zip(streams[wrong].tolist(), units[wrong].tolist(), strict=True)
            self._hints[places[wrong]] = slots[wrong] = [self._slot_of.get(key, self._slots) for key in keys]
        return slots

    def _store(self, key: tuple[int, int], offset: int, rows: Array) -> None:
        with self._lock:
            if not self._slots:
                return
            slot = self._slot_of.get(key)
            if slot is None:
                if len(self._slot_of) < self._slots:
                    slot = len(self._slot_of)
                else:
                    slot = self._slot_of.popitem(last=False)[1]
                self._slot_of[key] = slot
                self._owners[:, slot] = key
                self._filled[slot] = False
            self._rows[slot, offset : offset + len(rows)] = rows
            self._filled[slot, offset : offset + len(rows)] = True
