"""The threads that gRPC's calls run on."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

_IDLE_SECONDS = 2


class CallThreads(ThreadPoolExecutor):
    """A thread for every open call, since a stream holds one; each ends soon after its call.

    The standard pool would queue calls silently once it is full, and never shrinks. It is
    the base class only because gRPC asks for its type.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._idle = 0
        self._unfinished = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._changed:
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._work, name="replaysvc-call", daemon=True).start()
            self._unfinished += 1
            self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._changed:
                    if self._idle:  # otherwise a job was just promised to this thread
                        self._idle -= 1
                        return

    def _run(self, future: Future[Any], job: Callable[[], Any]) -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        with self._changed:
            self._idle += 1
            self._unfinished -= 1
            self._changed.notify_all()

    def wait_for_calls(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, seconds)
