"""A stream on one of several shards: which one, and how fast it may grow."""

import zlib

from replaysvc.client.shards import merging, planning
from replaysvc.client.shards.calls import GroupCall, parse_settings
from replaysvc.client.shards.group import Group
from replaysvc.client.shards.shard import Shard
from replaysvc.client.transport.base import Reply
from replaysvc.core.errors import TableNotFound, Unavailable, quoted
from replaysvc.core.rate_limit import queue_limit
from replaysvc.core.retry import Backoff, Deadline
from replaysvc.v1 import replay_pb2 as pb

_WAIT_FOR_HOME_SECONDS = 4


class WriteCall(GroupCall):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._shard: Shard | None = None
        self._info = pb.TableInfo()
        self._paced = False
        self._accepted = 0
        self._allowed_until = 0

    def receive(self) -> Reply:
        request, payload = self._requests.popleft()
        if self._shard is None:
            self._shard = self._place(request.open)
        if self._paced and payload:
            if self._allowed_until <= self._accepted:
                self._allowed_until = self._accepted + self._allowance()
            request.allowance = self._allowed_until - self._accepted
        reply, _ = self._call(self._shard, "Write").exchange(request, payload)
        if reply.HasField("info"):
            self._info = reply.info
        self._accepted, self._paced = reply.accepted, reply.window > 0
        if self._paced:
            reply.window = queue_limit(self._allowed_until - self._accepted)
        reply.stream = merging.stream_id(self._info.table_id, reply.stream)
        return reply, ()

    def _place(self, opening: pb.OpenStream) -> Shard:
        """A stream stays where it began. A new one goes to its worker's shard, or the next that is up."""
        group, shards = self._group, self._group.shards
        if opening.table_id:
            if shard := group.holder(opening.table, opening.table_id):
                return shard
            raise TableNotFound(
                f"No shard has the part of table {quoted(opening.table)} that held this stream."
            )
        worker = opening.worker
        home = (zlib.crc32(worker.name.encode()) if worker.HasField("name") else worker.number) % len(shards)
        # An import resumes by its key, which only one shard knows.
        candidates = [shards[home]] if opening.unlimited else shards[home:] + shards[:home]
        deadline, backoff = Deadline(min(_WAIT_FOR_HOME_SECONDS, group.timeout / 4)), Backoff()
        while not shards[home].check() and not deadline.passed:
            backoff.pause()
        infos = group.spread(group.describe(opening.table, timeout=0))
        for shard in candidates:
            if shard in infos:
                return shard
        raise Unavailable(f"The shard {candidates[0].name} is down.")

    def _allowance(self) -> int:
        """This writer's share of the room that the whole table's rate limit leaves."""
        table = self._info.table
        measures = self._measure(pb.MeasureRequest(draw=pb.Draw(table=table, batch_size=1, evaluation=True)))
        settings = parse_settings(next(iter(measures.values())).info.settings).limiter
        if settings is None:
            return 0
        limiter, inserted = planning.whole_limiter(settings, self._group.last_measures[table].values())
        writers = max(1, sum(measured.writers for measured in measures.values()))
        room = limiter.room(inserted)
        # Half, since writers that measure at different times do not see each other's unused allowances.
        return room if writers == 1 else min(room, max(1, room // (2 * writers)))
