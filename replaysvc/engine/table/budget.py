"""How a table's capacity and `max_bytes` are divided among its steps, its head, its log and its garbage."""

from replaysvc.core.grid import Grid
from replaysvc.core.locks import requires
from replaysvc.core.shape import TRANSITION
from replaysvc.core.shares import share_of
from replaysvc.engine.table.state import TableState

_LOG_SLACK = 16 << 20
_MIN_SEGMENT, _MAX_SEGMENT = 4 << 20, 64 << 20
# What may be left over once a table is quiet, or flushed.
_SETTLED_LOG_SLACK, _SETTLED_GARBAGE = 32 << 10, 64 << 10
# Of `max_bytes`, the head may take one part in so many, and outdated records and garbage each half of that.
# Steps leave three parts free, and writers wait once two are wasted. What is admitted just before, what is
# being sealed and what is being compacted can take about one more each.
_PARTS = 24
_MOST_STEPS_PER_TRANSITION = 3  # two will do, unless some episodes have no transition


def own_capacity(state: TableState) -> int:
    """The steps that this server may hold, which on a shard is its share of the table's capacity."""
    return share_of(state.meta.settings.capacity, state.counters.shards)


def _own_bytes(state: TableState) -> int | None:
    whole = state.meta.settings.max_bytes
    return whole and share_of(whole, state.counters.shards)


def _within(state: TableState, size: int, parts: int) -> int:
    return min(size, own // parts) if (own := _own_bytes(state)) else size


def head_limit(state: TableState) -> int:
    """The memory of the head at which writers wait."""
    return _within(state, state.resources.head_share(), _PARTS)


def segment_size(state: TableState) -> int:
    """From this size on, a segment takes no more. Rewritten chunks die in no order, and get small ones."""
    size = 0 if state.meta.settings.mutable else min(state.contents.stored.bytes // 32, _MAX_SEGMENT)
    # On a full disk, the reserve is all the room that compacting a segment has.
    size = min(max(size, _MIN_SEGMENT), max(state.resources.reserve // 4, _SETTLED_GARBAGE // 2))
    return _within(state, size, 4 * _PARTS) + 1


def patch_grid(state: TableState) -> Grid:
    """Where patches are cut. Compacting one holds all of its steps twice for a moment."""
    grid, step_bytes = state.meta.settings.grid(state.schema), max(1, state.schema.step_bytes)
    steps = _within(state, grid.chunk_size * step_bytes, _PARTS) // step_bytes
    if steps == grid.chunk_size:
        return grid
    return grid._replace(chunk_size=max(1, steps // grid.block_steps) * grid.block_steps)


def garbage_limit(state: TableState, *, settled: bool = False) -> int:
    """The bytes of dead chunks that segments may hold."""
    least = _SETTLED_GARBAGE if settled else 2 * _MIN_SEGMENT
    return _within(state, max(state.contents.stored.chunks.bytes // 8, least), 2 * _PARTS)


def head_in_log(state: TableState) -> int:
    """About what the head's records take."""
    head = state.contents.stored.head
    return head.bytes + head.steps + 8 * head.lists.count


def log_excess(state: TableState, *, settled: bool = False) -> float:
    """More than 1 once the log should be rewritten.

    Waiting until most of it is outdated keeps the cost of rewriting in proportion to what was written.
    """
    needed = head_in_log(state) + state.log_overhead
    slack = _within(state, _SETTLED_LOG_SLACK if settled else max(_LOG_SLACK, 2 * needed), 2 * _PARTS)
    return (state.log.size - needed) / max(needed, slack, 1)


@requires("mutex")
def is_behind(state: TableState) -> bool:
    """Whether writers must wait for file work, which would otherwise let memory or the folder grow."""
    if state.contents.stored.head.memory > head_limit(state):
        return True
    own = _own_bytes(state)
    waste = state.files.garbage() + state.log.size - state.contents.stored.head.bytes if own else 0
    over = own is not None and waste > 2 * own // _PARTS
    return over and (state.files.garbage() > garbage_limit(state) or log_excess(state) > 1)


@requires("mutex", "write")
def evict(state: TableState) -> None:
    """Evict until the table is within its budget. A Fifo table makes its writers wait instead."""
    if not state.meta.settings.selector.consumes:
        if own := _own_bytes(state):
            lists = 2 * state.manifest.size + state.log_overhead + sum(state.files.priority_files.values())
            own -= 3 * own // _PARTS + lists
        if state.meta.settings.counts_transitions:
            _evict_transitions(state, own)
        else:
            state.contents.evict(own_capacity(state), own)
    state.selection.window_sets.drop_neglected()


def _evict_transitions(state: TableState, max_bytes: int | None) -> None:
    """Each evicted step costs at most one transition, so no round evicts too many."""
    contents, capacity = state.contents, own_capacity(state)
    contents.evict(_MOST_STEPS_PER_TRANSITION * capacity, max_bytes)
    while (
        contents.steps > capacity
        and (excess := state.selection.windows(TRANSITION).valid.count - capacity) > 0
    ):
        contents.evict(contents.steps - excess, None)
