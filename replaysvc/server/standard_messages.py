"""The messages of gRPC's standard health and reflection services.

The packages that ship them make pip upgrade grpcio and protobuf, which breaks older ML stacks. They
are described here instead, in a pool of our own, so that a program may import those packages too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from replaysvc.v1 import replay_pb2 as pb

HEALTH = "grpc.health.v1.Health"
REFLECTION_PACKAGES = ("grpc.reflection.v1", "grpc.reflection.v1alpha")  # alike but for their names
UNKNOWN, SERVING, NOT_SERVING, SERVICE_UNKNOWN = range(4)
POOL: Any = descriptor_pool.DescriptorPool()

_Field = descriptor_pb2.FieldDescriptorProto
_TYPES = {
    "string": _Field.TYPE_STRING,
    "bytes": _Field.TYPE_BYTES,
    "int32": _Field.TYPE_INT32,
    "ServingStatus": _Field.TYPE_ENUM,
}
# A field is "NUMBER NAME TYPE", and then "repeated" or the name of its oneof.
_HEALTH_MESSAGES = {
    "HealthCheckRequest": ["1 service string"],
    "HealthCheckResponse": ["1 status ServingStatus"],
}
_REFLECTION_MESSAGES = {
    "ServerReflectionRequest": [
        "1 host string",
        "3 file_by_filename string message_request",
        "4 file_containing_symbol string message_request",
        "5 file_containing_extension ExtensionRequest message_request",
        "6 all_extension_numbers_of_type string message_request",
        "7 list_services string message_request",
    ],
    "ExtensionRequest": ["1 containing_type string", "2 extension_number int32"],
    "ServerReflectionResponse": [
        "1 valid_host string",
        "2 original_request ServerReflectionRequest",
        "4 file_descriptor_response FileDescriptorResponse message_response",
        "5 all_extension_numbers_response ExtensionNumberResponse message_response",
        "6 list_services_response ListServiceResponse message_response",
        "7 error_response ErrorResponse message_response",
    ],
    "FileDescriptorResponse": ["1 file_descriptor_proto bytes repeated"],
    "ExtensionNumberResponse": ["1 base_type_name string", "2 extension_number int32 repeated"],
    "ListServiceResponse": ["1 service ServiceResponse repeated"],
    "ServiceResponse": ["1 name string"],
    "ErrorResponse": ["1 error_code int32", "2 error_message string"],
}


def _file(package: str, name: str, messages: Mapping[str, Sequence[str]]) -> Any:
    path = f"{package.replace('.', '/')}/{name}.proto"
    file = descriptor_pb2.FileDescriptorProto(name=path, package=package, syntax="proto3")
    for title, fields in messages.items():
        message = file.message_type.add(name=title)
        for number, field_name, kind, *more in map(str.split, fields):
            field = message.field.add(name=field_name, number=int(number), label=_Field.LABEL_OPTIONAL)
            field.type = _TYPES.get(kind, _Field.TYPE_MESSAGE)
            if field.type == _Field.TYPE_MESSAGE:
                field.type_name = f".{package}.{kind}"
            elif field.type == _Field.TYPE_ENUM:
                field.type_name = f".{package}.{title}.{kind}"
            if more == ["repeated"]:
                field.label = _Field.LABEL_REPEATED
            elif more:
                field.oneof_index = 0  # no message here has two
                if not message.oneof_decl:
                    message.oneof_decl.add(name=more[0])
    return file


def _health_file() -> Any:
    file = _file("grpc.health.v1", "health", _HEALTH_MESSAGES)
    statuses = file.message_type[1].enum_type.add(name="ServingStatus")
    for number, name in enumerate(("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")):
        statuses.value.add(name=name, number=number)
    request, response = (f".{file.package}.{name}" for name in _HEALTH_MESSAGES)
    methods = file.service.add(name="Health").method
    methods.add(name="Check", input_type=request, output_type=response)
    methods.add(name="Watch", input_type=request, output_type=response, server_streaming=True)
    return file


def _reflection_file(package: str) -> Any:
    file = _file(package, "reflection", _REFLECTION_MESSAGES)
    file.service.add(name="ServerReflection").method.add(
        name="ServerReflectionInfo",
        input_type=f".{package}.ServerReflectionRequest",
        output_type=f".{package}.ServerReflectionResponse",
        client_streaming=True,
        server_streaming=True,
    )
    return file


# Every file that the server's services need, by name. None of them imports another.
FILES: dict[str, bytes] = {
    file.name: file.SerializeToString()
    for file in (_health_file(), *map(_reflection_file, REFLECTION_PACKAGES))
} | {pb.DESCRIPTOR.name: pb.DESCRIPTOR.serialized_pb}
for _serialised in FILES.values():
    POOL.AddSerializedFile(_serialised)


def message_class(name: str) -> Any:
    factory: Any = message_factory
    described = POOL.FindMessageTypeByName(name)
    if hasattr(factory, "GetMessageClass"):  # from protobuf 4.22
        return factory.GetMessageClass(described)
    return factory.MessageFactory(POOL).GetPrototype(described)
