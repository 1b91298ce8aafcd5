"""A few bytes for every step that a table holds, in flat arrays with no object per step.

It works like virtual memory. A page is 64 aligned positions of one stream, an extent is a
table of 64 aligned pages, and the extents are kept sorted by stream and position. So lookups
are vectorised, a short stream costs one page, and walking the index gives an order that
depends on the contents alone, which is what makes a seed repeatable.

Page 0 and extent 0 stand for everything absent, and stay empty. The table's lock guards it all.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaysvc.core.schema import Array

PAGE_BITS = 6
PAGE = 1 << PAGE_BITS
PAGE_NUMBERS = (1 << 32) - 1  # the low half of a page's key; its stream is the high half

# A step's flags. The first two are stored with it, and the others say who keeps it.
FIRST, LAST = 1, 2
IN_FIFO, IN_RESERVOIR, AWAITING_OFFER = 4, 8, 16
HELD = IN_FIFO | IN_RESERVOIR | AWAITING_OFFER


def grown(array: Array, rows: int) -> Array:
    """`array`, or a longer copy padded with zeros."""
    if len(array) >= rows:
        return array
    longer = np.zeros((rows, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class StepIndex:
    def __init__(self) -> None:
        self.flags: Array = np.zeros((1, PAGE), np.uint8)
        self.arrivals: Array = np.zeros((1, PAGE), np.int64)  # how many steps the table took in before
        self.priorities: Array | None = None
        self.page_keys: Array = np.zeros(1, np.int64)
        self.extent_pages: Array = np.zeros((1, PAGE), np.int32)
        # Sorted, with a last entry that ends every search.
        self._extent_keys: Array = np.array([np.iinfo(np.int64).max])
        self.extent_order: Array = np.zeros(1, np.intp)
        self._extent_of: dict[int, int] = {}
        self._free_pages: list[int] = []
        self._free_extents: list[int] = []
        self._pages_used = 1
        self._extents_used = 1
        self.next_arrival = 0
        self.oldest_arrival = 0  # no step in the FIFO arrived before it
        self.watchers: list[set[int]] = []  # each collects the keys of the pages that change

    def reserve(self, pages: int) -> None:
        self.flags, self.arrivals = grown(self.flags, pages), grown(self.arrivals, pages)
        self.page_keys = grown(self.page_keys, pages)
        if self.priorities is not None:
            self.priorities = grown(self.priorities, pages)

    def keep_priorities(self, of_present_steps: float) -> Array:
        if self.priorities is None:
            self.priorities = np.zeros(self.flags.shape, np.float32)
            self.priorities[: self._pages_used] = of_present_steps
        return self.priorities

    # One stream at a time

    def _page(self, key: int) -> int:
        page: int = self.extent_pages.item(self._extent_of.get(key >> PAGE_BITS, 0), key & PAGE - 1)
        return page

    def slot(self, stream: int, position: int) -> int:
        """Where a step is in the flattened arrays. Slots below PAGE mean that it is absent."""
        return self._page(stream << 32 | position >> PAGE_BITS) << PAGE_BITS | position & PAGE - 1

    def arrival(self, stream: int, position: int) -> int:
        arrival: int = self.arrivals.item(self.slot(stream, position))
        return arrival

    def _spans(self, stream: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """(page key, first offset, last offset + 1) for each page of a range."""
        while start < stop:
            low = start & PAGE - 1
            high = min(PAGE, low + stop - start)
            yield stream << 32 | start >> PAGE_BITS, low, high
            start += high - low

    def put(self, stream: int, start: int, arrivals: Array, flags: Array, priority: float) -> None:
        if len(flags) > PAGE and not (start | len(flags)) % PAGE:  # whole pages, as at recovery
            first = stream << 32 | start >> PAGE_BITS
            keys = range(first, first + len(flags) // PAGE)
            pages = np.array([self._page(key) or self._add_page(key) for key in keys])
            self.flags[pages], self.arrivals[pages] = flags.reshape(-1, PAGE), arrivals.reshape(-1, PAGE)
            if self.priorities is not None:
                self.priorities[pages] = priority
            for watcher in self.watchers:
                watcher.update(keys)
            return
        done = 0
        for key, low, high in self._spans(stream, start, start + len(flags)):
            page = self._page(key) or self._add_page(key)
            self.flags[page, low:high] = flags[done : done + high - low]
            self.arrivals[page, low:high] = arrivals[done : done + high - low]
            if self.priorities is not None:
                self.priorities[page, low:high] = priority
            done += high - low
            self._changed(key)

    def change(self, stream: int, start: int, stop: int, *, add: int = 0, remove: int = 0) -> None:
        """Change who keeps the steps of a range. A step that nobody keeps is gone for good."""
        for key, low, high in self._spans(stream, start, stop):
            if page := self._page(key):
                flags = self.flags[page, low:high]
                if add:
                    flags[flags >= IN_FIFO] |= add
                flags &= 0xFF ^ remove
                self._changed(key)
                if max(self.flags[page].tobytes()) < IN_FIFO:
                    self._remove_page(key, page)

    def count_held(self, stream: int, start: int, stop: int) -> int:
        spans = self._spans(stream, start, stop)
        return sum(int(np.count_nonzero(self.flags[self._page(k), lo:hi] & HELD)) for k, lo, hi in spans)

    def fill_priorities(self, stream: int, start: int, stop: int, priority: float) -> None:
        assert self.priorities is not None
        for key, low, high in self._spans(stream, start, stop):
            self.priorities[self._page(key), low:high] = priority
            self._changed(key)

    def _changed(self, key: int) -> None:
        for watcher in self.watchers:
            watcher.add(key)

    def _add_page(self, key: int) -> int:
        extent = self._extent_of.get(key >> PAGE_BITS) or self._add_extent(key >> PAGE_BITS)
        if self._free_pages:
            page = self._free_pages.pop()
        else:
            page, self._pages_used = self._pages_used, self._pages_used + 1
            if page == len(self.flags):
                self.reserve(page + page // 4 + 16)
        self.page_keys[page] = key
        self.extent_pages[extent, key & PAGE - 1] = page
        return page

    def _add_extent(self, key: int) -> int:
        if self._free_extents:
            extent = self._free_extents.pop()
        else:
            extent, self._extents_used = self._extents_used, self._extents_used + 1
            if extent == len(self.extent_pages):
                self.extent_pages = grown(self.extent_pages, 2 * extent)
        self._extent_of[key] = extent
        at = self._extent_keys.searchsorted(key)
        self._extent_keys = np.concatenate((self._extent_keys[:at], [key], self._extent_keys[at:]))
        self.extent_order = np.concatenate((self.extent_order[:at], [extent], self.extent_order[at:]))
        return extent

    def _remove_page(self, key: int, page: int) -> None:
        extent = self._extent_of[key >> PAGE_BITS]
        self.flags[page] = 0
        self.extent_pages[extent, key & PAGE - 1] = 0
        self._free_pages.append(page)
        if not self.extent_pages[extent].any():
            del self._extent_of[key >> PAGE_BITS]
            self._free_extents.append(extent)
            at = self._extent_keys.searchsorted(key >> PAGE_BITS)
            self._extent_keys = np.delete(self._extent_keys, at)
            self.extent_order = np.delete(self.extent_order, at)

    # Many steps at once

    def extents(self, page_keys: Array) -> Array:
        keys = page_keys >> PAGE_BITS
        at = self._extent_keys.searchsorted(keys)
        found: Array = self.extent_order[at] * (self._extent_keys[at] == keys)
        return found

    def pages(self, page_keys: Array) -> Array:
        pages: Array = self.extent_pages[self.extents(page_keys), page_keys & PAGE - 1]
        return pages

    def slots(self, streams: Array, positions: Array) -> Array:
        pages = self.pages(streams << 32 | positions >> PAGE_BITS).astype(np.int64)
        slots: Array = pages << PAGE_BITS | positions & PAGE - 1
        return slots

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """The streams and positions of slots."""
        keys = self.page_keys[slots >> PAGE_BITS]
        return keys >> 32, (keys & PAGE_NUMBERS) << PAGE_BITS | slots & PAGE - 1

    def all_pages(self) -> Array:
        """In order of stream and position."""
        pages = self.extent_pages[self.extent_order].reshape(-1)
        return pages[pages > 0]

    def set_priorities(self, slots: Array, values: Any) -> None:
        assert self.priorities is not None
        # NumPy does not promise which of two writes to one place wins, so keep only the last.
        unique, last = np.unique(slots[::-1], return_index=True)
        self.priorities.put(unique, np.broadcast_to(values, slots.shape)[::-1][last])
        keys = set(self.page_keys[unique >> PAGE_BITS].tolist())
        for watcher in self.watchers:
            watcher |= keys
