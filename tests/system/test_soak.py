"""Twenty minutes of writing, sampling, write-back and eviction. Run with -s to see the figures."""

import itertools
import os
import threading
import time

import numpy as np
import pytest

import replaysvc
from replaysvc import Mixture, Prioritized, Recency, Reservoir, Uniform
from tests.support.server import ServerProcess
from tests.support.steps import check_windows, make_steps
from tests.support.usage import MiB, disk_bytes, usage
from tests.support.waiting import in_background, wait_until

SHORT = bool(os.environ.get("SHORT"))
SECONDS, CAPACITY = (6, 500) if SHORT else (1200, 20_000)
READINGS = 240
# The short form ends before the allocator has settled, and holds only a few chunks.
MEMORY_SLACK, DISK_SLACK = (48 * MiB, 8 * MiB) if SHORT else (4 * MiB, 4 * MiB)


def act(table, worker, stop):
    """About 200 steps a second, in streams of many lengths."""
    random = np.random.default_rng(worker)
    while not stop.is_set():
        with table.writer(worker) as writer:
            for start in range(0, random.integers(10, 4000), 10):
                latent = random.random((10, 64), np.float32)
                writer.extend(make_steps(worker, start, start + 10) | {"latent": latent})
                if stop.wait(0.05):
                    return


def learn(table, stop):
    random = np.random.default_rng(0)
    with table.batches(8, 16, context=1, timeout=60) as batches:
        for batch in itertools.takewhile(lambda _: not stop.wait(0.25), batches):
            check_windows(batch)
            latent = random.random((8, 17, 64), np.float32)
            table.update(batch.step_ids, {"latent": latent}, priorities=random.random((8, 17)))


def look_in(address, stop):
    """Connections that come and go, as a dashboard's do."""
    while not stop.wait(1):
        with replaysvc.connect(address, timeout=60) as store:
            table = store.table("fifo")
            table.stats()
            check_windows(table.sample(2, 8, mode="eval", timeout=60))


@pytest.mark.timeout(SECONDS + 600)
def test_memory_disk_and_files_stay_flat_under_eviction(tmp_path):
    stop = threading.Event()
    with (
        ServerProcess(tmp_path / "data", "--cache-size", "32MiB") as server,
        replaysvc.connect(server.address, timeout=60) as store,
    ):
        selector = Mixture([(0.6, Uniform()), (0.2, Prioritized()), (0.2, Recency())])
        tables = [
            store.create_table("fifo", CAPACITY, online=True, selector=selector, mutable=["latent"]),
            store.create_table("both", CAPACITY, reservoir=Reservoir(CAPACITY // 4, 64), mutable=["latent"]),
        ]
        load = [in_background(act, table, worker, stop) for worker, table in enumerate(tables * 2)]
        load += [in_background(learn, table, stop) for table in tables]
        load.append(in_background(look_in, server.address, stop))
        try:
            wait_until(lambda: all(len(table) == CAPACITY for table in tables), timeout=400)
            readings = []
            for _ in range(READINGS):
                time.sleep(SECONDS / READINGS)
                readings.append((*usage(server.pid), *usage(os.getpid()), disk_bytes(server.data)))
                assert not [job.result() for job in load if job.done()]
        finally:
            stop.set()
        for job in load:
            job.result(120)
        stats = [table.stats() for table in tables]
        store.close()
        assert server.stop() == 0

    names = [f"{side} {name}" for side in ("server", "client") for name in usage(os.getpid())._fields]
    medians = np.median(np.reshape(readings, (4, READINGS // 4, -1)), axis=1).astype(int)
    quarters = dict(zip([*names, "disk"], medians.T.tolist(), strict=True))
    print(*quarters.items(), *((s["inserted"], s["batches"], s["updated"]) for s in stats), sep="\n")
    growth = {name: values[3] - values[1] for name, values in quarters.items()}
    assert all(s["inserted"] > CAPACITY and s["steps"] == CAPACITY for s in stats)
    assert growth["disk"] < DISK_SLACK
    assert growth["server memory"] < MEMORY_SLACK
    assert growth["client memory"] < 2 * MEMORY_SLACK  # its allocator is the application's to tune
    for side in ("server", "client"):
        assert growth[f"{side} files"] < 32
        assert growth[f"{side} threads"] < 16
    assert "Traceback" not in server.log
