"""Five million Atari steps: priorities, memory, restarts and cold reads."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import datasets, linux
from benchmarks.bench import Bench
from benchmarks.cache import log
from benchmarks.figures import Figure
from benchmarks.service import Service

STEPS = 5_000_000

# The filled directory, and the peak memory of the server that filled it.
_filling_peak: dict[Path, int] = {}


def _five_million(bench: Bench, selector: str = "Uniform", cache_size: str | None = None) -> Service:
    """A new server on the run's one table of five million Atari steps."""
    folder = bench.shared / "five-million"
    if folder not in _filling_peak:
        log(f"  writing {STEPS:,} Atari steps")
        filler = Service.filled(bench, "atari", STEPS, folder=folder)
        _filling_peak[folder] = linux.peak_rss(filler.pid)
        filler.stop()
    service = Service(bench, folder, cache_size)
    if selector != "Uniform":
        # Later groups share the table, and expect it as it was.
        service.client.call("select", selector)
        bench.stack.callback(service.client.call, "select", "Uniform")
    return service


def priorities(bench: Bench) -> Iterator[Figure]:
    # The small table is big enough to fill the same cache, so the difference is what the steps cost.
    few, cache_size = 250_000, "32MiB"
    large = _five_million(bench, "Prioritized", cache_size)
    small = Service.filled(bench, "atari", few, cache_size=cache_size)
    small.client.call("select", "Prioritized")
    small.kill_and_restart()  # Neither heap holds what is left over from writing.
    for service in (small, large):
        # A count, not a time: on any machine it fills the cache and reaches nearly every chunk.
        service.client.call("scatter_priorities", 1000)
    per_step = (linux.heap(large.pid) - linux.heap(small.pid)) / (STEPS - few)
    small.stop()
    yield Figure("Server heap with priorities", "B/step", [per_step], target=32, lower_is_better=True)

    def prioritized() -> float:
        large.client.call("select", "Prioritized")
        return large.client.call("prioritize", bench.seconds)

    def uniform() -> float:
        large.client.call("select", "Uniform")
        return large.client.call("sample", bench.seconds)["rate"]

    ours, plain = bench.interleave(prioritized, uniform)
    yield Figure(
        "Prioritized sample and update, 5M steps", "batches/s", ours, "uniform", plain, 0.5, peer=False
    )


def restart(bench: Bench) -> Iterator[Figure]:
    service = _five_million(bench)
    service.client.call("sample", 5 * bench.seconds)
    peak = max(linux.peak_rss(service.pid), _filling_peak[service.folder]) / 2**20
    yield Figure(
        "Peak server memory, 5M steps, 256 MiB cache", "MiB", [peak], target=512, lower_is_better=True
    )

    def crash() -> float:
        service.client.call("leave_open", "atari", 1000)
        return service.kill_and_restart()

    (seconds,) = bench.interleave(crash)
    yield Figure("First batch after kill -9, 5M steps", "s", seconds, target=3, lower_is_better=True)


def cold(bench: Bench) -> Iterator[Figure]:
    service = _five_million(bench)
    batches = 100  # Few enough to leave nearly all of the table cold.
    served = batches * datasets.BATCH * datasets.LENGTH
    rates, read = [], []
    for _ in range(bench.rounds):
        service.kill_and_restart()  # Empties the server's own cache.
        linux.evict(service.folder)
        before = linux.device_reads(service.pid)
        rates.append(service.client.call("sample_cold", batches))
        read.append((linux.device_reads(service.pid) - before) / served)
    yield Figure("16 x 65 from a cold disk, 5M steps", "batches/s", rates)
    stored = linux.disk_bytes(service.folder) / STEPS
    for kind, size in (("stored", stored), ("decoded", datasets.step_bytes("atari"))):
        yield Figure("Read from a cold disk per step served", "B", read, kind, [size], peer=False)
