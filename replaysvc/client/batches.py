"""The endless series of batches that `Table.batches` returns."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator

from typing_extensions import Self

from replaysvc.batch import Batch, segments
from replaysvc.client.prefetch import Prefetcher
from replaysvc.client.query import WindowQuery
from replaysvc.errors import Closed


class Batches:
    """Yields each batch of windows as `consec` segments in turn. `close()` or a `with` block ends it."""

    def __init__(self, start: Callable[[], Prefetcher], query: WindowQuery) -> None:
        self._start = start
        self._query = query
        self._closed = False
        self._begin()

    def _begin(self) -> None:
        self._source = self._start()
        self._segments: Iterator[Batch] = iter(())
        self._lock = threading.Lock()
        weakref.finalize(self, self._source.stop).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        if self._source.pid != os.getpid():
            self._begin()
        with self._lock:
            if (segment := next(self._segments, None)) is not None:
                return segment
            try:
                windows = self._source.next()
            except Closed:
                if self._closed:
                    raise StopIteration from None
                raise
            self._segments = segments(windows, self._query.batch_length, self._query.layout.context)
            return next(self._segments)

    def close(self) -> None:
        self._closed = True
        self._source.finish(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
