"""State that belongs to one process. A forked child inherits objects, but no threads."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Owner:
    """The process in which it was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return self._pid == os.getpid()


class PerProcess(Generic[T]):
    """A value that each process makes for itself, on first use.

    A child keeps its parent's value without touching it, since even freeing a connection would act
    on the parent's socket. Threads that race may each call `make`, and all get the same result.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        value = self.peek()
        return self._values.setdefault(os.getpid(), self._make()) if value is None else value

    def peek(self) -> T | None:
        """This process's value, if it has been made."""
        return self._values.get(os.getpid())

    def set(self, value: T) -> None:
        self._values[os.getpid()] = value

    def pop(self) -> T | None:
        return self._values.pop(os.getpid(), None)
