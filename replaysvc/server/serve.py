"""A server from start to stop."""

import signal
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import grpc

from replaysvc.core import limits
from replaysvc.core.errors import SettingsError
from replaysvc.engine.store import Engine
from replaysvc.protocol import wire
from replaysvc.server.access import Access, TokenCheck, split_address
from replaysvc.server.config import DeclaredTable, apply_config
from replaysvc.server.handlers import Handlers, logger
from replaysvc.server.health import Health
from replaysvc.server.reflection import reflection_handlers
from replaysvc.server.threads import CallThreads
from replaysvc.storage.filesystem import storage_error

if TYPE_CHECKING:
    from replaysvc.server.web.listener import WebListener

LIVENESS = "liveness"  # the health service that is up while recovery runs
_READINESS = ("", wire.SERVICE.full_name)
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would share the port silently
    ("grpc.max_receive_message_length", 8 << 20),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    *wire.KEEPALIVE_OPTIONS,
)


@dataclass
class ServerOptions:
    data: str
    listen: str = "127.0.0.1:7411"
    tables: Mapping[str, DeclaredTable] = field(default_factory=dict)
    cache_size: int | None = None
    reserve: int | None = None
    access: Access = field(default_factory=Access)
    health: str | None = None  # an extra address for probes, which send no credentials
    http: str | None = None  # the address of the web page and the metrics


class Server:
    """Health answers as soon as it is made; the service, once `start` has returned."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        options.access.check_exposure("--listen", options.listen)
        if options.http:
            options.access.check_exposure("--http", options.http)
        credentials = options.access.grpc_credentials()
        # Before binding, so that a second server on the same data never takes a connection.
        self.engine = Engine(options.data, cache_size=options.cache_size, reserve=options.reserve)
        self._ready = threading.Event()
        self._threads = CallThreads()
        self._health = Health(serving=[LIVENESS], starting=_READINESS)
        self._servers: list[grpc.Server] = []
        self._web: WebListener | None = None
        self.http_url: str | None = None
        try:
            if options.http:
                self._listen_for_http(options.http)
            observe = self._web.metrics.observe if self._web else None
            main = self._new_server([TokenCheck(options.access)] if options.access.token else [])
            main.add_generic_rpc_handlers([Handlers(self.engine, self._ready, observe).for_grpc()])
            main.add_generic_rpc_handlers(reflection_handlers())
            self.address = self._listen(main, "--listen", options.listen, credentials)
            if options.health:
                self.health_address = self._listen(self._new_server([]), "--health", options.health, None)
        except BaseException:
            self.stop()
            raise

    def _new_server(self, interceptors: list[grpc.ServerInterceptor]) -> grpc.Server:
        server = grpc.server(
            self._threads,
            interceptors=interceptors,
            options=_OPTIONS,
            maximum_concurrent_rpcs=limits.OPEN_CALLS,
        )
        server.add_generic_rpc_handlers([self._health.for_grpc()])
        return server

    def _listen(
        self, server: grpc.Server, flag: str, address: str, credentials: grpc.ServerCredentials | None
    ) -> str:
        host, port = split_address(flag, address)
        _bind(flag, address).close()  # gRPC would report a failure as lines of its own log, and not say why
        try:
            target = f"{host}:{port}"
            port = (
                server.add_secure_port(target, credentials)
                if credentials
                else server.add_insecure_port(target)
            )
        except RuntimeError as error:
            raise _cannot_listen(flag, address, error) from None
        server.start()
        self._servers.append(server)
        return f"{host}:{port}"

    def _listen_for_http(self, address: str) -> None:
        from replaysvc.server.web.listener import WebListener  # its libraries cost start-up time and memory

        access, listening = self._options.access, _bind("--http", address)
        host, port = split_address("--http", address)[0], listening.getsockname()[1]
        self.http_url = f"{'https' if access.tls else 'http'}://{host}:{port}/"
        self._web = WebListener(listening, self.engine, self._ready, access)

    def start(self) -> None:
        try:
            self.engine.recover()
            apply_config(self.engine, self._options.tables)
        except OSError as error:
            raise storage_error(error, "apply the config file") from None
        if self._web:
            self._web.activity.start()
            logger.info("web page at %s and metrics at %smetrics", self.http_url, self.http_url)
        self._ready.set()
        self._health.set_all(serving=True)
        logger.info("listening on %s, with data in %s", self.address, self.engine.path)

    def stop(self) -> None:
        """Wake the waiting calls, stop, let the handlers end, and only then close the files."""
        self._health.stop()
        self.engine.refuse_calls()
        for stopped in [server.stop(grace=0.2) for server in self._servers]:
            stopped.wait()
        if self._web:
            self._web.stop()
        self._threads.wait_for_calls(20)
        self.engine.close()


def _bind(flag: str, address: str) -> socket.socket:
    host, port = split_address(flag, address)
    try:
        family, _, _, _, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and place[0] == "::"  # as gRPC takes it
        return socket.create_server(place[:2], family=family, dualstack_ipv6=both)
    except (OSError, ValueError) as error:
        raise _cannot_listen(flag, address, error) from None


def _cannot_listen(flag: str, address: str, error: Exception) -> SettingsError:
    cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    return SettingsError(f"Cannot listen on {address}: {cause}. Choose another with {flag}.")


def serve(options: ServerOptions) -> None:
    """Run until SIGTERM or SIGINT."""
    # A signal may land on any thread, and Python's handlers wait for the main one: this socket wakes it.
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    server = Server(options)
    try:
        server.start()
        logger.info("stopping on %s", signal.Signals(signals.recv(1)[0]).name)
    finally:
        server.stop()
    logger.info("stopped")
