"""Values that are an array, or a dict or tuple of such values, as observations and actions may be."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

KeyPath = tuple[str | int, ...]  # the keys that lead to an array; an int is a place in a tuple


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is np.ndarray:  # the usual case, and the test for a Mapping is slow
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map_leaves(function, item) for item in value)
    return function(value)


def name_of(path: KeyPath) -> str:
    return "/".join(map(str, path))


def names_under(name: str, names: Iterable[str]) -> list[str]:
    """The field `name` itself, or else the fields that were nested under it."""
    names, prefix = list(names), name.rstrip("/") + "/"
    return [name] if name in names else [other for other in names if other.startswith(prefix)]


def unflatten(name: str, flat: Mapping[str, Any], paths: Iterable[KeyPath] = ()) -> Any:
    """The value that was given under `name`, from the fields that it was flattened into.

    A field's name is taken apart at its slashes, unless one of `paths` says how it was made.
    """
    if name in flat:
        return flat[name]
    known, prefix = {name_of(path): path for path in paths}, name.rstrip("/")
    leaves = []
    for field in names_under(name, flat):
        path = known.get(field, ())
        depth = next((n for n in range(1, len(path)) if name_of(path[:n]) == prefix), None)
        leaves.append((path[depth:] if depth else tuple(field[len(prefix) + 1 :].split("/")), flat[field]))
    return _tree(leaves)


def _tree(leaves: list[tuple[KeyPath, Any]]) -> Any:
    branches: dict[str | int, list[tuple[KeyPath, Any]]] = {}
    for path, leaf in leaves:
        if not path:
            return leaf
        branches.setdefault(path[0], []).append((path[1:], leaf))
    if branches and all(isinstance(key, int) for key in branches):
        return tuple(_tree(branches[key]) for key in sorted(branches))
    return {key: _tree(branch) for key, branch in branches.items()}
