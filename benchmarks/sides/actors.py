"""Slow actors, each with a connection and a writer of its own, as if each were a process."""

import importlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks import datasets


class Actors:
    def __init__(self, address: str, table: str, code: str, first: int, actors: int) -> None:
        """`code` is the folder with the release of replaysvc that they run."""
        sys.path.insert(0, code)
        replaysvc = importlib.import_module("replaysvc")
        self._stores = [replaysvc.connect(address, timeout=60) for _ in range(actors)]
        self._writers = [store.table(table).writer(n) for n, store in enumerate(self._stores, first)]
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(actors)

    def start(self, data: str, rate: float) -> None:
        """Each adds `rate` steps a second, in turn and evenly spaced."""
        for writer in self._writers:  # A first step is slow, and catching up would raise the rate.
            writer.add(next(datasets.steps(data)))
        self._acting = self._pool.submit(self._act, data, rate)

    def _act(self, data: str, rate: float) -> None:
        steps = [datasets.steps(data, start=100 * number) for number in range(len(self._writers))]
        start = time.perf_counter()
        for done in count():
            if (early := start + done / len(steps) / rate - time.perf_counter()) > 0:
                time.sleep(early)
            if self._stopping.is_set():
                return
            self._writers[done % len(steps)].add(next(steps[done % len(steps)]))

    def stop(self) -> None:
        self._stopping.set()
        self._acting.result()
        list(self._pool.map(lambda writer: writer.flush(), self._writers))

    def close(self) -> None:
        self._stopping.set()
        list(self._pool.map(lambda store: store.close(), self._stores))
