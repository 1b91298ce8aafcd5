"""What a table reports about itself."""

from typing import Any, NamedTuple

import numpy as np

from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.streams import spans_of
from replaysvc.sampling.index import IN_RESERVOIR
from replaysvc.storage.chunk_series import ChunkSeries

_WAITERS_LISTED = 32


class StreamSummary(NamedTuple):
    number: int
    worker: int | str
    live: list[tuple[int, int]]
    long_term: list[tuple[int, int]]
    open: bool


def list_streams(state: TableState) -> list[StreamSummary]:
    """The streams that have steps, in the order in which they were opened."""
    with state.locks.reading():  # only to copy: the work grows with the table, and writers would wait for it
        reservoir = state.contents.long_term.sample
        size, splices = (0, []) if reservoir is None else (reservoir.settings.splice, reservoir.splices())
        streams = [(s, s.chunks, s.first, s.next) for s in state.contents.streams.values()]
    starts: dict[int, list[int]] = {}
    for number, start in splices:
        starts.setdefault(number, []).append(start)
    summaries = []
    for stream, chunks, first, stop in sorted(streams, key=lambda entry: entry[0].number):
        live = [(low, min(high, stop)) for low, high in spans_of(chunks, first) if low < stop]
        kept = [(s, s + size) for s in starts.get(stream.number, ()) if _is_stored(chunks, s, s + size)]
        if first < stop or kept:
            summaries.append(
                StreamSummary(stream.number, stream.worker, live, kept, stream.writer is not None)
            )
    return summaries


def _is_stored(chunks: ChunkSeries, start: int, stop: int) -> bool:
    """False for a splice that has lost a chunk to damage."""
    return any(low <= start and stop <= high for low, high in spans_of(chunks.overlapping(start, stop)))


def table_stats(state: TableState) -> dict[str, Any]:
    contents, counters, settings = state.contents, state.counters, state.meta.settings
    caches = state.resources.row_caches(state.meta.id)
    learners, writers = state.learners.waiters(), state.writers.waiters()
    with state.locks.reading():
        streams = list(contents.streams.values())  # counted afterwards, as there may be a million
        step_bytes = state.meta.schema.step_bytes if state.meta.schema else 0
        stats: dict[str, Any] = {
            "steps": contents.steps,
            "capacity": settings.capacity,
            "chunks": contents.chunks.count,
            "disk_bytes": contents.chunks.file_bytes + state.log.size,
            "raw_bytes": contents.chunks.steps * step_bytes,
            "stored_bytes": contents.chunks.file_bytes + contents.chunks.open_bytes,
            "cache_bytes": contents.chunks.open_bytes + sum(cache.size for cache in caches),
            "inserted": contents.index.next_arrival,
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
        }
        if state.selection.limiter:
            stats["limiter_balance"] = state.selection.limiter.balance
        if contents.long_term.sample is not None:
            stats |= _reservoir_stats(state)
    stats["streams"] = sum(stream.first < stream.next for stream in streams)
    stats["writers"] = sum(stream.writer is not None for stream in streams)
    return stats


def _reservoir_stats(state: TableState) -> dict[str, Any]:
    contents, index = state.contents, state.contents.index
    assert contents.long_term.sample is not None
    splice = contents.long_term.sample.settings.splice
    streams, starts = np.array(contents.long_term.sample.splices(), np.int64).reshape(-1, 2).T
    slots = index.slots(streams, starts + splice - 1)
    ages = index.next_arrival - 1 - index.arrivals.take(slots[index.flags.take(slots) & IN_RESERVOIR > 0])
    quantiles = np.quantile(ages, [0, 0.25, 0.5, 0.75, 1]).round().astype(int).tolist() if len(ages) else []
    return {
        "long_term_steps": len(ages) * splice,
        "splices_offered": contents.long_term.offered,
        "long_term_ages": dict(zip(("min", "p25", "median", "p75", "max"), quantiles, strict=False)),
    }
