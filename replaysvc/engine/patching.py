"""A table's patches: writing them, making them durable, and folding them into their chunks."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from replaysvc import codec
from replaysvc.codec import Run
from replaysvc.engine.state import TableState, logger
from replaysvc.engine.upkeep import Upkeep
from replaysvc.errors import ReplayError
from replaysvc.schema import Array, Schema
from replaysvc.storage import chunk_file, journal
from replaysvc.storage.block import Block
from replaysvc.storage.chunk import Chunk, ChunkDamage, OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.format import Damage
from replaysvc.storage.patch import Patch, Rewrite
from replaysvc.threads import start_thread

# A table's patches may take a share of its chunks' size, and beyond that the most swollen are
# folded. They have then grown to about twice the share, so a larger share means less folding.
_MIN_SHARE, _MAX_SHARE = 0.4, 0.7
_RAW_SHARE = 0.55  # more than the least share only while the table stays below this of its raw size
_ALWAYS_FOLD_AT = 2.0
_MIN_FOLD_BYTES = 16 << 10
_MAX_PARTS = 512
# Folding seals a growing chunk short, so it is put off for longer.
_MIN_GROWING_FOLD_BYTES = 4 << 20
_HOLD_BACK_AT = 2.5  # times overdue: the updater then folds, and so waits for the disk
_SYNC_SECONDS = 30


def _overdue(chunk: Chunk, fold_at: float = _ALWAYS_FOLD_AT) -> float:
    """1 or more once a chunk's patch should be folded, which is at `fold_at` times the chunk's size."""
    body, patch = chunk.version
    if patch is None or chunk.dropped:
        return 0
    if patch.broken:
        return _HOLD_BACK_AT
    due = max(2 * body.size, _MIN_GROWING_FOLD_BYTES) if chunk.growing else fold_at * body.size
    return max(patch.size / max(due, _MIN_FOLD_BYTES), patch.parts / _MAX_PARTS)


class Patching:
    """Its thread starts with the first update, and is apart from upkeep so that it never delays a sync."""

    def __init__(self, state: TableState, upkeep: Upkeep) -> None:
        self._state = state
        self._upkeep = upkeep
        self._flush_lock = threading.Lock()
        self._to_fold: set[Chunk] = set()  # guarded by the mutex, like the state's unsynced patches
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self.durable_ticket = 0

    def _fold_at(self) -> float:
        contents = self._state.contents
        packed = max(1, contents.file_bytes + contents.open_bytes - contents.patch_bytes)
        raw = contents.chunk_steps * schema.step_bytes if (schema := self._state.meta.schema) else 0
        share = min(max(_RAW_SHARE * raw / packed - 1, _MIN_SHARE), _MAX_SHARE)
        return share if contents.patch_bytes > share * packed else _ALWAYS_FOLD_AT

    def make_writable(self, chunk: Chunk) -> None:
        """A patch whose fsync failed takes no more, so fold it first. The caller holds no lock."""
        if (patch := chunk.patch) and patch.broken:
            self.fold(chunk)

    def write(self, chunk: Chunk, rewrites: Sequence[Rewrite]) -> None:
        """The caller holds the chunk's lock."""
        state = self._state
        patch = chunk.patch or Patch.create(state.directory, chunk.name.file("patch"))
        try:
            patch.index()
        except (Damage, OSError) as error:
            raise chunk.blame(error) from None
        try:
            patch.append(rewrites)
        finally:
            with state.mutex:
                chunk.version = chunk.body, patch
                state.contents.recount(chunk)
                state.unsynced_patches.add(chunk)
                if _overdue(chunk, _MIN_SHARE) >= 1:
                    self._to_fold.add(chunk)
                    if _overdue(chunk, self._fold_at()) >= 1:
                        self._wake.set()

    def before_update(self) -> None:
        """The thread makes patches durable, so an update that cannot have it must fail before it begins."""
        with self._state.mutex:
            if self._thread is None and self._state.ended is None:
                self._thread = start_thread("fold", self._run)

    def after_update(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if _overdue(chunk) >= _HOLD_BACK_AT:
                self.fold(chunk)

    def stop(self) -> None:
        """Call once the table has ended."""
        self._wake.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        state, last_flush = self._state, time.monotonic()
        while state.ended is None:
            self._wake.clear()
            with state.mutex:
                self._to_fold = {chunk for chunk in self._to_fold if chunk.version[1] and not chunk.dropped}
                swollen, overdue = list(self._to_fold), partial(_overdue, fold_at=self._fold_at())
            worst = max(swollen, key=overdue, default=None)
            try:
                if time.monotonic() - last_flush > _SYNC_SECONDS:
                    last_flush = time.monotonic()
                    self.flush(fold=False)
                elif worst and overdue(worst) >= 1:
                    self.fold(worst)
                else:
                    self._wake.wait(1)
            except (OSError, ReplayError) as error:
                if state.ended is None:
                    logger.error("%s: cannot store updates, will keep trying: %s", state.label, error)
                    self._wake.wait(5)

    def flush(self, *, fold: bool = True) -> None:
        """Make every update so far durable, or raise."""
        state = self._state
        with self._flush_lock:
            with state.mutex:
                ticket, chunks = state.counters.update_ticket, list(state.unsynced_patches)
            for chunk in sorted(chunks, key=partial(_overdue, fold_at=_MIN_SHARE), reverse=True):
                if _overdue(chunk) >= _HOLD_BACK_AT or (fold and _overdue(chunk, self._fold_at()) >= 1):
                    self._fold_or_leave(chunk)
                self._sync(chunk)
            with state.mutex:
                state.flushed_tickets[state.epoch] = ticket
            self._upkeep.sync()
            self.durable_ticket = ticket

    def _fold_or_leave(self, chunk: Chunk) -> None:
        try:
            self.fold(chunk)
        except OSError:
            # With no room for a new generation, syncing the patch keeps the promise too.
            if (patch := chunk.patch) and patch.broken:
                raise

    def _sync(self, chunk: Chunk) -> None:
        state = self._state
        self._upkeep.mend_log()
        try:
            with chunk.lock:
                if (patch := chunk.patch) and not chunk.dropped:
                    try:
                        patch.check()
                    except (Damage, OSError) as error:
                        raise chunk.blame(error) from None
                    patch.sync()
                    if not patch.durable:
                        state.directory.sync()
                        with state.mutex:
                            state.log.append([journal.files_entry(added=[patch.name])])
                            patch.durable = True
                with state.mutex:
                    state.unsynced_patches.discard(chunk)
        except ChunkDamage as damage:
            state.quarantine(damage)

    def fold(self, chunk: Chunk) -> None:
        """Write the chunk's next generation, with its patch applied. The caller holds no lock."""
        state = self._state
        self._upkeep.mend_log()
        if isinstance(chunk.body, OpenBlocks):
            with state.mutex:
                chunk.growing = False
            self._upkeep.sync()
            self._upkeep.seal(chunk)
        try:
            with chunk.lock:
                if _overdue(chunk, _MIN_SHARE) < 1:
                    return
                name = chunk.name._replace(generation=chunk.name.generation + 1)

                def adopt(file: ChunkFile) -> list[str]:
                    replaced = chunk.file_names()
                    chunk.name, chunk.version = name, (file, None)
                    state.unsynced_patches.discard(chunk)
                    return replaced

                self._upkeep.write_chunk(chunk, name, self._patched_blocks(chunk), adopt)
        except ChunkDamage as damage:
            state.quarantine(damage)
        state.work_due.set()

    def _patched_blocks(self, chunk: Chunk) -> list[Block]:
        patch = chunk.patch
        assert patch is not None
        try:
            loaded = chunk_file.load(self._state.directory, chunk.name)
            index = patch.index()
            return patched(loaded.file.blocks(loaded.marks), patch, index, self._state.schema)
        except (Damage, OSError) as error:
            raise chunk.blame(error) from None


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
