"""What actors, learners and shards cost their servers: `python -m benchmarks.shards`."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

import replaysvc
from benchmarks import cache, datasets, linux
from benchmarks.bench import Bench
from benchmarks.datasets import BATCH, LENGTH
from benchmarks.service import Service

SHARD_COUNTS = (1, 2, 4)
SELECTORS = {"uniform": replaysvc.Uniform(), "prioritized": replaysvc.Prioritized()}
MEASURED_ACTORS = 24
STEPS_PER_ACTOR_SECOND = 50


class Shards:
    def __init__(self, bench: Bench, count: int) -> None:
        self.services = [Service(bench) for _ in range(count)]
        self._stack = bench.stack
        self.store = self.connect()

    def connect(self) -> replaysvc.Store:
        addresses = [service.address for service in self.services]
        return self._stack.enter_context(replaysvc.connect(addresses, timeout=300))

    def cpu_per_unit(self, work: Callable[[], int]) -> float:
        """CPU seconds of all the servers together, for each unit that `work` says it did."""
        before = sum(linux.cpu_seconds(service.pid) for service in self.services)
        units = work()
        return (sum(linux.cpu_seconds(service.pid) for service in self.services) - before) / units


@contextmanager
def shards(bench: Bench, count: int) -> Iterator[Shards]:
    with ExitStack() as stack:
        yield Shards(replace(bench, stack=stack), count)


def fill(table: replaysvc.Table, data: str, workers: int, steps_each: int) -> int:
    for worker in range(workers):
        with table.writer(worker) as writer:
            for slab in datasets.slabs(data, steps_each):
                writer.extend(slab)
    return workers * steps_each


def act(writers: list[replaysvc.Writer], seconds: float) -> int:
    """Add single steps at an actor's pace, which leaves a writer little to batch."""
    sources = [datasets.steps("atari", 300 * worker) for worker in range(len(writers))]
    rate, began = len(writers) * STEPS_PER_ACTOR_SECOND, time.monotonic()
    for step in range(count := int(seconds * rate)):
        time.sleep(max(0, began + step / rate - time.monotonic()))
        writers[step % len(writers)].add(next(sources[step % len(writers)]))
    return count


def learn(table: replaysvc.Table, seconds: float, update: bool) -> int:
    rng, count, end = np.random.default_rng(0), 0, time.monotonic() + seconds
    with table.batches(BATCH, LENGTH) as batches:
        while time.monotonic() < end:
            batch, count = next(batches), count + 1
            if update:
                table.update(batch.step_ids, priorities=rng.random((BATCH, LENGTH)))
    table.flush()
    return count


def cpu_costs(bench: Bench, count: int) -> dict[str, float]:
    with shards(bench, count) as group:
        costs = {}
        for name, selector in SELECTORS.items():
            table = group.store.create_table(name, 10**6, selector=selector)
            costs["bulk"] = group.cpu_per_unit(lambda t=table: fill(t, "atari", MEASURED_ACTORS, 2048))
            update = name == "prioritized"
            learn(table, 0.5, update)
            costs[name] = group.cpu_per_unit(lambda t=table, u=update: learn(t, bench.seconds, u))
        writers = [group.connect().table(table.name).writer(worker) for worker in range(MEASURED_ACTORS)]
        act(writers, 1)
        costs["paced"] = group.cpu_per_unit(lambda: act(writers, bench.seconds))
        return costs


def footprint(bench: Bench, actors: int = 100) -> dict[str, float]:
    """Bytes of an idle server, of each actor with a nearly full open chunk, and of a step on disk."""
    with shards(bench, 1) as group, ExitStack() as clients:
        (service,) = group.services
        table = group.store.create_table("footprint", 10**6)
        steps = fill(table, "atari", 1, 8192)
        idle, disk = linux.peak_rss(service.pid), table.stats()["stored_bytes"] / steps
        before = linux.heap(service.pid)
        for worker in range(actors):
            store = clients.enter_context(replaysvc.connect(service.address))
            writer = store.table("footprint").writer(worker)
            writer.extend(next(datasets.slabs("atari", 1000)))
            writer.flush()
        return {"idle": idle, "actor": (linux.heap(service.pid) - before) / actors, "disk": disk}


def print_table(head: list[str], rows: list[list[object]]) -> None:
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)


def report(bench: Bench) -> None:
    rounds = bench.interleave(*(lambda count=count: cpu_costs(bench, count) for count in SHARD_COUNTS))
    cpu = {
        count: {key: median(result[key] for result in results) for key in results[0]}
        for count, results in zip(SHARD_COUNTS, rounds, strict=True)
    }
    lines = [
        ("uniform", f"A uniform {BATCH} x {LENGTH} batch (ms)", 1e3),
        ("prioritized", "A prioritized batch and its update (ms)", 1e3),
        ("paced", f"A step from an actor at {STEPS_PER_ACTOR_SECOND} steps/s (µs)", 1e6),
        ("bulk", "A step written in bulk (µs)", 1e6),
    ]
    print_table(
        ["Server CPU, all shards together", *(f"{count} shard{'s' * (count > 1)}" for count in cpu)],
        [[title, *(f"{costs[key] * unit:.3g}" for costs in cpu.values())] for key, title, unit in lines],
    )

    size = footprint(bench)
    print(
        f"An idle server holds {size['idle'] / 2**20:.0f} MiB, and {size['actor'] / 2**20:.2f} MiB more "
        f"for each actor. A step takes {size['disk']:.0f} bytes of disk."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shards", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each timed load")
    args = parser.parse_args()
    cache.CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=cache.CACHE) as scratch:
        report(Bench(args.rounds, args.seconds, None, Path(scratch)))


if __name__ == "__main__":
    main()
