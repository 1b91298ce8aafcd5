"""A window's chance falls with its age.

Every weight changes with every insert, so none is stored. Windows are filed in buckets by
the arrival of their last step. A young bucket is summed directly. An old one is summed from
its moments, by a Taylor series about its middle, to a relative error below 1e-6.
"""

import math

import numpy as np

from replaysvc.core.page_table import PAGE, PAGE_BITS
from replaysvc.core.policies import Recency
from replaysvc.core.schema import Array
from replaysvc.sampling.page_windows import PageWindows
from replaysvc.sampling.selectors.uniform import PagedSelector
from replaysvc.sampling.tree import pick
from replaysvc.sampling.valid import ValidWindows

_BUCKET = 1024
_ORDERS = 6
_OFFSETS = np.arange(_BUCKET)
_MIDDLE = (_BUCKET - 1) / 2
_POWERS = (_OFFSETS - _MIDDLE)[:, None] ** np.arange(_ORDERS)
_ROWS_AT_ONCE = 1024


class RecencySelector(PagedSelector):
    """Ages on different shards cannot be compared, so its mass there is its count of windows."""

    def __init__(self, options: Recency, valid: ValidWindows) -> None:
        super().__init__(options, valid)
        index = valid.index
        self._exponent = exponent = options.exponent
        self._series = np.cumprod([1.0, *((exponent + k) / (k + 1) for k in range(_ORDERS - 1))])
        self._young = math.ceil(max(8, 4 * exponent))
        self._base = index.oldest_arrival // _BUCKET  # the bucket in row 0
        self._cleared = index.oldest_arrival
        self._places: Array = np.zeros((0, _BUCKET), np.uint32)  # 0 where no window ends
        self._moments: Array = np.zeros((_ORDERS, 0))
        self._stale: set[int] = set()
        self._running: Array = np.zeros(1)
        self._total = 0.0

    def _make_room(self) -> int:
        """Slide the arrays to cover the arrivals in the FIFO, and return the rows in use."""
        end = self._index.next_arrival // _BUCKET + 1
        if end - self._base > len(self._places):
            base = self._index.oldest_arrival // _BUCKET
            rows = (end - base) * 9 // 8 + 4
            kept, kept_moments = self._places[base - self._base :], self._moments[:, base - self._base :]
            self._places, self._moments = np.zeros((rows, _BUCKET), np.uint32), np.zeros((_ORDERS, rows))
            self._places[: len(kept)], self._moments[:, : len(kept)] = kept, kept_moments
            self._base = base
        return end - self._base

    def update(self, change: PageWindows) -> None:
        pages, valid = change.pages, change.valid
        self._make_room()
        assert self._pages.arrivals is not None
        arrivals = self._pages.arrivals[pages]
        live = arrivals >= self._index.oldest_arrival
        arrivals = arrivals[live]
        places = (pages.astype(np.int64)[:, None] << PAGE_BITS) + np.arange(PAGE)
        self._places.put(arrivals - self._base * _BUCKET, (places * valid)[live])
        self._stale.update(np.unique(arrivals // _BUCKET).tolist())

    def resum(self, extents: Array) -> None:
        used = self._make_room()
        origin, oldest = self._base * _BUCKET, self._index.oldest_arrival
        if oldest > self._cleared:
            cleared = max(self._cleared, origin)
            self._places.reshape(-1)[cleared - origin : oldest - origin] = 0
            self._stale.update(range(cleared // _BUCKET, oldest // _BUCKET + 1))
            self._cleared = oldest
        stale = np.array([bucket - self._base for bucket in self._stale if bucket >= self._base], np.intp)
        self._stale.clear()
        for first in range(0, len(stale), _ROWS_AT_ONCE):
            rows = stale[first : first + _ROWS_AT_ONCE]
            self._moments[:, rows] = np.einsum("bi,ik->kb", self._places[rows] > 0, _POWERS)

        old = max(0, used - 1 - self._young)
        inverse = 1 / (self._index.next_arrival - origin - _MIDDLE - _BUCKET * np.arange(old))
        sums = np.zeros(old)
        for order in reversed(range(_ORDERS)):
            sums = sums * inverse + self._series[order] * self._moments[order, :old]
        young = self._weights(np.arange(old, used)).sum(axis=1)
        self._running = np.concatenate(([0.0], sums * inverse**self._exponent, young)).cumsum()
        self._total = float(self._running[-1])

    def _weights(self, rows: Array) -> Array:
        ages = (self._index.next_arrival - (self._base + rows) * _BUCKET).astype(np.float64)[
            :, None
        ] - _OFFSETS
        weights: Array = np.maximum(ages, 1) ** -self._exponent * (self._places[rows] > 0)
        return weights

    def _draw(self, uniforms: Array) -> Array:
        if not self._total:
            return super()._draw(uniforms)
        targets = np.minimum(uniforms * self._total, np.nextafter(self._total, 0))
        rows = self._running.searchsorted(targets, side="right") - 1
        targets -= self._running[rows]
        places = np.empty(len(rows), np.int64)
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            places[some] = self._places[rows[some], pick(self._weights(rows[some]), targets[some])]
        return self._ends_at(places)

    def _chance(self, ends: Array) -> Array:
        if not self._total:
            return super()._chance(ends)
        assert self._pages.arrivals is not None
        ages = (self._index.next_arrival - self._pages.arrivals.take(self._places_of(ends))).astype(
            np.float64
        )
        chances: Array = ages**-self._exponent / self._total
        return chances
