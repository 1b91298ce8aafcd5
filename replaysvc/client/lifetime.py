"""Finishes what a program left open, when its store closes or its process ends."""

import atexit
import multiprocessing.util
import os
import threading
import time
import warnings
import weakref
from typing import Protocol

from replaysvc.client.sender import Sender
from replaysvc.client.transport import Transport
from replaysvc.errors import ReplayError

EXIT_SECONDS = 10


class Background(Protocol):
    pid: int

    def finish(self, timeout: float) -> None: ...

    def stop(self) -> None: ...

    @property
    def stopped(self) -> bool: ...


# A running thread keeps its object alive, so this forgets only those that are done.
_running: weakref.WeakKeyDictionary[Background, Transport] = weakref.WeakKeyDictionary()
_own_directories: set[Transport] = set()
_hooked: set[int] = set()


def is_ours(work: Background) -> bool:
    return work.pid == os.getpid()


def track(transport: Transport, work: Background) -> None:
    _hook_exit()
    _running[work] = transport


def close_at_exit(transport: Transport) -> None:
    _hook_exit()
    _own_directories.add(transport)


def _hook_exit() -> None:
    if os.getpid() not in _hooked:
        _hooked.add(os.getpid())
        atexit.register(_at_exit)
        # A child of multiprocessing leaves through os._exit, and runs only this kind of hook.
        multiprocessing.util.Finalize(None, _after_other_threads, exitpriority=0)


def _after_other_threads() -> None:
    """Multiprocessing runs its hooks before it joins a child's threads, which may still be writing."""
    if _lasting_threads():
        threading.Thread(target=_join_then_exit, name="replaysvc-exit", daemon=False).start()
    else:
        _at_exit()


def _lasting_threads() -> list[threading.Thread]:
    excluded = threading.current_thread(), threading.main_thread()
    return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t not in excluded]


def _join_then_exit() -> None:
    while threads := _lasting_threads():
        threads[0].join()
    _at_exit()


def finish_or_warn(work: Background, timeout: float) -> None:
    try:
        if not work.stopped:
            work.finish(timeout)
    except ReplayError as error:
        warnings.warn(f"replaysvc could not flush everything: {error}", RuntimeWarning, stacklevel=2)


def _finish_all(transport: Transport | None) -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    alive = filter(None, (reference() for reference in _running.keyrefs()))
    chosen = [work for work in alive if is_ours(work) and transport in (None, _running[work])]
    # All at once, so that they share their syncs, and one that is held back costs the others no time.
    for work in chosen:
        if isinstance(work, Sender):
            work.abandon()
    for work in chosen:
        finish_or_warn(work, max(0.0, deadline - time.monotonic()))
        work.stop()


def close(transport: Transport) -> None:
    _finish_all(transport)
    _own_directories.discard(transport)
    transport.close()


def _at_exit() -> None:
    _finish_all(None)
    for transport in list(_own_directories):
        close(transport)
