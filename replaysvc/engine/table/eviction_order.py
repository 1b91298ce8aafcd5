"""Which steps leave the FIFO next."""

import numpy as np

from replaysvc.core.ranges import slabs
from replaysvc.core.schema import Array
from replaysvc.engine.table.arrivals import Arrivals
from replaysvc.engine.table.stored import Stored
from replaysvc.sampling.index import StepIndex, step_keys

_AHEAD_STEPS = 1 << 16
_STEPS_AT_ONCE = 1 << 18


class EvictionOrder:
    """The oldest steps of the FIFO, by arrival. Only at this frontier are steps listed one by one.

    A listed step may have left the FIFO in another way since. The write lock guards it.
    """

    def __init__(self, index: StepIndex, stored: Stored, arrivals: Arrivals) -> None:
        self._index = index
        self._stored = stored
        self._arrivals = arrivals
        self.reset()

    def reset(self) -> None:
        """Call when a slot is freed, since the steps are listed by slot."""
        self._steps: Array = np.empty(0, np.int64)
        self._step_arrivals: Array = np.empty(0, np.int64)

    def take(self, at_most: int) -> Array:
        """The step keys of some of the oldest steps, which the caller evicts. The FIFO must not be empty."""
        while not len(self._steps):
            self._look_ahead()
        steps, self._steps = self._steps[:at_most], self._steps[at_most:]
        arrivals, self._step_arrivals = self._step_arrivals[:at_most], self._step_arrivals[at_most:]
        self._index.oldest_arrival = max(self._index.oldest_arrival, int(arrivals[-1]) + 1)
        return steps

    def _look_ahead(self) -> None:
        """List the steps of the oldest chunks, as far as no other chunk has an older one."""
        index, chunks, head = self._index, self._stored.chunks, self._stored.head.lists
        slots, at, begins = chunks.where("first_arrival")
        starts, stops = chunks.lists.get("start", at), chunks.lists.get("stop", at)
        # A stream's head counts as one more chunk.
        own = head.occupied()
        head_starts = head.get("start", head.low[own])
        slots, begins = np.append(slots, own), np.append(begins, self._arrivals.at(own, head_starts))
        starts, stops = (
            np.maximum(np.append(starts, head_starts), index.first[slots]),
            np.append(stops, index.next[own]),
        )
        left = starts < stops
        slots, begins, starts, stops = slots[left], begins[left], starts[left], stops[left]

        oldest = max(index.oldest_arrival, int(begins.min()))
        # Far enough to be worth the walk through all chunks, and the reading of those that it meets.
        ahead = max(_AHEAD_STEPS, len(slots))
        ahead = max(ahead, int((stops - starts)[begins < oldest + ahead].sum()) // 4)
        chosen = begins < oldest + ahead
        horizon = int(begins[~chosen].min(initial=1 << 62))
        slots, starts, stops = slots[chosen], starts[chosen], stops[chosen]
        steps, arrivals = [], []
        for slab in slabs(stops - starts, _STEPS_AT_ONCE):
            which, positions, found = self._arrivals.within(slots[slab], starts[slab], stops[slab])
            early = found < horizon
            steps.append(step_keys(slots[slab][which[early]], positions[early]))
            arrivals.append(found[early])
        order = np.concatenate(arrivals).argsort(kind="stable")
        self._steps, self._step_arrivals = np.concatenate(steps)[order], np.concatenate(arrivals)[order]
        if not len(order):
            assert horizon < 1 << 62, "the FIFO counts steps that are not stored"
            index.oldest_arrival = horizon
