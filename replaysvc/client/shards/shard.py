"""One server among several, and whether it is up."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from replaysvc.client.transport.base import Call, Reply, Transport
from replaysvc.client.transport.remote import RemoteTransport
from replaysvc.client.write.sender import logger
from replaysvc.codec import Bytes
from replaysvc.core.errors import ReplayError, Unavailable
from replaysvc.core.threads import start_thread
from replaysvc.v1 import replay_pb2 as pb

# Together they bound how long a frozen or cut-off shard holds a learner up.
_PING_EVERY_SECONDS = 0.5
_PING_SECONDS = 2.5


class _Asking:
    """A call with one reply, which its own deadline ends."""

    def close(self) -> None:
        pass


class _WatchedCall(Call):
    def __init__(self, shard: "Shard", call: Call) -> None:
        self._shard = shard
        self._call = call

    def send(self, request: Any, payload: Sequence[Bytes] = ()) -> None:
        self._call.send(request, payload)

    def receive(self) -> Reply:
        self._shard.begin_wait(self._call)
        try:
            return self._call.receive()
        finally:
            self._shard.end_wait(self._call)

    def close(self) -> None:
        self._call.close()


class Shard(Transport):
    """While it is down, or a reply is slow to come, a thread pings it. A failed ping ends the waits on it."""

    def __init__(self, remote: RemoteTransport) -> None:
        super().__init__(remote.timeout)
        self.name = remote.name
        self.down = False
        self._remote = remote
        self._lock = threading.Lock()
        self._awaited: dict[Call | _Asking, float] = {}  # with the time at which each wait began
        self._last_wait = 0.0
        self._watching = False
        self._ping_lock = threading.Lock()
        self._pings = 0

    def start(self, method: str) -> Call:
        return _WatchedCall(self, self._remote.start(method))

    def ask(self, method: str, request: Any, timeout: float | None = None) -> Any:
        asking = _Asking()
        self.begin_wait(asking)
        try:
            reply = self._remote.ask_once(method, request, _PING_SECONDS)
        except Unavailable:
            if self.down or not self.check():
                raise
            reply = self._remote.ask(method, request, timeout)  # it answers pings, so give it longer
        finally:
            self.end_wait(asking)
        self._set_down(None)
        return reply

    def check(self) -> bool:
        """Ping, and return whether it is up. A ping that is under way counts, so the waits do not add up."""
        pings = self._pings
        with self._ping_lock:
            if self._pings == pings:
                try:
                    self._remote.ask_once("ListTables", pb.Empty(), _PING_SECONDS)
                except Unavailable as error:
                    self._set_down(error)
                else:
                    self._set_down(None)
                self._pings += 1
            return not self.down

    def _set_down(self, error: Unavailable | None) -> None:
        with self._lock:
            was_down, self.down = self.down, error is not None
            interrupted = list(self._awaited) if error else []
            if error:
                self._watch()
        if error and not was_down:
            logger.warning("Shard %s is down, and is left out until it is back: %s", self.name, error)
        elif was_down and not error:
            logger.warning("Shard %s is back", self.name)
        for call in interrupted:
            call.close()

    def begin_wait(self, call: Call | _Asking) -> None:
        with self._lock:
            self._last_wait = self._awaited[call] = time.monotonic()
            self._watch()

    def end_wait(self, call: Call | _Asking) -> None:
        with self._lock:
            del self._awaited[call]

    def _watch(self) -> None:
        if not self._watching:
            with contextlib.suppress(Unavailable):  # the next wait tries again
                start_thread("shard-watch", self._run)
                self._watching = True

    def _run(self) -> None:
        while True:
            time.sleep(_PING_EVERY_SECONDS)
            with self._lock:
                now = time.monotonic()
                if self._remote.closed or not (self.down or self._awaited or now - self._last_wait < 5):
                    self._watching = False
                    return
                due = self.down or now - min(self._awaited.values(), default=now) > _PING_EVERY_SECONDS
            try:
                if due:
                    self.check()
            except ReplayError:
                self._set_down(None)  # a refusal shows that it is up, and callers should get that error
