"""Calls that must reach every shard, where others make do with those that are up."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from replaysvc.client import features
from replaysvc.client.shards.group import Group, Infos
from replaysvc.client.shards.shard import Shard
from replaysvc.core.errors import ReplayError, TableNotFound, Unavailable
from replaysvc.core.interrupts import awaiting_server
from replaysvc.core.threads import waiting_pool
from replaysvc.v1 import replay_pb2 as pb


def try_each(
    group: Group, method: str, requests: Mapping[Shard, Any]
) -> tuple[dict[Shard, Any], dict[Shard, ReplayError]]:
    """The replies and the failures. The shards are asked at once, so that they act at nearly one moment."""
    asked = {
        shard: waiting_pool.get().submit(partial(group.ask, method, request, [shard]))
        for shard, request in requests.items()
    }
    replies, failures = {}, {}
    for shard, answer in asked.items():
        try:
            with awaiting_server():
                replies[shard] = answer.result()[shard]
        except ReplayError as error:
            failures[shard] = error
    return replies, failures


def look(group: Group, method: str, request: Any, shards: Iterable[Shard] | None = None) -> dict[Shard, Any]:
    """Make a call that changes nothing. Return the replies of the shards that have the table."""
    asked = dict.fromkeys(group.shards if shards is None else shards, request)
    replies, failures = try_each(group, method, asked)
    for shard, error in failures.items():
        if isinstance(error, Unavailable):
            raise Unavailable(
                f"This needs every shard, and {shard.name} is down. Nothing was changed. {error}"
            )
        if not isinstance(error, TableNotFound):
            raise error
    return replies


def change(group: Group, method: str, requests: Mapping[Shard, Any]) -> dict[Shard, Any]:
    replies, failures = try_each(group, method, requests)
    for shard, error in failures.items():
        raise part_way(shard, error)
    return replies


def part_way(shard: Shard, error: ReplayError) -> ReplayError:
    return type(error)(
        f"The call failed on the shard {shard.name}, so repeat it once that is put right. {error}"
    )


def describe(group: Group, table: str, feature: str) -> Infos:
    """Raise unless every shard is up, some have the table, and those have the feature."""
    infos: Infos = look(group, "DescribeTable", pb.TableRequest(table=table)) or group.describe(table)
    group.note(infos)
    for shard, info in infos.items():
        features.require(feature, info.features, shard.name)
    return infos


def complete(group: Group, infos: Infos) -> Infos:
    """Give the table to any shard that has just joined. The shares stay, so nothing is evicted."""
    infos = group.spread(dict(infos), share=False)
    for shard in group.shards:
        if shard not in infos:
            raise Unavailable(f"This needs every shard, and {shard.name} is down. Nothing was changed.")
    return {shard: infos[shard] for shard in group.shards}
