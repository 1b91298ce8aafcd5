"""Keeps files on disk until the reads that may have chosen them are over."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Pins:
    """A reader pins before it looks at the index. A file that left the index at `now()` may be
    deleted once `released` says so for that time. Nobody waits for anybody."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clock = 0
        self._active: set[int] = set()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        with self._lock:
            self._clock = pin = self._clock + 1
            self._active.add(pin)
        try:
            yield
        finally:
            with self._lock:
                self._active.remove(pin)

    def now(self) -> int:
        return self._clock

    def released(self, time: int) -> bool:
        with self._lock:
            return not self._active or min(self._active) > time
