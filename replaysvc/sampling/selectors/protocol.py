"""What every selector can do. A draw uses nothing else of one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from replaysvc.core.schema import Array
from replaysvc.sampling.page_windows import PageWindows


class Rows(NamedTuple):
    """The rows to pick from one side of a table: its FIFO or its reservoir."""

    components: Array  # for each row, the component of the selector that draws it
    uniforms: Array  # for each row, a random number in [0, 1)
    shares: Sequence[float]  # for each component, the chance that any row of the batch is left to it
    stride: int = 0  # if not 0, the draw consumes, and walks each stream in steps of this


class Picks(NamedTuple):
    ends: Array  # each window's last step, as a step key. Only a draw that consumes can run short
    probability: Array


class Mass(NamedTuple):
    """What a component weighs on this shard. Across shards, only those of the highest rank count."""

    weight: float
    rank: int = 0  # 0 for a count of windows, 1 for a sum of priorities, 2 for a count of infinite ones


class WindowSelector(Protocol):
    """Chooses among the valid windows of one shape. The table's index lock guards it."""

    def update(self, change: PageWindows) -> None:
        """Weigh the windows of some pages anew."""

    def resum(self, extents: Array) -> None:
        """Finish a series of updates, which lay within these extents."""

    def pick(self, rows: Rows) -> Picks:
        """Choose a window for each row. It changes nothing."""

    def probability(self, ends: Array, shares: Sequence[float]) -> Array:
        """The chance that one row is each of these windows, where `shares` is as in `Rows`."""

    def masses(self) -> list[Mass]:
        """One for each component."""

    def possible(self) -> list[int]:
        """For each component, the windows to which it gives a chance above 0."""
