"""Values that are an array, or a dict of such values, as observations and actions may be."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def names_under(name: str, names: Iterable[str]) -> list[str]:
    """The field `name` itself, or else the fields that were nested under it."""
    names = list(names)
    return [name] if name in names else [other for other in names if other.startswith(name + "/")]


def unflatten(name: str, flat: Mapping[str, Any]) -> Any:
    """The value that was given under `name`, from the fields that it was flattened into."""
    if name in flat:
        return flat[name]
    keys = dict.fromkeys(field[len(name) + 1 :].partition("/")[0] for field in names_under(name, flat))
    return {key: unflatten(f"{name}/{key}", flat) for key in keys}
