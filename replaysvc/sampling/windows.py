"""The valid windows of one shape, kept up to date as the index changes."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaysvc.policies import Part, Prioritized, Recency
from replaysvc.sampling.index import (
    FIRST,
    IN_FIFO,
    IN_RESERVOIR,
    LAST,
    PAGE,
    PAGE_BITS,
    PAGE_NUMBERS,
    StepIndex,
    grown,
)
from replaysvc.sampling.prioritized import PriorityWeights
from replaysvc.sampling.recency import RecencyWeights
from replaysvc.sampling.tree import CountTree
from replaysvc.schema import Array

_PAGES_AT_ONCE = 2048
_SHAPES_KEPT = 8


class Shape(NamedTuple):
    length: int
    within_episode: bool = False
    # If not 0, these are transitions: two steps of one episode, with the frames to stack behind them.
    frame_stack: int = 0
    # If not 0, the windows lie in the reservoir, each within one splice of this length.
    splice: int = 0

    @classmethod
    def of_transitions(cls, frame_stack: int) -> "Shape":
        return cls(2, True, frame_stack)


class WindowSet:
    """Each window is filed under the slot of its last step.

    The first use of a shape walks the whole index. Afterwards `refresh` revisits only the
    pages that changed, and those whose windows reach back into them.
    """

    def __init__(self, index: StepIndex, shape: Shape, parts: Sequence[Part]) -> None:
        self._index = index
        self._shape = shape
        self._reach = -(-max(shape.length - 1, shape.frame_stack) // PAGE)  # in pages
        self.valid: Array = np.zeros((1, PAGE), bool)
        self._counts = CountTree(index, lambda pages: self.valid[pages])
        self._weights = [self._weights_for(part) for part in parts]
        self.changed: set[int] = set()
        self._rework(index.page_keys[index.all_pages()])

    def _weights_for(self, part: Part) -> PriorityWeights | RecencyWeights | None:
        if isinstance(part, Prioritized):
            return PriorityWeights(self._index, part, 1 if self._shape.frame_stack else self._shape.length)
        # The reservoir exists to be blind to age, so there a Recency part is uniform.
        if isinstance(part, Recency) and not self._shape.splice:
            return RecencyWeights(self._index, part)
        return None

    @property
    def count(self) -> int:
        return int(self._counts.total)

    def refresh(self) -> None:
        if self.changed:
            keys = np.array(sorted(self.changed))
            self.changed.clear()
            self._rework(_spread(keys, 0, self._reach))

    def _rework(self, keys: Array) -> None:
        index = self._index
        self.valid = grown(self.valid, len(index.flags))
        extents = index.extents(keys)
        pages = index.extent_pages[extents, keys & PAGE - 1]
        keys, pages = keys[pages > 0], pages[pages > 0]
        stride = max(_PAGES_AT_ONCE, self._reach)
        for first in range(0, len(keys), stride):
            self._recompute(keys[first : first + stride], pages[first : first + stride])
        extents = np.unique(extents)
        for tree in (self._counts, *filter(None, self._weights)):
            tree.settle(extents)

    def _recompute(self, keys: Array, pages: Array) -> None:
        context_keys = _spread(keys, self._reach, 0)
        context = self._index.pages(context_keys)
        wanted = context_keys.searchsorted(keys)
        valid = self._find_valid(context_keys, context)[wanted]
        self.valid[pages] = valid
        self._counts.set_pages(pages, valid)
        for weights in filter(None, self._weights):
            weights.recompute(context, wanted, pages, valid)

    def _find_valid(self, keys: Array, pages: Array) -> Array:
        shape = self._shape
        flags = self._index.flags[pages].reshape(-1)
        held = flags & (IN_RESERVOIR if shape.splice else IN_FIFO) > 0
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

    def _weighted(self, part: int) -> PriorityWeights | RecencyWeights | None:
        """None where the part is uniform, as it is when all its weights are 0."""
        weights = self._weights[part]
        return weights if weights and weights.total > 0 else None

    def draw(self, part: int, uniforms: Array) -> Array:
        return (self._weighted(part) or self._counts).draw(uniforms)

    def chance(self, part: int, slots: Array) -> Array | float:
        """The probability that one draw from `part` gives each of these valid windows."""
        weights = self._weighted(part)
        return weights.chance(slots) if weights else 1 / self.count

    def mass(self, part: int) -> tuple[float, int]:
        """What `part` weighs here against other shards, and the rank of that weight."""
        weights = self._weighted(part)
        if isinstance(weights, PriorityWeights):
            return weights.total, 2 if weights.unbounded else 1
        return self.count, 0  # ages on different shards cannot be compared, so Recency goes by count too

    def possible(self, part: int) -> int:
        """The windows to which `part` gives a chance above 0."""
        weights = self._weighted(part)
        return weights.count_possible() if isinstance(weights, PriorityWeights) else self.count

    def all_slots(self) -> Array:
        pages = self._index.all_pages().astype(np.int64)
        rows, offsets = np.nonzero(self.valid[pages])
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
    for first in range(0, len(pages), _PAGES_AT_ONCE):
        some = pages[max(0, first - 1) : first + _PAGES_AT_ONCE]  # from one page back, to see across the seam
        flags = index.flags[some].reshape(-1)
        held = flags & IN_FIFO > 0
        cuts = np.logical_or(*_boundaries(index.page_keys[some], flags, held))
        held, cuts = (held[PAGE:], cuts[PAGE:]) if first else (held, cuts)
        places = np.arange(len(held))
        lengths = (places + 1 - np.maximum.accumulate(np.where(cuts, places, -carried))) * held
        longest, carried = max(longest, int(lengths.max())), int(lengths[-1])
    return longest


def no_window_message(table: str, shape: Shape, steps: int, longest: int | None, capacity: int) -> str:
    """Why a table that holds `steps` has no window. `longest` is of its streams, or of its episodes."""
    wanted = "transition" if shape.frame_stack else f"window of {shape.length} steps"
    scope = " within one episode" if shape.within_episode and not shape.frame_stack else ""
    message, remedy = f"{table} has no {wanted}{scope}: it holds {steps} steps", "Write more steps"
    if longest is not None:
        message += f", and its longest {'episode' if shape.within_episode else 'stream'} has {longest}"
        if longest < shape.length:
            message += f", which is {shape.length - longest} short"
    if shape.length > capacity:
        message += f". Its capacity is only {capacity}"
    if scope and steps >= shape.length:
        remedy = "Ask for shorter windows, leave out within_episode"
    return f"{message}. {remedy}, or wait longer."


def _spread(keys: Array, before: int, after: int) -> Array:
    """Sorted page keys, together with their neighbours in the same stream, each once."""
    low = np.maximum(keys - before, keys & ~PAGE_NUMBERS)
    high = keys + (after + 1)
    np.maximum(low[1:], high[:-1], out=low[1:])
    counts = high - low
    ends = counts.cumsum()
    spread: Array = np.repeat(high - ends, counts) + np.arange(ends[-1])
    return spread


class WindowSets:
    """The sets of the shapes in recent use. Calls must not overlap, and the index must hold still."""

    def __init__(self, index: StepIndex, parts: Sequence[Part]) -> None:
        self._index = index
        self._parts = parts
        self._sets: OrderedDict[Shape, WindowSet] = OrderedDict()
        index.watchers = []

    def get(self, shape: Shape) -> WindowSet:
        if (windows := self._sets.get(shape)) is None:
            if len(self._sets) == _SHAPES_KEPT:
                self._sets.popitem(last=False)
            windows = self._sets[shape] = WindowSet(self._index, shape, self._parts)
            self._watch()
        self._sets.move_to_end(shape)
        windows.refresh()
        return windows

    def ready_shape(self) -> Shape | None:
        """The shape in most recent use that is cheap to bring up to date."""
        recent = reversed(self._sets.items())
        return next((s for s, w in recent if not s.splice and len(w.changed) <= _PAGES_AT_ONCE), None)

    def drop_neglected(self) -> None:
        """Forget a set once building it anew is cheaper than catching up, which bounds its backlog."""
        limit = len(self._index.flags) + 1024
        if any(len(changed) > limit for changed in self._index.watchers):
            self._sets = OrderedDict((s, w) for s, w in self._sets.items() if len(w.changed) <= limit)
            self._watch()

    def _watch(self) -> None:
        self._index.watchers = [windows.changed for windows in self._sets.values()]
