"""Where a stream is cut into chunks and blocks. Writers and the store cut at the same places."""

from typing import NamedTuple

import numpy as np

from replaysvc.core.schema import Array


class Grid(NamedTuple):
    chunk_size: int
    splice: int  # 0 without a reservoir; with one, no chunk spans two splices
    block_steps: int

    def chunk_span(self, position: int) -> tuple[int, int]:
        if not self.splice:
            start = position - position % self.chunk_size
            return start, start + self.chunk_size
        into_splice = position % self.splice
        start = position - into_splice % self.chunk_size
        return start, min(start + self.chunk_size, position - into_splice + self.splice)

    def block_end(self, position: int) -> int:
        start, stop = self.chunk_span(position)
        return min(stop, position - (position - start) % self.block_steps + self.block_steps)

    def chunk_spans(self, positions: Array) -> tuple[Array, Array]:
        if not self.splice:
            starts = positions - positions % self.chunk_size
            return starts, starts + self.chunk_size
        into_splice = positions % self.splice
        starts = positions - into_splice % self.chunk_size
        return starts, np.minimum(starts + self.chunk_size, positions - into_splice + self.splice)

    def block_ends(self, positions: Array) -> Array:
        starts, stops = self.chunk_spans(positions)
        ends: Array = np.minimum(
            stops, positions - (positions - starts) % self.block_steps + self.block_steps
        )
        return ends
