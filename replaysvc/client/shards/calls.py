"""What the streaming calls across shards share: parallel exchanges, and measuring."""

import functools
import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from replaysvc.client.shards.group import Group
from replaysvc.client.shards.shard import Shard
from replaysvc.client.transport.base import Call, Reply
from replaysvc.codec import Bytes
from replaysvc.core.errors import Closed, ReplayError, TableNotFound, Unavailable
from replaysvc.core.settings import TableSettings
from replaysvc.v1 import replay_pb2 as pb


@functools.lru_cache(maxsize=64)
def parse_settings(text: str) -> TableSettings:
    return TableSettings.from_plain(json.loads(text))


class GroupCall(Call):
    """Carries out each request when its reply is asked for, on calls that it keeps to each shard."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._requests: deque[Reply] = deque()
        self._calls: dict[tuple[Shard, str], Call] = {}
        self._closed = False

    def send(self, request: Any, payload: Sequence[Bytes] = ()) -> None:
        self._requests.append((request, payload))

    def close(self) -> None:
        self._closed = True
        for call in list(self._calls.values()):
            call.close()

    def _check_open(self) -> None:
        if self._closed:
            self.close()  # again, for any call that was started meanwhile
            raise Closed("The call was cancelled.")

    def _call(self, shard: Shard, method: str) -> Call:
        if (shard, method) not in self._calls:
            self._calls[shard, method] = shard.start(method)
        self._check_open()
        return self._calls[shard, method]

    def _exchange_all(
        self, method: str, requests: Mapping[Shard, Any]
    ) -> tuple[dict[Shard, Reply], dict[Shard, ReplayError]]:
        """All are sent before any is awaited, so the shards work in parallel."""
        for shard, request in requests.items():
            self._call(shard, method).send(request)
        replies, failures = {}, {}
        for shard in requests:
            try:
                replies[shard] = self._calls[shard, method].receive()
            except ReplayError as error:
                self._calls.pop((shard, method)).close()
                failures[shard] = error
        self._check_open()
        return replies, failures

    def _measure(self, request: pb.MeasureRequest) -> dict[Shard, pb.Measures]:
        """The measures of every shard that is up and has the table."""
        group = self._group
        replies, failures = self._exchange_all("Measure", dict.fromkeys(group.live(), request))
        # A kept call may simply have outlived its server.
        if stale := [
            s for s, error in failures.items() if isinstance(error, Unavailable) and not s.down and s.check()
        ]:
            more, again = self._exchange_all("Measure", dict.fromkeys(stale, request))
            replies |= more
            failures = {shard: error for shard, error in (failures | again).items() if shard not in more}
        for error in sorted(failures.values(), key=lambda error: isinstance(error, Unavailable)):
            if not replies or not isinstance(error, Unavailable | TableNotFound):
                raise error
        measures = {shard: replies[shard][0] for shard in group.shards if shard in replies}
        group.note({shard: measured.info for shard, measured in measures.items()})
        remembered = group.last_measures.get(request.draw.table, {})
        group.last_measures[request.draw.table] = {s: m for s, m in remembered.items() if s.down} | measures
        return measures
