"""Deadlines, and trying again with pauses that grow."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from replaysvc.core.errors import ReplayError, Unavailable
from replaysvc.core.interrupts import interruptible

T = TypeVar("T")

# Not the global generator: users seed that one, and forked actors would share its state.
_jitter = random.SystemRandom()


class Deadline:
    """One timeout that several waits share. Infinity never passes."""

    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._at - time.monotonic())

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._at


class Backoff:
    """Pauses that double up to `longest`, less a random share so that clients do not retry in step."""

    def __init__(self, longest: float = 0.25) -> None:
        self._longest = longest
        self.count = 0

    def next_pause(self) -> float:
        self.count += 1
        return min(0.01 * 2.0 ** min(self.count, 16), self._longest) * _jitter.uniform(0.5, 1)

    def pause(self, at_most: float = math.inf) -> None:
        """Sleep, but not past an interrupt."""
        woken = threading.Event()
        with interruptible(woken.set):
            woken.wait(min(self.next_pause(), at_most))


def retry(
    call: Callable[[], T],
    deadline: Deadline,
    passing: type[ReplayError] = Unavailable,
    first_failure: Callable[[ReplayError], object] = lambda error: None,
) -> T:
    """Call until it no longer raises `passing`, or raise that once the deadline has passed."""
    backoff = Backoff()
    while True:
        try:
            return call()
        except passing as error:
            if deadline.passed:
                raise
            if not backoff.count:
                first_failure(error)
        backoff.pause(deadline.left)
