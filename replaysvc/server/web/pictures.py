"""Chooses how each field of a window is shown, as frames, lines or a heat map, and bounds its size."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.core.schema import Array
from replaysvc.server.web.values import for_json

_LINES = 8
_HEAT_ROWS = 64
_LONGEST_SIDE = 256
_TILES = 4
_PIXEL_BYTES = 12 << 20  # of all of a window's frames
_DIM_BELOW = 32  # uint8 images that stay below this hold codes, as MiniGrid's do, and would look black


def describe(arrays: Mapping[str, Array]) -> list[dict[str, Any]]:
    """Each array has time as its first axis."""
    frames = {name: tiles for name, array in arrays.items() if (tiles := _as_tiles(array)) is not None}
    return [
        {"name": name}
        | (_film(frames[name], _PIXEL_BYTES // len(frames)) if name in frames else _plot(array))
        for name, array in arrays.items()
    ]


def _as_tiles(array: Array) -> Array | None:
    """A view of shape (steps, tiles, height, width, 1 or 3 channels), or None if it is no image."""
    match array.shape[1:]:
        case (height, width) if min(height, width) >= 8:
            return array[:, None, ..., None]
        case (height, width, 1 | 3) if min(height, width) > _TILES:
            return array[:, None]
        case (3, height, width) if min(height, width) > _TILES:
            return np.moveaxis(array, 1, -1)[:, None]
        case (height, width, stack) if min(height, width) > _TILES and stack < min(height, width):
            return np.moveaxis(array, -1, 1)[..., None]
        case (stack, height, width) if min(height, width) > _TILES and stack < min(height, width):
            return array[..., None]
        case (_, height, width, 1 | 3) if min(height, width) > _TILES:
            return array
        case (_, 1 | 3, height, width) if min(height, width) > _TILES:
            return np.moveaxis(array, 2, -1)
    return None


def _film(tiles: Array, budget: int) -> dict[str, Any]:
    notes = [f"{_TILES} of {tiles.shape[1]} planes"] if tiles.shape[1] > _TILES else []
    tiles = tiles[:, :_TILES]
    stride = max(-(-max(tiles.shape[2:4]) // _LONGEST_SIDE), math.ceil(math.sqrt(tiles.size / budget)))
    if stride > 1:
        notes.append(f"at 1/{stride} size")
    frames = np.concatenate(np.moveaxis(tiles[:, :, ::stride, ::stride], 1, 0), axis=2)
    if frames.dtype != np.uint8 or 0 < frames.max() < _DIM_BELOW:
        frames, low, high = _stretched(frames)
        notes.append(f"black is {low:.3g} and white is {high:.3g}")
    _, height, width, channels = frames.shape
    return {
        "kind": "film",
        "height": height,
        "width": width,
        "channels": channels,
        "pixels": base64.b64encode(frames.tobytes()).decode(),
        "note": ", ".join(notes),
    }


def _stretched(frames: Array) -> tuple[Array, float, float]:
    """As uint8 over the whole range, with the values at its ends. One scale serves all frames."""
    with np.errstate(all="ignore"):
        floats = frames.astype(np.float32)
        finite = np.isfinite(floats)
        low = float(floats.min(where=finite, initial=0))
        high = float(floats.max(where=finite, initial=low))
        if low == 0 and high <= 1:
            high = 1.0
        floats -= low
        floats *= 255 / ((high - low) or 1)
        return np.nan_to_num(floats, copy=False).clip(0, 255).round().astype(np.uint8), low, high


def _plot(array: Array) -> dict[str, Any]:
    flat = array.reshape(len(array), -1)
    size = flat.shape[1]
    if size <= _LINES:
        return {"kind": "lines", "series": for_json(flat.T), "whole": array.dtype.kind != "f"}
    rows = np.linspace(0, size - 1, min(size, _HEAT_ROWS)).astype(int)
    return {
        "kind": "heat",
        "series": for_json(flat[:, rows].T),
        "note": f"{size} values" if size <= _HEAT_ROWS else f"{_HEAT_ROWS} of {size:,} values",
        "not_finite": int(flat.size - np.count_nonzero(np.isfinite(flat))),
    }
