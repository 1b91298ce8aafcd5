"""Buffers of transitions, each filled and used by the same code: ours, Stable-Baselines3's and cpprb's."""

import math
import time
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from benchmarks import datasets, timing
from benchmarks.datasets import ACTION_FLOATS, OBS_FLOATS, TABLE

ROBOT = spaces.Box(-np.inf, np.inf, (OBS_FLOATS,)), spaces.Box(-np.inf, np.inf, (ACTION_FLOATS,))
ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(9)


class _Buffer:
    def __init__(self, capacity: int, envs: int, atari: bool = False) -> None:
        torch.set_num_threads(1)
        self._envs, self._steps = envs, datasets.stacks() if atari else datasets.transitions(envs)
        for step in islice(self._steps, capacity // envs + 1):
            self._add(*step)
        self._errors = np.random.default_rng(0).random(1 << 16)

    def _add(self, *transitions: Any) -> None:
        raise NotImplementedError

    def _sample(self, size: int, tensors: bool) -> Any:
        raise NotImplementedError

    def _update(self, batch: Any, errors: np.ndarray) -> None:
        raise NotImplementedError

    def warm(self, size: int, seconds: float) -> None:
        """A cache fills as it is used, and a learner runs for hours."""
        self.sample(seconds, size, False)

    def sample(self, seconds: float, size: int, tensors: bool) -> float:
        return timing.draws(lambda: self._sample(size, tensors), seconds)["rate"]

    def loop(self, seconds: float, size: int) -> float:
        def cycle() -> None:
            self._add(*next(self._steps))
            self._sample(size, True)

        return timing.draws(cycle, seconds)["rate"]

    def prioritize(self, seconds: float, size: int) -> float:
        def cycle() -> None:
            first = time.perf_counter_ns() % (len(self._errors) - size)
            self._update(self._sample(size, False), self._errors[first : first + size])

        return timing.draws(cycle, seconds)["rate"]


class Ours(_Buffer):
    def __init__(self, capacity: int, envs: int, place: dict[str, Any]) -> None:
        """`place` has a directory or an address, and perhaps a cache_size or prioritized."""
        import replaysvc

        selector = replaysvc.Prioritized() if place.get("prioritized") else replaysvc.Uniform()
        if "address" in place or "cache_size" in place:
            store = (
                replaysvc.connect(place["address"])
                if "address" in place
                else replaysvc.open(place["directory"], cache_size=place["cache_size"])
            )
            self._buffer = replaysvc.ReplayBuffer(
                table=store.create_table(TABLE, capacity, selector=selector)
            )
        else:
            self._buffer = replaysvc.ReplayBuffer(capacity, selector=selector, directory=place["directory"])
        super().__init__(capacity, envs)
        self._buffer.flush()

    def _add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        if self._envs == 1:
            self._buffer.add(obs[0], action[0], reward.item(), next_obs[0], done.item())
        else:
            self._buffer.add_batch(obs, action, reward, next_obs, done, np.zeros_like(done))

    def _sample(self, size: int, tensors: bool) -> Any:
        batch = self._buffer.sample(size)
        return batch.torch() if tensors else batch

    def _update(self, batch: Any, errors: np.ndarray) -> None:
        self._buffer.update_priorities(batch, errors)

    def stream(self, seconds: float, size: int) -> float:
        with closing(self._buffer.batches(size)) as batches:
            return timing.draws(lambda: next(batches).torch(), seconds)["rate"]


class StableBaselines(_Buffer):
    """Their class, or with a directory ours in its place."""

    def __init__(self, capacity: int, envs: int, atari: bool = False, directory: str | None = None) -> None:
        made, options = buffers.ReplayBuffer, {}
        if directory:
            import replaysvc.sb3

            made, options = replaysvc.sb3.ReplayBuffer, {"directory": directory}
        elif atari:  # or it would take twice the memory
            options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        self._buffer = made(capacity, *(ATARI if atari else ROBOT), "cpu", envs, **options)
        self._infos: list[dict[str, Any]] = [{}] * envs
        super().__init__(capacity, envs, atari)

    def _add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        self._buffer.add(obs, next_obs, action, reward, done, self._infos)

    def _sample(self, size: int, tensors: bool) -> Any:
        return self._buffer.sample(size)

    def fill_cache(self) -> float:
        """Sample until hardly a row has to be decoded, and return the seconds that it took."""
        start, before = time.perf_counter(), -math.inf
        while (misses := self._buffer.table.stats()["cache_misses"]) > before + 16:
            before = misses
            for _ in range(16):
                self._buffer.sample(256)
        return time.perf_counter() - start


class Cpprb(_Buffer):
    def __init__(self, capacity: int, prioritized: bool = False) -> None:
        import cpprb

        obs, action = {"shape": OBS_FLOATS}, {"shape": ACTION_FLOATS}
        self._fields = {"obs": obs, "act": action, "rew": {}, "next_obs": obs, "done": {}}
        made = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
        self._buffer = made(capacity, self._fields)
        super().__init__(capacity, 1000)

    def _add(self, *transitions: Any) -> None:
        self._buffer.add(**dict(zip(self._fields, transitions, strict=True)))

    def _sample(self, size: int, tensors: bool) -> Any:
        return self._buffer.sample(size)

    def _update(self, batch: Any, errors: np.ndarray) -> None:
        self._buffer.update_priorities(batch["indexes"], errors)
