"""Builds a table's state from what was found in its directory."""

import dataclasses
import itertools
import os
from bisect import bisect_right

from replaysvc.core import stream_keys
from replaysvc.engine.resources import Resources
from replaysvc.engine.table.counters import Counters
from replaysvc.engine.table.state import TableState, logger
from replaysvc.engine.table.streams import Stream
from replaysvc.sampling.index import AWAITING_OFFER, HELD, IN_FIFO, PAGE
from replaysvc.sampling.reservoir import NO_THRESHOLD, SpliceSample
from replaysvc.storage import journal, log, meta
from replaysvc.storage.recovery_scan import Found, RecoveryScan


def recover(found: RecoveryScan, resources: Resources) -> TableState:
    """Needs no free disk, so a full disk can still be sampled. Doing it twice gives the same table."""
    assert found.meta is not None
    saved = found.log.state
    counters = Counters(**{f.name: saved[f.name] for f in dataclasses.fields(Counters) if f.name in saved})
    state = TableState(found.meta, found.directory, resources, counters)
    state.write_back.flushed_tickets = dict(saved.get("flushed", ()))
    state.counters.damaged_files += len(found.damage)
    state.counters.lost_steps += _count_lost_steps(found)
    _tidy_directory(state, found)
    with state.locks.changing():
        _restore_contents(state, found)
    return state


