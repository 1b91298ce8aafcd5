"""The timed loops, shared so that every side is measured by the same code."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypedDict

import numpy as np

from benchmarks import datasets, linux

# Opens a writer, gives its `add`, and flushes on the way out.
Writing = AbstractContextManager[Callable[[Any], object]]


class Draws(TypedDict):
    rate: float
    p99_ms: float
    server_ms: float


def draws(draw: Callable[[], object], seconds: float, server: int | None = None) -> Draws:
    """Calls `draw` back to back. `server` is the id of the process whose CPU time is charged to it."""
    draw()
    # Warm up for long enough to use up whatever was prefetched before the clock starts.
    warm = time.perf_counter() + 0.3
    while time.perf_counter() < warm:
        draw()
    cpu = linux.cpu_seconds(server) if server else 0.0
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        draw()
        stamps.append(time.perf_counter())
    cpu = linux.cpu_seconds(server) - cpu if server else 0.0
    waits = np.diff(stamps)
    return {
        "rate": float(1 / waits.mean()),
        "p99_ms": float(np.percentile(waits, 99) * 1e3),
        "server_ms": cpu / len(waits) * 1e3,
    }


def writes(writing: Writing, items: Iterable[Any], seconds: float) -> float:
    """Items per second, with the closing flush on the clock."""
    count = 0
    with writing as write:
        start = time.perf_counter()
        for item in items:
            write(item)
            count += 1
            if time.perf_counter() - start >= seconds:
                break
    return count / (time.perf_counter() - start)


def cycles(updating: Callable[[], Writing], batches: Iterator[Any], seconds: float) -> float:
    """Batches sampled and updated per second, with the closing flush on the clock."""
    # A long warm-up, because the first touch of this much fresh memory is slow on a virtual machine.
    writes(updating(), batches, seconds / 3)
    return writes(updating(), batches, seconds)


class Actors:
    """Processes that each add Atari steps at an even pace, from construction until `stop`.

    They are forked, to share one import of a large framework, so the parent must have no connection open.
    """

    LONGEST = 600.0

    def __init__(self, writing: Callable[[int], Writing], count: int, rate: float) -> None:
        context = multiprocessing.get_context("fork")
        self._ready = context.Barrier(count + 1)
        self._stop = context.RawValue("b", 0)
        self._added = context.RawArray("q", count)
        datasets.steps("atari")  # Loaded once, before the fork.
        self._processes = [
            context.Process(target=self._act, args=(writing, index, count, rate), daemon=True)
            for index in range(count)
        ]
        for process in self._processes:
            process.start()
        self._ready.wait(timeout=60)
        self._start = time.perf_counter()

    def _act(self, writing: Callable[[int], Writing], index: int, count: int, rate: float) -> None:
        steps = datasets.steps("atari", start=index * 500)
        with writing(index) as add:
            # Past the first window, after which a step costs Reverb an item as well.
            for _ in range(datasets.LENGTH + index):
                add(next(steps))
            self._ready.wait(timeout=60)
            start = time.perf_counter() + index / rate
            for done in range(int(self.LONGEST * rate / count)):
                if self._stop.value:
                    break
                if (early := start + done * count / rate - time.perf_counter()) > 0:
                    time.sleep(early)
                add(next(steps))
                self._added[index] += 1

    def stop(self) -> float:
        """The steps per second that the actors really reached, in all."""
        rate = sum(self._added) / (time.perf_counter() - self._start)
        self._stop.value = 1
        for process in self._processes:
            process.join(timeout=60)
        if any(process.exitcode != 0 for process in self._processes):
            raise RuntimeError("an actor failed, or could not flush")
        return rate
