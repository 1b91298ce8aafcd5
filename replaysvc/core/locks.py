"""A table's locks, and the checks that a method's caller holds the right one."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

from readerwriterlock.rwlock import RWLockFair

F = TypeVar("F", bound=Callable[..., Any])

# The tests set this variable. Without it the checks cost nothing.
CHECKING = bool(os.environ.get("REPLAYSVC_CHECK_LOCKS"))
violations: list[str] = []  # kept, since a background thread would only log the error


class TableLocks:
    """They are taken in this order: a patch's lock, `files`, `mutex`, the index lock.

    `files` is for one who changes the manifest, or the files that it lists.
    `mutex` orders the changes that are logged, so the log replays them as they happened.
    The index lock is a reader-writer lock over the table's contents, never held across a sync.
    A logged change holds both, so holding either one is enough to read what is logged.
    """

    def __init__(self) -> None:
        self.files = threading.RLock()
        self.mutex = threading.RLock()
        self._index = RWLockFair()
        self._index_holders: dict[int, str] = {}  # by thread, and only while checking

    def reading(self) -> AbstractContextManager[object]:
        return self._noted(self._index.gen_rlock(), "read") if CHECKING else self._index.gen_rlock()

    def writing(self) -> AbstractContextManager[object]:
        return self._noted(self._index.gen_wlock(), "write") if CHECKING else self._index.gen_wlock()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.mutex, self.writing():
            yield

    @contextmanager
    def _noted(self, lock: AbstractContextManager[object], mode: str) -> Iterator[None]:
        with lock:
            self._index_holders[threading.get_ident()] = mode
            try:
                yield
            finally:
                del self._index_holders[threading.get_ident()]

    def held(self) -> set[str]:
        """Which of "files", "mutex", "read" and "write" this thread holds. Writing includes reading."""
        mode = self._index_holders.get(threading.get_ident())
        owned = {name for name in ("files", "mutex") if getattr(self, name)._is_owned()}
        return owned | ({mode, "read"} if mode else set())


def requires(*locks: str) -> Callable[[F], F]:
    """Marks a function whose caller must hold these of the locks in its first argument's `locks`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def checked(owner: Any, *arguments: Any, **options: Any) -> Any:
            if missing := set(locks) - owner.locks.held():
                violations.append(f"Lock violation: {function.__qualname__} needs {sorted(missing)}")
                raise AssertionError(violations[-1])
            return function(owner, *arguments, **options)

        return cast(F, checked) if CHECKING else function

    return decorate