def _restore_contents(state: TableState, found: RecoveryScan) -> None:
    contents, saved = state.contents, found.log.state

    for record in found.log.streams.values():
        key = bytes.fromhex(record.key)
        contents.streams.add(
            Stream(record.number, key, record.worker, record.first, record.next, record.closed)
        )
    contents.streams.next_number = max(contents.streams.next_number, saved.get("next_stream", 0))
    contents.index.next_arrival = saved.get("next_arrival", 0)
    contents.index.reserve(2 + sum(len(chunk.marks) for chunk in found.chunks) // PAGE * 17 // 16)
    for _, chunks in itertools.groupby(found.chunks, key=lambda found_chunk: found_chunk.chunk.name.stream):
        _restore_stream(state, list(chunks))
    for stream in contents.streams.values():
        if stream.closed and state.meta.settings.selector.consumes:
            contents.streams.newly_closed.add(stream)
        if not stream.chunks:
            stream.first = stream.next
            contents.streams.emptied.add(stream)
    firsts = [
        contents.index.arrival(s.number, s.first) for s in contents.streams.values() if s.first < s.next
    ]
    contents.index.oldest_arrival = min(firsts, default=contents.index.next_arrival)

    state.selection.apply(state.meta.settings)
    _restore_priorities(state, found.log)
    if state.selection.limiter:
        state.selection.limiter.balance = saved.get("balance", 0.0) + found.log.credit
    if state.meta.settings.reservoir:
        _restore_reservoir(state, found.log)
    else:
        for stream in contents.streams.values():
            contents.chunks.drop_unheld(stream, 0, stream.first)
    if found.log.ends_with_state and "clean_epoch" in saved and not found.damage:
        state.write_back.epoch = saved["clean_epoch"]
    else:
        # After a kill, patches may be in the page cache alone.
        state.write_back.unsynced_patches = {
            f.chunk for f in found.chunks if f.chunk.patch and not f.chunk.dropped
        }


def _tidy_directory(state: TableState, found: RecoveryScan) -> None:
    directory = found.directory
    for damage in found.damage:
        logger.error("%s: damaged file set aside: %s", state.label, damage)
    directory.note_leftovers(found.leftovers)
    directory.mark_for_quarantine(found.to_quarantine)
    if found.log.damage:
        directory.mark_for_quarantine([log.NAME], keep_original=True)
    try:
        directory.sync()
        directory.apply_quarantine()
        if not found.meta_file_is_current:
            meta.write(directory, state.meta)
    except OSError as error:
        logger.error("%s: could not tidy its folder yet: %s", state.label, error)


def _count_lost_steps(found: RecoveryScan) -> int:
    """A damaged chunk cannot say where it stops, so go by what follows it."""
    if not found.lost or found.meta is None or found.meta.schema is None:
        return 0
    settings, lost = found.meta.settings, 0
    grid = settings.grid(found.meta.schema)
    starts = sorted(name[:3] for name in [*found.lost, *(whole.chunk.name for whole in found.chunks)])
    for name in found.lost:
        record = found.log.streams.get(name.stream)
        following = starts[bisect_right(starts, name[:3]) :][:1]
        if following and following[0][0] == name.stream:
            stop = following[0][2]
        else:
            logged = found.log.blocks.get(name._replace(generation=0))
            stop = max(record.next if record else 0, logged[-1].stop if logged else 0)
        first = record.first if record and not settings.reservoir else 0
        lost += max(0, min(stop, grid.chunk_span(name.start)[1]) - max(name.start, first))
    return lost


def _restore_reservoir(state: TableState, replayed: journal.Replayed) -> None:
    contents, settings = state.contents, state.meta.settings.reservoir
    assert settings is not None
    threshold = replayed.state.get("threshold")
    logged = replayed.meta.settings.reservoir if replayed.meta else settings
    # A crash in the middle of `configure` leaves a threshold on the keys of the old settings.
    if (
        threshold is None
        or logged is None
        or (logged.splice, logged.seed) != (settings.splice, settings.seed)
    ):
        threshold = NO_THRESHOLD
    sample = SpliceSample(settings, state.meta.id, threshold, state.counters.shards)
    contents.long_term.refill(sample, state.meta.barred)
    since = sum(
        new.stop // settings.splice - new.start // settings.splice for new in replayed.steps_after_state
    )
    contents.long_term.offered = max(replayed.state.get("splices_offered", 0) + since, len(sample))


def _restore_stream(state: TableState, chunks: list[Found]) -> None:
    contents, index = state.contents, state.contents.index
    name = chunks[0].chunk.name
    stream = contents.streams.get(name.stream)
    if stream is None or stream.tag != name.tag:
        known = next((found for found in chunks if found.key), chunks[0])
        made_up = name.tag.to_bytes(3, "big") + os.urandom(stream_keys.SIZE - 3)
        stream = Stream(name.stream, bytes.fromhex(known.key) if known.key else made_up, known.worker)
        contents.streams.add(stream)
    stream.next = max(stream.next, chunks[-1].chunk.stop)
    stream.first = next(
        (max(stream.first, f.chunk.start) for f in chunks if f.chunk.stop > stream.first), stream.next
    )
    # With a reservoir, steps that left the FIFO are held until it has chosen among them.
    evicted_holder = AWAITING_OFFER if state.meta.settings.reservoir else 0
    contents.chunks.add(stream, [found.chunk for found in chunks])
    for found in chunks:
        start, marks = found.chunk.start, found.marks
        evicted = min(max(0, stream.first - start), len(marks))
        flags = marks["flags"] & (0xFF ^ HELD) | IN_FIFO
        flags[:evicted] ^= IN_FIFO | evicted_holder
        skip = 0 if evicted_holder else evicted
        index.put(stream.number, start + skip, marks["arrival"][skip:], flags[skip:], 1.0)
        index.next_arrival = max(index.next_arrival, int(marks["arrival"][-1]) + 1)
        contents.steps += len(marks) - evicted
    contents.eviction_order.enter(stream)


def _restore_priorities(state: TableState, replayed: journal.Replayed) -> None:
    index = state.contents.index
    if index.priorities is None and all(
        isinstance(change, journal.NewSteps) for change in replayed.priorities
    ):
        return
    priorities = index.keep_priorities(state.selection.new_priority)
    # Steps that are gone land in page 0, where no window is ever valid.
    for change in replayed.priorities:
        if isinstance(change, journal.NewSteps):
            index.fill_priorities(*change)
        elif isinstance(change, journal.PriorityPages):
            priorities[index.pages(change.keys)] = change.values
        else:
            state.selection.set_priorities(index.slots(change.streams, change.positions), change.values)
