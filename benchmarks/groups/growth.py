"""Ten million steps beside one million. Steps are four floats wide, so that decoding hides nothing."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import TURNS, Bench
from benchmarks.figures import Figure
from benchmarks.service import Service

SIZES = (10_000_000, 1_000_000)


def scale(bench: Bench) -> Iterator[Figure]:
    yield from _compare(bench, "one stream", stream_length=max(SIZES))
    yield from _compare(bench, "10,000 streams", stream_length=1000)


def _compare(bench: Bench, layout: str, stream_length: int) -> Iterator[Figure]:
    def streams(steps: int) -> int:
        return max(1, steps // stream_length)

    services = [Service.filled(bench, "tiny", steps, streams=streams(steps)) for steps in SIZES]
    clients = [service.client for service in services]

    def in_turns(*call: object) -> list[list[float]]:
        return bench.in_turns(*(partial(client.call, *call) for client in clients))

    def select(selector: str) -> None:
        for client in clients:
            client.call("select", selector)
            client.call("latency", 5)

    def latency(selector: str) -> Figure:
        select(selector)
        # `Fifo` serves a window once, and the smaller table must last for every round.
        large, small = in_turns("latency", max(1, 800 // (bench.rounds * TURNS)))
        name = f"{selector} latency at 10M steps, {layout}"
        return Figure(name, "ms", large, "at 1M", small, 1.25, lower_is_better=True, peer=False)

    yield from map(latency, ("Uniform", "Prioritized", "Recency", "Mixture"))
    select("Uniform")
    extra = 32_000
    large, small = in_turns("fill", "tiny", extra, streams(extra))
    yield Figure(f"Insert at 10M steps, {layout}", "steps/s", large, "at 1M", small, 1, peer=False)
    yield latency("Fifo")  # Last, as it uses the steps up.
    for service in services:
        service.stop()
