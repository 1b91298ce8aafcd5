"""The threads that gRPC's calls run on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from replaysvc.core.threads import Pool
from replaysvc.server.memory import keep_heap_small

logger = logging.getLogger("replaysvc.server")


class CallThreads(ThreadPoolExecutor):
    """A thread for every open call, since a stream holds one. gRPC asks for this base class by type."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        keep_heap_small()
        self._pool = Pool("call")

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        known = self._pool.short_of_threads
        # Running it here would stop gRPC's loop, which serves every call.
        future = self._pool.submit(partial(fn, *args, **kwargs), may_run_here=False)
        if self._pool.short_of_threads and not known:
            logger.error(
                "Calls wait for others to end: no thread can be started. Raise the limit on processes."
            )
        return future

    def wait_for_calls(self, seconds: float) -> bool:
        return self._pool.wait_until_idle(seconds)
