"""What a caller gives a vector writer, as rows in their order of arrival."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaysvc.client import values
from replaysvc.core.errors import InvalidRequest, SchemaError, quoted
from replaysvc.core.schema import Array


class Rows(NamedTuple):
    environments: Array  # each step's
    arrays: Mapping[str, Array]  # by field, in its dtype and with a row for each step


class Series(Protocol):
    """More rows than should be copied at once."""

    count: int

    def piece(self, start: int, most: int) -> Rows:
        """At least one of the rows from `start` on."""


class Groups:
    """One group of rows after another."""

    def __init__(self, groups: Sequence[Rows]) -> None:
        self._groups = groups
        self.count = sum(len(rows.environments) for rows in groups)

    def piece(self, start: int, most: int) -> Rows:
        for environments, arrays in self._groups:
            if start < len(environments):
                own = slice(start, start + most)
                return Rows(environments[own], {name: array[own] for name, array in arrays.items()})
            start -= len(environments)
        raise IndexError(start)


class Times:
    """Arrays with the leading axes (time, environment). Only a piece is ever made contiguous."""

    def __init__(self, arrays: Mapping[str, Array], times: int, environments: Array) -> None:
        self._arrays = arrays
        self._environments = environments
        self.count = times * len(environments)

    def piece(self, start: int, most: int) -> Rows:
        width, arrays = len(self._environments), self._arrays.items()
        time, first = divmod(start, width)
        if first or most < width:
            own = slice(first, first + most)
            return Rows(self._environments[own], {name: array[time, own] for name, array in arrays})
        times = min(most, self.count - start) // width
        return Rows(
            np.tile(self._environments, times),
            {name: a[time : time + times].reshape(times * width, *a.shape[2:]) for name, a in arrays},
        )


def check_mask(mask: Any, count: int) -> Array | None:
    """The mask as an array, or None if it leaves nobody out."""
    if mask is None:
        return None
    try:
        array = values.as_array("mask", mask)
    except SchemaError:
        raise InvalidRequest(f"mask must be an array of {count} bools, not {quoted(mask)}.") from None
    if array.dtype != bool or array.shape != (count,):
        raise InvalidRequest(
            f"mask must have one bool for each environment, so shape ({count},) and dtype bool, "
            f"not shape {array.shape} and dtype {array.dtype}."
        )
    return None if array.all() else array


def with_leading_axes(flat: Mapping[str, Any], leading: tuple[int, ...]) -> dict[str, Any]:
    """Check that each value starts with the axes (environments,) or (time, environments).

    Lists and NumPy's own arrays stay as they are, so that a mask can leave out what is no number in them.
    """
    checked = {}
    for name, value in flat.items():
        if isinstance(value, list | tuple) and len(leading) == 1:
            shape: tuple[int, ...] = (len(value),)
        elif isinstance(value, list | tuple):
            shape = values.as_array(name, value).shape
        else:
            value = value if isinstance(value, np.ndarray) else values.as_array(name, value)
            shape = value.shape
        if shape[: len(leading)] != leading:
            axes = "a leading axis" if len(leading) == 1 else "the leading axes (time, num_envs), with one"
            raise SchemaError(
                f"Field {quoted(name)} must have {axes} of {leading[-1]} environments, "
                f"but its shape is {shape}."
            )
        checked[name] = value
    return checked


def selected(flat: Mapping[str, Any], mask: Array | None) -> Mapping[str, Any]:
    """Only the rows that the mask marks, of values that `with_leading_axes` has checked."""
    if mask is None:
        return flat
    return {
        name: value[mask] if isinstance(value, np.ndarray) else list(itertools.compress(value, mask))
        for name, value in flat.items()
    }
