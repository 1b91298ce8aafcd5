"""The lock that keeps two stores out of one data directory."""

import fcntl
import os

from replaysvc.errors import StorageError

_held: set["DirectoryLock"] = set()


class DirectoryLock:
    """Locks the directory itself, so there is no lock file to go stale or to need room."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise StorageError(
                f"The data directory {path} is locked: it is in use by another store or server. "
                "Stop that one, or connect to it."
            ) from None
        _held.add(self)

    def release(self) -> None:
        if self in _held:
            # Explicit, since a child that was just forked may still share the descriptor.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._let_go()

    def _let_go(self) -> None:
        _held.remove(self)
        os.close(self._descriptor)


def _let_go_in_child() -> None:
    # A forked child would otherwise keep the directory locked after its parent died.
    for lock in list(_held):
        lock._let_go()


os.register_at_fork(after_in_child=_let_go_in_child)
