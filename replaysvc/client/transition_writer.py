"""Writes one environment's transitions as rows, so that each observation is stored once."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.client import values
from replaysvc.client.table import Table
from replaysvc.errors import SchemaError
from replaysvc.nested import names_under
from replaysvc.schema import Array, Field, Schema

_FLAGS = {name: Field(name, "bool", (), 0, 0, 1) for name in ("terminated", "truncated")}
_REAL_SCALARS = (float, int, np.floating, np.integer)


class TransitionWriter:
    """A row is an observation with the action and reward that led to it, so an episode opens with two."""

    def __init__(self, table: Table, worker: int | str, timeout: float | None) -> None:
        self._table = table
        self.writer = table.writer(worker, timeout=timeout)
        self._lock = threading.Lock()
        self._observed: list[Field] = []
        self._latest: list[bytes] | None = None  # the last row's observation, while its episode goes on

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any) -> None:
        terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
        row = {
            "obs": next_obs,
            "prev_action": action,
            # A Python float is the writer's quickest case, and makes a new table's rewards float32.
            "reward": float(reward) if isinstance(reward, _REAL_SCALARS) else reward,
            "is_first": False,
            "is_last": terminated or truncated,
            "is_terminal": terminated,
        }
        with self._lock:
            if self._latest is not None and self._latest == self._stored_bytes(obs):
                latest = self._stored_bytes(next_obs)
                self.writer.add(row)
            else:
                self._open_episode(obs, row)
                latest = self._stored_bytes(next_obs)
            self._latest = None if terminated or truncated else latest

    def _stored_bytes(self, obs: Any) -> list[bytes]:
        """Bytes compare quickly, make NaN equal to itself, and outlast the caller's reuse of an array."""
        first = self._observed[0]
        plain = type(obs) is np.ndarray and first.name == "obs"
        if plain and obs.dtype == first.dtype and obs.shape == first.shape:
            return [obs.tobytes()]
        flat = values.flatten({"obs": obs})
        if flat.keys() != {field.name for field in self._observed}:
            return []  # it matches nothing, and the write then says which field is wrong
        return [values.convert(field, flat[field.name]).tobytes() for field in self._observed]

    def _open_episode(self, obs: Any, row: Mapping[str, Any]) -> None:
        """Write the first row and the one that follows it: both, or neither."""
        opening = {"obs": obs, "reward": 0.0, "is_first": True, "is_last": False, "is_terminal": False}
        flats = values.flatten({**row, **opening}), values.flatten(row)
        if not names_under("obs", flats[0]) or not names_under("prev_action", flats[0]):
            raise SchemaError("A transition's observation and action must not be empty mappings.")
        schema = self.writer._schema or Schema.lay_out(
            self._table.fields or values.infer_specs(flats[0]), lambda _: False
        )
        for flat in flats:
            values.check_keys(flat, schema)
        rows: dict[str, Array] = {
            name: np.stack([values.convert(field, flat[name]) for flat in flats])
            for name, field in schema.fields.items()
        }
        for name in names_under("prev_action", rows):
            rows[name][0] = 0
        self.writer.extend(rows)
        self._observed = self._observed or self._observation_fields()

    def _observation_fields(self) -> list[Field]:
        """From the writer, since another actor may have fixed the fields first."""
        schema = self.writer._schema
        assert schema is not None
        return schema.select(names_under("obs", schema.fields))


def _flag(name: str, value: Any) -> bool:
    return bool(
        value if type(value) is bool or type(value) is np.bool_ else values.convert(_FLAGS[name], value)
    )
