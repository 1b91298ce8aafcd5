"""The threads that gRPC's calls run on."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from replaysvc.server.memory import keep_heap_small

logger = logging.getLogger("replaysvc.server")
_IDLE_SECONDS = 2
# Idle threads take calls in turn, so a steady trickle would keep any number of them alive.
_MAX_IDLE = 16


class CallThreads(ThreadPoolExecutor):
    """A thread for every open call, since a stream holds one; each ends soon after its call.

    The standard pool would queue calls silently once it is full, and never shrinks. It is
    the base class only because gRPC asks for its type.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        keep_heap_small()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._idle = 0  # less the jobs that wait for a thread
        self._unfinished = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._changed:
            if self._idle > 0 or not self._start_thread():
                self._idle -= 1
            self._unfinished += 1
            self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def _start_thread(self) -> bool:
        try:
            threading.Thread(target=self._work, name="replaysvc-call", daemon=True).start()
        except RuntimeError as error:  # raised into gRPC, it would end the loop that serves every call
            if not self._idle:
                logger.error("Calls wait for others to end: %s. Raise the limit on processes.", error)
            return False
        return True

    def _work(self) -> None:
        while True:
            try:
                if not self._run(*self._jobs.get(timeout=_IDLE_SECONDS)):
                    return
            except queue.Empty:
                with self._changed:
                    if self._idle > 0:  # otherwise a job was just promised to this thread
                        self._idle -= 1
                        return

    def _run(self, future: Future[Any], job: Callable[[], Any]) -> bool:
        """Return whether the thread stays for another job."""
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        with self._changed:
            stays = self._idle < _MAX_IDLE
            self._idle += stays
            self._unfinished -= 1
            self._changed.notify_all()
        return stays

    def wait_for_calls(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, seconds)
