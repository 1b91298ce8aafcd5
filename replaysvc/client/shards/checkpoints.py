"""Checkpoints and forks across shards, which may fail after any shard's part.

A checkpoint counts once every shard has it. Replacing one shard by shard could leave its name with old
contents on some and new ones on others. So the new contents are first kept on every shard under another
name, the *stand-in*, and deleted after the replacement. While every shard has the stand-in, it counts in
place of the checkpoint. At all other times the checkpoint is of one moment, or missing from some shard.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable

from replaysvc.client.description import no_checkpoint
from replaysvc.client.shards import together
from replaysvc.client.shards.group import Group, Infos
from replaysvc.client.shards.shard import Shard
from replaysvc.core.errors import InvalidRequest, ReplayError, SettingsError, quoted
from replaysvc.v1 import replay_pb2 as pb

_STAND_IN = "(replacement under way) "


def _stand_in(name: str) -> str:
    return _STAND_IN + hashlib.sha256(name.encode()).hexdigest()[:32]  # a name may be too long to add to


class _Held:
    """The names that each shard has. Making one shows that every shard is up, and has checkpoints."""

    def __init__(self, group: Group, table: str) -> None:
        self._table = table
        self.listed = together.look(group, "ListCheckpoints", pb.TableRequest(table=table))
        if not self.listed:
            group.describe(table)  # says that there is no such table
        self._names = {s: set(self.listed[s].names if s in self.listed else ()) for s in group.shards}

    def holders(self, name: str) -> list[Shard]:
        return [shard for shard, names in self._names.items() if name in names]

    def _everywhere(self, name: str) -> bool:
        return all(name in names for names in self._names.values())

    def stood_in_for(self, name: str) -> bool:
        return bool(self.holders(name)) and self._everywhere(_stand_in(name))

    def whole(self) -> dict[str, str]:
        """Each checkpoint that can be restored, oldest first, with the name that the shards keep it under."""
        known = set().union(*self._names.values())
        meant = {_stand_in(name): name for name in known if self.stood_in_for(name)}
        in_order = next((reply.names for reply in self.listed.values()), ())
        return {
            meant.get(kept, kept): kept
            for kept in in_order
            if kept in meant
            or (self._everywhere(kept) and not kept.startswith(_STAND_IN) and _stand_in(kept) not in meant)
        }

    def kept_as(self, name: str) -> str:
        if name in (whole := self.whole()):
            return whole[name]
        if self.holders(name) and (lacking := [s for s in self._names if s not in self.holders(name)]):
            raise InvalidRequest(
                f"The checkpoint {quoted(name)} of table {quoted(self._table)} is missing on the shard "
                f"{lacking[0].name}: making or deleting it failed part-way, or that shard joined later."
            )
        raise no_checkpoint(self._table, name, whole)


def _requests(table: str, name: str, shards: Iterable[Shard]) -> dict[Shard, pb.CheckpointRequest]:
    return dict.fromkeys(shards, pb.CheckpointRequest(table=table, name=name, request_id=os.urandom(16)))


def _check_writable(group: Group, table: str) -> None:
    together.look(group, "CheckWritable", pb.TableRequest(table=table))


def _delete_from(group: Group, table: str, name: str, shards: Iterable[Shard]) -> None:
    _, failures = together.try_each(group, "DeleteCheckpoint", _requests(table, name, shards))
    for shard, error in failures.items():
        if not isinstance(error, InvalidRequest):  # or another client has just deleted it
            raise together.part_way(shard, error)


def names(group: Group, request: pb.TableRequest) -> pb.CheckpointNames:
    return pb.CheckpointNames(names=list(_Held(group, request.table).whole()))


def check(group: Group, table: str, name: str) -> None:
    """Raise unless it can be restored."""
    _Held(group, table).kept_as(name)


def make(group: Group, request: pb.CheckpointRequest) -> pb.Empty:
    table, name, stand_in = request.table, request.name, _stand_in(request.name)
    if name.startswith(_STAND_IN):
        raise InvalidRequest(f"On shards, a checkpoint's name cannot start with {quoted(_STAND_IN)}.")
    held = _Held(group, table)
    _check_writable(group, table)
    if len(held.listed) < len(group.shards):
        together.complete(group, group.describe(table))
    replacing = bool(held.holders(name))
    if not held.stood_in_for(name):
        _delete_from(group, table, stand_in, held.holders(stand_in))  # or it could end up of two moments
        if replacing:
            together.change(group, "Checkpoint", _requests(table, stand_in, group.shards))
    together.change(group, "Checkpoint", _requests(table, name, group.shards))
    if replacing:
        _delete_from(group, table, stand_in, group.shards)
    return pb.Empty()


def restore(group: Group, request: pb.CheckpointRequest) -> Infos:
    kept_as = _Held(group, request.table).kept_as(request.name)
    _check_writable(group, request.table)
    return together.change(group, "RestoreCheckpoint", _requests(request.table, kept_as, group.shards))


def delete(group: Group, request: pb.CheckpointRequest) -> pb.Empty:
    """Also one that only some shards have. Its stand-in goes last, since that hides a mixed checkpoint."""
    held, both = _Held(group, request.table), (request.name, _stand_in(request.name))
    if not any(map(held.holders, both)):
        raise no_checkpoint(request.table, request.name, held.whole())
    _check_writable(group, request.table)
    for name in both:
        _delete_from(group, request.table, name, held.holders(name))
    return pb.Empty()


def fork(group: Group, request: pb.ForkRequest) -> Infos:
    held, own = _Held(group, request.table), pb.ForkRequest()
    own.CopyFrom(request)
    if request.HasField("checkpoint"):
        own.checkpoint = held.kept_as(request.checkpoint)
    taken: Infos = together.look(group, "DescribeTable", pb.TableRequest(table=request.name))
    # A table that is on as many shards as share it is no half-made fork, even if others have joined since.
    if taken and (
        len(taken) >= min(len(group.shards), max(info.shards for info in taken.values()))
        or not taken.keys() <= held.listed.keys()
    ):
        raise SettingsError(
            f"A table {quoted(request.name)} exists already. Delete it, or choose another name."
        )
    own.replace_unused, own.dry_run = bool(taken), True
    together.look(group, "Fork", own)
    _check_writable(group, request.name)
    if len(held.listed) < len(group.shards):
        together.complete(group, group.describe(request.table))
    own.dry_run = False
    made, failures = together.try_each(group, "Fork", dict.fromkeys(group.shards, own))
    for shard, error in failures.items():
        _take_back(group, request.name, made)
        raise together.part_way(shard, error)
    return made


def _take_back(group: Group, table: str, made: Infos) -> None:
    """A half-made fork would pass for a table with fewer steps. One that stays is replaced by a repeat."""
    request = pb.TableRequest(table=table, shard_ids=[info.table_id for info in made.values()])
    for shard in made:
        with contextlib.suppress(ReplayError):
            group.ask("DeleteTable", request, [shard], timeout=0)
