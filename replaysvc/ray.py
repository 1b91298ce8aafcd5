"""Shards as Ray actors. Ray places and restarts them; steps travel over gRPC, not the object store."""

import contextlib
import logging
import math
import os
import secrets
import socket
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from replaysvc.client.store import Store, connect
from replaysvc.core import limits
from replaysvc.core.errors import (
    InvalidRequest,
    ReplayError,
    SettingsError,
    StorageError,
    Unavailable,
    quoted,
)
from replaysvc.core.paths import FilePath, as_path
from replaysvc.core.retry import Deadline, retry
from replaysvc.core.units import parse_size
from replaysvc.protocol.credentials import check_token

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("replaysvc.ray needs Ray: install replaysvc with its `ray` extra.") from error

__all__ = ["start", "stop"]

logger = logging.getLogger("replaysvc.ray")
# Named at random, so that a shard made while a node was away is never taken for one of that node's.
_FOLDERS = "shard-" + "[0-9a-f]" * 8
_MAX_SHARDS = 256
_STOP_SECONDS = 60
# Ray ends an actor when its last handle goes, and a table may outlive the variable that held its store.
_actors: dict[Store, list[Any]] = {}


def start(
    data: FilePath,
    shards: int | None = None,
    *,
    nodes: Sequence[str] | None = None,
    port: int | None = None,
    token: str | None = None,
    cache_size: int | str = "256MiB",
    timeout: float | None = 10.0,
) -> Store:
    """Start shards on a Ray cluster. They run until `stop(store)`, or until this Ray job ends.

    Args:
        data: Each shard keeps a folder under this path on its node. Those that exist start where they are.
        shards: How many. New ones go to the nodes with the fewest. None is those that exist, or else one for
            each node.
        nodes: The addresses of the nodes to use. None is all that are alive.
        port: That of each node's first shard, with the others following. None picks free ones.
        token: The shards' bearer token. The default is the variable REPLAYSVC_TOKEN, or else a random one.
        cache_size: That of each shard, as for `replaysvc.open`.
        timeout: That of the store, as for `replaysvc.connect`.

    Returns:
        Their `Store`, once all have recovered their data.

    Raises:
        InvalidRequest: Ray is not initialised, or an argument is out of range.
        SettingsError: `shards` would leave data out, or a port is taken.
        StorageError: A folder is locked or cannot be read.
        Unavailable: Ray could not start a shard.
    """
    root = as_path(data).absolute()  # here, since a Ray worker has another working directory
    if shards is not None:
        shards = limits.check_int("shards", shards, 1, _MAX_SHARDS)
    if port is not None:
        port = limits.check_int("port", port, 1, 65536 - _MAX_SHARDS)
    token = check_token(token or os.environ.get("REPLAYSVC_TOKEN") or secrets.token_hex(16))
    cache_bytes = parse_size("cache_size", cache_size)
    limits.check_timeout(timeout)
    if not ray.is_initialized():
        raise InvalidRequest("Call ray.init() before replaysvc.ray.start().")

    found = {node: _run_on(node, _find_folders, root) for node in _choose_nodes(nodes)}
    placed = _place(found, shards)
    addresses: list[str] = []
    actors = []
    try:
        for node, folders in placed.items():
            count = len(folders)
            # Fixed before the actor is made, since a restarted shard must return at the same address.
            ports = range(port, port + count) if port else _run_on(node, _free_ports, node, count)
            for folder, number in zip(folders, ports, strict=True):
                addresses.append(f"[{node}]:{number}" if ":" in node else f"{node}:{number}")
                shard = ray.remote(**_tied_to(node), max_restarts=-1)(_Shard)
                actors.append(shard.remote(str(root / folder), addresses[-1], token, cache_bytes))
        for actor in actors:
            _result(actor.start.remote())
        store = connect(addresses, token=token, timeout=timeout)
    except BaseException:
        _end(actors)
        raise
    _actors[store] = actors
    return store


