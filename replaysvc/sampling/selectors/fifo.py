"""Windows in the order in which they were finished."""

import numpy as np

from replaysvc.sampling.queue import earliest_finished
from replaysvc.sampling.selectors.protocol import Picks, Rows
from replaysvc.sampling.selectors.uniform import UniformSelector


class FifoSelector(UniformSelector):
    """A draw that only looks, as an evaluation does, has nothing `unserved` and is uniform."""

    def pick(self, rows: Rows) -> Picks:
        if rows.unserved is None:
            return super().pick(rows)
        valid, (cursors, stride) = self._valid, rows.unserved
        taken = earliest_finished(valid, cursors, stride, len(rows.uniforms))
        ends = [valid.index.slot(stream, start + valid.shape.length - 1) for stream, start in taken]
        return Picks(np.array(ends, np.int64), np.ones(len(ends)))
