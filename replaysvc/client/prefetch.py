"""Draws and decodes batches ahead of a learner."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from replaysvc.batch import Batch
from replaysvc.client.assembly import THREADED_BYTES, assemble, decoders
from replaysvc.client.link import POLL_SECONDS, Link, keep_trying
from replaysvc.client.query import WindowQuery
from replaysvc.client.sender import renewed
from replaysvc.client.transport import Call, Reply
from replaysvc.errors import Closed, NotEnoughData, ReplayError, Unavailable

_AHEAD_BYTES = 256 << 20


class Prefetcher:
    """Requests are pipelined on one call, so batches are drawn, and served, in the order of their seeds.

    The server says how many may be ahead. Where that is none, each is drawn when it is asked for.
    """

    def __init__(self, link: Link, query: WindowQuery) -> None:
        self._link = link
        self._query = query
        self.pid = os.getpid()
        self.stopped = False
        self._changed = threading.Condition(threading.RLock())
        self._call: Call | None = None
        self._thread: threading.Thread | None = None
        self._ready: deque[Callable[[], Batch]] = deque()
        self._failure: ReplayError | None = None  # why there is no batch at present
        self._fatal = False
        self._ahead = 0
        self._batch_bytes = 0
        self._wanted = False
        # Counts of batches: taken <= received <= requested.
        self._taken = self._received = self._requested = 0

    def next(self) -> Batch:
        if self._thread is None:
            return self._draw_now()
        deadline = time.monotonic() + self._query.timeout
        with self._changed:
            while not self._ready:
                self._check_running()
                remaining = deadline - time.monotonic()
                if self._failure and (self._fatal or remaining <= 0):
                    raise renewed(self._failure)
                self._wanted = True
                self._changed.notify_all()
                self._changed.wait(min(remaining, 60) if remaining > 0 else 0.05)
            finish = self._ready.popleft()
            self._taken += 1
            self._wanted = False
            self._changed.notify_all()
        return finish()

    def _check_running(self) -> None:
        if self.stopped:
            raise Closed("These batches were closed, or their store was.")

    def _draw_now(self) -> Batch:
        request = self._query.request(self._taken)

        def attempt(wait: float) -> Reply:
            request.draw.wait_seconds = wait
            return self._receive(lambda call: call.send(request))

        self._link.wait_for_updates(self._query.timeout)
        reply, payload = keep_trying(attempt, self._query.timeout, math.inf)
        batch = self._link.assemble(reply, payload, self._query.layout)
        self._taken = self._received = self._requested = self._taken + 1
        self._batch_bytes = sum(array.nbytes for array in batch.values())
        self._allow(reply.prefetch)
        if self._ahead:
            self._thread = threading.Thread(target=self._run, name="replaysvc-prefetch", daemon=True)
            self._thread.start()
        return batch

    def _allow(self, batches: int) -> None:
        self._ahead = min(batches, max(1, _AHEAD_BYTES // max(1, self._batch_bytes)))

    def _receive(self, send: Callable[[Call], None]) -> Reply:
        with self._changed:
            self._check_running()
            call = self._call = self._call or self._link.transport.start("Sample")
        try:
            send(call)
            return call.receive()
        except BaseException:
            self._call, self._requested = None, self._received
            call.close()
            self._check_running()
            raise

    def _may_request(self) -> bool:
        return self._requested - self._taken < max(self._ahead, self._wanted)

    def _top_up(self, call: Call) -> None:
        while self._may_request():
            request = self._query.request(self._requested)
            request.draw.wait_seconds = min(max(self._query.timeout / 2, 0.05), POLL_SECONDS)
            call.send(request)
            self._requested += 1

    def _attempt(self, wait: float) -> Reply:
        try:
            return self._receive(self._top_up)
        except (NotEnoughData, Unavailable) as error:
            self._fail(error, fatal=False)
            raise

    def _fail(self, error: ReplayError, *, fatal: bool) -> None:
        with self._changed:
            self._failure, self._fatal = error, fatal
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while True:
                with self._changed:
                    while not self.stopped and self._requested == self._received and not self._may_request():
                        self._changed.wait()
                reply, payload = keep_trying(self._attempt, math.inf, math.inf)
                schema = self._link.schema(reply.rows.table_id)
                finish: Callable[[], Batch] = partial(
                    assemble, reply, payload, schema, self._query.layout, threads=False
                )
                if self._batch_bytes >= THREADED_BYTES:
                    finish = decoders().submit(finish).result
                with self._changed:
                    self._ready.append(finish)
                    self._received += 1
                    self._failure = None
                    self._allow(reply.prefetch)
                    self._changed.notify_all()
        except Exception as error:
            self._fail(
                error if isinstance(error, ReplayError) else ReplayError(f"Prefetch failed: {error!r}"),
                fatal=True,
            )

    def stop(self) -> None:
        if self.pid != os.getpid():
            return
        with self._changed:
            self.stopped = True
            self._ready.clear()
            self._changed.notify_all()
            call = self._call
        if call is not None:
            call.close()

    def finish(self, timeout: float) -> None:
        self.stop()
        if self._thread is not None and self.pid == os.getpid():
            self._thread.join(min(timeout, 1))
