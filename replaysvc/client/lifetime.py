"""Finishes what a program left open, when an exception unwinds it, its store closes or its process ends.

On its way out a program may pass many `with` blocks, and then the exit hook. Each such clean-up waits for
EXIT_SECONDS at most. Senders that are stuck share that time across clean-ups that follow each other
closely, so that a dead server costs it once. A sender that is getting somewhere always has all of it.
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
from replaysvc.client.write.sender import Pending
from replaysvc.core.errors import ReplayError, WriteTimeout, warn
from replaysvc.core.interrupts import shielded
from replaysvc.core.process import Owner, PerProcess
from replaysvc.core.threads import on_own_thread

EXIT_SECONDS = 10
_SAME_EXIT_SECONDS = 5  # a program that still runs this long after a clean-up was not leaving after all
_GOODBYE_SECONDS = 1  # to close a stream whose steps are all durable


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
    """The latest clean-up that had to wait. A second Ctrl-C leaves minus infinity seconds."""

    ended = -math.inf
    seconds_left = 0.0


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


class _CleanUp:
    """It outlasts a first Ctrl-C. One that comes while the program is already leaving ends all waits."""

    def __init__(self, *, exiting: bool = False) -> None:
        self._leaving = exiting or sys.exc_info()[1] is not None or not threading.main_thread().is_alive()
        self._began = time.monotonic()
        self._until = self._shared_until = self._began + EXIT_SECONDS
        self._follows = -math.inf  # the end of an earlier clean-up on the same way out
        if self._began < _Latest.ended + _SAME_EXIT_SECONDS:
            self._follows, self._shared_until = _Latest.ended, self._began + _Latest.seconds_left

    def run(self, job: Callable[["_CleanUp"], object]) -> None:
        def whole() -> None:
            for work in tracked(None) if self._leaving else ():
                if isinstance(work, Pending):
                    work.hasten()
            job(self)

        try:
            shielded(whole)
        except KeyboardInterrupt:
            self._give_up_if_leaving()
            raise
        finally:
            now = time.monotonic()
            if self._until - now < 0.95 * EXIT_SECONDS:
                _Latest.ended, _Latest.seconds_left = now, self._shared_until - now

    def _give_up_if_leaving(self) -> None:
        if self._leaving:
            self._until = self._shared_until = -math.inf

    def seconds_left(self, work: Background | None = None) -> float:
        until = self._until
        if not isinstance(work, Pending):
            until = self._shared_until if work is None else until
        elif work.made_at < self._follows:
            if work.stuck or (self._leaving and self._shared_until == -math.inf):
                until = self._shared_until
            elif not work.unfinished:
                until = min(until, max(self._shared_until, self._began + _GOODBYE_SECONDS))
        return max(0.0, until - time.monotonic())

    def finish(self, works: Sequence[Background], timeout: float = math.inf) -> None:
        for work in works:
            while not work.stopped:
                try:
                    work.finish(min(timeout, self.seconds_left(work)))
                    break
                except KeyboardInterrupt:
                    self._give_up_if_leaving()
                except ReplayError as error:
                    if not isinstance(error, WriteTimeout) or (isinstance(work, Pending) and work.unfinished):
                        warn(f"replaysvc could not flush everything: {error}")
                    break

    def stop_all(self, transport: Transport | None) -> None:
        chosen = tracked(transport)
        # All at once, so that they share their syncs, and one that is held back costs the others no time.
        for work in chosen:
            if isinstance(work, Pending):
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


def _own(works: Sequence[Pending]) -> list[Pending]:
    return [work for work in works if work.owner.is_this_process]


def finish_or_warn(works: Sequence[Pending], timeout: float = math.inf) -> None:
    """Those that do not finish in time carry on in the background."""
    _CleanUp().run(lambda clean_up: clean_up.finish(_own(works), timeout))


def finish_or_raise(works: Sequence[Pending]) -> None:
    """As the first step of closing: what fails here is not waited for again by the steps that follow."""

    def job(clean_up: _CleanUp) -> None:
        for work in _own(works):
            work.finish(clean_up.seconds_left(work))

    _CleanUp(exiting=True).run(job)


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
