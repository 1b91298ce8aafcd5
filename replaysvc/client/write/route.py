"""Where a table's steps go. Shards have a route of their own."""

from collections.abc import Collection

import numpy as np

from replaysvc.client.transport.base import Call, Transport
from replaysvc.client.write.write_calls import WriteCalls
from replaysvc.core.schema import Array
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb


def start_append(server: Transport, features: Collection[str]) -> Call:
    return server.start("Append") if wire.APPEND in features else WriteCalls(server)


class Route:
    """To a table on one server."""

    has_one_home = True

    def __init__(self, transport: Transport, table: str) -> None:
        self.transport = transport
        self.table = table

    def homes(self, worker: int | str, streams: int) -> list[pb.TableInfo]:
        """The parts of the table that take a worker's new streams, in turn. There are `streams` at most."""
        return [self.transport.ask("DescribeTable", pb.TableRequest(table=self.table))]

    def start(self, features: Collection[str]) -> Call:
        """An Append call to the part that its first request names, whose server last had these features."""
        return start_append(self.transport, features)

    def stream_ids(self, table_id: int, numbers: Array) -> Array:
        """The ids by which users know the streams that one part has numbered so."""
        return numbers.astype(np.int64)
