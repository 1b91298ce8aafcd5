"""Gives steps places in flat arrays, as virtual memory does.

A page is 64 aligned positions of one stream, an extent is a table of 64 aligned pages, and the extents are
kept sorted by stream and position. A step's place is its index in the flattened arrays of pages. Page 0 and
extent 0 stand for everything absent.
"""

import numpy as np

from replaysvc.core.ranges import spread
from replaysvc.core.schema import Array

PAGE_BITS = 6
PAGE = 1 << PAGE_BITS
PAGE_NUMBERS = (1 << 32) - 1  # the low half of a page's key; its stream's number is the high half


def enlarge(array: Array, rows: int) -> None:
    """Pad with zeros in place. The system then moves pages, where a copy would stall a large table.

    No view of the array may exist meanwhile.
    """
    if len(array) < rows:
        array.resize((rows, *array.shape[1:]), refcheck=False)


def page_keys(numbers: Array, starts: Array, stops: Array) -> Array:
    """Of the pages that each range meets."""
    firsts = starts >> PAGE_BITS
    return spread(numbers << 32 | firsts, ((stops - 1 >> PAGE_BITS) - firsts + 1) * (starts < stops))


def first_steps(keys: Array) -> tuple[Array, Array]:
    """The stream and the first position of pages."""
    return keys >> 32, (keys & PAGE_NUMBERS) << PAGE_BITS


class _Pool:
    """Hands out row numbers from 1 on, and takes them back."""

    def __init__(self) -> None:
        self.used = 1
        self.free: list[int] = []

    def take(self, count: int) -> Array:
        kept = max(0, len(self.free) - count)
        reused, self.free[kept:] = self.free[kept:], []
        self.used += count - len(reused)
        return np.concatenate(
            (np.array(reused, np.int64), np.arange(self.used - count + len(reused), self.used))
        )


class PageTable:
    """Whoever keeps values in its pages enlarges those arrays to `len(keys)` rows after `insert`."""

    def __init__(self) -> None:
        self.keys: Array = np.zeros(1, np.int64)
        self.extent_pages: Array = np.zeros((1, PAGE), np.int32)
        # Sorted, with a last entry that ends every search.
        self._extent_keys: Array = np.array([np.iinfo(np.int64).max])
        self.extent_order: Array = np.zeros(1, np.intp)
        self._pages, self._extents = _Pool(), _Pool()

    @property
    def count(self) -> int:
        return self._pages.used - 1 - len(self._pages.free)

    def extents(self, keys: Array) -> Array:
        keys = keys >> PAGE_BITS
        at = self._extent_keys.searchsorted(keys)
        found: Array = self.extent_order.take(at) * (self._extent_keys.take(at) == keys)
        return found

    def pages(self, keys: Array) -> Array:
        pages: Array = self.extent_pages.take(self.extents(keys) << PAGE_BITS | keys & PAGE - 1)
        return pages

    def places(self, numbers: Array, positions: Array) -> Array:
        pages = self.pages(numbers << 32 | positions >> PAGE_BITS).astype(np.int64)
        places: Array = pages << PAGE_BITS | positions & PAGE - 1
        return places

    def locate(self, places: Array) -> tuple[Array, Array]:
        """The streams and positions of places."""
        numbers, starts = first_steps(self.keys[places >> PAGE_BITS])
        return numbers, starts | places & PAGE - 1

    def in_order(self) -> Array:
        """Every page, by stream and position."""
        pages = self.extent_pages[self.extent_order].reshape(-1)
        return pages[pages > 0]

    def insert(self, keys: Array) -> Array:
        """Make pages for keys that are distinct and have none, and return them."""
        if len(extent_keys := np.unique(keys[self.extents(keys) == 0] >> PAGE_BITS)):
            extents, at = self._extents.take(len(extent_keys)), self._extent_keys.searchsorted(extent_keys)
            self._extent_keys = np.insert(self._extent_keys, at, extent_keys)
            self.extent_order = np.insert(self.extent_order, at, extents)
            enlarge(self.extent_pages, self._extents.used)
        pages = self._pages.take(len(keys))
        if (used := self._pages.used) > len(self.keys):
            enlarge(self.keys, used + used // 128 + 16)
        self.keys[pages] = keys
        self.extent_pages[self.extents(keys), keys & PAGE - 1] = pages
        return pages

    def delete(self, keys: Array) -> Array:
        """Each key once. Return the pages that they had."""
        extents, pages = self.extents(keys), self.pages(keys)
        self.extent_pages[extents, keys & PAGE - 1] = 0
        self._pages.free += pages[pages > 0].tolist()
        extents = np.unique(extents[extents > 0])
        if len(empty := extents[~self.extent_pages[extents].any(axis=1)]):
            self._extents.free += empty.tolist()
            kept = ~np.isin(self.extent_order, empty)
            self._extent_keys, self.extent_order = self._extent_keys[kept], self.extent_order[kept]
        return pages
