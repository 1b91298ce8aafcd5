"""The shards of a store as one process sees them: asks them all, and keeps their tables alike."""

import json
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from replaysvc.client.background import on_own_thread
from replaysvc.client.remote import RemoteTransport
from replaysvc.client.shards.shard import Shard
from replaysvc.errors import SchemaError, SettingsError, TableNotFound, Unavailable, quoted
from replaysvc.v1 import replay_pb2 as pb

Infos = dict[Shard, pb.TableInfo]


class Group:
    def __init__(self, remotes: Sequence[RemoteTransport], timeout: float) -> None:
        self.shards = [Shard(remote) for remote in remotes]
        self.timeout = timeout
        self.owners: dict[int, Shard] = {}  # by the id that a shard gave its part of a table
        # By table and shard, so that the rate limit remembers a shard that is down.
        self.last_measures: dict[str, dict[Shard, pb.Measures]] = {}

    def live(self) -> list[Shard]:
        """If all are thought to be down, all are worth a try."""
        return [shard for shard in self.shards if not shard.down] or self.shards

    def ask(
        self, method: str, request: Any, shards: Iterable[Shard] | None = None, timeout: float | None = None
    ) -> dict[Shard, Any]:
        """The replies of the shards that are up and have the table. It waits until at least one is up."""
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        while True:
            try:
                return self._ask_once(method, request, list(self.live() if shards is None else shards))
            except Unavailable:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(0.1)

    def _ask_once(self, method: str, request: Any, shards: list[Shard]) -> dict[Shard, Any]:
        replies, misses = {}, []
        asked = {shard: on_own_thread(partial(shard.ask, method, request)) for shard in shards}
        for shard, answer in asked.items():
            try:
                replies[shard] = answer.result()
            except (TableNotFound, Unavailable) as error:
                misses.append(error)
        if not replies:
            raise next((error for error in misses if isinstance(error, TableNotFound)), misses[0])
        for shard, reply in replies.items():
            if isinstance(reply, pb.TableInfo):
                self.note(shard, reply)
        return replies

    def note(self, shard: Shard, info: pb.TableInfo) -> None:
        owner = self.owners.setdefault(info.table_id, shard)
        if owner is not shard:
            raise SettingsError(
                f"{owner.name} and {shard.name} are the same server, or hold copies of one table. "
                "List each shard once."
            )

    def describe(self, table: str, timeout: float | None = None) -> Infos:
        return self.ask("DescribeTable", pb.TableRequest(table=table), timeout=timeout)

    def require_all(self) -> None:
        """For changes that a shard would never catch up on."""
        for shard in self.shards:
            self.ask("ListTables", pb.Empty(), [shard])

    def spread(self, infos: Infos) -> Infos:
        """Give every shard that is up the table, its fields and its share of the capacity."""
        model, count = reference(infos), len(self.shards)
        if json.loads(model.settings)["selector"]["kind"] == "fifo":
            raise queue_refusal()
        for shard in self.live():
            info = infos.get(shard)
            if info is None or info.shards < count or (model.fields and not info.fields):
                settings = (info or model).settings
                request = pb.CreateTableRequest(
                    table=model.table, settings=settings, fields=model.fields, shards=count
                )
                try:
                    infos |= self._ask_once("CreateTable", request, [shard])
                except Unavailable:
                    continue  # a writer that opens a stream there makes up for it
        reference(infos)
        return infos


def reference(infos: Infos) -> pb.TableInfo:
    """The description that stands for all. Blocks of one shard must decode with the fields of any other."""
    known = [(shard, info) for shard, info in infos.items() if info.fields]
    for shard, info in known[1:]:
        if info.fields != known[0][1].fields:
            raise SchemaError(
                f"The table {quoted(info.table)} has other fields, or lays them out otherwise, on "
                f"{shard.name} than on {known[0][0].name}. These servers cannot be shards of one table."
            )
    return known[0][1] if known else next(iter(infos.values()))


def queue_refusal() -> SettingsError:
    return SettingsError(
        "Fifo() needs one order for all steps, so it cannot be sharded. Connect to one server."
    )
