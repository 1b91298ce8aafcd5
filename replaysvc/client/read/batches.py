"""The endless series of batches that `Table.batches` returns."""

import weakref
from collections.abc import Callable

from typing_extensions import Self

from replaysvc.client.read.batch import Batch
from replaysvc.client.read.prefetch import Prefetcher
from replaysvc.core.errors import Closed
from replaysvc.core.interrupts import shield, shielded
from replaysvc.core.process import PerProcess


class Batches:
    """An endless iterator of `Batch`, from `Table.batches`. `close()` or a `with` block ends it.

    Taking a batch raises what `Table.sample` would, and may be tried again.
    """

    def __init__(self, start: Callable[[], Prefetcher], check: Callable[[], None] | None = None) -> None:
        self._source = PerProcess(shield(start))  # a forked child starts its series afresh
        self._check = check  # called once, when the first batch shows that the table has its fields
        self._closed = False
        weakref.finalize(self, _stop, self._source).atexit = False
        self._source.get()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while not self._closed:
            source = self._source.get()
            # Taking a segment is one step, so an interrupt during the wait loses none.
            try:
                return source.segments.popleft()
            except IndexError:
                pass
            try:
                shielded(source.refill)
            except Closed:
                if self._closed:
                    break
                if not source.outdated:
                    raise
                self._source.set(shielded(source.successor))
            else:
                check, self._check = self._check, None
                if check:
                    check()
        raise StopIteration

    @shield
    def close(self) -> None:
        """Stop drawing ahead, and end the iteration. Batches that were drawn and not taken are dropped."""
        self._closed = True
        if source := self._source.peek():
            source.finish(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop(source: PerProcess[Prefetcher]) -> None:
    if own := source.peek():
        own.stop()
