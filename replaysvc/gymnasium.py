"""Plays Gymnasium environments into a buffer, storing real transitions and no others."""

import copy
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from replaysvc.client.table import Table
from replaysvc.client.values import as_array
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, SchemaError, quoted
from replaysvc.core.nested import map_leaves
from replaysvc.core.schema import Array
from replaysvc.learners.replay_buffer import ReplayBuffer

try:
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.vector.utils import iterate
except ImportError as error:
    raise ModuleNotFoundError(
        "replaysvc.gymnasium needs Gymnasium 1.1: install the `gymnasium` extra."
    ) from error

__all__ = ["Collector", "Episode"]


class Episode(NamedTuple):
    """An episode that has ended.

    Attributes:
        env: The number of its environment.
        length: Its transitions.
        total_reward: The sum of its rewards, not discounted.
    """

    env: int
    length: int
    total_reward: float


class Collector:
    """Steps a single or vector environment into a buffer, with one stream for each environment.

    Args:
        env: A Gymnasium environment, or a vector of them in any autoreset mode.
        target: A `ReplayBuffer`, or a `Table` on which it opens one.
        worker: With a table, the label of its streams.
        seed: For the reset at its first step.

    Attributes:
        buffer: The `ReplayBuffer` that it fills.

    Raises:
        InvalidRequest: `target` is something else, or the autoreset mode is unknown.
    """

    def __init__(
        self, env: Any, target: ReplayBuffer | Table, *, worker: int | str = 0, seed: int | None = None
    ) -> None:
        self._env = env
        self._is_vector = isinstance(env, VectorEnv)
        self._mode = _autoreset_mode(env) if self._is_vector else AutoresetMode.DISABLED
        self._in_batches = (
            self._is_vector
            and env.num_envs <= limits.ENVIRONMENTS
            and all(map(_holds_arrays, (env.observation_space, env.action_space)))
        )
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
        """Play on from where the last call stopped.

        Args:
            policy: Gives the action, or the batch of them, for an observation. None plays at random.
            steps: How often to call the environment's `step`.

        Returns:
            An `Episode` for each that ended.

        Raises:
            SchemaError: A value does not fit the table's fields. After any error, the next call resets.
            InvalidRequest: `steps` is out of range, or the environment gave no final observation.
        """
        episodes: list[Episode] = []
        for _ in range(limits.check_int("steps", steps, 0, limits.CAPACITY)):
            if self._obs is None:
                self._reset()
            # Copied, since an environment may write each observation into the same array.
            obs = _copied(self._obs)
            action = self._env.action_space.sample() if policy is None else policy(self._obs)
            # If the step fails, the environment's state is unknown, and the next call starts afresh.
            self._obs = None
            self._obs = self._step(obs, _copied(action), episodes)
        return episodes

    def _reset(self) -> None:
        self._resetting[:] = self._lengths[:] = self._rewards[:] = 0
        self._obs, self._seed = self._env.reset(seed=self._seed)[0], None

    def _step(self, obs: Any, action: Any, episodes: list[Episode]) -> Any:
        """Store the transitions, add the episodes that ended, and return the next observation."""
        env, mode = self._env, self._mode
        # The environment gets a copy of its own, since some scale or clip the action in place.
        new_obs, *numbers, info = env.step(_copied(action))
        if len(numbers) != 3:
            raise InvalidRequest(
                f"The environment's step returned {len(numbers) + 2} values, not Gymnasium's five: "
                "observation, reward, terminated, truncated and info."
            )
        rewards, terminals, cut_offs = map(self._one_each, ("reward", "terminated", "truncated"), numbers)
        ended = np.logical_or(terminals, cut_offs) & ~self._resetting
        finishing = np.flatnonzero(ended)
        # By who is done, since not every environment gives the mask `_final_obs`.
        finals = _finals(info, finishing) if mode == AutoresetMode.SAME_STEP and len(finishing) else None
        store = self._store_batch if self._in_batches else self._store_each
        store(obs, action, new_obs, (rewards, terminals, cut_offs), finals, finishing)
        np.add(self._lengths, 1, out=self._lengths, where=~self._resetting)
        np.add(self._rewards, rewards, out=self._rewards, where=~self._resetting)
        if len(finishing):
            totals = finishing, self._lengths[finishing], self._rewards[finishing]
            episodes.extend(map(Episode, *(column.tolist() for column in totals)))
            self._lengths[finishing] = self._rewards[finishing] = 0

        if mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif mode == AutoresetMode.DISABLED and ended.any():
            new_obs, _ = env.reset(options={"reset_mask": ended}) if self._is_vector else env.reset()
        return new_obs

    def _store_batch(
        self, obs: Any, action: Any, new_obs: Any, numbers: tuple[Array, ...], finals: Any, finishing: Array
    ) -> None:
        space = self._env.observation_space
        after = _batch(space, new_obs)
        if finals is not None:
            after = _with_finals(space, after, finals, finishing)
        before, actions = _batch(space, obs), _batch(self._env.action_space, action)
        writer = self.buffer._batch_writer(self._count)
        writer.add(before, actions, numbers[0], after, numbers[1], numbers[2], None, mask=~self._resetting)

    def _store_each(
        self, obs: Any, action: Any, new_obs: Any, numbers: tuple[Array, ...], finals: Any, finishing: Array
    ) -> None:
        """For a single environment, and for spaces whose batches are not arrays."""
        before, after = self._each("observation", obs), self._each("observation", new_obs)
        actions, (rewards, terminals, cut_offs) = self._each("action", action), numbers
        if finals is not None:
            if _is_nested_batch(self._env.observation_space, finals):
                finals = list(iterate(self._env.observation_space, finals))
            for i in finishing.tolist():
                after[i] = _widened(self._env.single_observation_space, finals[i])
        for i in np.flatnonzero(~self._resetting).tolist():
            stream = i if self._is_vector else None
            self.buffer.add(
                before[i], actions[i], rewards[i], after[i], terminals[i], cut_offs[i], env=stream
            )

    def _one_each(self, name: str, value: Any) -> Array:
        array = as_array(name, value)
        if array.size != self._count:
            raise SchemaError(
                f"Field {quoted(name)} must have one number for each environment, not {array.shape}."
            )
        return array.reshape(self._count)

    def _each(self, kind: str, value: Any) -> list[Any]:
        """Each environment's observation or action."""
        space = getattr(self._env, f"{kind}_space")
        if not self._is_vector:
            return [_widened(space, value)]
        return list(iterate(space, _widened(space, value)))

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


