"""Streams on several shards: which shard each is on, and how fast they may grow."""

import zlib
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from replaysvc.client.shards import merging, planning
from replaysvc.client.shards.calls import GroupCall, parse_settings
from replaysvc.client.shards.group import Group, Infos
from replaysvc.client.shards.shard import Shard
from replaysvc.client.transport.base import Call, Reply
from replaysvc.client.write.route import Route, start_append
from replaysvc.core.errors import TableNotFound, Unavailable, quoted
from replaysvc.core.rate_limit import queue_limit
from replaysvc.core.retry import Backoff, Deadline, retry
from replaysvc.core.schema import Array
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb

if TYPE_CHECKING:
    from replaysvc.client.shards.transport import ShardedTransport

_WAIT_FOR_HOME_SECONDS = 4


class ShardedRoute(Route):
    transport: "ShardedTransport"
    has_one_home = False

    def homes(self, worker: int | str, streams: int) -> list[pb.TableInfo]:
        group = self.transport.group
        homes = retry(lambda: _homes(group, self.table, worker, 0, streams), Deadline(group.timeout))
        return list(homes.values())

    def start(self, features: Collection[str]) -> Call:
        return _AppendCall(self.transport.group)

    def stream_ids(self, table_id: int, numbers: Array) -> Array:
        return numbers.astype(np.int64) | merging.stream_id(table_id, 0)


def _homes(group: Group, table: str, worker: int | str, environment: int, streams: int) -> Infos:
    """New streams go to their worker's shard and those after it. One that stays down is passed over."""
    number = zlib.crc32(worker.encode()) if isinstance(worker, str) else worker
    first = (number + environment) % len(group.shards)
    shards = group.shards[first:] + group.shards[:first]
    deadline, backoff = Deadline(min(_WAIT_FOR_HOME_SECONDS, group.timeout / 4)), Backoff()
    while not all(shard.check() for shard in shards[:streams]) and not deadline.passed:
        backoff.pause()
    infos = group.spread(group.describe(table, timeout=0))
    return {shard: infos[shard] for shard in [shard for shard in shards if shard in infos][:streams]}


class _AppendCall(GroupCall):
    """To the one shard that its first request names."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._shard: Shard | None = None
        self._table = ""
        self._streams = 0
        self._paced = False
        self._allowed = 0

    def receive(self) -> Reply:
        request, payload = self._requests.popleft()
        if self._shard is None:
            self._shard, info = self._place(request)
            self._table = request.table
            self._calls[self._shard, "Append"] = start_append(self._shard, info.features)
        if self._paced and payload:
            request.allowance = self._allowed = self._allowed or self._allowance()
        reply, _ = self._call(self._shard, "Append").exchange(request, payload)
        self._streams += (len(reply.streams) - len(request.close) - len(request.release)) // 4
        # Steps that were sent again count too, which only makes it measure sooner.
        self._allowed, self._paced = max(0, self._allowed - reply.taken), reply.window > 0
        if self._paced:
            reply.window = queue_limit(self._allowed)
        return reply, ()

    def _place(self, request: pb.AppendRequest) -> tuple[Shard, pb.TableInfo]:
        """Streams stay where they began. If that part of the table is gone, they start anew."""
        if not request.table_id:
            opening = request.open[0]
            environment = int.from_bytes(opening.environments[:4], "little")
            worker = wire.worker_from_wire(opening.worker)
            return _homes(self._group, request.table, worker, environment, 1).popitem()
        shard = self._group.holder(request.table, request.table_id)
        if shard is None:
            raise TableNotFound(
                f"No shard has the part of table {quoted(request.table)} that held this stream."
            )
        info = shard.ask("DescribeTable", pb.TableRequest(table=request.table), 0)
        if info.table_id != request.table_id:
            raise Unavailable(f"The shard {shard.name} has just changed.")
        return shard, info

    def _allowance(self) -> int:
        """This call's share of the room that the whole table's rate limit leaves."""
        table = self._table
        measures = self._measure(pb.MeasureRequest(draw=pb.Draw(table=table, batch_size=1, evaluation=True)))
        settings = parse_settings(next(iter(measures.values())).info.settings).limiter
        if settings is None:
            return 0
        limiter, inserted = planning.whole_limiter(settings, self._group.last_measures[table].values())
        own, everyone = max(1, self._streams), sum(measured.writers for measured in measures.values())
        room = limiter.room(inserted)
        # Half, since calls that measure at different times do not see each other's unused allowances.
        return room if own >= everyone else min(room, max(1, room * own // (2 * everyone)))
