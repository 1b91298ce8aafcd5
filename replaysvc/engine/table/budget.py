"""How a table's capacity and `max_bytes` are divided among its steps, its log and its unsealed chunks."""

from replaysvc.core.locks import requires
from replaysvc.core.shares import share_of
from replaysvc.engine.table.state import TableState

_MAX_LOG_SLACK = 16 << 20


def own_capacity(state: TableState) -> int:
    """The steps that this server may hold, which on a shard is its share of the table's capacity."""
    return share_of(state.meta.settings.capacity, state.counters.shards)


def _own_bytes(state: TableState) -> int | None:
    whole = state.meta.settings.max_bytes
    return whole and share_of(whole, state.counters.shards)


def log_slack(state: TableState) -> int:
    """The bytes of outdated records that the log may hold."""
    return min(_MAX_LOG_SLACK, own // 8) if (own := _own_bytes(state)) else _MAX_LOG_SLACK


def open_limit(state: TableState) -> int:
    """The bytes of unsealed chunks at which writers wait."""
    share = state.resources.open_share()
    return min(share, own // 8) if (own := _own_bytes(state)) else share


def overhead_bytes(state: TableState) -> int:
    """About what a snapshot in the log holds besides steps."""
    contents = state.contents
    priorities = 0 if contents.index.priorities is None else 4 * contents.chunks.steps
    return 2048 + 80 * len(contents.streams) + 48 * contents.chunks.count + priorities


@requires("mutex", "write")
def evict(state: TableState) -> None:
    """Evict until the table is within its budget. A Fifo table makes its writers wait instead."""
    if not state.meta.settings.selector.consumes:
        own = _own_bytes(state)
        state.contents.evict(own_capacity(state), own and own - log_slack(state) - overhead_bytes(state))
    state.selection.window_sets.drop_neglected()
