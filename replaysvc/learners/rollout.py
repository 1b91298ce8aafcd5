"""On-policy rollouts for PPO and A2C."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replaysvc.client import values as conversion
from replaysvc.client.read.batch import Batch
from replaysvc.client.tensors import as_index, to_tensors
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, SchemaError
from replaysvc.core.nested import KeyPath, map_leaves, unflatten
from replaysvc.core.schema import Array, Schema
from replaysvc.learners.returns import gae, real_array

_FLAGS = ("terminated", "truncated")


class Rollout(NamedTuple):
    """Steps with their advantages and returns. Every array starts with the axes of `advantages`.

    Attributes:
        steps: A `Batch` of the steps' values, by name.
        advantages: That of each step.
        returns: Each step's advantage plus its value.
    """

    steps: Batch
    advantages: Any
    returns: Any

    def minibatches(
        self, batch_size: int, seed: int | np.random.Generator | None = None
    ) -> Iterator["Rollout"]:
        """Go through every step of every environment once, shuffled.

        Args:
            batch_size: The steps in each minibatch. The last one may have fewer.
            seed: A number or a NumPy generator that fixes the order. None is random.

        Returns:
            An iterator of `Rollout`, each with one leading axis.

        Raises:
            InvalidRequest: An argument is out of range.
        """
        batch_size = limits.check_int("batch_size", batch_size, 1, limits.CAPACITY)
        if seed is not None and not isinstance(seed, np.random.Generator):
            seed = limits.check_int("seed", seed, 0, 2**128 - 1)
        shape = tuple(self.advantages.shape)
        order = np.random.default_rng(seed).permutation(math.prod(shape))
        starts = range(0, len(order), batch_size)
        return (self._at(np.unravel_index(order[start : start + batch_size], shape)) for start in starts)

    def _at(self, index: tuple[Array, ...]) -> "Rollout":
        steps = Batch(map_leaves(lambda array: array[index], self.steps))
        return Rollout(steps, self.advantages[index], self.returns[index])

    def torch(self, device: Any = None, *, pin_memory: bool = False) -> "Rollout":
        """Convert to tensors.

        Args:
            device: Where to put them. On the CPU, those that keep their dtype share the arrays' memory.
            pin_memory: Whether to copy them through pinned memory, where CUDA is available.

        Returns:
            A `Rollout` of tensors, with int64 discrete actions.

        Raises:
            ReplayError: PyTorch is not installed, or lacks a field's dtype.
        """
        steps, advantages, returns = (to_tensors(part, device, pin_memory=pin_memory) for part in self)
        if "action" in steps:
            steps["action"] = map_leaves(as_index, steps["action"])
        return Rollout(Batch(steps), advantages, returns)


@dataclass
class _Held:
    """A step counts once `final_values` has it, so an `add` that is interrupted leaves nothing."""

    arrays: dict[str, Array] = field(default_factory=dict)
    final_values: list[Array | None] = field(default_factory=list)
    estimates: tuple[Array, Array] | None = None  # of the steps that there were then


class RolloutBuffer:
    """Holds an on-policy rollout in memory: `add` steps, `compute_advantages`, and then `get` them.

    For several environments, give every value a leading environment axis. `len()` counts the calls of `add`.

    Args:
        capacity: The most calls of `add` in one rollout.

    Raises:
        InvalidRequest: `capacity` is not a positive whole number.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = limits.check_int("capacity", capacity, 1, limits.CAPACITY)
        self._schema: Schema | None = None
        self._paths: list[KeyPath] = []  # how the observation and the action were nested
        self._warned = False
        self.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_held" not in state:  # pickled by release 0.1
            state |= {
                "_paths": [],
                "_held": _Held(*map(state.pop, ("_arrays", "_final_values", "_estimates"))),
            }
        vars(self).update(state)

    def clear(self) -> None:
        """Drop the steps that it holds."""
        self._held = _Held()

    def __len__(self) -> int:
        return len(self._held.final_values)

    @property
    def full(self) -> bool:
        """Whether it holds `capacity` steps, so that `add` would raise."""
        return len(self) == self.capacity

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        value: Any,
        log_prob: Any = None,
        final_value: Any = None,
    ) -> None:
        """Copy one step of each environment.

        Args:
            obs: An array, or a nested dict or tuple of arrays.
            action: Likewise: the action taken at `obs`.
            reward: One number for each environment, like the next three.
            terminated: Whether the episode ended in a terminal state.
            truncated: Whether it was cut off, as by a time limit.
            value: The critic's value of `obs`.
            log_prob: The policy's log-probability of `action`. Give it in every step or in none.
            final_value: The value of the episode's final observation. It is read only where truncated.

        Raises:
            InvalidRequest: The rollout is full.
            SchemaError: A value does not fit those of the first step. Nothing was stored.
        """
        if self.full:
            raise InvalidRequest(
                f"The rollout is full at {self.capacity} steps: call compute_advantages(), then get()."
            )
        reward = real_array("reward", reward)
        known = self._schema.fields if self._schema else {}
        given = {"obs": obs, "action": action} | ({} if log_prob is None else {"log_prob": log_prob})
        leaves = [leaf for name, value in given.items() for leaf in conversion.leaves(name, value, known)]
        flat = conversion.by_name(leaves)
        envs = known["reward"].shape if known else _environment_axes(reward.shape, flat)
        numbers = {"reward": reward, "terminated": terminated, "truncated": truncated, "value": value}
        flat |= {name: _per_environment(name, given, envs) for name, given in numbers.items()}
        final = None if final_value is None else _per_environment("final_value", final_value, envs)
        if "log_prob" in flat and (log_prob := real_array("log_prob", flat["log_prob"])).size == reward.size:
            flat["log_prob"] = log_prob.reshape(envs)
        schema = self._schema or _infer_schema(flat, envs)
        conversion.check_keys(flat, schema)
        row = {name: conversion.convert(field, flat[name]) for name, field in schema.fields.items()}

        held = self._held
        if not held.final_values:
            held.arrays = {name: np.empty((self.capacity, *a.shape), a.dtype) for name, a in row.items()}
        for name, array in row.items():
            held.arrays[name][len(self)] = array
        self._paths, self._schema = self._paths or [path for path, _ in leaves], schema
        held.final_values.append(None if final is None else final.astype(np.float32))

    def compute_advantages(
        self, last_value: Any, last_done: Any = False, gamma: float = 0.99, gae_lambda: float = 0.95
    ) -> None:
        """Work out the advantages and returns, as `gae` does.

        Args:
            last_value: The value of the observation after the last step, for each environment.
            last_done: Where it is true, `last_value` is not used.
            gamma: The discount, from 0 to 1.
            gae_lambda: The decay of the trace, from 0 to 1.

        Raises:
            InvalidRequest: The rollout is empty, or an argument is out of range.
            SchemaError: `last_value` or `last_done` has the wrong shape.
        """
        if not len(self):
            raise InvalidRequest("The rollout is empty: add steps before compute_advantages().")
        rewards, values, terminated, truncated = (
            self._held.arrays[name][: len(self)] for name in ("reward", "value", *_FLAGS)
        )
        envs = rewards.shape[1:]
        last_value = _per_environment("last_value", last_value, envs, shared=True)
        last_done = _per_environment("last_done", last_done, envs, shared=True)
        next_values = np.concatenate((values[1:], np.where(last_done, 0, last_value)[None]))
        cut_short = truncated & ~terminated
        for step in np.flatnonzero(cut_short.reshape(len(self), -1).any(axis=1)):
            if (final := self._held.final_values[step]) is None:
                self._warn_of_missing_final_value()
            next_values[step] = np.where(cut_short[step], 0 if final is None else final, next_values[step])
        self._held.estimates = gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda)

    def _warn_of_missing_final_value(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "A truncated step has no final_value, so it bootstraps from 0 as if it had terminated. "
                "Give add() the value of the episode's final observation.",
                stacklevel=3,
            )

    def get(self) -> Rollout:
        """Hand the rollout over. The buffer is then empty.

        Returns:
            A `Rollout` of the steps in order, with time as the first axis.

        Raises:
            InvalidRequest: `compute_advantages` has not been called since the last `add`.
        """
        estimates = self._held.estimates
        if estimates is None or len(estimates[0]) != len(self):
            raise InvalidRequest("Call compute_advantages() after the last add() and before get().")
        flat = {name: array[: len(self)] for name, array in self._held.arrays.items()}
        keys = dict.fromkeys(name.partition("/")[0] for name in flat)
        rollout = Rollout(Batch({key: unflatten(key, flat, self._paths) for key in keys}), *estimates)
        self.clear()
        return rollout


