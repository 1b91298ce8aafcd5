"""Applies a learner's write-back: new priorities and new values of mutable fields."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from replaysvc import codec
from replaysvc.codec import Bytes, Run
from replaysvc.core import limits, step_ids
from replaysvc.core.errors import InvalidRequest
from replaysvc.core.schema import Array, Field
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.maintenance.quarantine import quarantine
from replaysvc.engine.table import budget
from replaysvc.engine.table.state import TableState
from replaysvc.engine.write.ingest import check_parts
from replaysvc.engine.write.patching import Patching
from replaysvc.sampling.index import HELD
from replaysvc.storage import journal
from replaysvc.storage.chunk import Chunk, ChunkDamage
from replaysvc.storage.patch import Rewrite


class Updates:
    def __init__(self, state: TableState, maintainer: Maintainer, patching: Patching) -> None:
        self._state = state
        self._maintainer = maintainer
        self._patching = patching
        self._only_logged: deque[tuple[int, int]] = deque()  # (place in the log, ticket), under the mutex
        self._logged_ticket = 0

    def apply(
        self,
        priority_ids: Bytes,
        priorities: Bytes,
        keys: Sequence[str],
        run_ids: bytes,
        parts: Sequence[Bytes],
    ) -> int:
        """Check all of a request, apply it, and return its ticket."""
        state = self._state
        count = len(priority_ids) // step_ids.SIZE
        if len(priority_ids) != count * step_ids.SIZE or len(priorities) != 4 * count:
            raise InvalidRequest("Priorities must be one float32 for each 20-byte step id.")
        limits.check_int("The number of priorities in one request", count, 0, limits.REQUEST_STEPS)
        values = np.frombuffer(priorities, "<f4")
        if not (values >= 0).all():
            raise InvalidRequest("A priority is NaN or negative. Nothing was changed.")
        fields = state.meta.settings.rewritable(state.schema, keys) if keys else []
        if len(run_ids) * len(fields) != len(parts) * step_ids.SIZE or bool(run_ids) != bool(parts):
            raise InvalidRequest("An update must have one part for each key, for each 20-byte run id.")
        lengths = check_parts(parts, [field.alone() for field in fields], state.schema) if parts else []
        state.check_open()
        if count or parts:
            state.resources.check_room(len(priorities) * 4 + sum(map(len, parts)))
            self._maintainer.repair_log()
        rewritten = self._rewrite(fields, run_ids, lengths, parts) if parts else 0
        with state.locks.mutex:
            state.check_open()
            prioritized = self._prioritize(priority_ids, values) if count else 0
            applied = max(rewritten, prioritized)
            state.counters.updated += applied
            state.counters.updates_skipped += max(sum(lengths), count) - applied
            state.counters.update_ticket += bool(count or parts)
            if (count or parts) and not state.write_back.unsynced_patches:
                self._only_logged.append((state.log.appended, state.counters.update_ticket))
            return state.counters.update_ticket

    @property
    def durable_ticket(self) -> int:
        """Priorities need only the log, which is synced far more often than patches are."""
        with self._state.locks.mutex:
            while self._only_logged and self._only_logged[0][0] <= self._state.log.synced:
                self._logged_ticket = self._only_logged.popleft()[1]
            return max(self._logged_ticket, self._patching.durable_ticket)

    def _resolve(self, ids: Bytes) -> tuple[Array, Array, Array]:
        """Streams and positions, and which of the ids name a stream of this table."""
        tables, streams, tags, positions = step_ids.unpack(ids)
        numbers, inverse = np.unique(streams, return_inverse=True)
        found = map(self._state.contents.streams.get, numbers.tolist())
        own_tags = np.array([stream.tag if stream else -1 for stream in found])[inverse]
        known = (tables == np.uint64(self._state.meta.id)) & (tags == own_tags)
        return streams, positions, known & (positions < limits.STREAM_STEPS)

    def _prioritize(self, ids: Bytes, values: Array) -> int:
        state, index = self._state, self._state.contents.index
        streams, positions, known = self._resolve(ids)
        streams, positions, values = streams[known], positions[known], values[known]
        slots = index.slots(streams, positions)
        held = index.flags.take(slots) & HELD > 0
        if held.any():
            update = journal.Priorities(streams[held], positions[held], values[held])
            state.log.append([journal.priorities_entry(update)])
            with state.locks.writing():
                state.selection.set_priorities(slots[held], update.values)
                budget.evict(state)
        return int(held.sum())

    def _rewrite(
        self, fields: list[Field], run_ids: bytes, lengths: list[int], parts: Sequence[Bytes]
    ) -> int:
        state, contents = self._state, self._state.contents
        by_chunk: dict[Chunk, list[tuple[int, int, int, Sequence[Bytes]]]] = {}
        applied = 0
        self._patching.before_update()
        with state.locks.reading():
            streams, starts, known = (array.tolist() for array in self._resolve(run_ids))
            for run, (number, start, length) in enumerate(zip(streams, starts, lengths, strict=True)):
                if known[run] and (held := contents.index.count_held(number, start, start + length)):
                    applied += held
                    own = parts[run * len(fields) : (run + 1) * len(fields)]
                    for chunk in contents.streams[number].chunks.overlapping(start, start + length):
                        low, high = max(start, chunk.start), min(start + length, chunk.stop)
                        by_chunk.setdefault(chunk, []).append((low, high, low - start, own))
        for chunk, pieces in by_chunk.items():
            try:
                self._patching.make_writable(chunk)
                with chunk.lock:
                    state.check_open()
                    if not chunk.dropped:
                        self._patching.write(chunk, [self._as_columns(chunk, fields, *p) for p in pieces])
            except ChunkDamage as damage:
                quarantine(state, damage)
        if state.meta.settings.max_bytes:
            with state.locks.changing():
                budget.evict(state)
        self._patching.after_update(list(by_chunk))
        return applied

    def _as_columns(
        self, chunk: Chunk, fields: list[Field], start: int, stop: int, skip: int, parts: Sequence[Bytes]
    ) -> Rewrite:
        """A field that was made mutable late shares a column, whose other fields are carried over."""
        columns = self._state.schema.columns
        rewritten: list[tuple[int, Bytes]] = []
        shared: dict[int, Array] = {}
        for field, part in zip(fields, parts, strict=True):
            column = columns[field.column]
            if len(column.fields) == 1:
                rewritten.append((column.index, codec.cut(part, column, skip, stop - start)))
                continue
            if column.index not in shared:
                shared[column.index] = chunk.rows(column, start, stop)
            rows = codec.decode([Run(part, skip, stop - start)], field.nbytes)
            shared[column.index][:, field.offset : field.offset + field.nbytes] = rows
        rewritten += [
            (index, codec.encode(rows, columns[index], quick=True)) for index, rows in shared.items()
        ]
        return Rewrite(start, stop, rewritten)
