"""A table whose capacity and length count windows, as DreamerV3's do."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from replaysvc import ReplayError, SettingsError, Store, TableNotFound, Unavailable, Writer, limits
from replaysvc.client.sender import logger
from replaysvc.client.writer import check_worker
from replaysvc.settings import TableSettings

T = TypeVar("T")
_PUBLISH_SECONDS = 5
_REFITS_PER_TURNOVER = 32


def patiently(call: Callable[[], T]) -> T:
    """Outwait a server that is down, since an error would end the run."""
    warned = False
    while True:
        try:
            return call()
        except Unavailable as error:
            if not warned:
                logger.warning("Waiting for the server for as long as it takes: %s", error)
                warned = True
            time.sleep(0.1)


@dataclass(frozen=True)
class Wanted:
    length: int
    capacity: int | None  # in windows. With None, the table's own capacity stands
    settings: Mapping[str, Any]  # as in create_table. `mutable` adds to the table's


class WindowTable:
    """Keeps the table's capacity at the wanted windows plus the steps that begin none.

    So a table that has evicted anything holds at least `capacity` windows, and one that has
    not gains a window with each step from a stream's `length`th on. That makes the count exact
    with no call to the store. `_lock` keeps steps from being added while they are recounted.
    """

    def __init__(self, store: Store, name: str, wanted: Wanted) -> None:
        try:
            self.table = store.table(name)
        except TableNotFound:
            try:
                self.table = store.create_table(name, wanted.capacity or limits.CAPACITY, **wanted.settings)
            except SettingsError:
                if name not in store.tables():
                    raise
                self.table = store.table(name)  # another process was quicker
        self._lock = threading.RLock()
        self._wanted = wanted
        self._writers: tuple[Writer, ...] = ()  # replaced whole, so that readers need no lock
        self._windows: dict[int, int] = {}  # by length, evicted ones included
        self._limit = limits.CAPACITY
        self._rate_limited = False
        # Marks on the count of this process's adds.
        self._added = self._full_at = 0
        self._refit_at = math.inf

    def want(self, wanted: Wanted) -> None:
        with self._lock:
            before, self._wanted = self._wanted, wanted
            self._windows.setdefault(wanted.length, 0)
            try:
                self.refresh()
            except ReplayError:
                self._wanted = before
                raise

    def count(self, length: int) -> int:
        return min(self._windows[length], self._limit)

    def add(self, writers: dict[int | str, Writer], worker: Any, step: Mapping[str, Any]) -> int:
        """Add a step to the worker's stream among `writers`, and return that stream's length."""
        worker = check_worker(worker)
        # Opened outside the lock, so that a new worker holds up no other. A spare one closes itself.
        candidate = writers.get(worker) or patiently(lambda: self.table.writer(worker))
        with self._lock:
            if (writer := writers.get(worker)) is None:
                writer = writers[worker] = candidate
                self._writers += (writer,)
                # A change of capacity waits for the disk, so one serves all who join before it matters.
                self._refit_at = min(self._refit_at, self._full_at)
            if self._added >= self._refit_at:
                patiently(self._fit)
            writer.add(step)
            self._added += 1
            position = writer.position
            for length in self._windows:
                self._windows[length] += position >= length
            return position

    def close_writers(self, writers: dict[int | str, Writer], timeout: float) -> None:
        with self._lock:
            for worker, writer in list(writers.items()):
                writer.close(timeout)
                del writers[worker]
                self._writers = tuple(other for other in self._writers if other is not writer)

    def publish(self) -> None:
        """Let a sample see the steps added so far, as far as the store takes them."""
        if self._rate_limited:
            return  # those steps may be waiting for that very sample
        # A writer's trouble is for `add` and `save` to report, and must not stop sampling.
        writers = self._writers
        for writer in writers:
            with contextlib.suppress(ReplayError):
                writer._wait_until_visible(0)  # only starts it, so that all send at once
        with contextlib.suppress(ReplayError):
            for writer in writers:
                writer._wait_until_visible(_PUBLISH_SECONDS)

    def refresh(self) -> None:
        """Catch up with what others did: other writers, an import, a server's config file."""
        with self._lock:
            self.publish()
            self._fit()
            for length in self._windows:
                self._windows[length] = self.table.count_windows(length)

    @contextlib.contextmanager
    def importing(self, streams: int) -> Iterator[None]:
        """Make room for up to `streams` more."""
        with self._lock:
            self._fit(streams)
            try:
                yield
            finally:
                self.refresh()

    def _fit(self, more_streams: int = 0) -> None:
        wanted, settings = self._wanted, TableSettings(**vars(self.table.settings))
        tail = wanted.length - 1
        own = {writer.stream for writer in self._writers}
        others = [stream for stream in self.table.streams() if stream.id not in own]
        spare = tail * (len(own) + more_streams) + sum(
            tail if stream.open else min(tail, stop - start)
            for stream in others
            for start, stop in stream.ranges
        )
        changes = dict(wanted.settings)
        changes["mutable"] = [*settings.mutable, *changes["mutable"]]
        if wanted.capacity is not None:
            changes["capacity"] = min(wanted.capacity + spare, limits.CAPACITY)
        if (fitted := settings.with_changes(changes)) != settings:
            self.table.configure(**changes)
        held = sum(writer.position for writer in self._writers) + sum(s.stop - s.start for s in others)
        self._full_at = self._added + fitted.capacity - held
        self._limit = wanted.capacity or max(1, settings.capacity - spare)
        self._rate_limited = settings.limiter is not None
        # The streams of earlier runs give their spare steps back as they are evicted.
        period = max(wanted.length, self._limit // _REFITS_PER_TURNOVER)
        self._refit_at = self._added + period if others else math.inf
