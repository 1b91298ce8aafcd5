"""replaysvc's vector writer, and the plain writer that it is compared with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count, cycle, islice
from typing import Any

import numpy as np

from benchmarks import datasets, timing
from benchmarks.sides.replaysvc import Client


@cache
def _robots(envs: int) -> list[datasets.Columns]:
    """A block's worth of steps, so that no block holds a step twice and compresses for that."""
    rng = np.random.default_rng(0)
    widths = {"obs": 48, "action": 12}
    return [{k: rng.standard_normal((envs, n), np.float32) for k, n in widths.items()} for _ in range(32)]


def _games(envs: int) -> Iterator[datasets.Columns]:
    """Each environment plays the recording in a loop, from a place of its own."""
    twice = {name: np.concatenate([column, column]) for name, column in datasets.load("atari").items()}
    length = len(twice["obs"]) // 2
    return ({k: c[t % length :: length // envs][:envs] for k, c in twice.items()} for t in count())


class Environments(Client):
    @contextmanager
    def _stepping(self, envs: int) -> Iterator[Callable[[Any], None]]:
        with self._table.vector_writer(num_envs=envs, worker="sim") as writer:
            yield writer.add

    @contextmanager
    def _extending(self) -> Iterator[Callable[[Any], None]]:
        with self._table.writer(worker=0) as writer:
            yield writer.extend

    def step_robots(self, envs: int, seconds: float) -> float:
        return envs * timing.writes(self._stepping(envs), cycle(_robots(envs)), seconds)

    def extend_robots(self, envs: int, seconds: float) -> float:
        """The same arrays, with the environments' axis taken as time."""
        return envs * timing.writes(self._extending(), cycle(_robots(envs)), seconds)

    def step_games(self, envs: int, seconds: float) -> float:
        return envs * timing.writes(self._stepping(envs), _games(envs), seconds)

    def fill_games(self, envs: int, steps: int) -> None:
        with self._stepping(envs) as add:
            for step in islice(_games(envs), steps // envs):
                add(step)
