"""What one shard would bring to a draw, so that a client can share a batch out among several."""

import numpy as np

from replaysvc.core.shape import Shape
from replaysvc.engine.read.attempts import Attempts
from replaysvc.engine.read.picker import Picker
from replaysvc.engine.read.request import DrawRequest
from replaysvc.engine.table.messages import describe
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.waiting import Caller
from replaysvc.v1 import replay_pb2 as pb


def measure(
    state: TableState,
    picker: Picker,
    request: DrawRequest,
    shape: Shape,
    asked: pb.MeasureRequest,
    caller: Caller,
) -> pb.Measures:
    contents = state.contents
    if asked.needs_steps:
        with Attempts(state, caller, request.wait) as attempts:
            seen, why = state.learners.signal.count, "too little data, or the rate limit"
            attempts.wait_for(contents.index.next_arrival + asked.needs_steps, why, seen)
    state.check_open()
    with picker.locked(request):
        found = pb.Measures(counts=[0, 0], steps=contents.steps, inserted=contents.index.next_arrival)
        found.info.CopyFrom(describe(state))
        found.balance = state.selection.balance
        if not shape.length:  # a writer asks, to learn its share of the room
            found.writers = len(np.unique(contents.streams.holders)) - 1  # calls; slot 0 has none
            return found
        sources = picker.sources(shape)
        found.counts[:] = sources.counts
        found.masses[:], found.ranks[:] = zip(*sources.masses(), strict=True)
        found.possible[:] = sources.possible() if asked.wants_possible else ()
        found.longest = contents.index.longest(episode=shape.within_episode) if asked.wants_longest else 0
        if (queue := picker.online_queue(request, shape)) and (windows := sources.sides[0]):
            found.fresh = len(queue.peek(windows.valid, request.batch_size))
        return found
