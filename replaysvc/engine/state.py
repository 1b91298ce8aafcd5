"""The state that the parts of one table share, and the locks that guard it."""

import dataclasses
import logging
import secrets
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from readerwriterlock.rwlock import RWLockFair

from replaysvc import limits, step_ids
from replaysvc.engine.contents import Contents
from replaysvc.engine.pins import Pins
from replaysvc.engine.resources import Resources
from replaysvc.engine.waiting import WaitingRoom
from replaysvc.errors import Closed, ReplayError, SchemaError, quoted
from replaysvc.policies import limiter_share, parts_of, share_of
from replaysvc.sampling.limiter import RateLimiter
from replaysvc.sampling.queue import OnlineQueue
from replaysvc.sampling.windows import Shape, WindowSet, WindowSets
from replaysvc.schema import Array, Schema
from replaysvc.storage.chunk import Chunk, ChunkDamage
from replaysvc.storage.directory import Directory
from replaysvc.storage.log import Log
from replaysvc.storage.meta import TableMeta

logger = logging.getLogger("replaysvc.engine")
_MAX_LOG_SLACK = 16 << 20
_EPOCHS_KEPT = 8


@dataclass
class Counters:
    """Kept across restarts."""

    sampled: int = 0  # steps, context not counted
    batches: int = 0
    updated: int = 0
    updates_skipped: int = 0
    dropped: int = 0  # steps that a Fifo table never served
    damaged_files: int = 0
    lost_steps: int = 0
    update_ticket: int = 0
    max_priority: float = 1.0
    shards: int = 1  # the servers that share the table's capacity


