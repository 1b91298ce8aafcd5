"""Stores: a server, or a data directory opened in this process."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from typing_extensions import Self

from replaysvc import limits, wire
from replaysvc.client import lifetime
from replaysvc.client.description import warn_of_unused_mutable
from replaysvc.client.interrupts import shielded
from replaysvc.client.link import Link
from replaysvc.client.table import Table
from replaysvc.client.transport import Transport
from replaysvc.client.values import flatten
from replaysvc.credentials import TLS, FilePath, check_token
from replaysvc.errors import InvalidRequest, StorageError, quoted
from replaysvc.paths import as_path
from replaysvc.policies import Reservoir, SamplesPerInsert, Selector, Uniform
from replaysvc.schema import check_specs
from replaysvc.settings import TableSettings
from replaysvc.units import parse_size
from replaysvc.v1 import replay_pb2 as pb

_UNIFORM = Uniform()
_CACHE_SIZE = "256MiB"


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
        action_leads_to_row: bool | None = None,
    ) -> Table:
        """Create a table, or return it if it exists with these settings. `capacity` counts steps."""
        given: list[Any] = [capacity, chunk_size, online, selector, mutable, limiter, reservoir, max_bytes]
        settings = TableSettings(*given).with_changes({"action_leads_to_row": action_leads_to_row})
        specs = {} if fields is None else check_specs(flatten(fields))
        if specs:
            warn_of_unused_mutable(settings, specs)
        link = self._link(name)
        request = pb.CreateTableRequest(
            table=link.name, settings=json.dumps(settings.to_plain()), fields=wire.specs_to_wire(specs)
        )
        link.describe("CreateTable", request)
        return Table(link)

    def table(self, name: str) -> Table:
        link = self._link(name)
        link.describe()
        return Table(link)

    def tables(self) -> list[str]:
        return list(shielded(partial(self._transport.ask, "ListTables", pb.Empty())).names)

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


def open(directory: FilePath, *, cache_size: int | str = _CACHE_SIZE) -> Store:
    """Open a data directory in this process, with no server. It is made if it does not exist."""
    path, cache_bytes = str(as_path(directory)), parse_size("cache_size", cache_size)
    return shielded(partial(_open, path, cache_bytes), undo=Store.close)


def open_temporary(prefix: str) -> Store:
    """A store in a new temporary directory, which is deleted when it closes or its process ends."""

    def make() -> Store:
        try:
            path = tempfile.mkdtemp(prefix=prefix)
        except OSError as error:
            raise StorageError(
                f"No temporary directory can be written to: {error}. Set TMPDIR to one that can, "
                "or give a table or directory of your own."
            ) from None
        delete = partial(shutil.rmtree, path, ignore_errors=True)
        try:
            return _open(path, parse_size("cache_size", _CACHE_SIZE), delete)
        except BaseException:
            delete()
            raise

    return shielded(make, undo=Store.close)


def _open(path: str, cache_bytes: int, after_close: Callable[[], object] = lambda: None) -> Store:
    from replaysvc.client.local import LocalTransport
    from replaysvc.engine.store import Engine

    engine = Engine(path, cache_size=cache_bytes)
    engine.recover()
    transport = LocalTransport(engine, after_close)
    lifetime.close_at_exit(transport)
    return Store(transport)
