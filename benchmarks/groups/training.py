"""Stable-Baselines3's algorithms on their buffer and on ours."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.figures import Figure, column
from benchmarks.groups.buffers import SB3

SEEDS = 0, 1, 2


def training(bench: Bench) -> Iterator[Figure]:
    for algorithm, task, steps in (("DQN", "CartPole", 30_000), ("SAC", "Pendulum", 5000)):
        ours, theirs = zip(*(_pair(bench, algorithm, steps, seed) for seed in SEEDS), strict=True)
        name = f"{algorithm} on {task}, {steps:,} steps"
        seconds = column(ours, "seconds"), SB3, column(theirs, "seconds")
        yield Figure(f"Wall time of {name}", "s", *seconds, 1.05, lower_is_better=True)
        returns = column(ours, "return"), "its own buffer", column(theirs, "return")
        yield Figure(f"Return of {name}", "an episode", *returns, peer=False)


def _pair(bench: Bench, algorithm: str, steps: int, seed: int) -> list[dict[str, float]]:
    with bench.scope() as own:
        going = runs = [
            own.worker(None, "training.Run", algorithm, steps, seed, at) for at in (own.folder(), None)
        ]
        while going:
            going = [run for run in going if run.call("turn")]
        return [run.call("result") for run in runs]
