"""Short scripts that reach every kind of disk write, and the client that plays them."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

from replaysvc import InvalidRequest, Prioritized, Reservoir, SamplesPerInsert, StorageError, TableNotFound
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.write.patching import Patching
from tests.support.promises import MUTABLE, InspectedStore, Promise, rewrite, steps_of, versioned_steps

_LIMITER = SamplesPerInsert(2, min_steps=10, tolerance=1e6)

# Each line is a method of Player and its arguments.
WORKLOADS = {
    "eviction": [
        ("create", "main", 50, {"chunk_size": 24, "limiter": _LIMITER}),
        ("write", 0, 10),
        ("write", 1, 30),
        ("sample",),
        ("write", 0, 60),
        ("close_writer", 1),
        ("sample",),
        ("write", 0, 5),
        ("restart",),
        ("write", 2, 30),
    ],
    "write_back": [
        ("create", "main", 50, {"chunk_size": 24, "mutable": MUTABLE, "selector": Prioritized(initial=1)}),
        ("write", 0, 34),
        ("update", 0, 20, 30),
        ("flush",),
        ("update", 0, 0, 24),
        ("update", 0, 22, 26),
        ("flush",),
        ("update", 0, 3, 6),
        ("write", 0, 16),
        ("flush",),
        ("restart",),
        ("update", 0, 4, 44),
        ("flush",),
        ("write", 1, 26),
    ],
    "reservoir": [
        ("create", "main", 12, {"mutable": MUTABLE, "reservoir": Reservoir(16, splice=8, seed=1)}),
        ("write", 0, 5),
        ("write", 1, 20),
        ("update", 1, 8, 18),
        ("flush",),
        ("write", 0, 14),
        ("close_writer", 1),
        ("write", 0, 22),
        ("restart",),
        ("write", 2, 9),
    ],
    "environments": [
        ("create", "main", 60, {"chunk_size": 8}),
        ("write_together", 10, 3, 4),
        ("write_together", 10, 3, 14),
        ("write", 0, 70),
        ("write_together", 10, 3, 30),  # enough is evicted that a segment is compacted
    ],
    "checkpoints": [
        ("create", "main", 30, {"chunk_size": 16, "mutable": MUTABLE, "selector": Prioritized(initial=1)}),
        ("write", 0, 20),
        ("update", 0, 2, 5),
        ("checkpoint", "a"),
        ("update", 0, 3, 7),
        ("write", 0, 40),
        ("fork", "other", "a"),
        ("restore", "a"),
        ("update", 0, 4, 6),
        ("delete_checkpoint", "a"),
    ],
    "tables": [
        ("create", "main", 40, {"chunk_size": 12}),
        ("write", 0, 26),
        ("configure", 10),
        ("create", "other", 5, {}),
        ("delete", "main"),
        ("create", "main", 30, {}),
        ("write", 0, 3),
    ],
}


@pytest.fixture
def no_background_work():
    """All file work then happens inside flushes, so that a workload makes the same calls every time."""
    with mock.patch.object(Maintainer, "_run"), mock.patch.object(Patching, "_run"):
        yield


class Player:
    """A careful client: it repeats a call that failed, and keeps `promises` true at every moment."""

    def __init__(self, disk, on_error=None):
        self.disk = disk
        self.promises = {}
        self._on_error = on_error
        self._writers = {}
        self._unflushed = {}
        self.store = self._persist(InspectedStore, disk.path, disk)

    def play(self, line):
        getattr(self, line[0])(*line[1:])

    def _persist(self, call, *arguments, **options):
        for _ in range(5 if self._on_error else 0):
            try:
                return call(*arguments, **options)
            except StorageError as error:
                self._on_error(error)
        return call(*arguments, **options)

    def create(self, name, capacity, options):
        promise = self.promises[name] = Promise(False, (capacity,), order=[], sampled=(0, 0))
        self._persist(self.store.create_table, name, capacity, **options)
        promise.must_exist = True

    def configure(self, capacity):
        self.promises["main"].capacities += (capacity,)
        self._persist(self.store.table("main").configure, capacity=capacity)
        self.promises["main"].capacities = (capacity,)

    def delete(self, name):
        self._close_writers()
        self.promises[name].must_exist = False
        # After an error the table may be gone and yet come back in a crash: nothing was promised.
        with contextlib.suppress(TableNotFound):
            self._persist(self.store.delete_table, name)
            del self.promises[name]

    def write(self, worker, count):
        promise = self.promises["main"]
        if worker not in self._writers:
            self._writers[worker] = self._persist(self.store.table("main").writer, worker, timeout=60)
            promise.streams[worker] = self._writers[worker].stream
        writer = self._writers[worker]
        start, stop = writer.position, writer.position + count
        promise.order += [(worker, position) for position in range(start, stop)]
        self._persist(writer.extend, versioned_steps(worker, start, stop))
        self._persist(writer.flush)
        promise.flushed[worker], promise.sampled = stop, (promise.sampled[1],) * 2

    def write_together(self, worker, environments, count):
        """Each environment counts as a worker of its own."""
        promise, workers = self.promises["main"], range(worker, worker + environments)
        if worker not in self._writers:
            table = self.store.table("main")
            self._writers[worker] = self._persist(table.vector_writer, environments, worker, timeout=60)
            promise.streams |= dict(zip(workers, self._writers[worker].streams, strict=True))
        start = promise.flushed.get(worker, 0)
        promise.order += [(one, position) for position in range(start, start + count) for one in workers]
        each = [versioned_steps(one, start, start + count) for one in workers]
        steps = {name: np.stack([one[name] for one in each], axis=1) for name in each[0]}
        self._persist(self._writers[worker].extend, steps)
        self._persist(self._writers[worker].flush)
        promise.flushed |= dict.fromkeys(workers, start + count)

    def checkpoint(self, name):
        self._persist(self.store.table("main").checkpoint, name)
        promise = self.promises["main"]
        promise.flushed_versions |= self._unflushed
        promise.checkpoints[name] = dataclasses.replace(promise.copy(), checkpoints={})

    def delete_checkpoint(self, name):
        del self.promises["main"].checkpoints[name]
        with contextlib.suppress(InvalidRequest):  # after an error, it may be gone
            self._persist(self.store.table("main").delete_checkpoint, name)

    def restore(self, name):
        self._close_writers()
        promise = self.promises["main"]
        promise.or_else = restored = promise.checkpoints[name].copy()
        restored.checkpoints, self._unflushed = promise.checkpoints, {}
        self._persist(self.store.table("main").restore, name)
        self.promises["main"] = restored

    def fork(self, name, checkpoint):
        promise = self.promises[name] = self.promises["main"].checkpoints[checkpoint].copy()
        promise.must_exist = False
        self._persist(self.store.table("main").fork, name, checkpoint)
        promise.must_exist = True

    def close_writer(self, worker):
        self._persist(self._writers.pop(worker).close)

    def _close_writers(self):
        for worker in list(self._writers):
            self.close_writer(worker)

    def sample(self):
        promise = self.promises["main"]
        promise.sampled = promise.sampled[0], promise.sampled[1] + 6
        self._persist(self.store.table("main").sample, 2, 3, seed=0, timeout=30)

    def update(self, worker, start, stop):
        promise, table = self.promises["main"], self.store.table("main")
        steps = self._persist(table.read, promise.streams[worker], start, stop)
        promise.newest_version += 1
        self._persist(rewrite, table, steps, promise.newest_version)
        self._persist(table.stats)  # waits until the update is applied
        self._unflushed |= dict.fromkeys(steps_of(steps), promise.newest_version)

    def flush(self):
        self._persist(self.store.table("main").flush, 60)
        self.promises["main"].flushed_versions |= self._unflushed

    def restart(self):
        self._close_writers()
        self.store.close()
        self.store = self._persist(InspectedStore, self.disk.path, self.disk)
