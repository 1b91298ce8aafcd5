"""Finishes what a program left open, when an exception unwinds it, its store closes or its process ends.

On its way out a program may pass many `with` blocks, and then the exit hook. Together they wait for
EXIT_SECONDS. The exception carries what is left of that from one to the next, so a program that
catches it and carries on has the full time again for its next one.
"""

import atexit
import math
import multiprocessing.util
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from replaysvc.client.transport.base import Transport
from replaysvc.client.write.sender import Sender
from replaysvc.core.errors import ReplayError, WriteTimeout, warn
from replaysvc.core.interrupts import shielded
from replaysvc.core.process import Owner, PerProcess
from replaysvc.core.threads import on_own_thread

EXIT_SECONDS = 10
_GRACE_SECONDS = 2  # more for senders that are not stuck, since those that are may have used up the rest
_SAME_EXIT_SECONDS = (
    5  # a program that still runs this long after its last clean-up was not leaving after all
)
_CARRIED = "_replaysvc_seconds_left"


class Background(Protocol):
    """Work that goes on behind a caller's back."""

    def finish(self, timeout: float) -> None: ...

    def stop(self) -> None: ...

    @property
    def stopped(self) -> bool: ...


class _Unfinished:
    """What one process must finish before it ends."""

    def __init__(self) -> None:
        # A running thread keeps its object alive, so this forgets only those that are done.
        self.running: weakref.WeakKeyDictionary[Background, Transport] = weakref.WeakKeyDictionary()
        self.directories: set[Transport] = set()
        atexit.register(_at_exit)
        # A child of multiprocessing leaves through os._exit, and runs only this kind of hook.
        multiprocessing.util.Finalize(None, _after_other_threads, exitpriority=0)


_unfinished = PerProcess(_Unfinished)


class _Latest:
    """The latest clean-up on the way out, for those after it that no longer see its exception."""

    ended = -math.inf
    seconds_left = 0.0
    by_interrupt = False


def track(transport: Transport, work: Background) -> None:
    _unfinished.get().running[work] = transport


def close_at_exit(transport: Transport) -> None:
    _unfinished.get().directories.add(transport)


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


def tracked(transport: Transport | None) -> list[Background]:
    """This process's unfinished work on one store, or on all."""
    if (own := _unfinished.peek()) is None:
        return []
    alive = filter(None, (reference() for reference in own.running.keyrefs()))
    return [work for work in alive if transport in (None, own.running[work])]


def after_interrupt() -> bool:
    return isinstance(sys.exc_info()[1], KeyboardInterrupt)


def _seconds_to_wait(error: BaseException | None, *, exiting: bool) -> float:
    """It is negative once some of the grace is used, and minus infinity after a second Ctrl-C."""
    seen = set()
    while error is not None and id(error) not in seen:
        if _CARRIED in vars(error):
            return float(vars(error)[_CARRIED])
        seen.add(id(error))
        error = error.__context__
    recent = time.monotonic() < _Latest.ended + _SAME_EXIT_SECONDS
    return _Latest.seconds_left if recent and (exiting or _Latest.by_interrupt) else EXIT_SECONDS


class _CleanUp:
    """It outlasts a first Ctrl-C. One that comes while the program is already leaving ends all waits."""

    def __init__(self, *, exiting: bool = False) -> None:
        error = sys.exc_info()[1]
        exiting = exiting or not threading.main_thread().is_alive()
        self._leaving = exiting or error is not None
        self._until = time.monotonic() + _seconds_to_wait(error, exiting=exiting)

    def run(self, job: Callable[["_CleanUp"], object]) -> None:
        def whole() -> None:
            for work in tracked(None) if self._leaving else ():
                if isinstance(work, Sender):
                    work.hasten()
            job(self)

        try:
            shielded(whole)
        except BaseException:
            if self._leaving and after_interrupt():
                self._until = -math.inf
            self._hand_on(sys.exc_info()[1])
            raise
        if self._leaving:
            self._hand_on(sys.exc_info()[1])

    def _hand_on(self, error: BaseException | None) -> None:
        now = time.monotonic()
        _Latest.ended, _Latest.seconds_left = now, self._until - now
        _Latest.by_interrupt = isinstance(error, KeyboardInterrupt)
        if error is not None:
            vars(error)[_CARRIED] = self._until - now

    def seconds_left(self, work: Background | None = None) -> float:
        grace = _GRACE_SECONDS if isinstance(work, Sender) and not work.stuck else 0
        return max(0.0, self._until + grace - time.monotonic())

    def finish(self, works: Sequence[Background], timeout: float = math.inf) -> None:
        for work in works:
            while not work.stopped:
                try:
                    work.finish(min(timeout, self.seconds_left(work)))
                    break
                except KeyboardInterrupt:
                    if self._leaving:
                        self._until = -math.inf
                except ReplayError as error:
                    if not isinstance(error, WriteTimeout) or (isinstance(work, Sender) and work.unfinished):
                        warn(f"replaysvc could not flush everything: {error}")
                    break

    def stop_all(self, transport: Transport | None) -> None:
        chosen = tracked(transport)
        # All at once, so that they share their syncs, and one that is held back costs the others no time.
        for work in chosen:
            if isinstance(work, Sender):
                work.abandon()
        try:
            self.finish(chosen)
        finally:
            for work in chosen:
                work.stop()

    def close(self, transport: Transport) -> None:
        try:
            self.stop_all(transport)
        finally:
            if own := _unfinished.peek():
                own.directories.discard(transport)
            transport.close()


def _own(works: Sequence[Sender]) -> list[Sender]:
    return [work for work in works if work.owner.is_this_process]


def finish_or_warn(works: Sequence[Sender], timeout: float = math.inf) -> None:
    """Those that do not finish in time carry on in the background."""
    _CleanUp().run(lambda clean_up: clean_up.finish(_own(works), timeout))


def finish_or_raise(works: Sequence[Sender]) -> None:
    """As the first step of closing: what fails here is not waited for again by the steps that follow."""

    def job(clean_up: _CleanUp) -> None:
        for work in _own(works):
            work.finish(clean_up.seconds_left(work))

    _CleanUp().run(job)


def close(transport: Transport, then: Callable[[float], object] = lambda seconds: None) -> None:
    """`then` gets the seconds that are left. An interrupt cannot come between the closing and that call."""

    def job(clean_up: _CleanUp) -> None:
        try:
            clean_up.close(transport)
        finally:
            then(clean_up.seconds_left())

    _CleanUp().run(job)


def when_collected(owner: object, close: Callable[[], object]) -> "weakref.finalize[[], object]":
    """Call `close`, which closes a store, once `owner` is garbage. A forked child never does."""
    process = Owner()

    def finalize() -> None:
        if not process.is_this_process:
            return
        if on_own_thread():  # the collector ran on a thread that closing the store would wait for
            threading.Thread(target=close, daemon=False).start()
        else:
            close()

    return weakref.finalize(owner, finalize)


def _at_exit() -> None:
    def job(clean_up: _CleanUp) -> None:
        clean_up.stop_all(None)
        for transport in list(own.directories) if (own := _unfinished.peek()) else ():
            clean_up.close(transport)

    _CleanUp(exiting=True).run(job)
