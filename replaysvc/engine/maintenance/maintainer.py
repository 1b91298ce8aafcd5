"""A table's routine file work: sync the log, seal chunks, delete what was evicted, rewrite the log."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from replaysvc.codec import BadPart
from replaysvc.core import stream_keys
from replaysvc.core.locks import requires
from replaysvc.core.threads import start_thread
from replaysvc.engine.maintenance.snapshot import logged_state, snapshot
from replaysvc.engine.table import budget
from replaysvc.engine.table.state import TableState, logger
from replaysvc.storage import chunk_file, journal
from replaysvc.storage.block import Block, merge
from replaysvc.storage.chunk import Chunk, OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.directory import ChunkName
from replaysvc.storage.format import Damage
from replaysvc.storage.records import Entry

_TICK_SECONDS = 0.25
_IDLE_LOG_SLACK = 32 << 10
_MAX_LOG_RECORDS = 20_000  # bounds the time that a restart spends replaying
_ABANDONED_SECONDS = 3600


class Retired(NamedTuple):
    """Files that the table no longer uses, and that a reader may still have chosen."""

    time: int  # from `Pins.now`
    stream: int
    names: list[str]


class Maintainer:
    """Does the file work in passes, one at a time under `_pass_lock`.

    A thread runs a pass on every tick, and a flush runs one itself. A file is deleted only after the
    log says so durably and no reader has it pinned.
    """

    def __init__(self, state: TableState) -> None:
        self._state = state
        self.locks = state.locks
        self._pass_lock = threading.RLock()  # taken before any other lock
        self._retired: list[Retired] = []  # guarded by the mutex
        self._logged_state: dict[str, Any] = {}
        self._failure: OSError | None = None
        self._last_sync = self._last_sweep = time.monotonic()
        self._stopping = False
        self._settling_passes = 0

    def start(self) -> None:
        self._thread = start_thread("maintenance", self._run)
        self.try_pass()

    def stop(self) -> None:
        self._stopping = True
        self._state.work_due.set()
        self._thread.join()
        with self._pass_lock:  # wait for any pass that a flush is running
            pass

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No pass runs meanwhile, and none afterwards if the table has ended."""
        with self._pass_lock:
            yield
            self._stopping |= self._state.ended is not None

    def _run(self) -> None:
        log = self._state.log
        appended, quiet_since = log.appended, time.monotonic()
        while not self._stopping:
            self._state.work_due.wait(_TICK_SECONDS)
            self._state.work_due.clear()
            if log.appended != appended:
                appended, quiet_since = log.appended, time.monotonic()
            try:
                self.try_pass(settle=time.monotonic() - quiet_since > 1)
            except Exception:  # out of memory, say: without this thread, nothing would be synced again
                logger.exception("%s: maintenance failed, will keep trying", self._state.label)
                time.sleep(1)
            if self._failure:
                time.sleep(_TICK_SECONDS)

    def try_pass(self, *, settle: bool = False) -> None:
        """Whatever fails stays in memory and in the log, and is tried again.

        With `settle`, even a log that is only a little outdated is rewritten, so that disk use is final.
        """
        settled = self._settling_passes
        with self._pass_lock:
            # Flushes that queue up here share a pass, provided that it began after they came.
            if self._stopping or self._settling_passes > settled:
                return
            self._settling_passes += settle
            try:
                self._pass(settle)
            except OSError as error:
                if self._failure is None:
                    logger.error("%s: cannot write to disk, will keep trying: %s", self._state.label, error)
                self._failure = error
            else:
                if self._failure is not None:
                    logger.warning("%s: writing to disk works again", self._state.label)
                self._failure = None

    def raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            raise copy.copy(failure)

    def _pass(self, settle: bool) -> None:
        self._close_abandoned_streams()
        self.sync()
        self._delete_retired()  # first, since it makes room
        self._seal_finished()
        state, log = self._state, self._state.log
        live = state.contents.chunks.open_bytes + budget.overhead_bytes(state)
        outdated = log.size - min(live, log.snapshot_size + state.contents.chunks.open_bytes)
        slack = min(_IDLE_LOG_SLACK, budget.log_slack(state)) if settle else budget.log_slack(state)
        # Waiting until half is outdated keeps the cost of rewriting in proportion to what was written.
        if (
            state.wants_snapshot
            or outdated > max(live, slack)
            or log.records_since_snapshot > _MAX_LOG_RECORDS
        ):
            self._rewrite_log()

    def _rewrite_log(self, *, clean: bool = False) -> None:
        state = self._state
        state.resources.check_directory()

        def entries() -> list[Entry]:
            # The new log no longer lists damaged chunks, so a file of one that stayed would pass for whole.
            state.directory.apply_quarantine()
            state.wants_snapshot = False
            return snapshot(state, clean=clean)

        try:
            state.log.rewrite(entries)
        except OSError:
            state.wants_snapshot = True
            raise

    def repair_log(self) -> None:
        """Write the log anew if a failure has broken it. Call this before appending to it."""
        if self._state.log.broken:
            with self._pass_lock:
                if self._stopping:
                    self._state.check_open()
                if self._state.log.broken:
                    self._rewrite_log()

    @requires("mutex")
    def log_changes(self) -> None:
        """Log the streams' bounds and the table's counters, where they changed since the last call."""
        state = self._state
        entries = []
        if state.contents.streams.unlogged:
            entries.append(
                journal.streams_entry([stream.record() for stream in state.contents.streams.unlogged])
            )
        if (saved := logged_state(state)) != self._logged_state:
            entries.append(journal.state_entry(saved))
        if entries:
            state.log.append(entries)
        state.contents.streams.unlogged.clear()
        self._logged_state = saved

    def sync(self) -> None:
        """Make every logged change durable, or raise."""
        self._state.resources.check_directory()
        try:
            self._state.log.check()
        except Damage as damage:
            self._state.resources.check_directory()
            logger.error("%s: damaged file is rewritten from memory: %s", self._state.label, damage)
            with self.locks.mutex:
                self._state.counters.damaged_files += 1
        self.repair_log()
        with self.locks.mutex:
            self.log_changes()
        self._state.log.sync()
        self._last_sync = time.monotonic()

    def finish(self) -> None:
        """After `stop`: seal everything and leave a log that is only a snapshot."""
        with self._pass_lock:
            with self.locks.mutex:
                for stream in self._state.contents.streams.values():
                    stream.stop_growing()
            if self._state.log.broken:
                self._rewrite_log()
            self._pass(settle=False)
            self._rewrite_log(clean=not self._state.write_back.unsynced_patches)

    # Sealing

    def _seal_finished(self) -> None:
        state, contents = self._state, self._state.contents
        with state.locks.mutex:
            if contents.chunks.open_bytes > budget.open_limit(state) * 3 // 4:
                self._cut_largest_short()
            finished = [chunk for chunk in contents.chunks.unsealed if not chunk.growing]
        if finished:
            self.sync()  # so that no chunk on disk is ever ahead of the log
        for chunk in finished:
            self.seal(chunk)
            if time.monotonic() - self._last_sync > _TICK_SECONDS:
                self.sync()

    def _cut_largest_short(self) -> None:
        """Unsealed chunks take too much memory, so have the largest sealed before they are full."""
        growing = sorted(
            (c for c in self._state.contents.chunks.unsealed if c.growing), key=lambda c: c.counted.in_memory
        )
        size = sum(chunk.counted.in_memory for chunk in growing)
        while size > budget.open_limit(self._state) // 2:
            chunk = growing.pop()
            chunk.growing = False
            size -= chunk.counted.in_memory

    def seal(self, chunk: Chunk) -> None:
        """Write a chunk that has stopped growing, and whose steps are durable in the log."""
        state = self._state
        with chunk.lock:
            if chunk.dropped or not isinstance(body := chunk.body, OpenBlocks):
                return
            settings, schema = state.meta.settings, state.schema
            blocks: Sequence[Block] = body.blocks
            # Merging only saves space, so a part that it cannot decode must not stop the table.
            with contextlib.suppress(BadPart):
                blocks = merge(blocks, schema, settings.grid(schema), settings.mutable_columns(schema))

            def adopt(file: ChunkFile) -> list[str]:
                chunk.body = file
                return []

            self.write_chunk(chunk, chunk.name, blocks, adopt)
        state.writers.signal.notify()

    def write_chunk(
        self, chunk: Chunk, name: ChunkName, blocks: Sequence[Block], adopt: Callable[[ChunkFile], list[str]]
    ) -> None:
        """Put `blocks` on disk, then let `adopt` switch the chunk over and name the files it replaced.

        The caller holds the chunk's lock.
        """
        assert chunk.lock.locked()
        state = self._state
        stream = state.contents.streams[name.stream]
        file = chunk_file.write(state.directory, name, stream.chunk_header(state.meta), blocks)
        try:
            state.directory.sync()
        except OSError:
            # A restart may find the new generation even so, and would prefer it to later patching.
            if name != chunk.name and (patch := chunk.patch):
                patch.broken = True
            with contextlib.suppress(OSError):
                state.directory.remove(file.name)
            raise
        with state.locks.mutex:
            if replaced := adopt(file):
                self._retired.append(Retired(state.pins.now(), name.stream, replaced))
            state.contents.chunks.recount(chunk)
            try:
                state.log.append([journal.files_entry(added=[file.name])])
            except OSError:
                state.wants_snapshot = True  # the log must name the file, or its loss would go unnoticed
                raise

    # Deleting

    def _delete_retired(self) -> None:
        state, contents = self._state, self._state.contents
        with state.locks.mutex:
            dropped = list(contents.chunks.dropped)
        for chunk in dropped:
            with chunk.lock, state.locks.mutex:
                self._retired.append(Retired(state.pins.now(), chunk.name.stream, chunk.file_names()))
                state.write_back.unsynced_patches.discard(chunk)
        with state.locks.mutex:
            del contents.chunks.dropped[: len(dropped)]
            ready = [retired for retired in self._retired if state.pins.released(retired.time)]
            if names := [name for retired in ready for name in retired.names]:
                self.log_changes()  # the evictions must be durable before their files are gone
                state.log.append([journal.files_entry(removed=names)])
        if names:
            state.log.sync()
            for name in names:
                state.directory.remove(name)
            state.directory.sync()
        if ready or contents.streams.emptied:
            with state.locks.changing():
                done = set(map(id, ready))
                self._retired = [retired for retired in self._retired if id(retired) not in done]
                self._forget_empty_streams()

    def _forget_empty_streams(self) -> None:
        """Only once their files are gone: a restart would take a file without a stream for live data."""
        contents = self._state.contents
        busy = {retired.stream for retired in self._retired} | {
            chunk.name.stream for chunk in contents.chunks.dropped
        }
        busy |= {stream.number for stream in contents.streams.unlogged}
        done = [s for s in contents.streams.emptied if s.closed and not s.chunks and s.number not in busy]
        for stream in done:
            if not stream_keys.is_imported(stream.key):
                contents.streams.forget(stream)
        contents.eviction_order.drop_forgotten()
        contents.streams.emptied = {stream for stream in contents.streams.emptied if stream.number in busy}

    def _close_abandoned_streams(self) -> None:
        if time.monotonic() - self._last_sweep < 60:
            return
        self._last_sweep = time.monotonic()
        state = self._state
        with state.locks.changing():
            for stream in state.contents.streams.values():
                idle = time.time() - stream.last_active
                if not stream.closed and stream.writer is None and idle > _ABANDONED_SECONDS:
                    state.contents.close_stream(stream)
        state.learners.signal.notify()
