"""A value for every step, for the selectors that weigh them. A uniform table has none of this.

The table's lock guards it all.
"""

from typing import Any

import numpy as np

from replaysvc.core.page_table import PAGE, PAGE_BITS, PageTable, enlarge, page_keys
from replaysvc.core.ranges import changes, groups, joined
from replaysvc.core.schema import Array

_WHOLE_PAGE = np.iinfo(np.uint64).max


class Backlog:
    """The keys of the pages that have changed since one reader last looked."""

    def __init__(self) -> None:
        self.keys: list[Array] = []
        self.size = 0


class Pages(PageTable):
    def __init__(self) -> None:
        super().__init__()
        self.priorities: Array | None = None
        self.arrivals: Array | None = None  # -1 where there is no step
        self._unsaved: Array = np.zeros(1, np.uint64)  # a bit for each priority that no file holds
        self.unsaved_count = 0  # at least those bits
        self._oldest_file: Array = np.zeros(1, np.int32)  # of the priority files that it needs, or 0
        self.backlogs: list[Backlog] = []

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
        pages = self.insert(new)
        for array in (self._unsaved, self._oldest_file, self.priorities, self.arrivals):
            if array is not None:
                enlarge(array, len(self.keys))
        if self.arrivals is not None:
            self.arrivals[pages] = -1

    def remove(self, keys: Array) -> None:
        """Each key once."""
        self._changed(keys)
        pages = self.delete(keys)
        self._unsaved[pages] = self._oldest_file[pages] = 0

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
