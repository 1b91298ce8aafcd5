"""replaysvc, through its public interface and with default settings."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np

import replaysvc
from benchmarks import datasets, timing
from benchmarks.datasets import BATCH, CHUNK, LATENTS, LENGTH, TABLE

# A benchmark that waits this long for data has failed.
TIMEOUT = 60.0


def _selector(name: str) -> Any:
    if name == "Mixture":
        parts = {"Uniform": 0.8, "Prioritized": 0.1, "Recency": 0.1}
        return replaysvc.Mixture([(fraction, _selector(part)) for part, fraction in parts.items()])
    return getattr(replaysvc, name)()


class Client:
    def __init__(self, target: str, server: int | None = None) -> None:
        self.attach(target, server)

    def attach(self, target: str, server: int | None) -> None:
        """`target` is the address of the server with that process id, or else a directory to open."""
        self._store = replaysvc.connect(target, timeout=TIMEOUT) if server else replaysvc.open(target)
        self._server = server

    def close(self) -> None:
        self._store.close()

    @property
    def _table(self) -> replaysvc.Table:
        return self._store.table(TABLE)

    def create(self, capacity: int, mutable: list[str]) -> None:
        self._store.create_table(TABLE, capacity, mutable=mutable)

    def stats(self) -> dict[str, Any]:
        return self._table.stats()

    def seconds_for(self, method: str, *args: object) -> float:
        call, start = getattr(self._table, method), time.perf_counter()
        call(*args)
        return time.perf_counter() - start

    def select(self, selector: str) -> None:
        self._table.configure(selector=_selector(selector))

    def fill(self, data: str, steps: int, streams: int = 1) -> float:
        """Steps per second. Streams are written a few at once, as each ends in a wait for the disk."""
        table = self._table

        def write(worker: int) -> None:
            with table.writer(worker=worker) as writer:
                for slab in datasets.slabs(data, steps // streams):
                    writer.extend(slab)

        datasets.load(data)
        start = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write, range(streams)))
        return steps / (time.perf_counter() - start)

    def trickle(self, data: str, steps: int) -> None:
        with self._table.writer(worker=0) as writer:
            for step in islice(datasets.steps(data), steps):
                writer.add(step)
                writer.flush()

    def leave_open(self, data: str, steps: int) -> None:
        """Flushes part of a chunk and keeps its stream open, so that a crash leaves a log to recover."""
        self._writer = self._table.writer(worker=0)
        self._writer.extend(next(datasets.slabs(data, steps)))
        self._writer.flush()

    @contextmanager
    def _writing(self, worker: int) -> Iterator[Callable[[Any], None]]:
        with self._table.writer(worker=worker) as writer:
            yield writer.add

    def add(self, data: str, seconds: float) -> float:
        return timing.writes(self._writing(0), datasets.steps(data), seconds)

    def start_actors(self, actors: int, rate: float) -> None:
        self._actors = timing.Actors(self._writing, actors, rate)

    def stop_actors(self) -> float:
        return self._actors.stop()

    def sample(self, seconds: float) -> timing.Draws:
        with self._table.batches(BATCH, LENGTH, timeout=TIMEOUT) as batches:
            return timing.draws(iter(batches).__next__, seconds, self._server)

    def sample_cold(self, count: int) -> float:
        """Batches per second, with no warm-up."""
        table, start = self._table, time.perf_counter()
        with table.batches(BATCH, LENGTH, timeout=TIMEOUT) as batches:
            for _ in islice(batches, count):
                pass
            return count / (time.perf_counter() - start)

    def latency(self, count: int) -> float:
        """The median milliseconds of a `sample`, which has no prefetch to hide behind."""
        table, stamps = self._table, [time.perf_counter()]
        for _ in range(count):
            table.sample(BATCH, LENGTH, timeout=TIMEOUT)
            stamps.append(time.perf_counter())
        return float(np.median(np.diff(stamps)) * 1e3)

    def prioritize(self, seconds: float) -> float:
        rng = np.random.default_rng()
        return self._cycles(seconds, lambda: {"priorities": rng.random((BATCH, LENGTH - 1), np.float32)})

    def scatter_priorities(self, count: int) -> None:
        table, rng = self._table, np.random.default_rng()
        with table.batches(BATCH, LENGTH, timeout=TIMEOUT) as batches:
            for batch in islice(batches, count):
                table.update(batch.step_ids, priorities=rng.random((BATCH, LENGTH), np.float32))
        table.flush()

    def write_back(self, seconds: float, context_only: bool) -> float:
        values = cycle(datasets.updates())
        options = {"context_keys": LATENTS} if context_only else {}
        return self._cycles(seconds, lambda: {"values": next(values)}, **options)

    def _cycles(self, seconds: float, update: Callable[[], dict[str, Any]], **options: Any) -> float:
        table = self._table

        @contextmanager
        def updating() -> Iterator[Callable[[Any], None]]:
            yield lambda batch: table.update(batch.step_ids[:, 1:], **update())
            table.flush()

        with table.batches(BATCH, LENGTH - 1, context=1, timeout=TIMEOUT, **options) as batches:
            return timing.cycles(updating, iter(batches), seconds)

    def rewrite_all(self) -> None:
        table, values = self._table, cycle(datasets.updates())
        for stream in table.streams():
            for start in range(stream.start, stream.stop, CHUNK):
                ids = table.read(stream.id, start, start + CHUNK).step_ids
                table.update(ids.reshape(BATCH, LENGTH - 1, -1), values=next(values))
        table.flush()
