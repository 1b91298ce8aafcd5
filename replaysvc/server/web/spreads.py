"""Histograms of priorities and of sampled ages."""

from typing import Any

import numpy as np

from replaysvc.core.page_table import PAGE, PAGE_BITS
from replaysvc.core.schema import Array
from replaysvc.engine.table.state import TableState

_BINS = 32
_PAGES = 1024  # of the index, which is 65,536 steps
_AGES = 1 << 16


def priorities(state: TableState) -> dict[str, Any] | None:
    """Of every step of a small table, and of a random part of a large one. None if they are not used."""
    index = state.contents.index
    if not state.meta.settings.selector.prioritized:
        return None
    with state.locks.reading():
        if (pages := index.pages) is None or pages.priorities is None:
            return None
        # A table that has shrunk uses few of its pages, so choose among the extents that are in use.
        rng, extents = np.random.default_rng(0), pages.extent_order
        own = pages.extent_pages[rng.choice(extents, min(len(extents), 4 * _PAGES), replace=False)]
        own = own[own > 0].astype(np.int64)
        is_whole = len(extents) <= 4 * _PAGES and len(own) <= _PAGES
        own = np.sort(rng.choice(own, min(len(own), _PAGES), replace=False))
        places = (own[:, None] << PAGE_BITS | np.arange(PAGE)).reshape(-1)
        numbers, positions = pages.locate(places)
        is_held = state.contents.count_held(index.slots(numbers), positions, positions + 1) > 0
        held = pages.priorities.take(places[is_held]).astype(np.float64)
    ordinary = held[(held > 0) & (held < np.inf)]
    wide = len(ordinary) > 0 and bool(ordinary.max() > 100 * ordinary.min())
    return _histogram(ordinary, log=wide) | {
        "count": len(held),
        "whole": is_whole,
        "zero": int(np.count_nonzero(held == 0)),
        "infinite": int(np.count_nonzero(held == np.inf)),
    }


def sampled_ages(state: TableState) -> dict[str, Any]:
    """Of the rows of the latest training batches, in steps inserted between a row's last and its draw."""
    batches, rows = [np.empty(0)], 0
    for ages in reversed(state.selection.sampled_ages.copy()):
        batches.append(ages)
        if (rows := rows + len(ages)) >= _AGES:
            break
    return _histogram(np.concatenate(batches), log=False) | {"count": rows}


def _histogram(values: Array, *, log: bool) -> dict[str, Any]:
    """Equal bins from `low` to `high`, which are powers of ten if `log` is set."""
    if not len(values):
        return {"bins": [], "low": 0, "high": 1, "log": False, "median": None}
    scaled = np.log10(values) if log else values
    low, high = float(scaled.min()) if log else 0.0, float(scaled.max()) or float(not log)
    bins = np.histogram(scaled, _BINS, (low, high))[0]
    return {"bins": bins.tolist(), "low": low, "high": high, "log": log, "median": float(np.median(values))}
