"""The endless series of batches that `Table.batches` returns."""

import os
import weakref
from collections.abc import Callable

from typing_extensions import Self

from replaysvc.batch import Batch
from replaysvc.client.interrupts import shield, shielded
from replaysvc.client.prefetch import Prefetcher
from replaysvc.errors import Closed


class Batches:
    """Yields each batch of windows as `consec` segments in turn. `close()` or a `with` block ends it."""

    def __init__(self, start: Callable[[], Prefetcher], check: Callable[[], None] | None = None) -> None:
        self._start = start
        self._check = check  # called once, when the first batch shows that the table has its fields
        self._closed = False
        self._begin()

    @shield
    def _begin(self) -> None:
        self._source = self._start()
        weakref.finalize(self, self._source.stop).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while not self._closed:
            if self._source.pid != os.getpid():
                self._begin()
            # Taking a segment is one step, so an interrupt during the wait loses none.
            try:
                return self._source.segments.popleft()
            except IndexError:
                pass
            try:
                shielded(self._source.refill)
            except Closed:
                if not self._closed:
                    raise
            else:
                check, self._check = self._check, None
                if check:
                    check()
        raise StopIteration

    @shield
    def close(self) -> None:
        self._closed = True
        self._source.finish(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
