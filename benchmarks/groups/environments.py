"""Many sources of steps: environments behind one vector writer, and actors with a connection each."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import linux, release
from benchmarks.bench import Bench
from benchmarks.cache import ROOT
from benchmarks.figures import Figure, column
from benchmarks.service import Service

ROBOTS, GAMES = 4096, 64
ACTORS, ACTOR_RATE = 256, 30


def _service(bench: Bench, capacity: int) -> Service:
    service = Service(bench, side="environments.Environments")
    service.client.call("create", capacity, [])
    return service


def vector(bench: Bench) -> Iterator[Figure]:
    yield from _robots(bench)
    yield from _games(bench)


def _robots(bench: Bench) -> Iterator[Figure]:
    many, one = _service(bench, 1000 * ROBOTS), _service(bench, 1000 * ROBOTS)
    seconds = 2 * bench.seconds  # So that each stream gets several blocks.
    with linux.most_threads(many.pid, many.client.pid) as threads:
        ours, bulk = bench.interleave(
            partial(many.client.call, "step_robots", ROBOTS, seconds),
            partial(one.client.call, "extend_robots", ROBOTS, seconds),
        )
    name = f"{ROBOTS:,} environments of 48 + 12 floats"
    yield Figure(name, "steps/s", ours, target=500_000)
    yield Figure(name, "steps/s", ours, "one writer's `extend`", bulk, 0.5, peer=False)
    for process, most in zip(("server", "client"), threads, strict=True):
        yield Figure(
            f"Most threads in the {process} meanwhile", "threads", [most], target=32, lower_is_better=True
        )
    many.stop()
    one.stop()


def _games(bench: Bench) -> Iterator[Figure]:
    many, one = _service(bench, 1_000_000), _service(bench, 1_000_000)
    ours, plain = bench.interleave(
        partial(many.client.call, "step_games", GAMES, bench.seconds),
        partial(one.client.call, "add", "atari", bench.seconds),
    )
    yield Figure(f"{GAMES} Atari environments", "steps/s", ours, "one writer", plain, 1, peer=False)
    many.stop()
    one.stop()

    steps = GAMES * 2048
    many, one = _service(bench, steps), _service(bench, steps)
    many.client.call("fill_games", GAMES, steps)
    one.client.call("fill", "atari", steps)
    many.stop()
    one.stop()
    ours, plain = ([linux.disk_bytes(service.folder) / steps] for service in (many, one))
    name = f"Disk, {GAMES} Atari environments"
    yield Figure(name, "B/step", ours, "one writer", plain, 1.1, lower_is_better=True, peer=False)


def actors(bench: Bench) -> Iterator[Figure]:
    released = release.unpack(bench.folder())
    # One after the other: even the idle connections of one side would slow the other.
    ours, *theirs = (_slow_actors(bench, code) for code in (ROOT, released) if code)
    name = f"Server CPU, {ACTORS} actors at {ACTOR_RATE} steps/s"
    written = f"Written meanwhile, of {ACTORS * ACTOR_RATE:,} offered"
    if theirs:
        cpu, old = column(ours, "cpu"), column(theirs[0], "cpu")
        yield Figure(name, "µs/step", cpu, "release 0.1", old, 0.25, lower_is_better=True, peer=False)
        yield Figure(written, "steps/s", column(ours), "release 0.1", column(theirs[0]), peer=False)
    else:
        yield Figure(f"{name} (release 0.1 skipped: git lacks it)", "µs/step", column(ours, "cpu"))
        yield Figure(written, "steps/s", column(ours))


def _slow_actors(bench: Bench, code: Path) -> list[dict[str, float]]:
    def measure() -> dict[str, float]:
        steps, cpu, start = service.inserted(), linux.cpu_seconds(service.pid), time.perf_counter()
        time.sleep(4 * bench.seconds)
        steps, cpu = service.inserted() - steps, linux.cpu_seconds(service.pid) - cpu
        return {"rate": steps / (time.perf_counter() - start), "cpu": cpu / steps * 1e6}

    with bench.scope() as own:
        service = Service(own, code=code)
        service.client.call("create", 1_000_000, [])
        processes = service.start_actors(ACTORS, "states", ACTOR_RATE)
        time.sleep(2)
        (rounds,) = bench.interleave(measure)
        for process in processes:
            process.kill()  # Those of the release are so far behind that a flush takes minutes.
    return rounds
