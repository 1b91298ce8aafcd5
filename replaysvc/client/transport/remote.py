"""The gRPC transport."""

import queue
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from replaysvc.client.transport.base import Call, Reply, Transport, Unsupported
from replaysvc.client.transport.grpc_forks import (
    grpc,
    never_free,
    poller_that_survives_forks,
    prepare_for_forks,
    track,
)
from replaysvc.codec import Bytes
from replaysvc.core import errors, limits
from replaysvc.core.errors import AccessDenied, InvalidRequest, ReplayError, Unavailable, quoted
from replaysvc.core.interrupts import awaiting_server
from replaysvc.core.process import Owner, PerProcess
from replaysvc.core.retry import Deadline, retry
from replaysvc.core.threads import start_thread
from replaysvc.core.units import format_size
from replaysvc.protocol import wire
from replaysvc.protocol.credentials import TLS, read_pems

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
# They may touch every file, so they get no deadline.
_SLOW_METHODS = {"ConfigureTable", "DeleteTable", "AddField", "Fork"}
_SLOW_METHODS |= {"Checkpoint", "RestoreCheckpoint", "DeleteCheckpoint"}
_RETRIED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,  # how a reset connection can show
)
# gRPC tells these failures apart only in its text.
_RESET_BY_PROXY = re.compile(r"RST_STREAM with error code 2\b|status: 413")
_PROXY_HAS_NO_SERVER = re.compile(r"status: 50[234]")
_NOBODY_THERE = re.compile(r"refused|unreachable|no route|timed out|timeout", re.IGNORECASE)


def _check_room_for_threads() -> None:
    """Raise RuntimeError unless the two threads that gRPC may start for a call can run at once."""
    done = threading.Event()
    threads = [threading.Thread(target=done.wait, name="replaysvc-probe", daemon=True) for _ in range(2)]
    try:
        for thread in threads:
            thread.start()
    finally:
        done.set()
    for thread in threads:
        thread.join()


class _RemoteCall(Call):
    def __init__(self, transport: "RemoteTransport", method: str) -> None:
        # The transport keeps idle calls. With no cycle, a dropped store frees its connection at once.
        self._transport = weakref.proxy(transport)
        self._frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sent_bytes = 0
        self._owner = Owner()
        self._reply_type = wire.message_types(method)[1]
        self._replies = transport.stream(method, iter(self._frames.get, None))

    def send(self, request: Any, payload: Sequence[Bytes] = ()) -> None:
        for frame in wire.to_frames(request, payload):
            self._frames.put(frame)
            self._sent_bytes += len(frame)

    def receive(self) -> Reply:
        try:
            first = next(self._replies, None)
            if first is None:
                raise wire.Garbled("The call ended with no reply.")
            return wire.from_frames(self._reply_type, first, self._replies, 4 * limits.BATCH_BYTES)
        except grpc.RpcError as error:
            raise self._transport.translate(error, self._sent_bytes) from None
        except wire.Garbled as error:
            raise Unavailable(f"The server at {self._transport.name} did not answer: {error}") from None

    def close(self) -> None:
        if self._owner.is_this_process:
            self._frames.put(None)
            self._replies.cancel()

    def __del__(self) -> None:
        if self._owner.is_this_process:
            self._frames.put(None)  # ends the thread that gRPC keeps for the requests


class _Connection:
    """One process's channel and its lock. A fork could copy a shared lock while it is held."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.channel: grpc.Channel | None = None
        self.retired: list[grpc.Channel] = []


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
        self._connection = PerProcess(_Connection)
        self._short_of_threads = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTransport, self._arguments

    def channel(self) -> grpc.Channel:
        own = self._connection.get()
        with own.lock:
            self.check_open()
            if own.channel is None:
                prepare_for_forks()
                with poller_that_survives_forks():
                    own.channel = self._new_channel()
                track(own.channel)
            return own.channel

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

    def stream(self, method: str, frames: Iterator[bytes]) -> Any:
        """Start a streaming call. The lock keeps other calls off a channel that this one may break."""
        with self._connection.get().lock:
            start: Any = self.channel().stream_stream(f"/{wire.SERVICE.full_name}/{method}")
            try:
                if self._short_of_threads:  # or every retry during a shortage would cost a connection
                    _check_room_for_threads()
                try:
                    replies = start(frames, metadata=self.metadata)
                except BaseException:
                    self._retire_channel()
                    raise
            except RuntimeError as error:
                if "thread" not in str(error):
                    raise
                self._short_of_threads = True
                raise Unavailable(
                    f"This process cannot start a thread for a call to {self.name} ({error}). Close writers "
                    "that it no longer needs, or raise its limit on processes (ulimit -u) or memory."
                ) from None
            track(replies)
            return replies

    def _retire_channel(self) -> None:
        """A call that failed to start can leave its channel without the thread that delivers replies.

        New calls on it would then wait for ever, and so would closing or freeing it. If the thread
        is there, the calls that the channel already has carry on.
        """
        own = self._connection.get()
        if own.channel is not None:
            never_free(own.channel)
            own.retired.append(own.channel)
            own.channel = None

    def ask(self, method: str, request: Any, timeout: float | None = None) -> Any:
        deadline = Deadline(self.timeout if timeout is None else timeout)
        return retry(lambda: self.ask_once(method, request, max(deadline.left, 0.5)), deadline)

    def ask_once(self, method: str, request: Any, seconds: float) -> Any:
        limit = None if method in _SLOW_METHODS else min(seconds, 3600)
        message = request.SerializeToString()
        try:
            call: Any = self.channel().unary_unary(f"/{wire.SERVICE.full_name}/{method}")
            with awaiting_server():
                reply = call(message, timeout=limit, metadata=self.metadata)
        except grpc.RpcError as error:
            raise self.translate(error, len(message)) from None
        except ValueError:  # the channel was closed under us
            self.check_open()
            raise
        return wire.from_frames(wire.message_types(method)[1], reply, iter(()), 0)[0]

    def translate(self, error: Any, sent_bytes: int = 0) -> ReplayError:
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
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Unsupported(f"The server at {self.name} lacks this call ({details[:300]}). Upgrade it.")
        if _RESET_BY_PROXY.search(details):
            return Unavailable(
                f"A proxy at {self.name} cut off a call that had sent {format_size(sent_bytes)} "
                f"({details[:300]}). A proxy's body limit counts all that a call ever sends, so lift it: in "
                "nginx, `client_max_body_size 0;`. If it is lifted, the proxy timed out or lost the server."
            )
        if code in _RETRIED or "Stream removed" in details:
            return Unavailable(
                f"The server at {self.name} did not answer ({details[:300]}). {_advice(details)}"
            )
        return ReplayError(f"The server at {self.name} failed with {code.name}: {details[:300]}")

    def close(self) -> None:
        super().close()
        own = self._connection.get()
        with own.lock:
            channel, retired, own.channel, own.retired = own.channel, own.retired, None, []
        if channel is not None:
            channel.close()
        for channel in retired:
            with suppress(Unavailable):  # on a thread, since it ends the calls but may never return
                start_thread("close", channel.close)


def _advice(details: str) -> str:
    if _PROXY_HAS_NO_SERVER.search(details):
        return "A proxy answered in its place. Check that the server runs, and that the proxy can reach it."
    # TLS can be the cause only where something took the connection, and no call got through.
    if "failed to connect" in details and not _NOBODY_THERE.search(details):
        return "Check that it is running there, and that both ends agree about TLS."
    return "Check that it is running there."
