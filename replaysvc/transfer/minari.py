"""Minari datasets. An episode of n transitions is n + 1 rows, as `ReplayBuffer` writes them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc import tokens
from replaysvc.client.values import count_steps
from replaysvc.errors import InvalidRequest, SchemaError, quoted
from replaysvc.nested import names_under, unflatten
from replaysvc.schema import Array, Schema, Spec, check_specs
from replaysvc.settings import TableSettings
from replaysvc.transfer.pieces import SLICE_BYTES, Piece, Source, Steps, Unreadable, joined, part_of, widened
from replaysvc.transfer.report import Tally
from replaysvc.transfer.stored import StoredTable, Stretch

_METADATA = "metadata.json"
_FLAGS = ("is_first", "is_last", "is_terminal")
# Minari reads and writes whole episodes.
_MAX_EPISODE_BYTES = 4 << 30
_EXPORTED_EPISODE_BYTES = 1 << 30
_MAX_DISCRETE_ACTIONS = 1 << 16


def require_package() -> None:
    try:
        import h5py  # noqa: F401
        import minari  # noqa: F401
    except ImportError as error:
        raise InvalidRequest(
            f"Minari datasets need an extra ({error}): pip install 'replaysvc[minari]'"
        ) from None


def find_data(directory: Path) -> Path | None:
    """A dataset's `data` folder, given that or the dataset's own."""
    for folder in (directory / "data", directory):
        if (folder / _METADATA).is_file() and (
            (folder / "main_data.hdf5").is_file() or (folder / "0").is_dir()
        ):
            return folder
    return None


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # Minari, h5py, Arrow and Pillow each have their own, and assert as well
        raise Unreadable(f"it is damaged ({type(error).__name__}: {str(error)[:200]})") from None


def _leaves(name: str, space: Any, value: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """(field name, space, value) for each part of a space. A tuple's parts are named by number."""
    if not hasattr(space, "spaces"):
        yield name, space, value
        return
    for key, part in space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces):
        yield from _leaves(f"{name}/{key}", part, None if value is None else value[key])


class _Dataset:
    def __init__(self, folder: Path, tally: Tally) -> None:
        from minari.dataset.minari_storage import MinariStorage

        self.folder = folder
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would find them by making the environment, which runs code that the file names.
            raise Unreadable("it does not state its observation and action spaces")
        self.id, self.episodes = metadata.get("dataset_id"), int(metadata["total_episodes"])
        self.storage = MinariStorage.read(folder)
        self.spaces = {"obs": self.storage.observation_space, "prev_action": self.storage.action_space}
        specs: dict[str, Any] = {}
        for name, space, _ in (leaf for root, whole in self.spaces.items() for leaf in _leaves(root, whole)):
            if space.shape is not None and space.dtype is not None and space.dtype.kind in "biuf":
                specs[name] = space.dtype, space.shape
            else:
                tally.warn(f"{folder}: {quoted(name)} is left out, since it does not hold numbers.")
        self.specs = check_specs(specs | {"reward": ("float32", ())} | dict.fromkeys(_FLAGS, ("bool", ())))
        self.step_bytes = Schema.lay_out(self.specs, lambda _: False).step_bytes

    def examine_hdf5(self, group: Any) -> tuple[int, bytes]:
        """An episode's transitions and a fingerprint. Its sizes are checked before any array is read."""
        import h5py

        links: dict[str, Any] = {}
        group.visititems_links(links.__setitem__)
        if not all(isinstance(link, h5py.HardLink) for link in links.values()):
            raise Unreadable("it links to other places")
        datasets = {name: item for name in links if isinstance(item := group[name], h5py.Dataset)}
        if any(item.external or item.is_virtual for item in datasets.values()):
            raise Unreadable("it links to other files")
        transitions = len(datasets["rewards"])
        self.check_size(transitions, sum(item.nbytes for item in datasets.values()))
        fingerprint = hashlib.blake2b()
        for name, item in sorted(datasets.items()):
            if item.dtype.kind in "biuf" and not name.startswith("infos"):
                whole = not name.startswith("observations")
                fingerprint.update(np.asarray(item[()] if whole else item[-1]).tobytes())
        return transitions, fingerprint.digest()

    def examine_arrow(self, number: int) -> tuple[int, bytes]:
        files = sorted(path for path in (self.folder / str(number)).iterdir() if path.name != _METADATA)
        transitions = int(next(iter(self.storage.get_episode_metadata([number])))["total_steps"])
        self.check_size(transitions, sum(path.stat().st_size for path in files))
        fingerprint = hashlib.blake2b()
        for path in files:
            with path.open("rb") as file:
                fingerprint.update(hashlib.file_digest(file, "blake2b").digest())
        return transitions, fingerprint.digest()

    def check_size(self, transitions: int, stored_bytes: int) -> None:
        size = max(stored_bytes, (transitions + 1) * self.step_bytes)
        if transitions < 1 or size > _MAX_EPISODE_BYTES:
            raise Unreadable(
                f"it states {transitions} steps in {size} bytes; the limit is {_MAX_EPISODE_BYTES} bytes"
            )


