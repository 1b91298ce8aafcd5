"""Reads DreamerV3's own selector objects as this package's, without importing its code."""

import math
from typing import Any, cast

import numpy as np

from replaysvc.core.errors import SettingsError, quoted
from replaysvc.core.policies import Mixture, Prioritized, Recency, Selector, Uniform, is_random_selector

_THEIR_MODULE = "embodied.core.selectors"


def honoured(selector: Any, capacity: int | None) -> Selector:
    """The selector that draws as `selector` asks. One that has no equal here is refused."""
    if is_random_selector(selector):
        return cast(Selector, selector)
    kind = type(selector)
    try:
        # By exact class, since a subclass may draw in any way.
        match kind.__name__ if kind.__module__ == _THEIR_MODULE else None:
            case "Uniform":
                return Uniform()
            case "Prioritized":
                return Prioritized(
                    selector.exponent, selector.initial, selector.maxfrac, bool(selector.zero_on_sample)
                )
            case "Recency":
                return _power_law(np.asarray(selector.uprobs, np.float64), capacity)
            case "Mixture":
                # Theirs are float32, in which 0.1 is 0.10000000149.
                fractions = [float(f"{fraction:.7g}") for fraction in selector.fractions]
                parts = [honoured(part, capacity) for part in selector.selectors]
                return Mixture(list(zip(fractions, parts, strict=True)))
    except AttributeError:
        pass  # another version of the class
    raise SettingsError(
        f"Replay cannot honour the selector {quoted(selector)}. "
        "Pass replaysvc's Uniform(), Prioritized(), Recency() or Mixture(...)."
    )


def _power_law(by_age: Any, capacity: int | None) -> Recency:
    """Their Recency takes a weight for each age, and ours is the curve that their config makes."""
    if len(by_age) >= max(2, capacity or 0) and by_age[0] > 0 and by_age[1] > 0:
        exponent = round(math.log2(by_age[0] / by_age[1]), 9)
        curve = by_age[0] * np.arange(1.0, len(by_age) + 1) ** -exponent
        if np.allclose(by_age, curve, rtol=1e-5, atol=0):
            return Recency(exponent)
    raise SettingsError(
        "Replay cannot honour a Recency selector whose weights are not (1 + age) ** -exponent "
        "over the whole capacity. Pass replaysvc.Recency(exponent)."
    )
