"""What one server needs for very many steps, streams or tables. `--steps` sizes the first two groups."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks import datasets, linux
from benchmarks.bench import Bench
from benchmarks.cache import log
from benchmarks.datasets import LENGTH
from benchmarks.figures import Figure
from benchmarks.service import Service

STREAMS = 1000
FEW = 1_000_000
SHORT_STREAMS, SHORT_STEPS = 1_000_000, 20
IDLE_TABLES = 500
_MOST_ENVIRONMENTS = 65_536  # of one vector writer
_STEPS_A_CALL = 50 * datasets.CHUNK  # for each stream
_UPDATE_BYTES = 24  # a step's id and its priority

_at_most = partial(Figure, lower_is_better=True, peer=False)


def _service(bench: Bench, capacity: int, selector: str = "Uniform") -> Service:
    service = Service(bench, side="large.Large")
    service.client.call("create", capacity, [])
    service.client.call("select", selector)
    return service


def _load(service: Service, steps: int) -> float:
    """The seconds that it takes. The streams stay open."""
    start, each = time.perf_counter(), steps // STREAMS
    service.client.call("open_streams", STREAMS)
    for done in range(0, each, _STEPS_A_CALL):
        if done:
            log(f"  {done * STREAMS:,} steps after {time.perf_counter() - start:.0f} s")
        service.client.call("extend_streams", min(_STEPS_A_CALL, each - done))
    return time.perf_counter() - start


def _check_length(service: Service, steps: int) -> None:
    if (held := service.client.call("stats")["steps"]) != steps:
        raise RuntimeError(f"the table holds {held:,} steps in place of {steps:,}")


def billion(bench: Bench) -> Iterator[Figure]:
    steps = bench.steps // STREAMS * STREAMS
    large, size = _service(bench, steps), f"{steps / 1e6:,g}M steps"
    seconds = _load(large, steps)
    yield _at_most(
        f"Loading {size} of 8 bytes in {STREAMS:,} streams", "s", [seconds], target=1200 * steps / 1e9
    )
    _check_length(large, steps)
    checked, peaks = large.client.call("check", 100, LENGTH), []
    yield _at_most(f"Files, {size}", "files", [linux.file_count(large.folder)], target=20_000)
    yield _at_most(f"Disk, {size}", "B/step", [linux.disk_bytes(large.folder) / steps])

    def crash() -> float:
        large.client.call("extend_streams", 10)
        peaks.append(linux.peak_rss(large.pid))
        return large.kill_and_restart()

    (restarts,) = bench.interleave(crash)
    yield _at_most(f"First batch after kill -9, {size}", "s", restarts, target=10)
    large.client.call("close_streams")
    _check_length(large, steps)
    checked += large.client.call("check", 100, LENGTH)
    yield Figure("Sampled values that were checked against their ids, all right", "steps", [checked])

    small = _service(bench, FEW)
    _load(small, FEW)
    small.client.call("close_streams")
    small.client.call("check", 100, LENGTH)
    ours, theirs = bench.in_turns(*(partial(s.client.call, "latency", 20) for s in (large, small)))
    yield _at_most(f"Uniform latency at {size}", "ms", ours, "at 1M", theirs, 1.5)
    peak = max(*peaks, linux.peak_rss(large.pid)) / 2**20
    yield _at_most(f"Peak server memory with mapped files, {size}", "MiB", [peak], target=1024)


def prioritized(bench: Bench) -> Iterator[Figure]:
    small, large = (_learn_among_actors(bench, steps) for steps in (FEW, bench.steps))
    size = f"{bench.steps / 1e6:,g}M prioritized steps"
    per_step = (large["memory"] - small["memory"]) / (bench.steps - FEW)
    yield _at_most(f"Server memory with mapped files, {size}", "B/step", [per_step], target=16)
    written, new = [large["written"] / 1e6], [large["new"] / 1e6]
    yield _at_most(f"Written with 24 slow actors, {size}", "MB", written, "new steps and updates", new, 5)
    yield _at_most(f"Longest sample and update, {size}", "ms", [large["longest_ms"]], target=100)


def _learn_among_actors(bench: Bench, steps: int) -> dict[str, float]:
    with bench.scope() as own:
        service = _service(own, steps, "Prioritized")
        _load(service, steps)
        service.client.call("close_streams")
        service.client.call("prioritize_widely", steps // 32)
        processes = service.start_actors(24, "counter", 30)
        service.client.call("learn", 20, 2 * bench.seconds)  # The first use of a window's length costs more.
        inserted, written = service.inserted(), linux.device_writes(service.pid)
        learned = service.client.call("learn", 20, 20 * bench.seconds)
        for process in processes:
            process.call("stop")
        new = (service.inserted() - inserted) * datasets.step_bytes("counter")
        return {
            "memory": linux.rss(service.pid),
            "written": linux.device_writes(service.pid) - written,
            "new": new + learned["updated"] * _UPDATE_BYTES,
            "longest_ms": learned["longest_ms"],
        }


def streams(bench: Bench) -> Iterator[Figure]:
    service = _service(bench, 2 * SHORT_STREAMS * SHORT_STEPS)

    def write(count: int, steps: int) -> None:
        service.client.call("open_streams", count)
        service.client.call("extend_streams", steps)
        service.client.call("close_streams")

    def memory() -> int:
        service.client.call("check", 20, SHORT_STEPS // 2)
        time.sleep(2)  # The server gives freed memory back once it is quiet.
        return linux.rss(service.pid)

    write(1, LENGTH)  # So that the server has loaded all of its code.
    before = memory()
    for done in range(0, SHORT_STREAMS, _MOST_ENVIRONMENTS):
        write(min(_MOST_ENVIRONMENTS, SHORT_STREAMS - done), SHORT_STEPS)
    _check_length(service, LENGTH + SHORT_STREAMS * SHORT_STEPS)
    name = f"Server memory, {SHORT_STREAMS:,} streams of {SHORT_STEPS} steps"
    yield _at_most(name, "B/stream", [(memory() - before) / SHORT_STREAMS], target=500)
    service.kill_and_restart()
    yield _at_most(f"{name}, after a restart", "B/stream", [(memory() - before) / SHORT_STREAMS], target=500)


def idle(bench: Bench) -> Iterator[Figure]:
    service = Service(bench, side="large.Large")
    service.client.call("make_tables", IDLE_TABLES)
    time.sleep(3)

    def share() -> float:
        cpu, start = linux.cpu_seconds(service.pid), time.perf_counter()
        time.sleep(2 * bench.seconds)
        return 100 * (linux.cpu_seconds(service.pid) - cpu) / (time.perf_counter() - start)

    (shares,) = bench.interleave(share)
    yield _at_most(f"Server CPU, {IDLE_TABLES} idle tables", "% of a core", shares, target=2)