@dataclass
class _Episode(Piece):
    dataset: _Dataset
    number: int

    def specs(self) -> dict[str, Spec]:
        return self.dataset.specs

    def read(self) -> Iterator[Steps]:
        with _reading():
            rows = self._rows(next(iter(self.dataset.storage.get_episodes([self.number]))))
        if odd := [name for name, array in rows.items() if len(array) != self.steps]:
            raise Unreadable(f"its {quoted(odd[0])} does not fit its {self.steps - 1} steps")
        yield rows

    def _rows(self, episode: dict[str, Any]) -> Steps:
        spaces, specs = self.dataset.spaces, self.dataset.specs
        rows = {
            n: np.asarray(v)
            for n, _, v in _leaves("obs", spaces["obs"], episode["observations"])
            if n in specs
        }
        acted = {
            n: v
            for n, _, v in _leaves("prev_action", spaces["prev_action"], episode["actions"])
            if n in specs
        }
        for name, value in (acted | {"reward": np.reshape(episode["rewards"], -1)}).items():
            rows[name] = np.insert(np.asarray(value), 0, 0, axis=0)  # nothing led to the first row
        rows |= {name: np.zeros(self.steps, bool) for name in _FLAGS}
        rows["is_first"][0] = rows["is_last"][-1] = True
        rows["is_terminal"][-1] = np.any(episode["terminations"][-1])
        return {name: rows[name] for name in specs}


def scan(directory: Path, tally: Tally) -> Source:
    if (folder := find_data(directory)) is None:
        return Source([])
    require_package()
    import h5py

    source = Source([[]], of_episodes=True)
    try:
        with _reading(), contextlib.ExitStack() as files:
            dataset = _Dataset(folder, tally)
            path = folder / "main_data.hdf5"
            file = files.enter_context(h5py.File(path, "r")) if dataset.storage.FORMAT == "hdf5" else None
            stored = len(list(folder.iterdir()) if file is None else file)
            if dataset.episodes > 2 * stored:
                raise Unreadable(f"it states {dataset.episodes} episodes, and holds {stored} at most")
            for number in range(dataset.episodes):
                label = f"episode {number} of {folder if file is None else path}"
                try:
                    with _reading():
                        transitions, fingerprint = (
                            dataset.examine_arrow(number)
                            if file is None
                            else dataset.examine_hdf5(file[f"episode_{number}"])
                        )
                except Unreadable as problem:
                    source.break_chain(f"{label}: {problem}")
                    continue
                key = tokens.digest("minari", dataset.id, number, transitions, fingerprint)
                source.chains[-1].append(_Episode(label, key, transitions + 1, (number,), dataset, number))
    except Unreadable as problem:
        raise InvalidRequest(f"The Minari dataset in {folder} cannot be read: {problem}.") from None
    return source


class _Roles:
    """Which of a table's fields are the observation, the action and the rest."""

    def __init__(self, schema: Schema, settings: TableSettings) -> None:
        names = list(schema.fields)
        self.action = "prev_action" if names_under("prev_action", names) else "action"
        self.acted = names_under(self.action, names)
        scalars = [name for name, field in schema.fields.items() if set(field.shape) <= {1}]
        rest = [name for name in names if name not in ("reward", *_FLAGS, *self.acted)]
        self.observed = names_under("obs", names) or [
            name for name in rest if not settings.is_mutable(name) and not name.startswith(("log/", "log_"))
        ]
        if not (self.observed and self.acted and {"reward", "is_first"} <= set(scalars)):
            raise SchemaError(
                "A Minari dataset needs observations, a field 'action' or 'prev_action', and one "
                f"'reward' and 'is_first' a step. The table has {quoted(names)}."
            )
        self.extra = [name for name in rest if name not in self.observed and not settings.is_mutable(name)]

    def observations(self, rows: Steps) -> Any:
        if names_under("obs", self.observed):
            return unflatten("obs", rows)
        return _nested({name: rows[name] for name in self.observed})

    def actions(self, rows: Steps) -> Any:
        # DreamerV3's rows hold the action that was taken at them.
        taken = slice(1, None) if self.action == "prev_action" else slice(-1)
        return unflatten(self.action, {name: rows[name][taken] for name in self.acted})


