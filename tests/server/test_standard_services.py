"""Our own health and reflection services, as gRPC's own clients see them."""

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from replaysvc.server.serve import Server, ServerOptions
from tests.support.raw import open_channel
from tests.support.waiting import in_background

Status = health_pb2.HealthCheckResponse


def test_a_watch_follows_the_server_from_start_to_stop(tmp_path):
    server = Server(ServerOptions(str(tmp_path), "127.0.0.1:0"))
    with open_channel(server.address) as channel:
        try:
            stub = health_pb2_grpc.HealthStub(channel)
            ready, live, unknown = (
                stub.Watch(health_pb2.HealthCheckRequest(service=name), timeout=60)
                for name in ("", "liveness", "other")
            )
            first = [next(watch).status for watch in (ready, live, unknown)]
            assert first == [Status.NOT_SERVING, Status.SERVING, Status.SERVICE_UNKNOWN]
            with pytest.raises(grpc.RpcError) as refusal:
                stub.Check(health_pb2.HealthCheckRequest(service="other"), timeout=60)
            assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
            server.start()
            assert next(ready).status == Status.SERVING
            server._health.stop()  # the first step of stopping, after which calls have little time
            server._health.set_all(serving=True)
            assert [next(watch).status for watch in (ready, live)] == [Status.NOT_SERVING] * 2
            assert stub.Check(health_pb2.HealthCheckRequest(), timeout=60).status == Status.NOT_SERVING
            for watch in (ready, live, unknown):
                watch.cancel()
            assert server._threads.wait_for_calls(60), "a cancelled watch kept its thread"
        finally:
            in_background(server.stop).result(60)


@pytest.fixture(params=["v1", "v1alpha"])
def reflect(request, shared_server):
    """The two versions have the same messages."""
    with open_channel(shared_server.address) as channel:
        call = channel.stream_stream(
            f"/grpc.reflection.{request.param}.ServerReflection/ServerReflectionInfo",
            reflection_pb2.ServerReflectionRequest.SerializeToString,
            reflection_pb2.ServerReflectionResponse.FromString,
        )
        yield lambda **query: next(call(iter([reflection_pb2.ServerReflectionRequest(**query)]), timeout=60))


def file_in(reply):
    (serialised,) = reply.file_descriptor_response.file_descriptor_proto
    return FileDescriptorProto.FromString(serialised)


def test_every_listed_service_and_method_can_be_described(reflect):
    services = [service.name for service in reflect(list_services="").list_services_response.service]
    assert len(services) == 4
    for name in services:
        file = file_in(reflect(file_containing_symbol=name))
        assert f"{file.package}.{file.service[0].name}" == name
        assert not file.dependency, "a file's imports must be sent with it"
        assert file_in(reflect(file_by_filename=file.name)) == file
        assert file_in(reflect(file_containing_symbol=f"{name}.{file.service[0].method[0].name}")) == file


def test_what_the_server_lacks_is_not_found(reflect):
    for query in (
        {"file_by_filename": "other.proto"},
        {"file_containing_symbol": "other"},
        {"file_containing_symbol": "replaysvc.v1.Replay.Other"},
        {"all_extension_numbers_of_type": "other.Message"},
        {"file_containing_extension": {"containing_type": "replaysvc.v1.Field", "extension_number": 9}},
    ):
        assert reflect(**query).error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0], query
    assert reflect().error_response.error_code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    numbers = reflect(all_extension_numbers_of_type="replaysvc.v1.Field").all_extension_numbers_response
    assert (numbers.base_type_name, list(numbers.extension_number)) == ("replaysvc.v1.Field", [])


@pytest.mark.parametrize("module", [health_pb2, reflection_pb2], ids=["health", "reflection"])
def test_our_messages_match_the_standard_ones(reflect, module):
    def fields(file):
        return {
            message.name: [
                (f.name, f.number, f.type, f.type_name, f.label, f.HasField("oneof_index"))
                for f in message.field
            ]
            for message in file.message_type
        }

    standard = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    ours = fields(file_in(reflect(file_containing_symbol=f"{standard.package}.{standard.service[0].name}")))
    assert len(ours) >= 2 and ours.items() <= fields(standard).items()
