"""What the machine can do with a batch's observations when there is no sampling, checksum or network."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zstandard

from benchmarks import datasets, timing
from benchmarks.datasets import BATCH, LENGTH

BLOCK = 32


class Limits:
    def __init__(self, data: str) -> None:
        self._obs = datasets.load(data)["obs"]
        compressor = zstandard.ZstdCompressor(level=3)
        self._blocks = [
            compressor.compress(self._obs[start : start + BLOCK].tobytes())
            for start in range(0, len(self._obs), BLOCK)
        ]

    def _starts(self, rng: np.random.Generator) -> list[int]:
        return rng.integers(len(self._obs) - LENGTH, size=BATCH).tolist()

    def _decoder(self) -> Callable[[], None]:
        rng, decompressor = np.random.default_rng(), zstandard.ZstdDecompressor()
        out = np.empty((BATCH, BLOCK + LENGTH, *self._obs.shape[1:]), self._obs.dtype)

        def decode() -> None:
            for row, start in zip(out, self._starts(rng), strict=True):
                # A block is decoded from its start, wherever in it the window begins.
                for index, first in enumerate(range(start - start % BLOCK, start + LENGTH, BLOCK)):
                    target = row[index * BLOCK :][: min(BLOCK, start + LENGTH - first)]
                    reader = decompressor.stream_reader(self._blocks[first // BLOCK])
                    reader.readinto(target.data.cast("B"))

        return decode

    def decode(self, seconds: float) -> float:
        return timing.draws(self._decoder(), seconds)["rate"]

    def decode_on_all_cores(self, seconds: float) -> float:
        cores = len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(cores) as pool:
            return sum(pool.map(self.decode, [seconds] * cores))

    def copy(self, seconds: float) -> float:
        rng = np.random.default_rng()
        out = np.empty((BATCH, LENGTH, *self._obs.shape[1:]), self._obs.dtype)

        def copy() -> None:
            for row, start in zip(out, self._starts(rng), strict=True):
                row[...] = self._obs[start : start + LENGTH]

        return timing.draws(copy, seconds)["rate"]
