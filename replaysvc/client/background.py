"""Runs jobs on background threads.

The standard pool would not do: it takes no work once the main thread has ended, and an
interrupt while it starts a thread keeps the process from ever exiting.
"""

import contextlib
import functools
import os
import queue
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from replaysvc import machine
from replaysvc.errors import Unavailable
from replaysvc.threads import start_thread

T = TypeVar("T")

_MAX_DECODERS = 8
_IDLE_WORKERS = 8
# A job, and what to call once its thread is free for another.
_Task = tuple[Callable[[], object], Callable[[], object]]


class _Worker:
    """A thread that takes one job at a time. It ends when nothing refers to this object any more."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[tuple[_Worker, _Task] | None] = queue.SimpleQueue()
        start_thread("job", functools.partial(_work, self.tasks))

    def __del__(self) -> None:
        self.tasks.put(None)


def _work(tasks: queue.SimpleQueue[tuple[_Worker, _Task] | None]) -> None:
    while given := tasks.get():
        worker, (job, done) = given
        job()
        _idle_workers(os.getpid()).append(worker)
        done()
        del given, worker, job, done


@functools.cache
def _idle_workers(pid: int) -> deque[_Worker]:
    """For each process, since threads do not survive a fork."""
    return deque(maxlen=_IDLE_WORKERS)


def hand_over(job: Callable[[], object], done: Callable[[], object] = lambda: None) -> None:
    """Start `job`, which must not raise, on a thread that has nothing else to do.

    Where there is no such thread, because the interpreter is exiting or no more are allowed,
    it runs on this one.
    """
    if not sys.is_finalizing() and (worker := _free_worker()):
        worker.tasks.put((worker, (job, done)))
    else:
        job()
        done()


def _free_worker() -> _Worker | None:
    try:
        return _idle_workers(os.getpid()).pop()
    except IndexError:
        try:
            return _Worker()
        except Unavailable:
            return None


def in_background(job: Callable[[], T]) -> Future[T]:
    """For a job that waits."""
    future: Future[T] = Future()
    hand_over(functools.partial(_run, future, job))
    return future


@functools.cache
def decoder_threads() -> int:
    return min(_MAX_DECODERS, machine.usable_cpus())


def on_decoder(job: Callable[[], T]) -> Future[T]:
    """For a job that computes."""
    future: Future[T] = Future()
    try:
        _decoder_jobs(os.getpid()).put((future, job))
    except Unavailable:
        _run(future, job)
    return future


@functools.cache
def _decoder_jobs(pid: int) -> queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]:
    jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            _run(*jobs.get())

    start_thread("decode", work)
    with contextlib.suppress(Unavailable):  # fewer threads only decode more slowly
        for _ in range(decoder_threads() - 1):
            start_thread("decode", work)
    return jobs


def _run(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
