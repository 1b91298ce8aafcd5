"""Work on daemon threads.

The standard pool would not do: it takes no work once the main thread has ended, and an
interrupt while it starts a thread keeps the process from ever exiting.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from replaysvc import machine

T = TypeVar("T")
_MAX_THREADS = 8
_Job = tuple[Future[Any], Callable[[], Any]]


@functools.cache
def decoder_threads() -> int:
    return min(_MAX_THREADS, machine.usable_cpus())


def on_own_thread(job: Callable[[], T]) -> Future[T]:
    """For a job that waits."""
    future: Future[T] = Future()
    try:
        threading.Thread(target=_run, args=(future, job), name="replaysvc-job", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting, or no more threads are allowed
        _run(future, job)
    return future


def on_decoder(job: Callable[[], T]) -> Future[T]:
    """For a job that computes."""
    future: Future[T] = Future()
    try:
        _jobs_of(os.getpid()).put((future, job))
    except RuntimeError:
        _run(future, job)
    return future


@functools.cache
def _jobs_of(pid: int) -> queue.SimpleQueue[_Job]:
    """For each process, since threads do not survive a fork."""
    jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def work() -> None:
        while True:
            _run(*jobs.get())

    for _ in range(decoder_threads()):
        threading.Thread(target=work, name="replaysvc-decode", daemon=True).start()
    return jobs


def _run(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
