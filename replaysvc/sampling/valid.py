"""Which windows of one shape exist: those whose steps are all held, with no boundary between them."""

from typing import NamedTuple

import numpy as np

from replaysvc.core.schema import Array
from replaysvc.core.shape import Shape
from replaysvc.sampling.index import (
    FIRST,
    IN_FIFO,
    IN_RESERVOIR,
    LAST,
    PAGE,
    PAGE_BITS,
    PAGE_NUMBERS,
    StepIndex,
)
from replaysvc.sampling.tree import CountTree

PAGES_AT_ONCE = 2048  # bounds the memory of a walk through the index


class Change(NamedTuple):
    """Pages whose windows were just worked out anew."""

    pages: Array
    valid: Array  # a row for each of them
    context: Array  # those pages together with the earlier ones that their windows reach into, in order
    wanted: Array  # where `pages` are among `context`


class ValidWindows:
    """`mask` is True at the slot of each valid window's last step, and `counts` sums it."""

    def __init__(self, index: StepIndex, shape: Shape) -> None:
        self.index = index
        self.shape = shape
        self.reach = -(-max(shape.length - 1, shape.frame_stack) // PAGE)  # in pages
        self.mask: Array = np.zeros((1, PAGE), bool)
        self.counts = CountTree(index, lambda pages: self.mask[pages])

    @property
    def count(self) -> int:
        return int(self.counts.total)

    def recompute(self, keys: Array, pages: Array) -> Change:
        context_keys = with_neighbours(keys, self.reach, 0)
        context = self.index.pages(context_keys)
        wanted = context_keys.searchsorted(keys)
        valid = self._find_valid(context_keys, context)[wanted]
        self.mask[pages] = valid
        self.counts.set_pages(pages, valid)
        return Change(pages, valid, context, wanted)

    def _find_valid(self, keys: Array, pages: Array) -> Array:
        shape = self.shape
        flags = self.index.flags[pages].reshape(-1)
        held = flags & (IN_RESERVOIR if shape.splice else IN_FIFO) > 0
        # A cut is a step that no window may enter from the one before.
        cuts, begins = _boundaries(keys, flags, held)
        if shape.within_episode:
            cuts |= begins
        if shape.splice:
            positions = ((keys & PAGE_NUMBERS) << PAGE_BITS)[:, None] + np.arange(PAGE)
            cuts |= positions.reshape(-1) % shape.splice == 0
        places = np.arange(len(flags), dtype=np.int32)
        last_cut = np.maximum.accumulate(places * cuts)
        behind = places - last_cut
        valid: Array = held & (behind >= shape.length - 1)
        if shape.frame_stack > 1:
            # A stack is padded at an episode's start, but never where its frames were evicted.
            valid &= (behind >= shape.frame_stack) | begins[last_cut]
        return valid.reshape(-1, PAGE)

    def all_slots(self) -> Array:
        pages = self.index.all_pages().astype(np.int64)
        rows, offsets = np.nonzero(self.mask[pages])
        slots: Array = pages[rows] << PAGE_BITS | offsets
        return slots


def _boundaries(keys: Array, flags: Array, held: Array) -> tuple[Array, Array]:
    """For the steps of some pages: those that follow no held step, and those that begin an episode."""
    cuts = np.empty(len(flags), bool)
    cuts[0] = True
    np.logical_not(held[:-1], out=cuts[1:])
    cuts[PAGE::PAGE] |= keys[1:] != keys[:-1] + 1
    begins = flags & FIRST > 0
    begins[1:] |= (flags[:-1] & LAST > 0) & ~cuts[1:]
    return cuts, begins


def longest_episode(index: StepIndex) -> int:
    """The most steps of one episode that the FIFO holds. It walks the whole index."""
    pages, longest, carried = index.all_pages(), 0, 0
    for first in range(0, len(pages), PAGES_AT_ONCE):
        some = pages[max(0, first - 1) : first + PAGES_AT_ONCE]  # from one page back, to see across the seam
        flags = index.flags[some].reshape(-1)
        held = flags & IN_FIFO > 0
        cuts = np.logical_or(*_boundaries(index.page_keys[some], flags, held))
        held, cuts = (held[PAGE:], cuts[PAGE:]) if first else (held, cuts)
        places = np.arange(len(held))
        lengths = (places + 1 - np.maximum.accumulate(np.where(cuts, places, -carried))) * held
        longest, carried = max(longest, int(lengths.max())), int(lengths[-1])
    return longest


def with_neighbours(keys: Array, before: int, after: int) -> Array:
    """Sorted page keys, together with their neighbours in the same stream, each once."""
    low = np.maximum(keys - before, keys & ~PAGE_NUMBERS)
    high = keys + (after + 1)
    np.maximum(low[1:], high[:-1], out=low[1:])
    counts = high - low
    ends = counts.cumsum()
    spread: Array = np.repeat(high - ends, counts) + np.arange(ends[-1])
    return spread
