"""A request for windows, and its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from replaysvc import limits
from replaysvc.engine.picking import DrawRequest, Picked
from replaysvc.engine.reading import ColumnRuns
from replaysvc.sampling.windows import Shape


@dataclass
class WindowRequest:
    draw: DrawRequest
    length: int
    context: int = 0
    keys: Sequence[str] = ()
    context_keys: Sequence[str] = ()
    within_episode: bool = False
    request_id: bytes = b""
    nested_keys: bool = False

    def __post_init__(self) -> None:
        limits.check_int("A window's length", self.length, 1, limits.BATCH_STEPS)
        limits.check_int("context", self.context, 0, self.length - 1)
        limits.check_int("The length of a request id", len(self.request_id), 0, 64)
        limits.check_batch(self.draw.batch_size, self.length, 0)

    @property
    def cost(self) -> int:
        return self.draw.batch_size * (self.length - self.context)

    @property
    def shape(self) -> Shape:
        return Shape(self.length, self.within_episode)


class Served(NamedTuple):
    rows: Picked
    columns: list[ColumnRuns]
