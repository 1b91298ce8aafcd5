"""Generalised advantage estimation."""

from typing import Any

import numpy as np

from replaysvc import limits
from replaysvc.client.values import as_array
from replaysvc.errors import SchemaError
from replaysvc.schema import Array
from replaysvc.tensors import to_host


def real_array(name: str, value: Any) -> Array:
    array = as_array(name, to_host(value))
    if array.dtype.kind == "c":
        raise SchemaError(f"{name} must be real numbers, not {array.dtype}.")
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    *,
    axis: int = 0,
) -> tuple[Array, Array]:
    """The advantages and returns of steps along `axis`. All five arrays have one shape.

    `next_values` is the value of the observation that each step led to: after a truncated step
    that is the episode's final observation, and after a terminated one it is not read. The trace
    stops at every episode's end.
    """
    gamma = limits.check_float("gamma", gamma, 0, 1)
    gae_lambda = limits.check_float("gae_lambda", gae_lambda, 0, 1)
    names = ("rewards", "values", "next_values", "terminated", "truncated")
    arrays = list(map(real_array, names, (rewards, values, next_values, terminated, truncated)))
    shape = arrays[0].shape
    if not shape:
        raise SchemaError("rewards needs a time axis.")
    for name, array in zip(names, arrays, strict=True):
        # Broadcasting (T,) against (T, 1) would give a wrong answer in silence.
        if array.shape != shape:
            raise SchemaError(f"{name} has shape {array.shape}, but rewards has {shape}; they must match.")
    axis = limits.check_int("axis", axis, -len(shape), len(shape) - 1)
    dtype = np.promote_types(arrays[1].dtype, np.float32)
    rewards, values, next_values, terminated, truncated = (
        np.moveaxis(array, axis, 0).astype(np.float64) for array in arrays
    )

    advantages = rewards + gamma * np.where(terminated, 0, next_values) - values
    goes_on = (terminated == 0) & (truncated == 0)
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += np.where(goes_on[step], gamma * gae_lambda * advantages[step + 1], 0)

    def restored(array: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(array, 0, axis), dtype)

    return restored(advantages), restored(advantages + values)
