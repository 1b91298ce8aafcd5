"""Checks one call of `Table.update`, and packs it into requests."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaysvc import codec
from replaysvc.client import values as conversion
from replaysvc.client.description import Description
from replaysvc.core import limits, step_ids
from replaysvc.core.errors import InvalidRequest, SchemaError
from replaysvc.core.schema import Array, Field
from replaysvc.v1 import replay_pb2 as pb

_REQUEST_BYTES = 4 << 20  # small enough that the server stores one while the next is packed
_REQUEST_RUNS = 4096


class Packed(NamedTuple):
    request: pb.UpdateRequest
    payload: list[bytes]

    @property
    def size(self) -> int:
        return sum(map(len, self.payload)) + 512


class Update:
    """One call of `Table.update`, checked whole before any of it is sent."""

    def __init__(self, ids: Any, values: Mapping[str, Any] | None, priorities: Any) -> None:
        ids = conversion.as_array("step_ids", ids)
        if ids.dtype != np.uint8 or ids.shape[-1:] != (step_ids.SIZE,):
            raise InvalidRequest(
                f"step_ids must be uint8 of shape (..., 20) from a batch, not {ids.dtype} {ids.shape}."
            )
        if values is None and priorities is None:
            raise InvalidRequest("An update needs values=, priorities= or both.")
        self._shape: tuple[int, ...] = ids.shape[:-1]
        self.ids = np.ascontiguousarray(ids).reshape(-1, step_ids.SIZE)
        self.values = {} if values is None else conversion.flatten(values)
        self.priorities = None if priorities is None else self._check_priorities(priorities)
        self._rows: dict[Field, Array] = {}
        self._block_steps = 1

    def _check_priorities(self, given: Any) -> Array:
        priorities = conversion.as_array("priorities", given)
        if priorities.shape != self._shape[: priorities.ndim] or priorities.dtype.kind == "c":
            raise SchemaError(
                f"priorities must be real numbers of shape {self._shape}, not {priorities.shape}."
            )
        priorities = priorities.astype(np.float64)
        if not (priorities >= 0).all():
            bad = priorities[~(priorities >= 0)].flat[0]
            raise SchemaError(
                f"priorities must not be NaN or negative, but one is {bad}. Nothing was changed."
            )
        priorities = np.where(np.isinf(priorities), priorities, np.minimum(priorities, limits.PRIORITY))
        # One priority for a window goes to each of its steps.
        spread = priorities.reshape(priorities.shape + (1,) * (len(self._shape) - priorities.ndim))
        return np.broadcast_to(spread, self._shape).astype("<f4").reshape(-1)

    def check_values(self, description: Description) -> None:
        self._block_steps = description.schema.block_steps
        for field in description.settings.rewritable(description.schema, list(self.values)):
            array = conversion.convert(field, self.values[field.name], self._shape)
            if len(self._shape) != 2:
                array = array.reshape(1, len(self.ids), *field.shape)
            # Kept as (windows, steps, ...), so that a slice like [:, 1:] is not copied.
            self._rows[field] = array

    def pack(self, table: str, chosen: Array | None = None) -> Iterator[Packed]:
        """The requests for all steps, or for those at the indices `chosen`."""
        chosen = np.arange(len(self.ids)) if chosen is None else chosen
        if not self._rows:
            for first in range(0, len(chosen) if self.priorities is not None else 0, limits.REQUEST_STEPS):
                some = chosen[first : first + limits.REQUEST_STEPS]
                yield Packed(pb.UpdateRequest(table=table), self._priority_payload(some))
            return
        keys, step_bytes = [field.name for field in self._rows], sum(field.nbytes for field in self._rows)
        firsts: list[int] = []
        parts: list[bytes] = []
        size = steps = done = 0
        for start, stop in self._runs(chosen):
            packed = [codec.encode(self._bytes(f, start, stop), f.alone(), quick=True) for f in self._rows]
            firsts.append(start)
            parts += packed
            size, steps = size + sum(map(len, packed)), steps + stop - start
            large = size >= _REQUEST_BYTES or steps * step_bytes > 16 * _REQUEST_BYTES
            if large or len(firsts) == _REQUEST_RUNS or done + steps == len(chosen):
                request = pb.UpdateRequest(table=table, keys=keys, runs=self.ids[firsts].tobytes())
                yield Packed(request, self._priority_payload(chosen[done : done + steps]) + parts)
                firsts, parts, size, steps, done = [], [], 0, 0, done + steps

    def _priority_payload(self, indices: Array) -> list[bytes]:
        if self.priorities is None:
            return [b"", b""]
        return [self.ids[indices].tobytes(), self.priorities[indices].tobytes()]

    def _runs(self, chosen: Array) -> Iterator[tuple[int, int]]:
        """Ranges of indices that are consecutive steps, lie in one row and fit one part."""
        tables, streams, tags, positions = step_ids.unpack(self.ids[chosen])
        row_length = self._shape[1] if len(self._shape) == 2 else len(self.ids)
        follows = (np.diff(positions) == 1) & (np.diff(chosen) == 1) & (chosen[1:] % row_length > 0)
        for array in (tables, streams, tags):
            follows &= array[1:] == array[:-1]
        edges = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(chosen)]
        for low, high in itertools.pairwise(edges if len(chosen) else ()):
            first = int(chosen[low])
            for start in range(first, first + high - low, self._block_steps):
                yield start, min(start + self._block_steps, first + high - low)

    def _bytes(self, field: Field, start: int, stop: int) -> Array:
        array = self._rows[field]
        window, step = divmod(start, array.shape[1])
        rows = np.ascontiguousarray(array[window, step : step + stop - start])
        return rows.reshape(-1).view(np.uint8).reshape(stop - start, field.nbytes)
