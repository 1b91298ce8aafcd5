"""DreamerV3's replay, from the user's checkout, behind `portal` as in its parallel training script."""

import importlib
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import datasets, timing
from benchmarks.datasets import BATCH, LENGTH


def _their_class(checkout: str) -> Any:
    # A bare parent package, because the real one imports JAX, which the replay does not use.
    sys.modules["embodied"] = package = types.ModuleType("embodied")
    package.__path__ = [str(Path(checkout) / "embodied")]
    return importlib.import_module("embodied.core.replay").Replay


class InProcess:
    """Their replay, or with no checkout ours, as DreamerV3's default script uses it."""

    def __init__(self, checkout: str | None, steps: int, directory: str) -> None:
        made = _their_class(checkout) if checkout else importlib.import_module("replaysvc.dreamer").Replay
        self._replay = made(LENGTH, steps, None if checkout else directory)
        for step in islice(datasets.steps("latents"), steps):
            self._replay.add(step)
        self._values = cycle(datasets.updates())

    def cpu_ms(self, count: int) -> float:
        """For each cycle, over all threads."""
        start = time.process_time()
        for _ in range(count):
            self._replay.update({"stepid": self._replay.sample(BATCH)["stepid"][:, 1:], **next(self._values)})
        self._replay.sample(1)  # it waits for the last update
        return (time.process_time() - start) / count * 1e3


class Server:
    def __init__(self, checkout: str, steps: int) -> None:
        self._replay = _their_class(checkout)(LENGTH, steps)
        for step in islice(datasets.steps("latents"), steps):
            self._replay.add(step)

    def listen(self, port: int) -> None:
        """Lasts for one round: an idle portal server polls, which would take CPU time from the other side."""
        import portal

        self._server = portal.Server(port, host="127.0.0.1")
        self._server.bind("sample", lambda: self._replay.sample(BATCH), workers=1)
        self._server.bind("update", self._replay.update, workers=1)
        self._server.start(block=False)

    def hang_up(self) -> None:
        self._server.close()


class Learner:
    def cycles(self, address: str, seconds: float, ahead: int) -> float:
        """Cycles per second, with `ahead` samples in flight, until the last update is acknowledged."""
        import portal

        sampler, updater = portal.Client(address), portal.Client(address, maxinflight=8)
        values = cycle(datasets.updates())
        samples = deque(sampler.sample() for _ in range(ahead))

        @contextmanager
        def updating() -> Iterator[Callable[[Any], None]]:
            updates = deque(maxlen=1)  # Its one update worker goes in order, so the last stands for all.
            yield lambda ids: updates.append(updater.update({"stepid": ids[:, 1:].copy(), **next(values)}))
            updates.pop().result()

        def batch_ids() -> Iterator[Any]:
            while True:
                batch = samples.popleft().result()
                samples.append(sampler.sample())
                yield batch["stepid"]

        rate = timing.cycles(updating, batch_ids(), seconds)
        for sample in samples:
            sample.result()
        sampler.close()
        updater.close()
        return rate
