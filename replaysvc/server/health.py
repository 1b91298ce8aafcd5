"""gRPC's standard health service."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from replaysvc.server.standard_messages import HEALTH, NOT_SERVING, SERVICE_UNKNOWN, SERVING, message_class

_Request = message_class("grpc.health.v1.HealthCheckRequest")
_Response = message_class("grpc.health.v1.HealthCheckResponse")


class Health:
    def __init__(self, serving: Iterable[str], starting: Iterable[str]) -> None:
        self._statuses = dict.fromkeys(serving, SERVING) | dict.fromkeys(starting, NOT_SERVING)
        self._changed = threading.Condition()
        self._stopped = False

    def set_all(self, *, serving: bool) -> None:
        with self._changed:
            if not self._stopped:
                self._statuses = dict.fromkeys(self._statuses, SERVING if serving else NOT_SERVING)
                self._changed.notify_all()

    def stop(self) -> None:
        """Nothing is reported as serving from now on, even if a start that was under way finishes."""
        with self._changed:
            self.set_all(serving=False)
            self._stopped = True

    def for_grpc(self) -> grpc.GenericRpcHandler:
        coders = _Request.FromString, _Response.SerializeToString
        methods: dict[str, Any] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coders),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coders),
        }
        return grpc.method_handlers_generic_handler(HEALTH, methods)

    def _check(self, request: Any, context: grpc.ServicerContext) -> Any:
        if request.service not in self._statuses:
            context.abort(grpc.StatusCode.NOT_FOUND, f"The health services are {sorted(self._statuses)}.")
        return _Response(status=self._statuses[request.service])

    def _watch(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        """The status now, and then each change of it until the call ends."""
        ended = threading.Event()

        def end() -> None:
            with self._changed:
                ended.set()
                self._changed.notify_all()

        if not context.add_callback(end):
            return
        sent = None
        while not ended.is_set():
            with self._changed:
                status = self._statuses.get(request.service, SERVICE_UNKNOWN)
                if status == sent and not ended.is_set():
                    self._changed.wait()
            if status != sent:
                yield _Response(status=status)
                sent = status
