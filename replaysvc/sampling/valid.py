"""Which windows of one shape exist: those whose steps are all held, with no boundary between them."""

import numpy as np

from replaysvc.core.ranges import WORTH_SORTING, changes, groups, grown, rising_order, spread, unsorted
from replaysvc.core.schema import Array
from replaysvc.core.shape import Shape
from replaysvc.sampling.index import Spans, StepIndex, step_keys
from replaysvc.sampling.lists import KEY_MASK, Lists


class ValidWindows:
    """A window is named by its last step, its end. Each stream's valid ends are kept as ranges.

    A range's `rank` counts the stream's valid ends up to its stop, so a draw is two searches: for the
    stream, and for the range. Eviction only raises a stream's floor, below which no end counts.
    """

    def __init__(self, index: StepIndex, shape: Shape) -> None:
        self.index = index
        self.shape = shape
        self.reach = max(shape.length - 1, shape.frame_stack)  # how far a window looks back from its end
        self.count = 0
        self._ends = Lists(("start", "stop", "rank"))
        self._seen = 0  # by the index's clock
        # By slot: the position up to which its ranges are known, its floor, its last rank and its count.
        self._per_slot: Array = np.zeros((1, 4), np.int64)
        self._running: Array = np.zeros(0, np.int64)  # of the counts, in the index's order

    @property
    def nbytes(self) -> int:
        return self._ends.nbytes + self._per_slot.nbytes + self._running.nbytes

    def refresh(self) -> None:
        index, splice = self.index, self.shape.splice
        if self._seen == index.clock:
            return
        self._ends.reserve(len(index.first))
        self._per_slot = grown(self._per_slot, len(index.first))
        slots = ((index.splices_changed_at if splice else index.changed_at) > self._seen).nonzero()[0]
        if len(reset := slots if splice else slots[index.reset_at[slots] > self._seen]):
            self._ends.clear(reset)
            self._per_slot[reset] = 0
        if len(slots):
            self._extend(slots)
            self._recount(slots)
        self._running = self._per_slot[:, 3][index.order].cumsum()
        self.count = int(self._running[-1]) if index.count else 0
        self._seen = index.clock

    def _extend(self, slots: Array) -> None:
        ends, (known, _, ranks, _) = self._ends, self._per_slot.T
        # A range that reached its stream's end may have grown, so it is worked out anew.
        last = ends.high[slots] - 1
        growing = (last >= ends.low[slots]) & (ends.get("stop", last) == known[slots])
        own, starts = slots[growing], ends.get("start", last[growing])
        ranks[own] -= known[own] - starts
        known[own] = starts
        ends.drop_last(own)

        owners, starts, stops = self._valid_from(slots, known[slots])
        known[slots] = self.index.next[slots]
        firsts, counts = groups(changes(owners))
        sizes = stops - starts
        running = sizes.cumsum()
        running += (ranks[owners[firsts]] - running[firsts] + sizes[firsts]).repeat(counts)
        ends.append(owners, start=starts, stop=stops, rank=running)
        ranks[owners[firsts]] = running[firsts + counts - 1]

    def _valid_from(self, slots: Array, positions: Array) -> tuple[Array, Array, Array]:
        """The ranges of valid ends from these positions on, each with its slot."""
        index, shape = self.index, self.shape
        if shape.splice:
            which, _, starts, stops = index.splices.overlapping(slots, positions, index.next[slots])
        else:
            which, starts, stops = index.fifo_spans(slots, positions - self.reach)
        if shape.within_episode:
            pieces, starts, stops = index.episodes(slots[which], starts, stops)
            which = which[pieces]
        behind: Array | int = self.reach
        if shape.frame_stack > 1:
            # A stack is padded at an episode's start, but never where its frames were evicted.
            behind = np.where(index.episode_around(slots[which], starts)[0] == starts, 1, self.reach)
        starts = np.maximum(starts + behind, positions[which])
        some = starts < stops
        return slots[which[some]], starts[some], stops[some]

    def _recount(self, slots: Array) -> None:
        index, ends, (_, floors, ranks, counts) = self.index, self._ends, self._per_slot.T
        if not self.shape.splice:
            floors[slots] = self._floors(slots, index.first[slots])
        at = ends.find("stop", slots, floors[slots], "right")
        ends.drop_before(slots, at)
        in_first = ends.get("stop", at) - np.maximum(ends.get("start", at), floors[slots])
        counts[slots] = (ranks[slots] - ends.get("rank", at) + in_first) * (at < ends.high[slots])

    def _floors(self, slots: Array, firsts: Array) -> Array:
        """The least end that can be valid, where the FIFO begins at `firsts`."""
        floors: Array = firsts + self.reach
        if self.shape.frame_stack > 1:
            floors = np.minimum(floors, self.index.episode_around(slots, firsts - 1)[1] + 1)
        return floors

    def lost_with(self, slots: Array, positions: Array) -> tuple[Array, Array]:
        """The windows that go as these steps are evicted in turn: each one's step, and its end's key."""
        which, starts, stops = self.ends(
            slots, self._floors(slots, positions), self._floors(slots, positions + 1)
        )
        which = which.repeat(stops - starts)
        return which, step_keys(slots.take(which), spread(starts, stops - starts))

    def at(self, ranks: Array) -> Array:
        """The step keys of the ends with these ranks, which count from 0 by stream and position."""
        if len(ranks) < WORTH_SORTING:
            return self._at(ranks)
        return unsorted(self._at(ranks.take(order := rising_order(ranks))), order)

    def _at(self, ranks: Array) -> Array:
        which = self._running.searchsorted(ranks, "right")
        slots = self.index.order.take(which)
        ranks = self._per_slot[:, 2][slots] - self._running.take(which) + ranks
        at = self._ends.find("rank", slots, ranks, "right")
        return step_keys(slots, self._ends.get("stop", at) - self._ends.get("rank", at) + ranks)

    def ends(self, slots: Array, starts: Array, stops: Array) -> Spans:
        """The valid ends within some ranges."""
        found = self._ends.overlapping(slots, np.maximum(starts, self._per_slot[:, 1][slots]), stops)
        return Spans(found.which, found.starts, found.stops)

    def walk(self, slots: Array, starts: Array, stride: int, depth: int) -> tuple[Array, Array]:
        """Up to `depth` valid ends from each start on, `stride` or more apart: their start's index, and them.

        `stride` is at most a window's length, so each range of ends is entered at its first.
        """
        ends, starts = self._ends, np.maximum(starts, self._per_slot[:, 1][slots])
        last = ends.find("stop", slots, starts, "right") + depth
        stops = np.where(
            last < ends.high[slots], ends.get("start", np.minimum(last, ends.high[slots])), KEY_MASK
        )
        which, lows, highs = self.ends(slots, starts, stops)
        counts = np.minimum((highs - lows + stride - 1) // stride, depth)
        before = counts.cumsum() - counts
        firsts, sizes = groups(changes(which))
        counts = np.clip(depth - before + before[firsts].repeat(sizes), 0, counts)
        return which.repeat(counts), lows.repeat(counts) + stride * spread(np.zeros_like(counts), counts)

    def next_starts(self, slots: Array, starts: Array) -> Array:
        """From each of these on, the first start whose window is valid, or else is unfinished."""
        behind = self.shape.length - 1
        found: Array = np.maximum(starts, self.index.next[slots] - behind)
        which, ends = self.walk(slots, starts + behind, 1, 1)
        found[which] = ends - behind
        return found
