"""A PyTorch dataset of endless batches, for a DataLoader with or without workers."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaysvc.client.read.batch import Batch
from replaysvc.client.table import Table
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, quoted
from replaysvc.learners.replay_buffer import ReplayBuffer
from replaysvc.learners.transitions import Transitions

try:
    from torch import distributed as _distributed
    from torch.utils import data as _data
except ImportError as error:
    raise ModuleNotFoundError("replaysvc.torch needs PyTorch: install the `torch` extra.") from error

__all__ = ["ReplayDataset"]


class ReplayDataset(_data.IterableDataset):  # type: ignore[misc]
    """An endless dataset of whole batches of tensors, so give its DataLoader `batch_size=None`.

    Args:
        source: A `Table` or a `ReplayBuffer`. DataLoader workers need one from `connect`.
        arguments: For `Table.batches` or `ReplayBuffer.sample`, starting with the batch size.
        seed: Gives each worker of each DDP rank a series of its own, which every new iterator repeats. None
            is random.
        options: Likewise for that call, by name.

    Raises:
        InvalidRequest: `source` is something else, or `seed` is out of range.
    """

    def __init__(
        self, source: Table | ReplayBuffer, *arguments: Any, seed: int | None = None, **options: Any
    ) -> None:
        if not isinstance(source, Table | ReplayBuffer):
            raise InvalidRequest(f"A ReplayDataset reads a Table or a ReplayBuffer, not {quoted(source)}.")
        self._source = source
        self._arguments = arguments
        self._options = options
        self._seed = None if seed is None else limits.check_int("seed", seed, 0, 2**128 - 1)

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned has no process group, so it must be told its rank."""
        return vars(self) | {"_pickled_rank": self._rank()}

    def _rank(self) -> int:
        if _distributed.is_available() and _distributed.is_initialized():
            return int(_distributed.get_rank())
        launched_as = os.environ.get("RANK", "")  # torchrun sets it
        return int(launched_as) if launched_as.isdecimal() else vars(self).get("_pickled_rank", 0)

    def __iter__(self) -> Iterator[Batch | Transitions]:
        seeds = self._seeds()
        if isinstance(self._source, ReplayBuffer):
            for seed in seeds:
                yield self._source.sample(*self._arguments, seed=seed, **self._options).torch()
        else:
            with self._source.batches(*self._arguments, seed=next(seeds), **self._options) as batches:
                for batch in batches:
                    yield batch.torch()

    def _seeds(self) -> Iterator[int | None]:
        if self._seed is None:
            return itertools.repeat(None)
        worker = _data.get_worker_info()
        rank = self._rank()
        entropy = [worker.id if worker else 0, self._seed]
        rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(rank,) if rank else ()))
        return (int(rng.integers(2**63)) for _ in itertools.count())
