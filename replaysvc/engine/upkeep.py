"""A table's file work: sync the log, seal chunks, delete what was evicted, renew the log."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from replaysvc import tokens
from replaysvc.codec import BadPart
from replaysvc.engine.snapshot import snapshot
from replaysvc.engine.state import TableState, logger
from replaysvc.storage import chunk_file, journal
from replaysvc.storage.block import Block, merge
from replaysvc.storage.chunk import Chunk, OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.directory import ChunkName
from replaysvc.storage.format import Damage
from replaysvc.storage.records import Entry
from replaysvc.threads import start_thread

_TICK_SECONDS = 0.25
_IDLE_LOG_SLACK = 32 << 10
_MAX_LOG_RECORDS = 20_000  # bounds the time that a restart spends replaying
_ABANDONED_SECONDS = 3600


class Retired(NamedTuple):
    time: int  # on the clock of the pins
    stream: int
    names: list[str]


class Upkeep:
    """A thread runs a pass on every tick. A flush runs one itself, so that its effects are in place."""

    def __init__(self, state: TableState) -> None:
        self._state = state
        self._pass_lock = threading.RLock()  # taken before any other lock
        self._retired: list[Retired] = []  # guarded by the mutex
        self._logged_state: dict[str, Any] = {}
        self._failure: OSError | None = None
        self._last_sync = self._last_sweep = time.monotonic()
        self._stopping = False
        self._settling_passes = 0

    def start(self) -> None:
        self._thread = start_thread("upkeep", self._run)
        self.try_pass()

    def stop(self) -> None:
        self._stopping = True
        self._state.work_due.set()
        self._thread.join()
        with self._pass_lock:  # lets a flush finish its pass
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
                logger.exception("%s: upkeep failed, will keep trying", self._state.label)
                time.sleep(1)
            if self._failure:
                time.sleep(_TICK_SECONDS)

    def try_pass(self, *, settle: bool = False) -> None:
        """Whatever fails stays in memory and in the log, and is tried again."""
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
        live = state.contents.open_bytes + state.overhead_bytes
        outdated = log.size - min(live, log.snapshot_size + state.contents.open_bytes)
        slack = min(_IDLE_LOG_SLACK, state.log_slack) if settle else state.log_slack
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
            # The new log forgets damaged chunks. What was left of one would then pass for whole.
            state.directory.set_aside_condemned()
            state.wants_snapshot = False
            return snapshot(state, clean=clean)

        try:
            state.log.rewrite(entries)
        except OSError:
            state.wants_snapshot = True
            raise

    def mend_log(self) -> None:
        if self._state.log.broken:
            with self._pass_lock:
                if self._stopping:
                    self._state.check_open()
                if self._state.log.broken:
                    self._rewrite_log()

    def log_changes(self) -> None:
        """Log the changes that need no record of their own. The caller holds the mutex."""
        state = self._state
        entries = []
        if state.contents.unlogged:
            entries.append(journal.streams_entry([stream.record() for stream in state.contents.unlogged]))
        if (saved := state.logged_state()) != self._logged_state:
            entries.append(journal.state_entry(saved))
        if entries:
            state.log.append(entries)
        state.contents.unlogged.clear()
        self._logged_state = saved

    def sync(self) -> None:
        """Make every logged change durable, or raise."""
        self._state.resources.check_directory()
        try:
            self._state.log.check()
        except Damage as damage:
            self._state.resources.check_directory()
            logger.error("%s: damaged file is rewritten from memory: %s", self._state.label, damage)
            with self._state.mutex:
                self._state.counters.damaged_files += 1
        self.mend_log()
        with self._state.mutex:
            self.log_changes()
        self._state.log.sync()
        self._last_sync = time.monotonic()

    def finish(self) -> None:
        """After `stop`: seal everything and leave a log that is only a snapshot."""
        with self._pass_lock:
            with self._state.mutex:
                for stream in self._state.contents.streams.values():
                    self._state.contents.stop_growing(stream)
            if self._state.log.broken:
                self._rewrite_log()
            self._pass(settle=False)
            self._rewrite_log(clean=not self._state.unsynced_patches)

    # Sealing

    def _seal_finished(self) -> None:
        state, contents = self._state, self._state.contents
        with state.mutex:
            if contents.open_bytes > state.open_limit * 3 // 4:
                self._cut_largest_short()
            finished = [chunk for chunk in contents.unsealed if not chunk.growing]
        if finished:
            self.sync()  # so that no chunk on disk is ever ahead of the log
        for chunk in finished:
            self.seal(chunk)
            if time.monotonic() - self._last_sync > _TICK_SECONDS:
                self.sync()

    def _cut_largest_short(self) -> None:
        growing = sorted((c for c in self._state.contents.unsealed if c.growing), key=lambda c: c.counted[1])
        size = sum(chunk.counted[1] for chunk in growing)
        while size > self._state.open_limit // 2:
            chunk = growing.pop()
            chunk.growing = False
            size -= chunk.counted[1]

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
        with state.mutex:
            if replaced := adopt(file):
                self._retired.append(Retired(state.pins.now(), name.stream, replaced))
            state.contents.recount(chunk)
            try:
                state.log.append([journal.files_entry(added=[file.name])])
            except OSError:
                state.wants_snapshot = True  # the log must name the file, or its loss would go unnoticed
                raise

    # Deleting

    def _delete_retired(self) -> None:
        state, contents = self._state, self._state.contents
        with state.mutex:
            dropped = list(contents.dropped)
        for chunk in dropped:
            with chunk.lock, state.mutex:
                self._retired.append(Retired(state.pins.now(), chunk.name.stream, chunk.file_names()))
                state.unsynced_patches.discard(chunk)
        with state.mutex:
            del contents.dropped[: len(dropped)]
            ready = [retired for retired in self._retired if state.pins.released(retired.time)]
            if names := [name for retired in ready for name in retired.names]:
                self.log_changes()  # why they go must be durable too
                state.log.append([journal.files_entry(removed=names)])
        if names:
            state.log.sync()
            for name in names:
                state.directory.remove(name)
            state.directory.sync()
        if ready or contents.emptied:
            with state.changing():
                done = set(map(id, ready))
                self._retired = [retired for retired in self._retired if id(retired) not in done]
                self._forget_empty_streams()

    def _forget_empty_streams(self) -> None:
        """Only once their files are gone: a restart would take a file without a stream for live data."""
        contents = self._state.contents
        busy = {retired.stream for retired in self._retired} | {
            chunk.name.stream for chunk in contents.dropped
        }
        busy |= {stream.number for stream in contents.unlogged}
        done = [s for s in contents.emptied if s.closed and not s.chunks and s.number not in busy]
        contents.forget([stream for stream in done if not tokens.is_imported(stream.token)])
        contents.emptied = {stream for stream in contents.emptied if stream.number in busy}

    def _close_abandoned_streams(self) -> None:
        if time.monotonic() - self._last_sweep < 60:
            return
        self._last_sweep = time.monotonic()
        state = self._state
        with state.changing():
            for stream in state.contents.streams.values():
                idle = time.time() - stream.last_active
                if not stream.closed and stream.writer is None and idle > _ABANDONED_SECONDS:
                    state.contents.close_stream(stream)
        state.learners.signal.notify()
