"""A value for every step, for the selectors that weigh them. A uniform table has none of this.

It works like virtual memory. A page is 64 aligned positions of one stream, an extent is a table of 64
aligned pages, and the extents are kept sorted by stream and position. A step's place is its index in the
flattened arrays. Page 0 and extent 0 stand for everything absent. The table's lock guards it all.
"""

from typing import Any

import numpy as np

from replaysvc.core.ranges import changes, groups, joined, spread
from replaysvc.core.schema import Array

PAGE_BITS = 6
PAGE = 1 << PAGE_BITS
PAGE_NUMBERS = (1 << 32) - 1  # the low half of a page's key; its stream's number is the high half
_WHOLE_PAGE = np.iinfo(np.uint64).max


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


class Backlog:
    """The keys of the pages that have changed since one reader last looked."""

    def __init__(self) -> None:
        self.keys: list[Array] = []
        self.size = 0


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


class Pages:
    def __init__(self) -> None:
        self.keys: Array = np.zeros(1, np.int64)
        self.priorities: Array | None = None
        self.arrivals: Array | None = None  # -1 where there is no step
        self._unsaved: Array = np.zeros(1, np.uint64)  # a bit for each priority that no file holds
        self.unsaved_count = 0  # at least those bits
        self._oldest_file: Array = np.zeros(1, np.int32)  # of the priority files that it needs, or 0
        self.extent_pages: Array = np.zeros((1, PAGE), np.int32)
        # Sorted, with a last entry that ends every search.
        self._extent_keys: Array = np.array([np.iinfo(np.int64).max])
        self.extent_order: Array = np.zeros(1, np.intp)
        self._pages, self._extents = _Pool(), _Pool()
        self.backlogs: list[Backlog] = []

    @property
    def count(self) -> int:
        return self._pages.used - 1 - len(self._pages.free)

    # Looking up

    def extents(self, keys: Array) -> Array:
        keys = keys >> PAGE_BITS
        at = self._extent_keys.searchsorted(keys)
        found: Array = self.extent_order[at] * (self._extent_keys[at] == keys)
        return found

    def pages(self, keys: Array) -> Array:
        pages: Array = self.extent_pages[self.extents(keys), keys & PAGE - 1]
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

    # Changing

    def note_change(self, numbers: Array, starts: Array, stops: Array) -> None:
        if self.backlogs:
            self._changed(page_keys(numbers, starts, stops))

    def _changed(self, keys: Array) -> None:
        for backlog in self.backlogs:
            backlog.keys.append(keys)
            backlog.size += len(keys) + 16

    def add(self, numbers: Array, starts: Array, stops: Array) -> None:
        """Make pages for these ranges of steps."""
        keys = page_keys(numbers, starts, stops)
        self._changed(keys)
        if not len(new := np.unique(keys[self.pages(keys) == 0])):
            return
        if len(extent_keys := np.unique(new[self.extents(new) == 0] >> PAGE_BITS)):
            extents, at = self._extents.take(len(extent_keys)), self._extent_keys.searchsorted(extent_keys)
            self._extent_keys = np.insert(self._extent_keys, at, extent_keys)
            self.extent_order = np.insert(self.extent_order, at, extents)
            enlarge(self.extent_pages, self._extents.used)
        pages = self._pages.take(len(new))
        if (used := self._pages.used) > len(self.keys):
            for array in (self.keys, self._unsaved, self._oldest_file, self.priorities, self.arrivals):
                if array is not None:
                    enlarge(array, used + used // 128 + 16)
        self.keys[pages] = new
        self.extent_pages[self.extents(new), new & PAGE - 1] = pages
        if self.arrivals is not None:
            self.arrivals[pages] = -1

    def remove(self, keys: Array) -> None:
        """Each key once."""
        self._changed(keys)
        extents, pages = self.extents(keys), self.pages(keys)
        self.extent_pages[extents, keys & PAGE - 1] = 0
        self._unsaved[pages] = self._oldest_file[pages] = 0
        self._pages.free += pages[pages > 0].tolist()
        extents = np.unique(extents[extents > 0])
        if len(empty := extents[~self.extent_pages[extents].any(axis=1)]):
            self._extents.free += empty.tolist()
            kept = ~np.isin(self.extent_order, empty)
            self._extent_keys, self.extent_order = self._extent_keys[kept], self.extent_order[kept]

    # Priorities

    def keep_priorities(self, of_present_steps: float) -> None:
        self.priorities = np.full((len(self.keys), PAGE), of_present_steps, np.float32)
        self.mark_unsaved(self.in_order())

    def set_priorities(self, places: Array, values: Any) -> None:
        """Steps that are absent land in page 0, where no window is ever valid."""
        assert self.priorities is not None
        # NumPy does not promise which of two writes to one place wins, so keep only the last.
        order = places.argsort(kind="stable")
        firsts, sizes = groups(changes(places[order]))
        order = order[firsts + sizes - 1]
        values, places = np.broadcast_to(values, places.shape)[order], places[order]
        self.priorities.put(places, values)
        if len(places):
            firsts = changes(places >> PAGE_BITS).nonzero()[0]
            pages, bits = places[firsts] >> PAGE_BITS, np.uint64(1) << (places & PAGE - 1).astype(np.uint64)
            self._unsaved[pages] |= np.bitwise_or.reduceat(bits, firsts)
            self.unsaved_count = min(self.unsaved_count + len(places), self.count * PAGE)
            self._changed(self.keys[pages])

    def mark_unsaved(self, pages: Array) -> None:
        self._unsaved[pages] = _WHOLE_PAGE
        self.unsaved_count = min(self.unsaved_count + len(pages) * PAGE, self.count * PAGE)

    def unsaved_pages(self) -> Array:
        return self._unsaved[1:].nonzero()[0] + 1

    def unsaved_in(self, pages: Array) -> tuple[Array, Array, Array, Array]:
        """Ranges, as streams, starts and stops; and then their priorities."""
        assert self.priorities is not None
        bits = np.unpackbits(self._unsaved[pages].astype("<u8").view(np.uint8), bitorder="little")
        found = bits.view(bool).nonzero()[0]
        places = pages[found >> PAGE_BITS] << PAGE_BITS | found & PAGE - 1
        numbers, positions = self.locate(places)
        return *joined(numbers, positions, positions + 1), self.priorities.take(places)

    def mark_saved(self, file: int) -> Array:
        """Note that a file holds all that was unsaved, or with 0 that none needs to. Return those pages."""
        pages = self.unsaved_pages()
        restated = (self._unsaved[pages] == _WHOLE_PAGE) | (self._oldest_file[pages] == 0)
        self._oldest_file[pages[restated]] = file
        self._unsaved[pages], self.unsaved_count = 0, 0
        return pages

    def needing(self, file: int) -> Array:
        """The pages for which this is the oldest file that holds some priority still in force."""
        return np.flatnonzero(self._oldest_file == file)
