"""Stores: a server, or a data directory opened in this process."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from replaysvc import limits, wire
from replaysvc.client import lifetime
from replaysvc.client.link import Link
from replaysvc.client.table import Table
from replaysvc.client.transport import Transport
from replaysvc.client.values import flatten
from replaysvc.credentials import TLS, FilePath, check_token
from replaysvc.errors import InvalidRequest, quoted
from replaysvc.paths import as_path
from replaysvc.policies import Reservoir, SamplesPerInsert, Selector, Uniform
from replaysvc.schema import check_specs
from replaysvc.settings import TableSettings
from replaysvc.units import parse_size
from replaysvc.v1 import replay_pb2 as pb

_UNIFORM = Uniform()


class Store:
    """A set of tables. Get one from `connect` or `open`, and close it or use it in a `with` block."""

    def __init__(self, transport: Transport, link_type: type[Link] = Link) -> None:
        self._transport = transport
        self._link_type = link_type
        # One link for each table, so that a sample follows the updates made through any of its handles.
        self._links: dict[str, Link] = {}

    def __repr__(self) -> str:
        return f"<replaysvc.Store at {self._transport.name}>"

    def _link(self, name: str) -> Link:
        name = limits.check_name("table name", name)
        return self._links.setdefault(name, self._link_type(self._transport, name))

    def create_table(
        self,
        name: str,
        capacity: int,
        *,
        chunk_size: int = 1024,
        online: bool = False,
        selector: Selector = _UNIFORM,
        mutable: Iterable[str] = (),
        limiter: SamplesPerInsert | None = None,
        reservoir: Reservoir | None = None,
        max_bytes: int | str | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> Table:
        """Create a table, or return it if it exists with these settings. `capacity` counts steps."""
        given: list[Any] = [capacity, chunk_size, online, selector, mutable, limiter, reservoir, max_bytes]
        settings = json.dumps(TableSettings(*given).to_plain())
        declared = [] if fields is None else wire.specs_to_wire(check_specs(flatten(fields)))
        link = self._link(name)
        link.describe(
            "CreateTable", pb.CreateTableRequest(table=link.name, settings=settings, fields=declared)
        )
        return Table(link)

    def table(self, name: str) -> Table:
        link = self._link(name)
        link.describe()
        return Table(link)

    def tables(self) -> list[str]:
        return list(self._transport.ask("ListTables", pb.Empty()).names)

    def delete_table(self, name: str) -> None:
        """Delete a table and its files."""
        self._link(name).delete()

    def close(self) -> None:
        """Flush and close its writers, waiting 10 seconds at most, and let go of everything."""
        lifetime.close(self._transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    address: str | Sequence[str],
    *,
    token: str | None = None,
    tls: TLS | FilePath | bool | None = None,
    timeout: float | None = 10.0,
) -> Store:
    """The store of the server at `address`, or of the shards at a list of them. It connects on first use.

    `token` defaults to the variable REPLAYSVC_TOKEN. `tls` is True, the path of a CA file, or
    a `TLS`. `timeout` is how long a call waits for a server that cannot be reached; writers
    and `batches` keep trying regardless.
    """
    from replaysvc.client.remote import RemoteTransport

    addresses: list[Any] = list(address) if isinstance(address, list | tuple) else [address]
    if not addresses or len(set(map(str, addresses))) != len(addresses):
        raise InvalidRequest(f"connect takes an address, or a list of distinct ones, not {quoted(address)}.")
    token = token or os.environ.get("REPLAYSVC_TOKEN")
    if tls is not None and not isinstance(tls, TLS | bool | str | os.PathLike):
        raise InvalidRequest(
            f"tls must be True, the path of a CA file or a replaysvc.TLS, not {type(tls).__name__}."
        )
    secure = None if not tls else tls if isinstance(tls, TLS) else TLS(ca=None if tls is True else tls)
    patience = limits.check_timeout(timeout)
    remotes = [RemoteTransport(one, token and check_token(token), secure, patience) for one in addresses]
    if len(remotes) == 1:
        return Store(remotes[0])

    from replaysvc.client.shards.link import ShardedLink
    from replaysvc.client.shards.transport import ShardedTransport

    return Store(ShardedTransport(remotes, patience), ShardedLink)


def open(directory: FilePath, *, cache_size: int | str = "256MiB") -> Store:
    """Open a data directory in this process, with no server. It is made if it does not exist."""
    from replaysvc.client.local import LocalTransport
    from replaysvc.engine.store import Engine

    engine = Engine(str(as_path(directory)), cache_size=parse_size("cache_size", cache_size))
    engine.recover()
    transport = LocalTransport(engine)
    lifetime.close_at_exit(transport)
    return Store(transport)
