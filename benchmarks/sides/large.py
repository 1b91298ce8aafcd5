"""Very many steps, streams or tables. A step is 8 bytes, which hold its stream and its position."""

import time

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import BATCH, CHUNK, LENGTH
from benchmarks.sides.replaysvc import TIMEOUT, Client

_POSITION_BITS = 40


def _number(digits: np.ndarray) -> np.ndarray:
    """From big-endian bytes along the last axis."""
    return digits.astype(np.int64) @ 256 ** np.arange(digits.shape[-1], dtype=np.int64)[::-1]


class Large(Client):
    def open_streams(self, streams: int) -> None:
        self._writer = self._table.vector_writer(num_envs=streams, worker="sim")
        self._firsts = np.asarray(self._writer.streams, np.int64) << _POSITION_BITS
        self._position = 0

    def extend_streams(self, steps: int) -> None:
        """Adds this many to each, and flushes."""
        stop = self._position + steps
        for start in range(self._position, stop, CHUNK):
            self._writer.extend({"value": np.arange(start, min(start + CHUNK, stop))[:, None] + self._firsts})
        self._writer.flush()
        self._position = stop

    def close_streams(self) -> None:
        self._writer.close()

    def check(self, batches: int, length: int) -> int:
        """Raises unless each sampled value is the stream and position in its id. Returns how many did."""
        table, rows = self._table, 256
        for _ in range(batches):
            batch = table.sample(rows, length, timeout=TIMEOUT)
            streams, positions = _number(batch.step_ids[..., 8:12]), _number(batch.step_ids[..., 15:])
            if wrong := np.argwhere(batch["value"] != (streams << _POSITION_BITS) + positions).tolist():
                at = tuple(wrong[0])
                raise RuntimeError(f"step {positions[at]} of stream {streams[at]} is {batch['value'][at]:#x}")
        return batches * rows * length

    def prioritize_widely(self, steps: int) -> None:
        """Gives priorities to about this many single steps, so that memory is not saved on untouched ones."""
        table, rng, rows = self._table, np.random.default_rng(), 4096
        for _ in range(1 + steps // rows):
            table.update(table.sample(rows, 1, timeout=TIMEOUT).step_ids, priorities=rng.random(rows))
        table.flush()

    def learn(self, rate: float, seconds: float) -> dict[str, float]:
        """Samples and updates `rate` times a second. A sample also waits for the update before it."""
        table, rng, waits = self._table, np.random.default_rng(), []
        start = time.perf_counter()
        while (before := time.perf_counter()) < start + seconds:
            batch = table.sample(BATCH, LENGTH, timeout=TIMEOUT)
            table.update(batch.step_ids, priorities=rng.random((BATCH, LENGTH), np.float32))
            waits.append(time.perf_counter() - before)
            time.sleep(max(0, 1 / rate - waits[-1]))
        table.flush()
        return {"updated": len(waits) * BATCH * LENGTH, "longest_ms": max(waits) * 1e3}

    def make_tables(self, count: int) -> None:
        for number in range(count):
            with self._store.create_table(f"table-{number}", 1000).writer() as writer:
                writer.extend(next(datasets.slabs("counter", 100)))
