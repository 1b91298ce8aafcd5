"""A client that knows only the proto: its messages, and what its comments say."""

import os
import queue
import struct

import grpc
import numpy as np
import zstandard

from replaysvc.v1 import replay_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["Replay"].methods_by_name


def open_channel(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


def part(payload, rows, encoding=0, size=None):
    return struct.pack("<IHH", len(payload) if size is None else size, rows, encoding) + payload


def with_payload(request, payload):
    request.sizes[:] = map(len, payload)
    request.data = b"".join(payload)
    return request


def decode_run(run):
    """The plain rows of consecutive parts."""
    plain = b""
    while run:
        size, _, encoding = struct.unpack_from("<IHH", run)
        payload, run = run[8 : 8 + size], run[8 + size :]
        if encoding & 1:
            payload = zstandard.decompress(payload)
        if encoding & 2:
            payload = (np.frombuffer(payload, "<u2").astype("<u4") << 16).tobytes()
        plain += payload
    return plain


def opening(table, **options):
    return pb.WriteRequest(open=pb.OpenStream(**{"table": table, "token": os.urandom(16), **options}))


class RawClient:
    def __init__(self, channel, metadata=None):
        self.channel = channel
        self.metadata = metadata

    def call(self, method, *requests):
        """Send messages, or bytes in their place, end the call, and return every message of the reply."""
        frames = (r if isinstance(r, bytes) else r.SerializeToString() for r in requests)
        return list(self._start(method, frames))

    def hold(self, method):
        """A call that stays open: a queue that takes its frames, and its replies."""
        frames = queue.SimpleQueue()
        replies = self._start(method, iter(frames.get, None))
        replies.add_done_callback(lambda _: frames.put(None))
        return frames, replies

    def _start(self, method, frames):
        # On the wire, a unary call is a stream of one message each way.
        parse = getattr(pb, METHODS[method].output_type.name).FromString
        start = self.channel.stream_stream(f"/replaysvc.v1.Replay/{method}", response_deserializer=parse)
        return start(frames, timeout=60, metadata=self.metadata)

    def refusal(self, method, *requests):
        """The kind of error that the call ends with, or else its status, and the details."""
        try:
            self.call(method, *requests)
        except grpc.RpcError as error:
            return dict(error.trailing_metadata()).get("replaysvc-error", error.code().name), error.details()
        return None, ""
