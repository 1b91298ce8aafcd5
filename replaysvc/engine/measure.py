"""What one shard would bring to a draw, so that a client can share a batch out among several."""

from typing import NamedTuple

from replaysvc.engine.picking import DrawRequest, Picker
from replaysvc.engine.state import TableState
from replaysvc.engine.waiting import Caller
from replaysvc.sampling.windows import Shape
from replaysvc.v1 import replay_pb2 as pb


class Measures(NamedTuple):
    counts: list[int]
    masses: list[float]
    ranks: list[int]
    fresh: int
    steps: int
    inserted: int
    balance: float
    writers: int
    longest: int
    possible: list[int]


def measure(
    state: TableState,
    picker: Picker,
    request: DrawRequest,
    shape: Shape,
    asked: pb.MeasureRequest,
    caller: Caller,
) -> Measures:
    contents = state.contents
    if needs_steps := asked.needs_steps:
        with state.learners.visit(caller.name) as waiter:
            seen = state.learners.signal.count
            waiter.needs_arrivals = contents.index.next_arrival + needs_steps
            state.learners.hold(waiter, "too little data, or the rate limit")
            state.writers.signal.notify()
            caller.wait(state.learners.signal, seen, request.wait)
    state.check_open()
    counts, weights, fresh, writers = [0, 0], [], 0, 0
    possible: list[int] = []
    with picker.locked(request):
        if shape.length:
            sources = picker.sources(shape)
            counts = sources.counts
            weights = [
                side.mass(part) if side else (0, 0) for side in sources.sides for part in range(sources.parts)
            ]
            if asked.wants_possible:
                possible = sources.possible()
            if (queue := picker.online_queue(request, shape)) and (windows := sources.sides[0]):
                fresh = len(queue.peek(windows, shape.length, request.batch_size))
        else:  # a writer asks, to learn its share of the room
            writers = sum(stream.writer is not None for stream in contents.streams.values())
        return Measures(
            counts,
            [mass for mass, _ in weights],
            [rank for _, rank in weights],
            fresh,
            contents.steps,
            contents.index.next_arrival,
            state.limiter.balance if state.limiter else 0.0,
            writers,
            picker.longest(shape) if asked.wants_longest else 0,
            possible,
        )
