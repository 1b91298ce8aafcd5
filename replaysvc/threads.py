"""This package's background threads. All are daemons, and no signal handler ever runs on one."""

import threading
from collections.abc import Callable

from replaysvc.errors import Unavailable


class _OwnThread(threading.Thread):
    pass


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Raises Unavailable, which callers retry, if the process may have no more threads just now."""
    thread = _OwnThread(target=work, name=f"replaysvc-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise Unavailable(
            f"A thread could not be started ({error}). "
            "Raise the limit on processes: `ulimit -u`, or a container's pids limit."
        ) from None
    return thread


def on_own_thread() -> bool:
    return isinstance(threading.current_thread(), _OwnThread)
