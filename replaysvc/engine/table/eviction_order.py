"""Which steps leave the FIFO next."""

from operator import itemgetter

import numpy as np

from replaysvc.core.ranges import slabs
from replaysvc.core.schema import Array
from replaysvc.engine.table.arrivals import Arrivals
from replaysvc.engine.table.stored import Stored
from replaysvc.sampling.index import StepIndex, split_keys, step_keys
from replaysvc.storage.chunk import estimate_arrivals

_AHEAD_STEPS = 1 << 16
_STEPS_AT_ONCE = 1 << 18
_FIRST_ARRIVAL = itemgetter(slice(8))


class EvictionOrder:
    """The oldest steps of the FIFO, by arrival. Only at this frontier are steps listed one by one.

    A listed step may have left the FIFO in another way since. The write lock guards it.
    """

    def __init__(self, index: StepIndex, stored: Stored, arrivals: Arrivals) -> None:
        self._index = index
        self._stored = stored
        self._arrivals = arrivals
        self._steps: Array = np.empty(0, np.int64)
        self._step_arrivals: Array = np.empty(0, np.int64)

    def forget(self, slots: Array) -> None:
        """Call when slots are freed, since the steps are listed by slot."""
        kept = ~np.isin(split_keys(self._steps)[0], slots)
        self._steps, self._step_arrivals = self._steps[kept], self._step_arrivals[kept]

    def take(self, at_most: int) -> Array:
        """The step keys of some of the oldest steps, which the caller evicts. The FIFO must not be empty."""
        while not len(self._steps):
            self._look_ahead()
        steps, self._steps = self._steps[:at_most], self._steps[at_most:]
        arrivals, self._step_arrivals = self._step_arrivals[:at_most], self._step_arrivals[at_most:]
        self._index.oldest_arrival = max(self._index.oldest_arrival, int(arrivals[-1]) + 1)
        return steps

    def peek(self, count: int, held: int) -> tuple[Array, Array]:
        """The slots and positions of about so many of the oldest steps. The FIFO has `held`."""
        if len(self._steps) < min(count, held):
            self._steps, self._step_arrivals = self._steps[:0], self._step_arrivals[:0]
            self._look_ahead(2 * count)
        slots, positions = split_keys(self._steps[:count])
        still_held = self._index.fifo_spans(slots, positions, positions + 1).which
        return slots.take(still_held), positions.take(still_held)

    def _look_ahead(self, at_least: int = 0) -> None:
        """List every step that arrived before some horizon."""
        slots, starts, stops, horizon = self._candidates(at_least)
        steps, arrivals = [self._steps], [self._step_arrivals]
        for slab in slabs(stops - starts, _STEPS_AT_ONCE):
            which, positions, found = self._arrivals.within(slots[slab], starts[slab], stops[slab])
            early = found < horizon
            steps.append(step_keys(slots[slab][which[early]], positions[early]))
            arrivals.append(found[early])
        order = np.concatenate(arrivals).argsort(kind="stable")
        self._steps, self._step_arrivals = np.concatenate(steps)[order], np.concatenate(arrivals)[order]
        if not len(order):
            assert horizon <= self._index.next_arrival, "the FIFO counts steps that are not stored"
            self._index.oldest_arrival = horizon

    def _candidates(self, at_least: int) -> tuple[Array, Array, Array, int]:
        """A horizon, and ranges of the FIFO that hold every step from before it."""
        index, chunks, head = self._index, self._stored.chunks, self._stored.head.lists
        slots, at, begins = chunks.where("first_arrival")
        live = chunks.lists.get("stop", at) > index.first[slots]
        slots, at, begins = slots[live], at[live], begins[live]
        own, blocks = head.rows_of(head.occupied())
        live = head.get("stop", blocks) > index.first[own]
        own, blocks = own[live], blocks[live]
        block_begins = np.frombuffer(
            b"".join(map(_FIRST_ARRIVAL, head.get("arrivals", blocks).tolist())), np.int64
        )

        oldest = max(index.oldest_arrival, int(np.append(begins, block_begins).min()))
        # Far enough to be worth this walk through all chunks, and the reading of the uneven ones.
        ahead = max(_AHEAD_STEPS, at_least, 2 * (len(at) + len(blocks)))
        rows = chunks.rows(at[begins < oldest + ahead])
        horizon = oldest + max(ahead, int(rows["steps"][~rows["even"]].sum(dtype=np.int64)) // 4)

        slots, rows = slots[begins < horizon], chunks.rows(at[begins < horizon])
        spacing = np.maximum(estimate_arrivals(rows, rows["start"] + 1) - rows["first_arrival"], 1)
        before = np.where(rows["even"], (horizon - rows["first_arrival"]) // spacing + 1, rows["steps"])
        own, blocks = own[block_begins < horizon], blocks[block_begins < horizon]
        slots, starts = np.append(slots, own), np.append(rows["start"], head.get("start", blocks))
        stops = np.append(rows["start"] + np.minimum(before, rows["steps"]), head.get("stop", blocks))
        starts = np.maximum(starts, index.first[slots])
        return slots, starts, np.maximum(starts, stops), horizon
