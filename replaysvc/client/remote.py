"""The gRPC transport."""

import os
import queue
import re
import resource
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import grpc

from replaysvc import errors, limits, wire
from replaysvc.client.transport import Call, Reply, Transport
from replaysvc.codec import Bytes
from replaysvc.credentials import TLS, read_pems
from replaysvc.errors import AccessDenied, InvalidRequest, ReplayError, Unavailable, quoted

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.%\w]+\]|[\w.-]+):(\d{1,5})")
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.enable_http_proxy", 0),  # http_proxy would apply even to loopback
    ("grpc.use_local_subchannel_pool", 1),  # or no channel works after a fork
    ("grpc.enable_retries", 0),  # retries are ours, and gRPC's would buffer every request
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, how long one connection attempt may take
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    *wire.KEEPALIVE_OPTIONS,
)
_SLOW_METHODS = ("ConfigureTable", "DeleteTable")  # they may touch every file, so they get no deadline
_RETRIED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,  # how a reset connection can show
)
# What a parent process left us. Using it, or even freeing it, would act on the parent's sockets.
_inherited: list[object] = []
_POLLER = "GRPC_POLL_STRATEGY"
_environment_locks: dict[int, threading.Lock] = {}  # by process


@contextmanager
def _poller_that_survives_forks() -> Iterator[None]:
    """gRPC reads this variable once, for a process's first channel or server.

    Its default poller keeps pointers into the stacks of waiting threads, on which a forked child
    crashes now and then. The variable goes again, so that a server started from here keeps epoll.
    """
    with _environment_locks.setdefault(os.getpid(), threading.Lock()), ExitStack() as undo:
        if _POLLER not in os.environ:
            os.environ[_POLLER] = "poll"
            undo.callback(os.environ.pop, _POLLER, None)
        yield


def _leave_parents_stacks_alone() -> None:
    """In a child, gRPC soon fails the parent's calls, and then touches the stacks of the threads that
    waited on them. glibc hands those to new threads, unless these ask for larger ones."""
    default, _ = resource.getrlimit(resource.RLIMIT_STACK)
    size = threading.stack_size() or (default if default > 0 else 8 << 20)
    with suppress(ValueError, RuntimeError):
        threading.stack_size(size + (64 << 10))


os.register_at_fork(after_in_child=_leave_parents_stacks_alone)


class _RemoteCall(Call):
    def __init__(self, transport: "RemoteTransport", method: str) -> None:
        # The transport keeps idle calls. With no cycle, a dropped store frees its connection at once.
        self._transport = weakref.proxy(transport)
        self._reply_type = wire.message_types(method)[1]
        self._frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._pid = os.getpid()
        try:
            start: Any = transport.channel().stream_stream(f"/{wire.SERVICE.full_name}/{method}")
            self._replies = start(iter(self._frames.get, None), metadata=transport.metadata)
        except ValueError:  # the channel was closed under us
            transport.check_open()
            raise

    def send(self, request: Any, payload: Sequence[Bytes] = ()) -> None:
        for frame in wire.to_frames(request, payload):
            self._frames.put(frame)

    def receive(self) -> Reply:
        try:
            first = next(self._replies, None)
            if first is None:
                raise wire.Garbled("The call ended with no reply.")
            return wire.from_frames(self._reply_type, first, self._replies, 4 * limits.BATCH_BYTES)
        except grpc.RpcError as error:
            raise self._transport.translate(error) from None
        except wire.Garbled as error:
            raise Unavailable(f"The server at {self._transport.name} did not answer: {error}") from None

    def close(self) -> None:
        if self._pid == os.getpid():
            self._frames.put(None)
            self._replies.cancel()

    def __del__(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(vars(self))
        else:
            self._frames.put(None)  # ends the thread that gRPC keeps for the requests


class RemoteTransport(Transport):
    """Connects on first use, and anew in each process."""

    def __init__(self, address: str, token: str | None, tls: TLS | None, timeout: float) -> None:
        super().__init__(timeout)
        match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
        if not match or not 0 < int(match[2]) < 65536:
            raise InvalidRequest(
                f"An address must be HOST:PORT, such as 127.0.0.1:7411, not {quoted(address)}."
            )
        self.name = address
        self.metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._arguments = address, token, tls, timeout
        self._tls = tls
        self._pems = read_pems(tls) if tls else None
        self._channels: dict[int, grpc.Channel] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTransport, self._arguments

    def __del__(self) -> None:
        channels = vars(self).get("_channels", {})
        _inherited.extend(channel for pid, channel in channels.items() if pid != os.getpid())

    def channel(self) -> grpc.Channel:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            self.check_open()
            if pid not in self._channels:
                with _poller_that_survives_forks():
                    self._channels[pid] = self._new_channel()
            return self._channels[pid]

    def _new_channel(self) -> grpc.Channel:
        if self._tls is None or self._pems is None:
            return grpc.insecure_channel(self.name, _CHANNEL_OPTIONS)
        ca, cert, key = self._pems
        name = [("grpc.ssl_target_name_override", self._tls.server_name)] if self._tls.server_name else []
        return grpc.secure_channel(
            self.name, grpc.ssl_channel_credentials(ca, key, cert), [*_CHANNEL_OPTIONS, *name]
        )

    def start(self, method: str) -> Call:
        return _RemoteCall(self, method)

    def ask(self, method: str, request: Any, timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        pause = 0.02
        while True:
            try:
                return self.ask_once(method, request, max(deadline - time.monotonic(), 0.5))
            except Unavailable:
                if time.monotonic() + pause >= deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    def ask_once(self, method: str, request: Any, seconds: float) -> Any:
        limit = None if method in _SLOW_METHODS else min(seconds, 3600)
        try:
            call: Any = self.channel().unary_unary(f"/{wire.SERVICE.full_name}/{method}")
            reply = call(request.SerializeToString(), timeout=limit, metadata=self.metadata)
        except grpc.RpcError as error:
            raise self.translate(error) from None
        except ValueError:
            self.check_open()
            raise
        return wire.from_frames(wire.message_types(method)[1], reply, iter(()), 0)[0]

    def translate(self, error: Any) -> ReplayError:
        if self.closed:
            return errors.Closed("The store is closed.")
        code, details = error.code(), error.details() or ""
        kind = getattr(errors, dict(error.trailing_metadata() or ()).get(wire.ERROR_KEY, ""), None)
        if isinstance(kind, type) and issubclass(kind, ReplayError):
            return kind(details)
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return AccessDenied(f"The server at {self.name} refused the call: {details}")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "oncurrent" in details:
            return Unavailable(
                f"The server at {self.name} has {limits.OPEN_CALLS} open calls, which is its limit."
            )
        if code in _RETRIED or "Stream removed" in details:
            return Unavailable(
                f"The server at {self.name} did not answer ({details[:300]}). "
                "Check that it is running there, and that both ends agree about TLS."
            )
        return ReplayError(f"The server at {self.name} failed with {code.name}: {details[:300]}")

    def close(self) -> None:
        super().close()
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            channel = self._channels.pop(os.getpid(), None)
        if channel is not None:
            channel.close()
