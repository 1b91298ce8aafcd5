"""The in-memory transition buffers of cpprb and Stable-Baselines3."""

import cpprb
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks import datasets, timing
from benchmarks.datasets import TRANSITIONS


class Cpprb:
    def __init__(self, steps: int) -> None:
        state = {"shape": 64}
        fields = {"obs": state, "act": {"dtype": np.int32}, "rew": {}, "next_obs": state, "done": {}}
        self._buffer = cpprb.ReplayBuffer(steps, fields)
        for transition in datasets.transitions(steps):
            self._buffer.add(**dict(zip(fields, transition, strict=True)))

    def sample_transitions(self, seconds: float) -> timing.Draws:
        return timing.draws(lambda: self._buffer.sample(TRANSITIONS), seconds)


class StableBaselines:
    def __init__(self, steps: int) -> None:
        states = spaces.Box(-np.inf, np.inf, (64,), np.float32)
        self._buffer = ReplayBuffer(steps, states, spaces.Discrete(18), device="cpu")
        for obs, action, reward, next_obs, terminated in datasets.transitions(steps):
            self._buffer.add(obs, next_obs, action, reward, terminated, [{}])

    def sample_transitions(self, seconds: float) -> timing.Draws:
        return timing.draws(lambda: self._buffer.sample(TRANSITIONS), seconds)
