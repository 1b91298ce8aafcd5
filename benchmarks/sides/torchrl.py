"""TorchRL's memory-mapped storage with `SliceSampler`."""

import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, SliceSampler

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


class Slices:
    """Short slices within episodes: theirs with its cache of trajectories, or with a directory ours."""

    def __init__(self, steps: int, slices: int, length: int, directory: str | None = None) -> None:
        torch.set_num_threads(1)
        if directory:
            import replaysvc.torchrl

            self._buffer = replaysvc.torchrl.ReplayBuffer(
                steps, batch_size=slices * length, slice_len=length, directory=directory
            )
        else:
            sampler = SliceSampler(slice_len=length, traj_key="episode", cache_values=True)
            self._buffer = ReplayBuffer(
                storage=LazyTensorStorage(steps), sampler=sampler, batch_size=slices * length
            )
        for episode in range(steps // datasets.EPISODE):
            self._buffer.extend(self._episode(episode, datasets.EPISODE))

    def _episode(self, number: int, steps: int) -> TensorDict:
        data = {
            "observation": torch.randn(steps, datasets.OBS_FLOATS),
            "action": torch.randn(steps, datasets.ACTION_FLOATS),
            "reward": torch.randn(steps),
            "episode": torch.full((steps,), number),
        }
        return TensorDict(data, [steps])

    def sample(self, seconds: float) -> float:
        return timing.draws(self._buffer.sample, seconds)["rate"]
