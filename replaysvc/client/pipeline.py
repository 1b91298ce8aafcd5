"""Keeps a few draws under way on one call, so that the server works while the learner does."""

import math
import os
from collections.abc import Callable
from typing import Any

from replaysvc.client.link import keep_trying
from replaysvc.client.transport import Call, Reply, Transport


class Pipeline:
    """For replies that are small and quick to decode, and so need no thread of their own."""

    def __init__(
        self, transport: Transport, method: str, request_for: Callable[[int], Any], ahead: int, timeout: float
    ) -> None:
        self._transport = transport
        self._method = method
        self._request_for = request_for  # by its number in the series
        self._ahead = ahead
        self._timeout = timeout
        self._call: Call | None = None
        self._sent = self._received = 0
        self._pid = os.getpid()

    def next(self) -> Reply:
        if self._pid != os.getpid():  # the call is the parent's
            self._pid, self._call, self._sent, self._received = os.getpid(), None, 0, 0
        return keep_trying(self._attempt, self._timeout, math.inf)

    def _attempt(self, wait: float) -> Reply:
        call = self._call = self._call or self._transport.start(self._method)
        try:
            while self._sent <= self._received + self._ahead:
                request = self._request_for(self._sent)
                request.draw.wait_seconds = wait
                call.send(request)
                self._sent += 1
            reply = call.receive()
        except BaseException:
            self.close()  # the requests behind a failed one are never carried out
            raise
        self._received += 1
        return reply

    def close(self) -> None:
        call, self._call, self._sent = self._call, None, self._received
        if call is not None:
            call.close()
