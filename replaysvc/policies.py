"""What a table can be asked to do: its selector, rate limit and long-term memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from replaysvc import limits
from replaysvc.errors import SettingsError, quoted

_MAX_EXPONENT = 16


class Checked:
    """Lets a frozen dataclass check and normalise its own fields, so that equal settings compare equal."""

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _float(self, name: str, low: float, high: float) -> None:
        self._set(name, limits.check_float(name, getattr(self, name), low, high, SettingsError))

    def _int(self, name: str, low: int, high: int) -> None:
        self._set(name, limits.check_int(name, getattr(self, name), low, high, SettingsError))

    def _bool(self, name: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, bool):
            raise SettingsError(f"{name} must be true or false, not {quoted(value)}.")


@dataclass(frozen=True)
class Uniform:
    """Every valid window is equally likely."""


@dataclass(frozen=True)
class Prioritized(Checked):
    """A window's chance follows `priority ** exponent` over its steps, blending their max and mean."""

    exponent: float = 0.8
    initial: float | None = None
    max_fraction: float = 0.0
    zero_on_sample: bool = False
    beta: float = 0.4

    def __post_init__(self) -> None:
        self._float("exponent", 0, _MAX_EXPONENT)
        if self.initial is not None:
            self._float("initial", 0, math.inf)
        self._float("max_fraction", 0, 1)
        self._bool("zero_on_sample")
        self._float("beta", 0, _MAX_EXPONENT)


@dataclass(frozen=True)
class Recency(Checked):
    """A window's chance follows `(1 + age) ** -exponent`, its age counted in inserted steps."""

    exponent: float = 1.0

    def __post_init__(self) -> None:
        self._float("exponent", 0, _MAX_EXPONENT)


@dataclass(frozen=True)
class Fifo:
    """Each stream is served once, in order, and writers wait while the table is full."""


Part: TypeAlias = Uniform | Prioritized | Recency


@dataclass(frozen=True)
class Mixture(Checked):
    """Each row picks one of `parts`, which are (fraction, selector) pairs whose fractions sum to 1."""

    parts: Sequence[tuple[float, "Part | Mixture"]]

    def __post_init__(self) -> None:
        try:
            pairs = [(fraction, selector) for fraction, selector in self.parts]
        except (TypeError, ValueError):
            raise SettingsError("A Mixture takes a list of (fraction, selector) pairs.") from None
        flat = []
        for fraction, selector in pairs:
            if not isinstance(selector, Part | Mixture):
                raise SettingsError(
                    f"A Mixture takes Uniform, Prioritized and Recency parts, not {quoted(selector)}."
                )
            fraction = limits.check_float("A part's fraction", fraction, 0, 1, SettingsError)
            flat += [(fraction * inner, part) for inner, part in parts_of(selector)]
        total = sum(fraction for fraction, _ in flat)
        if abs(total - 1) > 1e-6:
            raise SettingsError(f"A Mixture's fractions must sum to 1, not {total:g}.")
        if len(flat) > limits.MIXTURE_PARTS:
            raise SettingsError(f"A Mixture has {len(flat)} parts; the limit is {limits.MIXTURE_PARTS}.")
        self._set("parts", tuple(flat))


Selector: TypeAlias = Part | Mixture | Fifo


def parts_of(selector: Selector) -> list[tuple[float, Part]]:
    """The parts that can be drawn from. A Fifo table is uniform when it is only looked at."""
    if isinstance(selector, Mixture):
        return [(share, part) for share, part in selector.parts if share and not isinstance(part, Mixture)]
    return [(1.0, Uniform() if isinstance(selector, Fifo) else selector)]


@dataclass(frozen=True)
class SamplesPerInsert(Checked):
    """Holds sampled steps per inserted step at `ratio`, from when the table has `min_steps`.

    `tolerance` is in sampled steps. None stands for the samples that 100 steps earn.
    """

    ratio: float
    min_steps: int
    tolerance: float | None = None

    def __post_init__(self) -> None:
        self._float("ratio", 1e-9, 1e9)
        self._int("min_steps", 0, limits.CAPACITY)
        if self.tolerance is not None:
            self._float("tolerance", 0, 1e18)


@dataclass(frozen=True)
class Reservoir(Checked):
    """A uniform sample of all the splices that a table ever took in, kept beside its FIFO."""

    capacity: int
    splice: int = 512
    fraction: float = 0.5
    per_batch: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        self._int("splice", 1, limits.CAPACITY)
        self._int("capacity", 1, limits.CAPACITY)
        if self.capacity < self.splice:
            raise SettingsError(
                f"A Reservoir's capacity ({self.capacity}) must hold at least one splice ({self.splice})."
            )
        self._float("fraction", 0, 1)
        self._bool("per_batch")
        if self.seed is not None:
            self._int("seed", 0, 2**64 - 1)


def share_of(whole: int, shards: int) -> int:
    return -(-whole // shards)


def slack_of(limiter: SamplesPerInsert) -> float:
    return 100 * limiter.ratio if limiter.tolerance is None else limiter.tolerance


def limiter_share(limiter: SamplesPerInsert, shards: int) -> SamplesPerInsert:
    return SamplesPerInsert(limiter.ratio, share_of(limiter.min_steps, shards), slack_of(limiter) / shards)


def side_shares(counts: Sequence[int], reservoir: Reservoir | None) -> tuple[float, float]:
    """The shares of the FIFO and the reservoir, by their windows. An empty side gets none."""
    long_term = 0.0 if reservoir is None or not counts[1] else reservoir.fraction if counts[0] else 1.0
    return 1 - long_term, long_term
