"""What a table reports about itself."""

from typing import Any, NamedTuple

import numpy as np

from replaysvc.core.ranges import changes
from replaysvc.core.schema import Array
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.streams import Stream
from replaysvc.sampling.index import Spans

_WAITERS_LISTED = 32
_STREAMS_AT_ONCE = 4096


class StreamSummary(NamedTuple):
    stream: Stream
    live: list[tuple[int, int]]
    long_term: list[tuple[int, int]]


def list_streams(state: TableState) -> list[StreamSummary]:
    """The streams that have steps, in the order in which they were opened."""
    with state.locks.reading():
        numbers = state.contents.index.numbers[state.contents.index.order]
    # A few at a time: the work grows with the table, and writers would wait for it.
    some = (numbers[first : first + _STREAMS_AT_ONCE] for first in range(0, len(numbers), _STREAMS_AT_ONCE))
    return [summary for own in some for summary in summarise(state, own)]


def summarise(state: TableState, numbers: Array) -> list[StreamSummary]:
    """Those of these streams that have steps."""
    contents = state.contents
    with state.locks.reading():
        slots = contents.index.slots(numbers)
        streams, sides = (
            contents.streams.listed(slots),
            (contents.index.fifo_spans(slots, 0), contents.long_term.kept(slots)),
        )
    summaries = map(StreamSummary, streams, *(_by_stream(spans, len(slots)) for spans in sides))
    return [summary for summary in summaries if summary.live or summary.long_term]


def _by_stream(spans: Spans, count: int) -> list[list[tuple[int, int]]]:
    lists: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for which, start, stop in zip(*(array.tolist() for array in spans), strict=True):
        lists[which].append((start, stop))
    return lists


def table_stats(state: TableState) -> dict[str, Any]:
    contents, counters, settings = state.contents, state.counters, state.meta.settings
    stored, index = contents.stored, contents.index
    caches = state.resources.row_caches.of(state)
    learners, writers = state.learners.waiters(), state.writers.waiters()
    with state.locks.mutex, state.locks.reading():
        step_bytes = state.meta.schema.step_bytes if state.meta.schema else 0
        stats: dict[str, Any] = {
            "steps": contents.steps,
            "capacity": settings.capacity,
            "streams": int(np.count_nonzero(index.first < index.next)),
            "writers": int(np.count_nonzero(contents.streams.holders)),
            "chunks": stored.chunks.lists.count + _chunks_in_head(state),
            "raw_bytes": stored.steps * step_bytes,
            "stored_bytes": stored.bytes,
            "cache_bytes": stored.head.memory + sum(cache.size for cache in caches),
            "inserted": index.next_arrival,
            "sampled": counters.sampled,
            "batches": counters.batches,
            "updated": counters.updated,
            "updates_skipped": counters.updates_skipped,
            "dropped": counters.dropped,
            "damaged_files": counters.damaged_files,
            "lost_steps": counters.lost_steps,
            "online_steps": contents.online.steps if contents.online else 0,
            "cache_hits": sum(cache.hits for cache in caches),
            "cache_misses": sum(cache.misses for cache in caches),
            "fsyncs": state.log.syncs,
            "fsync_seconds": state.log.sync_seconds,
            "waiting_learners": len(learners),
            "waiting_writers": len(writers),
            "learner_waits": state.learners.waits,
            "writer_waits": state.writers.waits,
            "learner_wait_seconds": state.learners.seconds,
            "writer_wait_seconds": state.writers.seconds,
            "waiting": [{"who": w.who, "why": w.why} for w in (*learners, *writers)][:_WAITERS_LISTED],
        } | _disk_stats(state)
        if state.selection.limiter:
            stats["limiter_balance"] = state.selection.limiter.balance
        if contents.long_term.sample is not None:
            stats |= _reservoir_stats(state)
    return stats


def _chunks_in_head(state: TableState) -> int:
    head = state.contents.stored.head.lists
    if not head.count:
        return 0
    slots, at = head.rows_of(head.occupied())
    cells = state.meta.settings.grid(state.schema).chunk_spans(head.get("start", at))[0]
    return int(np.count_nonzero(changes(slots, cells)))


def _disk_stats(state: TableState) -> dict[str, int]:
    """Dead chunks in a segment that a checkpoint holds cannot be given back, and count as its own."""
    files, own = state.files, state.data_files()
    stuck = sum(segment.garbage for segment in files.segments.values() if segment.name in files.held)
    only_held = sum(size for name, size in files.held.items() if name not in own)
    return {
        "disk_bytes": sum(own.values()) - stuck + state.log.size + 2 * state.manifest.size,
        "files": len(own.keys() | files.held.keys()) + 4,  # with `meta`, the log and the manifests
        "checkpoints": len(files.checkpoints),
        "checkpoint_bytes": only_held + stuck,
    }


def _reservoir_stats(state: TableState) -> dict[str, Any]:
    contents, splices = state.contents, state.contents.index.splices
    slots, at = splices.rows_of(splices.occupied())
    starts, stops = splices.get("start", at), splices.get("stop", at)
    ages = contents.index.next_arrival - 1 - contents.arrivals.at(slots, stops - 1, exact=False)
    quantiles = np.quantile(ages, [0, 0.25, 0.5, 0.75, 1]).round().astype(int).tolist() if len(ages) else []
    return {
        "long_term_steps": int((stops - starts).sum()),
        "splices_offered": contents.long_term.offered,
        "long_term_ages": dict(zip(("min", "p25", "median", "p75", "max"), quantiles, strict=False)),
    }
