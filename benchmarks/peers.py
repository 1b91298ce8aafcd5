"""Starts each peer, fills it, finds its best settings, and gives back a function that measures one round."""

from collections.abc import Callable
from functools import partial
from itertools import product

from benchmarks.bench import Bench, free_port
from benchmarks.cache import best
from benchmarks.timing import Draws
from benchmarks.worker import Worker

TRIAL_SECONDS = 1.0
CHUNK_LENGTHS = (16, 32, 64)
BATCHES_AHEAD = (2, 4, 16, 64)


class Reverb:
    """A Reverb server with one table, and a client in another process."""

    def __init__(self, bench: Bench, capacity: int) -> None:
        self._bench, self._capacity = bench, capacity
        port = free_port()
        server = bench.worker("reverb", "reverb.Server", port, capacity)
        self._target = (f"127.0.0.1:{port}", server.pid)
        self.client = self.new_client()

    def new_client(self) -> Worker:
        return self._bench.worker("reverb", "reverb.Client", *self._target)

    def adding_chunk(self) -> int:
        return best("reverb add", CHUNK_LENGTHS, partial(self.client.call, "add", "atari", TRIAL_SECONDS))

    def sampling_chunk(self, data: str) -> int:
        def rate(chunk: int) -> float:
            self.client.call("fill", data, 4096, chunk)
            return self.client.call("sample", data, TRIAL_SECONDS, 4)["rate"]

        return best(f"reverb {data} chunk", CHUNK_LENGTHS, rate)

    def sequences(self, data: str, seconds: float) -> Callable[[], Draws]:
        self.client.call("fill", data, self._capacity, self.sampling_chunk(data))
        return self._tuned(data, partial(self.client.call, "sample", data), seconds)

    def _tuned(self, name: str, draws: Callable[[float, int], Draws], seconds: float) -> Callable[[], Draws]:
        ahead = best(f"reverb {name} ahead", BATCHES_AHEAD, lambda n: draws(TRIAL_SECONDS, n)["rate"])
        return partial(draws, seconds, ahead)


def torchrl(bench: Bench, data: str, steps: int) -> Callable[[], Draws]:
    sample = partial(bench.worker("torch", "torchrl.Memmap", bench.folder(), data, steps).call, "sample")
    settings = best(
        f"torchrl {data} (prefetch, threads)",
        list(product((0, 2, 4), (1, 2))),
        lambda settings: sample(TRIAL_SECONDS, *settings)["rate"],
    )
    return partial(sample, bench.seconds, *settings)


def dreamer(bench: Bench, steps: int, seconds: float) -> Callable[[], float]:
    server = bench.worker("portal", "dreamer.Server", bench.dreamerv3, steps)
    learner = bench.worker("portal", "dreamer.Learner")

    def cycles(seconds: float, ahead: int) -> float:
        server.call("listen", port := free_port())
        rate = learner.call("cycles", f"127.0.0.1:{port}", seconds, ahead)
        server.call("hang_up")
        return rate

    return partial(cycles, seconds, best("dreamer ahead", (2, 3, 4), partial(cycles, 2 * TRIAL_SECONDS)))
