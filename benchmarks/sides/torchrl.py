"""TorchRL's memory-mapped storage with `SliceSampler`."""

import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler

from benchmarks import datasets, timing
from benchmarks.datasets import BATCH, LENGTH


class Memmap:
    def __init__(self, folder: str, data: str, steps: int) -> None:
        self._storage = LazyMemmapStorage(steps, scratch_dir=folder)
        buffer = ReplayBuffer(storage=self._storage)
        for slab in datasets.slabs(data, steps):
            size = len(slab["obs"])
            # One trajectory, so that slices cross episodes as every other side's windows do.
            buffer.extend(TensorDict(slab | {"stream": torch.zeros(size, dtype=torch.int32)}, [size]))

    def sample(self, seconds: float, prefetch: int, threads: int) -> timing.Draws:
        torch.set_num_threads(threads)
        buffer = ReplayBuffer(
            storage=self._storage,
            sampler=SliceSampler(slice_len=LENGTH, traj_key="stream", cache_values=True),
            batch_size=BATCH * LENGTH,
            prefetch=prefetch or None,
        )
        assert buffer.sample()["obs"].shape[0] == BATCH * LENGTH
        return timing.draws(buffer.sample, seconds)
