"""Plays Gymnasium environments into a buffer, storing real transitions and no others."""

import copy
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from replaysvc import limits
from replaysvc.client.table import Table
from replaysvc.errors import InvalidRequest, quoted
from replaysvc.replay_buffer import ReplayBuffer

try:
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.vector.utils import iterate
except ImportError as error:
    raise ModuleNotFoundError(
        "replaysvc.gymnasium needs Gymnasium 1.1: install the `gymnasium` extra."
    ) from error

__all__ = ["Collector", "Episode"]


class Episode(NamedTuple):
    env: int
    length: int
    total_reward: float


class Collector:
    """Steps a single or vector environment, with one stream for each environment.

    `target` is a `ReplayBuffer`, or a table, on which it opens one for `worker`. It resets the
    environment with `seed` at its first step, and later calls of `collect` carry on from there.
    """

    def __init__(
        self, env: Any, target: ReplayBuffer | Table, *, worker: int | str = 0, seed: int | None = None
    ) -> None:
        self._env = env
        self._is_vector = isinstance(env, VectorEnv)
        self._mode = _autoreset_mode(env) if self._is_vector else AutoresetMode.DISABLED
        self._owns_buffer = not isinstance(target, ReplayBuffer)
        self.buffer = (
            target if isinstance(target, ReplayBuffer) else ReplayBuffer(table=target, worker=worker)
        )
        self._seed = seed
        self._count: int = env.num_envs if self._is_vector else 1
        self._obs: Any = None
        self._resetting = np.zeros(self._count, bool)  # under NEXT_STEP: whose next step is only a reset
        self._lengths = np.zeros(self._count, int)
        self._rewards = np.zeros(self._count)

    def collect(self, policy: Callable[[Any], Any] | None, steps: int) -> list[Episode]:
        """Step `steps` times by `policy(obs)`, or at random for None, and return the episodes that ended."""
        episodes: list[Episode] = []
        for _ in range(limits.check_int("steps", steps, 0, limits.CAPACITY)):
            if self._obs is None:
                self._reset()
            # Copied, since an environment may write each observation into the same array.
            obs = copy.deepcopy(self._obs)
            action = self._env.action_space.sample() if policy is None else policy(self._obs)
            try:
                episodes += self._step(obs, action)
            except BaseException:
                self._obs = None  # the environment's state is unknown, so the next call starts afresh
                raise
        return episodes

    def _reset(self) -> None:
        self._obs, _ = self._env.reset(seed=self._seed)
        self._seed = None
        self._resetting[:] = self._lengths[:] = self._rewards[:] = 0

    def _step(self, obs: Any, action: Any) -> list[Episode]:
        env, mode = self._env, self._mode
        self._obs, reward, terminated, truncated, info = env.step(action)
        rewards, terminals, cut_offs = (np.reshape(x, self._count) for x in (reward, terminated, truncated))
        ended = np.logical_or(terminals, cut_offs) & ~self._resetting
        before, after = self._each(env.observation_space, obs), self._each(env.observation_space, self._obs)
        actions = self._each(env.action_space, action)
        episodes = []
        for i in np.flatnonzero(~self._resetting).tolist():
            # Indexed by who is done, since not every environment gives the mask `_final_obs`.
            next_obs = _final_obs(info, i) if ended[i] and mode == AutoresetMode.SAME_STEP else after[i]
            stream = i if self._is_vector else None
            self.buffer.add(
                before[i], actions[i], rewards[i], next_obs, terminals[i], cut_offs[i], env=stream
            )
            self._lengths[i] += 1
            self._rewards[i] += rewards[i]
            if ended[i]:
                episodes.append(Episode(i, int(self._lengths[i]), float(self._rewards[i])))
                self._lengths[i] = self._rewards[i] = 0
        if mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif mode == AutoresetMode.DISABLED and episodes:
            self._obs, _ = env.reset(options={"reset_mask": ended}) if self._is_vector else env.reset()
        return episodes

    def _each(self, space: Any, value: Any) -> list[Any]:
        return list(iterate(space, value)) if self._is_vector else [value]

    def close(self) -> None:
        """Flush and end its streams, unless the buffer is the caller's. The environment stays open."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._owns_buffer:
            self.buffer.__exit__(kind, error, traceback)


def _autoreset_mode(env: Any) -> Any:
    # Some classes share one metadata dict, which then tells the mode of the instance that was made last.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = getattr(env.unwrapped, "autoreset_mode", declared)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidRequest(f"The environment has the unknown autoreset_mode {quoted(mode)}.") from None


def _final_obs(info: Any, index: int) -> Any:
    if "final_obs" not in info:
        raise InvalidRequest(
            "The environment's autoreset_mode is SAME_STEP, but it gave no info['final_obs']."
        )
    return info["final_obs"][index]
