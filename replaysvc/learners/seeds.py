"""The seeds of a buffer's draws, which make the whole series of them repeatable."""

import contextlib
import itertools
from collections.abc import Iterator

from replaysvc.client.read.query import seed_words
from replaysvc.core.process import Owner
from replaysvc.v1 import replay_pb2 as pb


class SeedSeries:
    """It holds only in the process that made it. Forked children would all draw the same batches."""

    def __init__(self, seed: int | None) -> None:
        self._words = seed_words(seed)
        self._owner = Owner()
        self._numbers = itertools.count()
        self._unused: list[int] = []

    @contextlib.contextmanager
    def seeding(self, draw: pb.Draw) -> Iterator[None]:
        """Give the next seed to a draw that has none. If the draw fails, the next one gets that seed."""
        if draw.seed or not self._words or not self._owner.is_this_process:
            yield
            return
        try:
            number = self._unused.pop()
        except IndexError:
            number = next(self._numbers)
        draw.seed[:] = [*self._words, number]
        try:
            yield
        except BaseException:
            self._unused.append(number)
            raise
