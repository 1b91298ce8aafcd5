"""A measured figure, what it is compared with, and its target."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any


@dataclass
class Figure:
    """`ours` and `theirs` hold a value a round. `target` bounds their ratio, or `ours` where it is alone."""

    name: str
    unit: str
    ours: list[float]
    beside: str = ""
    theirs: list[float] = field(default_factory=list)
    target: float | None = None
    lower_is_better: bool = False
    # Whether `beside` is another system, as opposed to a limit or replaysvc itself.
    peer: bool = True

    @property
    def score(self) -> float:
        return median(self.ours) / median(self.theirs) if self.theirs else median(self.ours)

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.score <= self.target if self.lower_is_better else self.score >= self.target


def column(rounds: Iterable[Mapping[str, Any]], key: str = "rate") -> list[float]:
    return [result[key] for result in rounds]
