"""The store at one end of a transfer: a server, shards, or a data directory."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from replaysvc.client import added_fields
from replaysvc.client import store as stores
from replaysvc.client.description import Description
from replaysvc.client.link import Link
from replaysvc.client.shards.transport import ShardedTransport
from replaysvc.client.store import Store
from replaysvc.client.table import Table
from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, SettingsError, TableNotFound, quoted
from replaysvc.core.interrupts import check_interrupt
from replaysvc.core.nested import KeyPath
from replaysvc.core.paths import FilePath, as_path
from replaysvc.core.schema import Field, Spec
from replaysvc.core.settings import CONVENTIONS, TableSettings
from replaysvc.core.shares import share_of
from replaysvc.protocol import wire
from replaysvc.transfer.report import Tally
from replaysvc.v1 import replay_pb2 as pb

Place: TypeAlias = Table | Store | FilePath | Sequence[str]


def is_address(place: object) -> bool:
    """Text with a colon before any slash is an address, unless a directory has that name."""
    return isinstance(place, str) and bool(re.match(r"[^/]*:", place)) and not os.path.isdir(place)


def directory_of(place: object) -> Path | None:
    return as_path(place) if isinstance(place, str | os.PathLike) and not is_address(place) else None


def table_name(place: Place, name: str | None) -> str:
    if isinstance(place, Table):
        if name not in (None, place.name):
            raise InvalidRequest(f"Two tables were given: {quoted(place.name)} and {quoted(name)}.")
        return place.name
    return limits.check_name("table name", name)


class Endpoint:
    """A table that need not exist yet. Transfers talk to each of its shards directly."""

    def __init__(self, link: Link) -> None:
        self.name = name = link.name
        self._whole, transport = link, link.transport
        remotes = transport._remotes if isinstance(transport, ShardedTransport) else [transport]
        self.shards = [Link(remote, name) for remote in remotes]

    def describe(self) -> Description | None:
        try:
            return self._whole.describe()
        except TableNotFound:
            return None

    def check_and_deliver(self) -> int:
        """Raise unless the table exists, and let the steps and updates given to its store reach it.

        Return the steps that a rate limit or a full Fifo table holds back.
        """
        self._whole.describe()
        held_back = self._whole.deliver_writes()
        self._whole.wait_for_updates()
        return held_back

    def check_actions(self, leads_to_row: bool | None) -> None:
        """Refuse a source that differs from the table in which action a row's `action` is."""
        description, meanings = self.describe(), ("taken at it", "that led to it")
        recorded = description.settings.action_leads_to_row if description else None
        if recorded is not None and leads_to_row is not None and recorded != leads_to_row:
            raise SettingsError(
                f"In the source, a row's `action` is the one {meanings[leads_to_row]}, but in the table "
                f"{quoted(self.name)} it is the one {meanings[recorded]}. Import into another table."
            )

    def agree_on_actions(self, leads_to_row: bool | None, tally: Tally, *, resuming: bool) -> None:
        """As `check_actions`, and record it. `resuming`: the table has some of this very source already."""
        if leads_to_row is None or (description := self.describe()) is None:
            return
        self.check_actions(leads_to_row)
        recorded = description.settings.action_leads_to_row
        table = Table(self._whole)
        may_record = recorded is None and (resuming or not table.streams())
        if may_record and table._record_conventions(action_leads_to_row=leads_to_row):
            recorded = leads_to_row
        if recorded is None and leads_to_row:
            tally.warn(
                f"In the source, a row's `action` is the one that led to it, but the table "
                f"{quoted(self.name)} does not record that, so its transitions will have the wrong action. "
                "If all its steps are from such files, call table.configure(action_leads_to_row=True), "
                "which needs a server newer than 0.1."
            )

    def prepare(self, settings: TableSettings, specs: Mapping[str, Spec]) -> Description:
        """Create the table unless it exists, and give it these fields unless it has some."""
        exists = self.describe() is not None
        check_interrupt()  # the caller may have left while the server was silent
        if not exists:
            plain = settings.to_plain()
            later = {key: plain.pop(key) for key in CONVENTIONS if key in plain}
            self._whole.ask("CreateTable", pb.CreateTableRequest(table=self.name, settings=json.dumps(plain)))
            if later:
                Table(self._whole)._record_conventions(**later)
        request = pb.DeclareFieldsRequest(table=self.name, fields=wire.specs_to_wire(specs))
        return self._whole.describe("DeclareFields", request)

    def add_field(self, field: Field, default: bytes) -> None:
        added_fields.add_encoded(self._whole, field, default)

    def adopt_key_paths(self, key_paths: Sequence[KeyPath] | None) -> None:
        Table(self._whole)._adopt_key_paths(key_paths)

    def imports(self) -> list[pb.Imports]:
        """Of each shard."""
        found = []
        for shard in self.shards:
            try:
                found.append(shard.ask("ListImports"))
            except TableNotFound:
                found.append(pb.Imports())
        return found

    def warn_of_overflow(self, incoming: Sequence[int], tally: Tally) -> None:
        """`incoming` has the steps that each shard is about to get."""
        for shard, steps in zip(self.shards, incoming, strict=True):
            info = shard.ask("DescribeTable")
            settings = Description(info).settings
            capacity, present = share_of(settings.capacity, info.shards or 1), len(Table(shard))
            if steps and steps + present > capacity:
                where = f" at {shard.transport.name}" if len(self.shards) > 1 else ""
                outcome = (
                    "Its writers will wait until learners have taken the excess."
                    if settings.selector.consumes
                    else f"The oldest {steps + present - capacity:,} will be evicted."
                )
                tally.warn(
                    f"The data exceeds the capacity of table {quoted(self.name)}{where}: it holds "
                    f"{present:,} of at most {capacity:,} steps, and {steps:,} are to be added. {outcome}"
                )


@contextlib.contextmanager
def reach(place: Place, name: str) -> Iterator[Endpoint]:
    """A store that is opened here is closed afterwards. One that was given stays open."""
    with contextlib.ExitStack() as opened:
        if isinstance(place, Table):
            link = place._link
        elif isinstance(place, Store):
            link = place._link(name)
        elif directory := directory_of(place):
            link = opened.enter_context(stores.open(directory))._link(name)
        elif isinstance(place, str | list | tuple):
            addresses = place.split(",") if isinstance(place, str) else place
            link = opened.enter_context(stores.connect(addresses))._link(name)
        else:
            raise InvalidRequest(
                f"Expected an address, a directory, a store or a table, not {quoted(place)}."
            )
        yield Endpoint(link)
