"""The windows that end in some pages, for the selectors that weigh each one."""

from typing import NamedTuple

import numpy as np

from replaysvc.core.page_table import PAGE, PAGE_NUMBERS, first_steps
from replaysvc.core.ranges import changes, spread
from replaysvc.core.schema import Array
from replaysvc.sampling.valid import ValidWindows

_WHOLE_PAGE = np.uint64((1 << PAGE) - 1)


class PageWindows(NamedTuple):
    keys: Array  # of the pages, in order
    pages: Array
    valid: Array  # a row for each of them, which is True where a valid window ends

    @classmethod
    def of(cls, valid: ValidWindows, keys: Array, pages: Array) -> "PageWindows":
        numbers, starts = first_steps(keys)
        which, lows, highs = valid.ends(valid.index.slots(numbers), starts, starts + PAGE)
        masks = np.zeros(len(keys), "<u8")
        bits = (
            _WHOLE_PAGE >> (PAGE - highs + lows).astype(np.uint64) << (lows - starts[which]).astype(np.uint64)
        )
        firsts = changes(which).nonzero()[0]
        masks[which[firsts]] = np.bitwise_or.reduceat(bits, firsts)
        rows = np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool).reshape(-1, PAGE)
        return cls(keys, pages, rows)


def with_neighbours(keys: Array, before: int, after: int) -> Array:
    """Sorted page keys, together with their neighbours in the same stream, each once."""
    low = np.maximum(keys - before, keys & ~PAGE_NUMBERS)
    high = keys + (after + 1)
    np.maximum(low[1:], high[:-1], out=low[1:])
    return spread(low, high - low)
