"""What happens to steps in whose files damage is found."""

import numpy as np

from replaysvc.core.locks import requires
from replaysvc.core.schema import Array
from replaysvc.engine.table.state import TableState, logger
from replaysvc.storage.chunk import CHUNK, stops_of
from replaysvc.storage.format import Damage
from replaysvc.storage.patch import Patch
from replaysvc.storage.reading import StepsDamaged


def quarantine(state: TableState, damage: StepsDamaged) -> None:
    """Stop serving the steps that the damage touches. The caller holds no lock but the file lock.

    A damaged patch is moved aside at once. A damaged segment follows when its other chunks have moved out.
    """
    state.resources.check_directory()  # without it every file is missing, and none is damaged
    with state.locks.files:
        with state.locks.changing():
            state.check_open()
            place, before = damage.place, state.counters.lost_steps
            if not (_lose_patch(state, place) if isinstance(place, Patch) else _lose_chunk(state, place)):
                return
            lost = state.counters.lost_steps - before
            state.selection.reset_windows()
        logger.error("%s: damaged file set aside, %d steps are lost: %s", state.label, lost, damage)
        try:
            state.directory.apply_quarantine()
        except OSError as error:
            logger.error("%s: could not set damaged files aside yet: %s", state.label, error)
    state.alarm.now()


def _lose_patch(state: TableState, patch: Patch) -> bool:
    if patch.dropped:
        return False
    state.counters.damaged_files += 1
    state.directory.mark_for_quarantine([patch.name], keep_original=patch.name in state.files.held)
    lose_ranges(state, *np.array([patch.entry()[:3]]).T)
    state.contents.stored.patches.drop(patch)
    return True


def _lose_chunk(state: TableState, place: tuple[int, ...]) -> bool:
    chunks, row = state.contents.stored.chunks, np.array([place], CHUNK)
    found = chunks.lists.overlapping(state.contents.index.slots(row["stream"]), row["start"], stops_of(row))
    if chunks.rows(found.at).tolist() != [place]:
        return False  # it has been evicted or moved since
    number = int(row["segment"][0])
    segment = state.files.segments[number]
    state.counters.damaged_files += not segment.damaged
    lose_chunks(state, row)
    try:
        state.directory.check_size(segment.name, segment.size)
    except Damage:
        lose_beyond(
            state,
            number,
            state.directory.size(segment.name) if segment.name in state.directory.names() else 0,
        )
    except OSError:
        pass  # its other chunks are checked as they move out
    return True


@requires("mutex", "write")
def lose_beyond(state: TableState, number: int, size: int) -> None:
    """Lose the chunks of a segment that was cut to `size`."""
    chunks = state.contents.stored.chunks
    _, at, segments = chunks.where("segment")
    rows = chunks.rows(at[segments == number])
    state.files.segments[number].damaged = True
    lose_chunks(state, rows.compress(rows["offset"] + rows["size"] > size))


@requires("mutex", "write")
def lose_chunks(state: TableState, rows: Array) -> None:
    """Their rows are kept, so that they can return with their segment, unless they might then be stale."""
    index, patches, lost = state.contents.index, state.contents.stored.patches, rows.copy()
    for number in np.unique(rows["segment"]).tolist():
        state.files.segments[number].damaged = True
    patched = [bool(patches.over(stream, start, start + steps)) for stream, start, steps, *_ in rows.tolist()]
    slots = index.slots(rows["stream"])
    lost["segment"][np.array(patched, bool) | (rows["start"] < index.first[slots])] = 0
    _record(state, lost, state.contents.lose(slots, rows["start"], stops_of(rows))[1])


@requires("mutex", "write")
def lose_ranges(state: TableState, numbers: Array, starts: Array, stops: Array) -> None:
    index = state.contents.index
    (slots, starts, stops), cost = state.contents.lose(index.slots(numbers), starts, stops)
    bar_ranges(state, index.numbers[slots], starts, stops)
    state.counters.lost_steps += cost


@requires("mutex")
def bar_ranges(state: TableState, numbers: Array, starts: Array, stops: Array) -> None:
    """No start may bring back steps of these ranges, which the table no longer stores."""
    lost = np.zeros(len(numbers), CHUNK)
    lost["stream"], lost["start"], lost["steps"] = numbers, starts, stops - starts
    _record(state, lost, 0)


def _record(state: TableState, lost: Array, cost: int) -> None:
    state.files.lost = np.concatenate((state.files.lost, lost))
    state.counters.lost_steps += cost
    state.manifest.invalidate()
