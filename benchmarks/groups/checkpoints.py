"""What a checkpoint or a fork of a large table costs."""

from collections.abc import Iterator

from benchmarks import datasets, linux
from benchmarks.bench import Bench
from benchmarks.figures import Figure
from benchmarks.service import Service

FRAME_BYTES = 5 * 10**9


def checkpoints(bench: Bench) -> Iterator[Figure]:
    service = Service.filled(bench, "atari", FRAME_BYTES // datasets.load("atari")["obs"][0].nbytes + 1)
    size = f"{FRAME_BYTES / 1e9:g} GB of frames"
    for method in ("checkpoint", "fork"):
        seconds, growth = [], []
        for number in range(bench.rounds):
            service.client.call("leave_open", "atari", 1000)
            before = linux.disk_bytes(service.folder)
            seconds.append(service.client.call("seconds_for", method, f"{method}-{number}"))
            growth.append(100 * (linux.disk_bytes(service.folder) / before - 1))
        yield Figure(f"`{method}` of {size}", "s", seconds, target=1, lower_is_better=True)
        yield Figure(f"More disk after `{method}`", "%", growth, target=1, lower_is_better=True)
    seconds = [service.client.call("seconds_for", "restore", f"checkpoint-{n}") for n in range(bench.rounds)]
    yield Figure(f"`restore` of {size}", "s", seconds, lower_is_better=True)
