"""What a table can be asked to do: its selector, rate limit and long-term memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from replaysvc.core import limits
from replaysvc.core.errors import SettingsError, quoted

_MAX_EXPONENT = 16


class Checked:
    """Lets a frozen dataclass check and normalise its own fields, so that equal settings compare equal."""

    def to_plain(self) -> dict[str, Any]:
        """Its form in a config file."""
        return dict(vars(self))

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


class Selector(Checked):
    """The base of `Uniform`, `Prioritized`, `Recency`, `Mixture` and `Fifo`: how a table chooses windows.

    These objects only hold the choice and its options. Other code asks them what it needs to know, and
    `sampling/selectors` has the class that draws for each `kind`.
    """

    kind: ClassVar[str]  # its name in config files
    consumes: ClassVar[bool] = False  # whether a training draw takes its windows out of the table
    weighs_alike: ClassVar[bool] = False  # whether every window has the same chance
    weighs_by_priority: ClassVar[bool] = False  # whether a window's chance follows its priorities alone
    weighs_by_age: ClassVar[bool] = False  # whether it needs the arrival of every step at hand

    def components(self) -> list[tuple[float, "Selector"]]:
        """The (fraction, selector) pairs that rows are drawn from: this one alone, unless it is a mixture."""
        return [(1.0, self)]

    @property
    def prioritized(self) -> "Prioritized | None":
        """The component that sets new steps' priority and the default beta, if there is one."""
        return None

    def zeroing(self) -> list[bool]:
        """For each component, whether the windows that it draws get priority 0."""
        return [bool(one.prioritized and one.prioritized.zero_on_sample) for _, one in self.components()]

    def to_plain(self) -> dict[str, Any]:
        """Its form in a config file."""
        return {"kind": self.kind} | super().to_plain()


@dataclass(frozen=True)
class Uniform(Selector):
    """Every valid window is equally likely. It is a table's default."""

    kind = "uniform"
    weighs_alike = True


@dataclass(frozen=True)
class Prioritized(Selector):
    """A window's chance follows `priority ** exponent` over its steps. `Table.update` sets priorities.

    Args:
        exponent: From 0, where all windows are equal, to 16.
        initial: A new step's priority. None is the largest finite one so far, and 1 at first.
            With `math.inf`, windows with an unseen step come first.
        max_fraction: From 0 to 1: blends the mean of a window's steps (0) with their largest (1).
        zero_on_sample: Whether the steps of each window drawn for training get priority 0.
        beta: The exponent of the importance weights, from 0 to 16.

    Raises:
        SettingsError: An option is out of range.
    """

    kind = "prioritized"
    weighs_by_priority = True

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

    @property
    def prioritized(self) -> "Prioritized":
        """This selector itself."""
        return self


@dataclass(frozen=True)
class Recency(Selector):
    """A window's chance follows `(1 + age) ** -exponent`, its age counted in the steps inserted since.

    Args:
        exponent: From 0, where all windows are equal, to 16.

    Raises:
        SettingsError: The exponent is out of range.
    """

    kind = "recency"
    weighs_by_age = True

    exponent: float = 1.0

    def __post_init__(self) -> None:
        self._float("exponent", 0, _MAX_EXPONENT)


@dataclass(frozen=True)
class Fifo(Selector):
    """Makes the table a queue: each stream is served once, in order, and writers wait while it is full."""

    kind = "fifo"
    consumes = True


@dataclass(frozen=True)
class Mixture(Selector):
    """Each row of a batch first picks one of several selectors, and is then drawn by that one.

    Args:
        parts: Up to 16 (fraction, selector) pairs whose fractions sum to 1. `Fifo` cannot be among them.

    Raises:
        SettingsError: The parts are not such pairs.
    """

    kind = "mixture"

    parts: Sequence[tuple[float, Selector]]

    def __post_init__(self) -> None:
        try:
            pairs = [(fraction, selector) for fraction, selector in self.parts]
        except (TypeError, ValueError):
            raise SettingsError("A Mixture takes a list of (fraction, selector) pairs.") from None
        flat = []
        for fraction, selector in pairs:
            if not is_random_selector(selector):
                raise SettingsError(
                    f"A Mixture takes Uniform, Prioritized and Recency parts, not {quoted(selector)}."
                )
            fraction = limits.check_float("A part's fraction", fraction, 0, 1, SettingsError)
            flat += [(fraction * inner, component) for inner, component in selector.components()]
        total = sum(fraction for fraction, _ in flat)
        if abs(total - 1) > 1e-6:
            raise SettingsError(f"A Mixture's fractions must sum to 1, not {total:g}.")
        if len(flat) > limits.MIXTURE_PARTS:
            raise SettingsError(f"A Mixture has {len(flat)} parts; the limit is {limits.MIXTURE_PARTS}.")
        self._set("parts", tuple(flat))

    def components(self) -> list[tuple[float, Selector]]:
        """Its parts, without those of fraction 0."""
        return [(fraction, selector) for fraction, selector in self.parts if fraction]

    @property
    def prioritized(self) -> Prioritized | None:
        """The first of its components that has priorities."""
        return next(filter(None, (selector.prioritized for _, selector in self.components())), None)

    def to_plain(self) -> dict[str, Any]:
        """Its form in a config file."""
        return {"kind": self.kind, "parts": [{"fraction": f, **one.to_plain()} for f, one in self.parts]}


SELECTORS = {selector.kind: selector for selector in (Uniform, Prioritized, Recency, Mixture, Fifo)}


def is_random_selector(value: object) -> bool:
    return isinstance(value, Selector) and not value.consumes


@dataclass(frozen=True)
class SamplesPerInsert(Checked):
    """A rate limit: whichever is ahead, the writers or the learners, waits for the other.

    Args:
        ratio: The steps that may be sampled for each step that is inserted. Context is not counted.
        min_steps: Sampling starts once this many steps have been written. They earn no samples.
        tolerance: How far either side may be ahead, in sampled steps. None is `100 * ratio`.

    Raises:
        SettingsError: An option is out of range.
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
    """A long-term memory beside the FIFO: a uniform sample of all the splices that a table ever took in.

    Args:
        capacity: The steps that it keeps, in addition to the table's own capacity.
        splice: The length of the runs of consecutive steps that it keeps or drops whole.
            No window can be longer.
        fraction: The share of a batch's rows that come from it, from 0 to 1.
        per_batch: Whether a whole batch comes from one side, and not each row on its own.
        seed: Makes the choice of splices repeatable. None leaves it to the table's random id.

    Raises:
        SettingsError: An option is out of range.
    """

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
