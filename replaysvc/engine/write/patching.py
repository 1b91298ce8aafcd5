"""A table's patches: writing them, making them durable, and compacting them into their chunks."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from replaysvc import codec
from replaysvc.codec import Run
from replaysvc.core.errors import ReplayError
from replaysvc.core.schema import Array, Schema
from replaysvc.core.threads import start_thread
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.maintenance.quarantine import quarantine
from replaysvc.engine.table.state import TableState, logger
from replaysvc.storage import chunk_file, journal
from replaysvc.storage.block import Block
from replaysvc.storage.chunk import Chunk, ChunkDamage, OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.format import Damage
from replaysvc.storage.patch import Patch, Rewrite

# A table's patches may take a share of its chunks' size. Beyond that, those that are largest beside
# their chunks are compacted. They have then grown to about twice the share, so a larger one saves work.
_MIN_SHARE, _MAX_SHARE = 0.4, 0.7
_RAW_SHARE = 0.55  # more than the least share only while the table stays below this of its raw size
_ALWAYS_COMPACT_AT = 2.0
_MIN_COMPACT_BYTES = 16 << 10
_MAX_PARTS = 512
# Compacting seals a growing chunk short, so it is put off for longer.
_MIN_GROWING_COMPACT_BYTES = 4 << 20
_HOLD_BACK_AT = 2.5  # at this `_overdue`, an update itself compacts, and so waits for the disk
_SYNC_SECONDS = 30


def _overdue(chunk: Chunk, compact_at: float = _ALWAYS_COMPACT_AT) -> float:
    """1 or more once a chunk's patch should be compacted, which is at `compact_at` times the chunk's size."""
    body, patch = chunk.version
    if patch is None or chunk.dropped:
        return 0
    if patch.broken:
        return _HOLD_BACK_AT
    due = max(2 * body.size, _MIN_GROWING_COMPACT_BYTES) if chunk.growing else compact_at * body.size
    return max(patch.size / max(due, _MIN_COMPACT_BYTES), patch.parts / _MAX_PARTS)


class Patching:
    """A chunk's lock guards its patch, and every patch that is not durable is in `unsynced_patches`.

    Its thread starts with the first update. It is not the maintenance thread, so it never delays a sync.
    """

    def __init__(self, state: TableState, maintainer: Maintainer) -> None:
        self._state = state
        self._maintainer = maintainer
        self._flush_lock = threading.Lock()
        self._to_compact: set[Chunk] = set()  # guarded by the mutex, like the state's unsynced patches
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self.durable_ticket = 0

    def _compact_at(self) -> float:
        """The size, as a multiple of its chunk's, from which a patch should be compacted now."""
        contents = self._state.contents
        packed = max(1, contents.chunks.file_bytes + contents.chunks.open_bytes - contents.chunks.patch_bytes)
        raw = contents.chunks.steps * schema.step_bytes if (schema := self._state.meta.schema) else 0
        share = min(max(_RAW_SHARE * raw / packed - 1, _MIN_SHARE), _MAX_SHARE)
        return share if contents.chunks.patch_bytes > share * packed else _ALWAYS_COMPACT_AT

    def make_writable(self, chunk: Chunk) -> None:
        """A patch whose fsync failed takes no more, so compact it first. The caller holds no lock."""
        if (patch := chunk.patch) and patch.broken:
            self.compact(chunk)

    def write(self, chunk: Chunk, rewrites: Sequence[Rewrite]) -> None:
        assert chunk.lock.locked()
        state = self._state
        patch = chunk.patch or Patch.create(state.directory, chunk.name.file("patch"))
        try:
            patch.index()
        except (Damage, OSError) as error:
            raise chunk.as_damage(error) from None
        try:
            patch.append(rewrites)
        finally:
            with state.locks.mutex:
                chunk.version = chunk.body, patch
                state.contents.chunks.recount(chunk)
                state.write_back.unsynced_patches.add(chunk)
                if _overdue(chunk, _MIN_SHARE) >= 1:
                    self._to_compact.add(chunk)
                    if _overdue(chunk, self._compact_at()) >= 1:
                        self._wake.set()

    def before_update(self) -> None:
        """The thread makes patches durable, so an update that cannot have it must fail before it begins."""
        with self._state.locks.mutex:
            if self._thread is None and self._state.ended is None:
                self._thread = start_thread("compact", self._run)

    def after_update(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if _overdue(chunk) >= _HOLD_BACK_AT:
                self.compact(chunk)

    def stop(self) -> None:
        """Call once the table has ended."""
        self._wake.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        state, last_flush = self._state, time.monotonic()
        while state.ended is None:
            self._wake.clear()
            with state.locks.mutex:
                self._to_compact = {
                    chunk for chunk in self._to_compact if chunk.version[1] and not chunk.dropped
                }
                candidates, overdue = list(self._to_compact), partial(_overdue, compact_at=self._compact_at())
            worst = max(candidates, key=overdue, default=None)
            try:
                if time.monotonic() - last_flush > _SYNC_SECONDS:
                    last_flush = time.monotonic()
                    self.flush(compact=False)
                elif worst and overdue(worst) >= 1:
                    self.compact(worst)
                else:
                    self._wake.wait(1)
            except (OSError, ReplayError) as error:
                if state.ended is None:
                    logger.error("%s: cannot store updates, will keep trying: %s", state.label, error)
                    self._wake.wait(5)

    def flush(self, *, compact: bool = True) -> None:
        """Make every update so far durable, or raise."""
        state = self._state
        with self._flush_lock:
            with state.locks.mutex:
                ticket, chunks = state.counters.update_ticket, list(state.write_back.unsynced_patches)
            for chunk in sorted(chunks, key=partial(_overdue, compact_at=_MIN_SHARE), reverse=True):
                if _overdue(chunk) >= _HOLD_BACK_AT or (compact and _overdue(chunk, self._compact_at()) >= 1):
                    self._compact_if_room(chunk)
                self._sync(chunk)
            with state.locks.mutex:
                state.write_back.flushed_tickets[state.write_back.epoch] = ticket
            self._maintainer.sync()
            self.durable_ticket = ticket

    def _compact_if_room(self, chunk: Chunk) -> None:
        try:
            self.compact(chunk)
        except OSError:
            # With no room for a new generation, syncing the patch keeps the promise too.
            if (patch := chunk.patch) and patch.broken:
                raise

    def _sync(self, chunk: Chunk) -> None:
        state = self._state
        self._maintainer.repair_log()
        try:
            with chunk.lock:
                if (patch := chunk.patch) and not chunk.dropped:
                    try:
                        patch.check()
                    except (Damage, OSError) as error:
                        raise chunk.as_damage(error) from None
                    patch.sync()
                    if not patch.durable:
                        state.directory.sync()
                        with state.locks.mutex:
                            state.log.append([journal.files_entry(added=[patch.name])])
                            patch.durable = True
                with state.locks.mutex:
                    state.write_back.unsynced_patches.discard(chunk)
        except ChunkDamage as damage:
            quarantine(state, damage)

    def compact(self, chunk: Chunk) -> None:
        """Write the chunk's next generation, with its patch applied. The caller holds no lock."""
        state = self._state
        self._maintainer.repair_log()
        if isinstance(chunk.body, OpenBlocks):
            with state.locks.mutex:
                chunk.growing = False
            self._maintainer.sync()
            self._maintainer.seal(chunk)
        try:
            with chunk.lock:
                if _overdue(chunk, _MIN_SHARE) < 1:
                    return
                name = chunk.name._replace(generation=chunk.name.generation + 1)

                def adopt(file: ChunkFile) -> list[str]:
                    replaced = chunk.file_names()
                    chunk.name, chunk.version = name, (file, None)
                    state.write_back.unsynced_patches.discard(chunk)
                    return replaced

                self._maintainer.write_chunk(chunk, name, self._patched_blocks(chunk), adopt)
        except ChunkDamage as damage:
            quarantine(state, damage)
        state.work_due.set()

    def _patched_blocks(self, chunk: Chunk) -> list[Block]:
        patch = chunk.patch
        assert patch is not None
        try:
            loaded = chunk_file.load(self._state.directory, chunk.name)
            index = patch.index()
            return patched(loaded.file.blocks(loaded.marks), patch, index, self._state.schema)
        except (Damage, OSError) as error:
            raise chunk.as_damage(error) from None


def patched(blocks: Sequence[Block], patch: Patch, index: Array, schema: Schema) -> list[Block]:
    columns = []
    for column in schema.columns:
        # One pass over the whole chunk, since a rewritten part usually reaches into two blocks.
        cover = deque(patch.overlay(index, column.index, blocks[0].start, blocks[-1].stop))
        parts = []
        for block in blocks:
            runs, at = [], block.start
            while at < block.stop:
                low, high, run = cover[0]
                end = min(high, block.stop)
                if run is None:
                    runs.append(Run(block.parts[column.index], at - block.start, end - at))
                else:
                    runs.append(Run(run.data, run.skip + at - low, end - at))
                if (at := end) == high:
                    cover.popleft()
            parts.append(codec.join_runs(runs, column))
        columns.append(parts)
    return [
        block._replace(parts=parts) for block, parts in zip(blocks, zip(*columns, strict=True), strict=True)
    ]
