"""Generalised advantage estimation."""

from typing import Any

import numpy as np

from replaysvc.client.tensors import to_host
from replaysvc.client.values import as_array
from replaysvc.core import limits
from replaysvc.core.errors import SchemaError
from replaysvc.core.schema import Array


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
    """Generalised advantage estimation. The trace stops at every episode's end.

    Args:
        rewards: That of each step. The next four arrays have the same shape.
        values: The value of each step's observation.
        next_values: The value of the observation that each step led to. After a truncated step that is the
            episode's final observation, and after a terminated one it is not read.
        terminated: Whether the step ended its episode in a terminal state.
        truncated: Whether the episode was cut off there.
        gamma: The discount, from 0 to 1.
        gae_lambda: The decay of the trace, from 0 to 1.
        axis: The axis of time.

    Returns:
        The advantages and the returns, in the shape of `rewards`.

    Raises:
        SchemaError: The arrays differ in shape, or are not real numbers.
        InvalidRequest: `gamma`, `gae_lambda` or `axis` is out of range.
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
