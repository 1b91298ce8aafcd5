"""One table: its parts put together, its settings, and its start and end."""

from collections.abc import Mapping

from replaysvc import limits
from replaysvc.engine.ingest import StreamWriter
from replaysvc.engine.patching import Patching
from replaysvc.engine.picking import Picker
from replaysvc.engine.sampler import Sampler
from replaysvc.engine.state import TableState, logger
from replaysvc.engine.transitions import TransitionSampler
from replaysvc.engine.updates import Updates
from replaysvc.engine.upkeep import Upkeep
from replaysvc.errors import ReplayError, quoted
from replaysvc.sampling.reservoir import NO_THRESHOLD
from replaysvc.sampling.windows import Shape
from replaysvc.schema import Schema, Spec
from replaysvc.settings import TableSettings
from replaysvc.storage import meta

MAX_SHARDS = 1024


class EngineTable:
    def __init__(self, state: TableState) -> None:
        self.state = state
        self.upkeep = Upkeep(state)
        self.patching = Patching(state, self.upkeep)
        self.updates = Updates(state, self.upkeep, self.patching)
        self.picker = Picker(state)
        self.sampler = Sampler(state, self.upkeep, self.picker)
        self.transitions = TransitionSampler(state, self.picker)

    def start(self) -> None:
        with self.state.changing():
            self.state.evict()
        self.upkeep.start()

    def open_writer(self, token: bytes, worker: int | str, position: int, unlimited: bool) -> StreamWriter:
        return StreamWriter(self.state, self.upkeep, token, worker, position, unlimited)

    def count(self, shape: Shape) -> int:
        limits.check_int("A window's length", shape.length, 1, limits.CAPACITY)
        with self.state.reading():
            steps = self.state.contents.steps
            if shape.length == 1:
                return steps
            return self.state.windows(shape).count if shape.length <= steps else 0

    def declare_fields(self, specs: Mapping[str, Spec]) -> None:
        """Fix the fields, unless they are fixed."""
        state = self.state
        with state.mutex:
            if state.meta.schema is None:
                self._save(state.meta.settings, Schema.lay_out(specs, state.meta.settings.is_mutable))
        self._save_second_copy()

    def configure(self, changes: Mapping[str, object]) -> None:
        """Apply changes given in plain form."""
        state, contents = self.state, self.state.contents
        with state.mutex:
            before = state.meta.settings
            after = TableSettings.from_plain(before.to_plain() | dict(changes))
            if after == before:
                return
            self._save(after, state.meta.schema)
            with state.writing():
                if (after.chunk_size, after.reservoir) != (before.chunk_size, before.reservoir):
                    for stream in contents.streams.values():
                        contents.stop_growing(stream)
                if after.reservoir != before.reservoir:
                    self._change_reservoir(before, after)
                state.evict()
        for name, old, new in before.changes_to(after):
            logger.info("%s: %s changed from %s to %s", state.label, name, quoted(old), quoted(new))
        state.resources.drop_row_caches(state.meta.id)
        state.learners.signal.notify()
        state.writers.signal.notify()
        self._save_second_copy()

    def share_among(self, shards: int, *, only_raise: bool) -> None:
        """Hold one part in `shards` of the table's capacities. 0 changes nothing."""
        state, before = self.state, self.state.counters.shards
        limits.check_int("The number of shards", shards, 0, MAX_SHARDS)
        if shards in (0, before) or (only_raise and shards < before):
            return
        with state.changing():
            state.check_open()
            state.counters.shards = shards
            state.apply_settings()
            if state.meta.settings.reservoir:
                self._change_reservoir(state.meta.settings, state.meta.settings)
            state.evict()
        logger.info("%s: is now one of %d shards", state.label, shards)
        self.upkeep.sync()

    def _change_reservoir(self, before: TableSettings, after: TableSettings) -> None:
        contents, old, new = self.state.contents, before.reservoir, after.reservoir
        same_keys = old and new and (old.splice, old.seed) == (new.splice, new.seed)
        threshold = (
            contents.reservoir.threshold if same_keys and contents.reservoir is not None else NO_THRESHOLD
        )
        contents.choose_long_term(new, self.state.meta.id, threshold)
        self.state.reset_windows()

    def _save(self, settings: TableSettings, schema: Schema | None) -> None:
        """Durable first, then in force. The caller holds the mutex."""
        state = self.state
        state.check_open()
        revised = state.meta.revised(settings, schema)
        meta.write(state.directory, revised)
        with state.writing():
            state.meta = revised
            state.apply_settings()
        state.wants_snapshot = True

    def _save_second_copy(self) -> None:
        if self.state.wants_snapshot:
            self.upkeep.try_pass()

    def close(self) -> None:
        """Make everything durable and let go of the files. If the disk fails, the log still has it all."""
        self.state.end()
        self.patching.stop()
        try:
            self.patching.flush(fold=False)
        except (OSError, ReplayError) as error:
            logger.error("%s: could not sync everything while closing: %s", self.state.label, error)
        self.upkeep.stop()
        try:
            self.upkeep.finish()
        except (OSError, ReplayError) as error:
            logger.error("%s: could not seal everything while closing: %s", self.state.label, error)
        self._release()

    def abandon(self, reason: ReplayError) -> None:
        """Stop without writing anything more."""
        self.state.end(reason)
        self.patching.stop()
        self.upkeep.stop()
        self._release()

    def _release(self) -> None:
        self.state.log.close()
        self.state.directory.close()
        self.state.resources.drop_row_caches(self.state.meta.id)