def _environment_axes(rewards: tuple[int, ...], flat: dict[str, Any]) -> tuple[int, ...]:
    """The shape of the rewards, less any last axes of length 1 that the other values lack."""
    shapes = [conversion.as_array(name, value).shape for name, value in flat.items() if name != "log_prob"]
    while rewards[-1:] == (1,) and any(shape[: len(rewards)] != rewards for shape in shapes):
        rewards = rewards[:-1]
    return rewards


def _per_environment(name: str, value: Any, envs: tuple[int, ...], *, shared: bool = False) -> Array:
    """One number for each environment. A network's extra axes of length 1 are dropped."""
    array = real_array(name, value)
    if array.ndim == 0 and (shared or name in _FLAGS):
        return np.broadcast_to(array, envs)
    if array.squeeze().shape != tuple(size for size in envs if size != 1):
        raise SchemaError(f"{name} must be one number for each environment, shape {envs}, not {array.shape}.")
    return array.reshape(envs)


def _infer_schema(flat: dict[str, Any], envs: tuple[int, ...]) -> Schema:
    specs = conversion.infer_specs(flat)
    for name, (_, shape) in specs.items():
        if shape[: len(envs)] != envs:
            raise SchemaError(f"reward has shape {envs}, so {name} must start with it too, but has {shape}.")
        if name in (*_FLAGS, "reward", "value", "log_prob"):
            specs[name] = "bool" if name in _FLAGS else "float32", shape
    return Schema.lay_out(specs, lambda _: False)
