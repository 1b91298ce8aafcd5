"""Transitions at the sizes that DQN and SAC use, beside buffers in RAM."""

from collections.abc import Iterator
from functools import partial

from benchmarks import linux
from benchmarks.bench import TURNS, Bench
from benchmarks.figures import Figure
from benchmarks.service import Service
from benchmarks.worker import Worker

MILLION, ENVS, STACKS = 1_000_000, 4096, 200_000
SB3, WARM_SECONDS = "Stable-Baselines3", 4


def _ours(bench: Bench, envs: int = 1, **place: object) -> Worker:
    ours = bench.worker(None, "buffers.Ours", MILLION, envs, {"directory": bench.folder(), **place})
    ours.call("warm", 8192, WARM_SECONDS)
    return ours


def _beside(
    bench: Bench,
    name: str,
    target: float | None,
    peer: str,
    ours: Worker,
    theirs: Worker,
    method: str,
    *args: object,
) -> Figure:
    sides = (partial(side.call, method, 2 * bench.seconds / TURNS, *args) for side in (ours, theirs))
    our_rates, their_rates = bench.in_turns(*sides)
    return Figure(name, "batches/s", our_rates, peer, their_rates, target)


def transitions(bench: Bench) -> Iterator[Figure]:
    baselines, ours = bench.worker(None, "buffers.StableBaselines", MILLION, 1), _ours(bench)
    yield _beside(bench, "Add 1 and sample 256, of 1M transitions", 1, SB3, ours, baselines, "loop", 256)
    cpprb = bench.worker("torch", "buffers.Cpprb", MILLION)
    for size, target in ((256, 0.7), (8192, 1)):
        yield _beside(bench, f"Sample {size:,} of 1M", target, "cpprb", ours, cpprb, "sample", size, False)
    ours.close(), cpprb.close()

    adapter = bench.worker(None, "buffers.StableBaselines", MILLION, 1, False, bench.folder())
    adapter.call("warm", 8192, WARM_SECONDS)
    yield _beside(
        bench, "Add 1 and sample 256, through replaysvc.sb3", None, SB3, adapter, baselines, "loop", 256
    )
    adapter.close()

    small = _ours(bench, cache_size="60MiB")
    name = "Sample 256 of a table 4 times the cache"
    yield _beside(bench, name, 0.25, SB3, small, baselines, "sample", 256, True)
    small.close()

    remote = _ours(bench, address=Service(bench).address)
    streamed, plain, theirs = bench.interleave(
        partial(remote.call, "stream", bench.seconds, 256),
        *(partial(side.call, "sample", bench.seconds, 256, True) for side in (remote, baselines)),
    )
    yield Figure("Sample 256 of 1M over gRPC, prefetched", "batches/s", streamed, SB3, theirs, 0.5)
    yield Figure("Sample 256 of 1M over gRPC, one by one", "batches/s", plain, SB3, theirs)


def batched(bench: Bench) -> Iterator[Figure]:
    baselines, ours = bench.worker(None, "buffers.StableBaselines", MILLION, ENVS), _ours(bench, ENVS)
    yield _beside(bench, f"Add {ENVS:,} and sample 8,192, of 1M", 1, SB3, ours, baselines, "loop", 8192)


def prioritized(bench: Bench) -> Iterator[Figure]:
    cpprb, ours = bench.worker("torch", "buffers.Cpprb", MILLION, True), _ours(bench, prioritized=True)
    yield _beside(
        bench, "Sample 256 of 1M by priority, and update", 0.7, "cpprb", ours, cpprb, "prioritize", 256
    )


def stacks(bench: Bench) -> Iterator[Figure]:
    with bench.scope() as own:
        baselines = own.worker(None, "buffers.StableBaselines", STACKS, 1, True)
        ours = own.worker(None, "buffers.StableBaselines", STACKS, 1, True, own.folder())
        ours.call("fill_cache")
        yield _beside(own, "Sample 32 Atari stacks of 200,000", 1, SB3, ours, baselines, "sample", 32, True)
    idle = bench.worker(None, "buffers.StableBaselines", 1, 1, True, bench.folder())
    folder = bench.folder()
    ours = bench.worker(None, "buffers.StableBaselines", MILLION, 1, True, folder)
    yield Figure("Filling the cache with 1M Atari stacks", "s", [ours.call("fill_cache")])
    rates = [ours.call("loop", bench.seconds, 32) for _ in range(bench.rounds)]
    yield Figure("Add 1 and sample 32 Atari stacks of 1M", "batches/s", rates)
    memory = (linux.peak_rss(ours.pid) - linux.rss(idle.pid)) / 2**20
    yield Figure(
        "Peak memory of those, beyond an empty buffer's", "MiB", [memory], target=1024, lower_is_better=True
    )
    yield Figure("Disk of those", "MB", [linux.disk_bytes(folder) / 1e6], target=1000, lower_is_better=True)


def slices(bench: Bench) -> Iterator[Figure]:
    theirs = bench.worker(None, "torchrl.Slices", MILLION, 256, 4)
    ours = bench.worker(None, "torchrl.Slices", MILLION, 256, 4, bench.folder())
    ours.call("sample", WARM_SECONDS)
    yield _beside(bench, "256 slices of 4 steps, of 1M", 3, "TorchRL", ours, theirs, "sample")