def stop(store: Store) -> None:
    """Close a store, and stop its shards. Their data stays.

    Args:
        store: What `start` returned in this process.

    Raises:
        InvalidRequest: It is another store, or is stopped already.
    """
    if store not in _actors:
        raise InvalidRequest(
            f"{quoted(store)} is stopped already, or did not come from start() in this process."
        )
    store.close()
    _end(_actors.pop(store))


def _choose_nodes(wanted: Sequence[str] | None) -> list[str]:
    alive = sorted({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]})
    if wanted is None:
        return alive
    if not isinstance(wanted, list | tuple) or not wanted or any(node not in alive for node in wanted):
        raise InvalidRequest(
            f"nodes must be a list of live nodes from {quoted(alive)}, not {quoted(wanted)}."
        )
    return sorted(set(wanted))


def _place(found: Mapping[str, Sequence[str]], shards: int | None) -> dict[str, list[str]]:
    """Each node's folders. On a shared disk several nodes find a folder, and any one of them will do."""
    holders = Counter(folder for folders in found.values() for folder in folders)
    shards = shards or len(holders) or len(found)
    if shards < len(holders):
        raise SettingsError(
            f"The nodes hold {len(holders)} shards, and starting {shards} would leave data out. "
            f"Pass shards={len(holders)} or more."
        )
    if holders and shards > len(holders):
        logger.warning(
            "Found %d shards, and adding %d empty ones. Any data on a missing node is left out.",
            *(len(holders), shards - len(holders)),
        )
    new = [f"shard-{secrets.token_hex(4)}" for _ in range(shards - len(holders))]
    placed: dict[str, list[str]] = {node: [] for node in found}
    for folder in [*sorted(holders, key=lambda folder: (holders[folder], folder)), *new]:
        able = [node for node in found if folder in found[node]] or list(found)
        placed[min(able, key=lambda node: len(placed[node]))].append(folder)
    return {node: folders for node, folders in placed.items() if folders}


def _tied_to(node: str) -> dict[str, Any]:
    """By address, which outlasts a node's restart as its id does not.

    It takes no CPU, or tasks that wait for a lost shard could hold those that its restart needs.
    """
    return {"resources": {f"node:{node}": 0.001}, "num_cpus": 0}


def _run_on(node: str, function: Any, *arguments: Any) -> Any:
    return _result(ray.remote(**_tied_to(node))(function).remote(*arguments))


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ReplayError):
            raise error.cause from None
        raise ReplayError(f"A shard could not start: {error.cause!r}") from error
    except ray.exceptions.RayError as error:
        raise Unavailable(f"Ray could not start a shard: {error}") from error


def _end(actors: list[Any]) -> None:
    if actors and ray.is_initialized():
        stopping = [actor.stop.remote() for actor in actors]
        ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_SECONDS)
        for actor in actors:
            ray.kill(actor, no_restart=True)


def _find_folders(root: Path) -> list[str]:
    try:
        return [path.name for path in root.iterdir() if path.match(_FOLDERS)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StorageError(f"Cannot read {root} on {socket.gethostname()}: {error.strerror}.") from None


def _free_ports(host: str, count: int) -> list[int]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((host, 0), family=family)) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


class _Shard:
    """A server in an actor's process. After a crash Ray runs `__init__` again, and nothing else."""

    def __init__(self, data: str, address: str, token: str, cache_size: int) -> None:
        from replaysvc.server.access import Access
        from replaysvc.server.serve import Server, ServerOptions

        self._options = ServerOptions(data, address, cache_size=cache_size, access=Access(token))
        self._server: Server | None = None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Ray warns of its own use of an old name
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        # Ray gives up on an actor whose `__init__` raises, and the port or the lock may be held for a moment.
        if restarted:
            warning = "The shard at %s will keep trying to restart: %s"
            retry(
                self.start,
                Deadline(math.inf),
                ReplayError,
                lambda error: logger.warning(warning, address, error),
            )

    def start(self) -> None:
        from replaysvc.server.serve import Server

        if self._server is None:
            server = Server(self._options)
            try:
                server.start()
            except BaseException:
                server.stop()
                raise
            self._server = server

    def stop(self) -> None:
        if self._server is not None:
            self._server.stop()
