"""The windows of each shape in use, with their selector, kept up to date as the index changes."""

from collections import OrderedDict

import numpy as np

from replaysvc.core.policies import Selector
from replaysvc.core.schema import Array
from replaysvc.core.shape import Shape
from replaysvc.sampling.index import PAGE, StepIndex, grown
from replaysvc.sampling.selectors import make_selector
from replaysvc.sampling.valid import PAGES_AT_ONCE, ValidWindows, with_neighbours

_SHAPES_KEPT = 8


class WindowSet:
    """The first use of a shape walks the whole index.

    Afterwards `refresh` revisits only the pages that changed, and those whose windows reach back into them.
    """

    def __init__(self, index: StepIndex, shape: Shape, selector: Selector) -> None:
        self._index = index
        self.valid = ValidWindows(index, shape)
        self.selector = make_selector(selector, self.valid)
        self.changed: set[int] = set()
        self._rework(index.page_keys[index.all_pages()])

    def refresh(self) -> None:
        if self.changed:
            keys = np.array(sorted(self.changed))
            self.changed.clear()
            self._rework(with_neighbours(keys, 0, self.valid.reach))

    def _rework(self, keys: Array) -> None:
        index, valid = self._index, self.valid
        valid.mask = grown(valid.mask, len(index.flags))
        extents = index.extents(keys)
        pages = index.extent_pages[extents, keys & PAGE - 1]
        keys, pages = keys[pages > 0], pages[pages > 0]
        stride = max(PAGES_AT_ONCE, valid.reach)
        for first in range(0, len(keys), stride):
            self.selector.update(valid.recompute(keys[first : first + stride], pages[first : first + stride]))
        extents = np.unique(extents)
        valid.counts.resum(extents)
        self.selector.resum(extents)


class WindowSets:
    """The sets of the shapes in recent use. Calls must not overlap, and the index must hold still."""

    def __init__(self, index: StepIndex, selector: Selector) -> None:
        self._index = index
        self._selector = selector
        self._sets: OrderedDict[Shape, WindowSet] = OrderedDict()
        index.watchers = []

    def get(self, shape: Shape) -> WindowSet:
        if (windows := self._sets.get(shape)) is None:
            if len(self._sets) == _SHAPES_KEPT:
                self._sets.popitem(last=False)
            windows = self._sets[shape] = WindowSet(self._index, shape, self._selector)
            self._watch()
        self._sets.move_to_end(shape)
        windows.refresh()
        return windows

    def ready_shape(self) -> Shape | None:
        """The shape in most recent use that is cheap to bring up to date."""
        recent = reversed(self._sets.items())
        return next((s for s, w in recent if not s.splice and len(w.changed) <= PAGES_AT_ONCE), None)

    def drop_neglected(self) -> None:
        """Forget a set once building it anew is cheaper than catching up, which bounds its backlog."""
        limit = len(self._index.flags) + 1024
        if any(len(changed) > limit for changed in self._index.watchers):
            self._sets = OrderedDict((s, w) for s, w in self._sets.items() if len(w.changed) <= limit)
            self._watch()

    def _watch(self) -> None:
        self._index.watchers = [windows.changed for windows in self._sets.values()]