class TableState:
    """Locks are taken in this order: a chunk's lock, `mutex`, the index lock.

    `mutex` orders the changes that are logged, so the log replays them as they happened.
    The index lock is a reader-writer lock over `contents`, never held across a read or a sync.
    A logged change holds both; holding either one is enough to read what is logged.
    """

    def __init__(self, meta: TableMeta, directory: Directory, resources: Resources) -> None:
        self.meta = meta
        self.directory = directory
        self.resources = resources
        self.mutex = threading.RLock()
        self._index_lock = RWLockFair()
        self.readers_lock = threading.Lock()  # for the little that readers of the index do change
        self.log = Log(directory, self.mutex)
        self.pins = Pins()
        self.contents = Contents()
        self.counters = Counters()
        self.limiter: RateLimiter | None = None
        self.learners = WaitingRoom()
        self.writers = WaitingRoom()
        self.work_due = threading.Event()  # wakes the upkeep thread
        self.wants_snapshot = False
        self.writer_needs_room = False  # in a Fifo table: the last steps that were offered did not fit
        self.unsynced_patches: set[Chunk] = set()
        self.sampled_ages: deque[Array] = deque(maxlen=256)  # of the latest training batches
        self.epoch = secrets.randbits(64)
        # The last flushed ticket of the latest epochs, so that no client resends what came before it.
        self.flushed_tickets: dict[int, int] = {}
        self.ended: ReplayError | None = None
        self.reset_windows()

    @property
    def label(self) -> str:
        return f"table {quoted(self.meta.name)}"

    def reading(self) -> AbstractContextManager[object]:
        return self._index_lock.gen_rlock()

    def writing(self) -> AbstractContextManager[object]:
        return self._index_lock.gen_wlock()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.mutex, self.writing():
            yield

    def check_open(self) -> None:
        if self.ended is not None:
            raise type(self.ended)(*self.ended.args)

    def end(self, reason: ReplayError | None = None) -> None:
        """Turn away further calls, and wake those that wait."""
        with self.mutex:
            self.ended = self.ended or reason or Closed("The store is closed.")
        self.learners.signal.notify()
        self.writers.signal.notify()

    @property
    def schema(self) -> Schema:
        if self.meta.schema is None:
            raise SchemaError(f"The {self.label} has no fields yet: nothing was written to it.")
        return self.meta.schema

    def apply_settings(self) -> None:
        """Make the sampling state fit `meta.settings`. The caller holds both locks."""
        settings, contents = self.meta.settings, self.contents
        contents.online = (contents.online or OnlineQueue(contents.index)) if settings.online else None
        balance = self.limiter.balance if self.limiter else 0.0
        contents.shards = shards = self.counters.shards
        self.limiter = (
            RateLimiter(limiter_share(settings.limiter, shards), balance) if settings.limiter else None
        )
        if settings.prioritized:
            contents.index.keep_priorities(self.new_priority)
        self.reset_windows()

    def reset_windows(self) -> None:
        parts = [part for _, part in parts_of(self.meta.settings.selector)]
        self._window_sets = WindowSets(self.contents.index, parts)

    def windows(self, shape: Shape) -> WindowSet:
        """The caller holds the index lock, for reading at least."""
        with self.readers_lock:
            return self._window_sets.get(shape)

    def ready_shape(self) -> Shape | None:
        """The caller holds the index lock, for reading at least."""
        with self.readers_lock:
            return self._window_sets.ready_shape()

    @property
    def new_priority(self) -> float:
        part = self.meta.settings.prioritized
        if part is None or part.initial is None:
            return self.counters.max_priority
        return part.initial if np.isinf(part.initial) else min(part.initial, limits.PRIORITY)

    def note_priorities(self, values: Array) -> None:
        finite = values[np.isfinite(values)]
        self.counters.max_priority = float(finite.max(initial=self.counters.max_priority))

    def set_priorities(self, slots: Array, values: Array) -> None:
        """The caller holds both locks, and logs the change before it lets go of `mutex`."""
        index = self.contents.index
        index.keep_priorities(self.new_priority)
        index.set_priorities(slots, values)
        self.note_priorities(values)

    @property
    def max_bytes(self) -> int | None:
        whole = self.meta.settings.max_bytes
        return whole and share_of(whole, self.counters.shards)

    @property
    def log_slack(self) -> int:
        """The bytes of outdated records that the log may hold."""
        max_bytes = self.max_bytes
        return min(_MAX_LOG_SLACK, max_bytes // 8) if max_bytes else _MAX_LOG_SLACK

    @property
    def open_limit(self) -> int:
        """The bytes of unsealed chunks at which writers wait."""
        max_bytes, share = self.max_bytes, self.resources.open_share()
        return min(share, max_bytes // 8) if max_bytes else share

    def evict(self) -> None:
        """The caller holds both locks."""
        settings = self.meta.settings
        if not settings.is_queue:
            max_bytes = self.max_bytes and self.max_bytes - self.log_slack - self.overhead_bytes
            self.contents.evict(share_of(settings.capacity, self.counters.shards), max_bytes)
        self._window_sets.drop_neglected()

    @property
    def overhead_bytes(self) -> int:
        """About what a snapshot holds besides steps."""
        contents = self.contents
        priorities = 0 if contents.index.priorities is None else 4 * contents.chunk_steps
        return 2048 + 80 * len(contents.streams) + 48 * contents.chunk_count + priorities

    def first_ids(self, streams: Array, positions: Array) -> bytes:
        tags = np.array([self.contents.streams[number].tag for number in streams.tolist()], np.int64)
        return step_ids.pack(self.meta.id, streams, tags, positions)

    def saved_state(self) -> dict[str, Any]:
        contents = self.contents
        return dataclasses.asdict(self.counters) | {
            "next_arrival": contents.index.next_arrival,
            "next_stream": contents.next_stream,
            "splices_offered": contents.splices_offered,
            "threshold": None if contents.reservoir is None else contents.reservoir.threshold,
            "balance": self.limiter.balance if self.limiter else 0.0,
        }

    def logged_state(self) -> dict[str, Any]:
        """Unlike `saved_state`, it means nothing in a copy of the table."""
        return self.saved_state() | {"flushed": list(self.flushed_tickets.items())[-_EPOCHS_KEPT:]}

    def quarantine(self, damage: ChunkDamage) -> None:
        """Stop serving a damaged chunk, and move its files aside. The caller holds no lock."""
        chunk = damage.chunk
        self.resources.check_directory()  # without it every file is missing, and none is damaged
        with chunk.lock:
            with self.changing():
                self.check_open()
                if chunk.dropped:
                    return
                lost = self.contents.lose(chunk)
                self.directory.condemn(chunk.file_names())
                self.counters.damaged_files += 1
                self.counters.lost_steps += lost
                self.reset_windows()
                self.wants_snapshot = True
            logger.error(
                "%s: damaged file set aside, %d steps of stream %d are lost: %s",
                *(self.label, lost, chunk.name.stream, damage),
            )
            try:
                self.directory.set_aside_condemned()
            except OSError as error:
                logger.error("%s: could not set damaged files aside yet: %s", self.label, error)
        self.work_due.set()