def _finals(info: Any, finishing: Array) -> Any:
    """The final observations: a whole batch, or one object for each environment."""
    if not isinstance(info, list):
        return _final_obs(info)
    finals = np.empty(len(info), object)  # as DictInfoToList gives it
    for i in finishing.tolist():
        finals[i] = _final_obs(info[i])
    return finals


def _is_nested_batch(space: Any, finals: Any) -> bool:
    """Gymnasium gives one object for each environment, and batched simulators give a whole batch."""
    return isinstance(finals, Mapping) or (isinstance(finals, tuple) and isinstance(space, spaces.Tuple))


def _with_finals(space: Any, batch: Any, finals: Any, finishing: Array) -> Any:
    """A copy of `batch` with the final observations in the rows of the environments that are finishing."""

    def merged(space: Any, batch: Any, finals: Any, keys: tuple[Any, ...]) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: merged(sub, batch[key], finals, (*keys, key)) for key, sub in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(merged(sub, batch[n], finals, (*keys, n)) for n, sub in enumerate(space.spaces))
        if whole:
            rows = as_array("final_obs", reduce(getitem, keys, finals))[finishing]
        else:
            rows = as_array("final_obs", [reduce(getitem, keys, finals[i]) for i in finishing.tolist()])
        rows, batch = _widened(space, rows), as_array("obs", batch)
        if rows.shape[1:] != batch.shape[1:]:
            raise SchemaError(f"A final observation has shape {rows.shape[1:]}, not {batch.shape[1:]}.")
        # In a dtype that holds both, so that the buffer can refuse a value that does not fit its field.
        batch = batch.astype(np.result_type(batch, rows))
        batch[finishing] = rows
        return batch

    listed = isinstance(finals, list | tuple) or (isinstance(finals, np.ndarray) and finals.dtype == object)
    whole = not listed or _is_nested_batch(space, finals)
    return merged(space, batch, finals, ())


def _holds_arrays(space: Any) -> bool:
    """Whether a batch of this space is arrays with a leading axis of environments."""
    if isinstance(space, spaces.Dict):
        return all(map(_holds_arrays, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_holds_arrays, space.spaces))
    return isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary)


def _batch(space: Any, value: Any) -> Any:
    """A batch with the space's own structure, in which a tuple is never the axis of environments."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        return {key: _batch(sub, value[key]) for key, sub in space.spaces.items() if key in value}
    if isinstance(space, spaces.Tuple) and isinstance(value, tuple | list) and len(value) == len(space):
        return tuple(map(_batch, space.spaces, value))
    return _widened(space, list(value) if isinstance(value, tuple) else value)


def _final_obs(info: Mapping[str, Any]) -> Any:
    for key in ("final_obs", "final_observation"):  # the second is its name before Gymnasium 1.0
        if key in info:
            return info[key]
    raise InvalidRequest("The environment's autoreset_mode is SAME_STEP, but it gave no info['final_obs'].")


def _copied(value: Any) -> Any:
    return map_leaves(lambda x: x.detach().clone() if hasattr(x, "detach") else copy.deepcopy(x), value)


def _widened(space: Any, value: Any) -> Any:
    """Bools and whole numbers in their Box's dtype, so that they fix no field as narrower than its space."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        return {key: _widened(space.spaces.get(key), item) for key, item in value.items()}
    if isinstance(space, spaces.Tuple) and isinstance(value, tuple | list) and len(value) == len(space):
        return tuple(map(_widened, space.spaces, value))
    if isinstance(space, spaces.Box):
        array = as_array("an observation or action", value)
        narrower = "biu" if space.dtype.kind == "f" else "b"
        return array.astype(space.dtype) if array.dtype.kind in narrower else value
    return value
