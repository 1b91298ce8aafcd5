"""gRPC's standard reflection service, with which generic tools learn the server's methods."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import grpc

from replaysvc.protocol import wire
from replaysvc.server.standard_messages import FILES, HEALTH, POOL, REFLECTION_PACKAGES, message_class

_SERVICES = (wire.SERVICE.full_name, HEALTH, *(f"{name}.ServerReflection" for name in REFLECTION_PACKAGES))
_INVALID_ARGUMENT, _NOT_FOUND = 3, 5  # the numbers of gRPC's status codes


def reflection_handlers() -> list[grpc.GenericRpcHandler]:
    handlers = []
    for package in REFLECTION_PACKAGES:
        request = message_class(f"{package}.ServerReflectionRequest")
        response = message_class(f"{package}.ServerReflectionResponse")
        info: Any = grpc.stream_stream_rpc_method_handler(
            partial(_answer_each, response), request.FromString, response.SerializeToString
        )
        service = f"{package}.ServerReflection"
        handlers.append(grpc.method_handlers_generic_handler(service, {"ServerReflectionInfo": info}))
    return handlers


def _answer_each(response: Any, requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
    for request in requests:
        try:
            answer = _answer(request)
        except KeyError:
            answer = _error(_NOT_FOUND, "not found")
        yield response(valid_host=request.host, original_request=request, **answer)


def _answer(request: Any) -> dict[str, Any]:
    """Raises KeyError for what the server does not have."""
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": name} for name in _SERVICES]}}
        case "file_by_filename":
            return _file(request.file_by_filename)
        case "file_containing_symbol":
            return _file(_file_containing(request.file_containing_symbol))
        case "all_extension_numbers_of_type":  # no message has extensions
            name = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
            return {"all_extension_numbers_response": {"base_type_name": name}}
        case "file_containing_extension":
            raise KeyError
    return _error(_INVALID_ARGUMENT, "The request asks for nothing.")


def _file_containing(symbol: str) -> str:
    try:
        return str(POOL.FindFileContainingSymbol(symbol).name)
    except KeyError:
        # Some versions of protobuf do not count a method as a symbol, though tools ask for them.
        service, _, method = symbol.rpartition(".")
        described = POOL.FindServiceByName(service)
        if method not in described.methods_by_name:
            raise
        return str(described.file.name)


def _file(name: str) -> dict[str, Any]:
    return {"file_descriptor_response": {"file_descriptor_proto": [FILES[name]]}}


def _error(code: int, message: str) -> dict[str, Any]:
    return {"error_response": {"error_code": code, "error_message": message}}
