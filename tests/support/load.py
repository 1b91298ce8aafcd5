"""Actors and a learner that keep working while a test does its worst to their server."""

import random
import threading
import time

import replaysvc
from replaysvc.engine.verify import verify
from tests.support.promises import (
    MUTABLE,
    InspectedStore,
    Promise,
    check_sample,
    check_table,
    rewrite,
    steps_of,
    versioned_steps,
)
from tests.support.waiting import in_background, wait_until

CAPACITY = 1200
WORKERS = range(3)


class Load:
    """Small chunks and a small capacity, so that some file is always being sealed, compacted or deleted."""

    def __init__(self, address):
        self.batches = self.update_flushes = 0
        self.errors = []  # of the disk; any other ends its thread and fails the test
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._store = replaysvc.connect(address, timeout=120)
        self.table = self._persist(
            self._store.create_table,
            "main",
            CAPACITY,
            chunk_size=48,
            mutable=MUTABLE,
            selector=replaysvc.Prioritized(exponent=0.1, initial=1),
            reservoir=replaysvc.Reservoir(384, splice=96, seed=3),
            limiter=replaysvc.SamplesPerInsert(4, min_steps=10, tolerance=1e12),
        )
        self.promise = Promise(capacities=(CAPACITY,), flushed=dict.fromkeys(WORKERS, 0))
        writers = [self._persist(self.table.writer, worker) for worker in WORKERS]
        self.promise.streams = {writer.worker: writer.stream for writer in writers}
        self._threads = [in_background(self._act, writer) for writer in writers]
        self._threads.append(in_background(self._learn))

    def _persist(self, call, *arguments, **options):
        for _ in range(2000):
            try:
                return call(*arguments, **options)
            except replaysvc.StorageError as error:
                self.errors.append(error)
                time.sleep(0.02)
        raise self.errors[-1]

    def _act(self, writer):
        rng = random.Random(writer.worker)
        while not self._stop.wait(rng.random() * 0.02):
            start = writer.position
            self._persist(writer.extend, versioned_steps(writer.worker, start, start + rng.randint(1, 20)))
            if rng.random() < 0.3:
                self._persist(writer.flush)
                self.promise.flushed[writer.worker] = writer.position
        self._persist(writer.close)
        self.promise.flushed[writer.worker] = writer.position

    def _learn(self):
        rng, unflushed = random.Random(0), {}
        with self.table.batches(4, 20) as batches:
            for batch in batches:
                check_sample(batch)
                self.batches += 1
                self.promise.newest_version += 1
                # A power cut may take back other steps, and an update then skips them.
                durable = [(worker, t) for worker, t in steps_of(batch) if t < self.promise.flushed[worker]]
                self._persist(rewrite, self.table, batch, self.promise.newest_version)
                unflushed |= dict.fromkeys(durable, self.promise.newest_version)
                if rng.random() < 0.3:
                    self._persist(self.table.flush)
                    with self._lock:
                        self.promise.flushed_versions |= unflushed
                    unflushed.clear()
                    self.update_flushes += 1
                if self._stop.wait(0.005):
                    return

    def promised(self):
        with self._lock:
            return self.promise.copy()

    def wait_for_progress(self):
        """Until every actor and the learner has had another flush confirmed."""

        def counts():
            for thread in self._threads:
                if thread.done():
                    thread.result()
            return [self.update_flushes, *self.promise.flushed.values()]

        before = counts()
        wait_until(lambda: all(now > then for now, then in zip(counts(), before, strict=True)), timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        try:
            for thread in self._threads if kind is None else ():
                thread.result(120)
        finally:
            self._store.close()


def check_directory(path, promise):
    """Check a data directory that no server is using. Opening it changes it."""
    assert [problem for report in verify(str(path)) for problem in report.problems] == []
    with InspectedStore(path) as store:
        check_table(store, "main", promise)