def _nested(flat: Steps) -> Any:
    return unflatten("", {f"/{name}": array for name, array in flat.items()})


def _flag(rows: Steps, name: str) -> Array:
    return rows[name].reshape(-1) != 0 if name in rows else np.zeros(count_steps(rows), bool)


def _episodes(table: StoredTable, run: list[Stretch], tally: Tally) -> Iterator[Steps]:
    """Where a run or the memory for one episode ends, so does the episode."""
    step_bytes = max(1, table.schema.step_bytes)
    held: list[Steps] = []
    count = 0
    for _, rows in table.read_run(run, max(1, SLICE_BYTES // step_bytes), tally):
        if held and rows is None:
            yield joined(held)
            held, count = [], 0
        if rows is None:
            continue
        tally.advance(count_steps(rows))
        first, last = _flag(rows, "is_first"), _flag(rows, "is_last") | _flag(rows, "is_terminal")
        start = 0
        for stop in np.flatnonzero(np.append(first, False) | np.append(False, last)).tolist():
            yield joined([*held, part_of(rows, start, stop)])
            held, count, start = [], 0, stop
        held.append(part_of(rows, start))
        count += len(first) - start
        if count * step_bytes > _EXPORTED_EPISODE_BYTES:
            yield joined(held)
            held, count = [part_of(rows, -1)], 1  # the next part starts from this one's last observation
    if held:
        yield joined(held)


def _space(value: Any, largest: Any = None) -> Any:
    """A table knows no bounds, so a box gets those of its dtype. `largest` makes small integers discrete."""
    from gymnasium import spaces

    if isinstance(value, Mapping):
        return spaces.Dict({key: _space(item, largest and largest[key]) for key, item in value.items()})
    dtype, shape = value.dtype, value.shape[1:]
    if dtype.kind == "c":
        raise SchemaError("Minari cannot hold complex numbers.")
    if dtype.kind in "iu" and not shape and largest is not None and largest < _MAX_DISCRETE_ACTIONS:
        return spaces.Discrete(int(largest) + 1)
    bounds = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else bounds
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def export(table: StoredTable, directory: Path, name: str, tally: Tally) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
    from minari.serialization import serialize_space

    roles = _Roles(table.schema, table.shards[0].state.meta.settings)
    example = widened(
        {field.name: np.zeros((2, *field.shape), field.dtype) for field in table.schema.select(None)}
    )
    largest = dict.fromkeys(roles.acted, 0.0)  # infinite once a negative action was seen

    def buffers() -> Iterator[Any]:
        for rows in (widened(rows) for run in table.runs() for rows in _episodes(table, run, tally)):
            if (transitions := count_steps(rows) - 1) < 1:
                continue
            for key in roles.acted:
                if rows[key].ndim == 1:
                    largest[key] = max(
                        largest[key], float(rows[key].max()) if rows[key].min() >= 0 else np.inf
                    )
            ends, terminated = np.arange(transitions) == transitions - 1, _flag(rows, "is_terminal")[-1]
            yield EpisodeBuffer(
                observations=roles.observations(rows),
                actions=roles.actions(rows),
                rewards=rows["reward"].reshape(-1)[1:],
                terminations=ends & terminated,
                truncations=ends & ~terminated,
                infos=_nested({key: rows[key] for key in roles.extra}),
            )

    data = directory.absolute() / "data"  # Minari fails to measure a relative one
    actions = roles.actions(example)
    storage = MinariStorage.new(
        data, _space(roles.observations(example)), _space(actions), jpeg_encoding=False
    )
    storage.update_episodes(buffers())
    dataset_id = re.sub(r"[^-\w]", "_", name) + ("" if re.search(r".-v\d+$", name) else "-v0")
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    # The number of actions is known only now, and Minari has no call that changes a space.
    action_space = serialize_space(_space(actions, unflatten(roles.action, largest)))
    (data / _METADATA).write_text(
        json.dumps(MinariStorage.read_raw_metadata(data) | {"action_space": action_space})
    )
