"""A table's reservoir: offers it each splice that is completed, and holds the steps of those it keeps."""

from collections.abc import Iterable, Iterator

from replaysvc.core.locks import TableLocks, requires
from replaysvc.engine.table.chunks import Chunks
from replaysvc.engine.table.streams import Stream, Streams, spans_of
from replaysvc.sampling.index import AWAITING_OFFER, IN_RESERVOIR, StepIndex
from replaysvc.sampling.reservoir import SpliceSample
from replaysvc.storage.meta import Barred


class LongTerm:
    """In the index, IN_RESERVOIR marks exactly the splices in `sample`, less any that damage took.

    AWAITING_OFFER marks each open stream's unfinished splice. Changes take both of the table's locks.
    """

    def __init__(self, locks: TableLocks, index: StepIndex, streams: Streams, chunks: Chunks) -> None:
        self.locks = locks
        self._index = index
        self._streams = streams
        self._chunks = chunks
        self.sample: SpliceSample | None = None
        self.offered = 0

    def _unfinished_from(self, stream: Stream) -> int:
        """Where the splice that a stream has yet to complete begins."""
        if self.sample is None or stream.closed:
            return stream.next
        return stream.next - stream.next % self.sample.settings.splice

    @requires("mutex", "write")
    def offer_completed(self, stream: Stream, start: int, stop: int) -> None:
        """Offer each splice whose last step is among these new ones."""
        if self.sample is not None:
            size = self.sample.settings.splice
            for first in range(start - start % size, stop - size + 1, size):
                self.offered += 1
                self._offer(self.sample, stream, first)

    def give_up_unfinished(self, stream: Stream) -> None:
        self._chunks.release(stream, self._unfinished_from(stream), stream.next, AWAITING_OFFER)

    def _offer(self, sample: SpliceSample, stream: Stream, start: int) -> None:
        size, splice = sample.settings.splice, (stream.number, start)
        whole = self._index.count_held(stream.number, start, start + size) == size
        leaving = sample.offer(splice) if whole else splice
        if leaving != splice:
            self._index.change(stream.number, start, start + size, add=IN_RESERVOIR)
            if leaving and (owner := self._streams.get(leaving[0])):
                self._chunks.release(owner, leaving[1], leaving[1] + size, IN_RESERVOIR)
        self._chunks.release(stream, start, start + size, AWAITING_OFFER)

    def evicted_ranges(self) -> Iterator[Barred]:
        """Every range of a stream that is gone from both the FIFO and the reservoir."""
        kept: dict[int, list[tuple[int, int]]] = {}
        if self.sample is not None:
            for number, start in self.sample.splices():
                kept.setdefault(number, []).append((start, start + self.sample.settings.splice))
        for stream in self._streams.values():
            reached, rest = 0, min(stream.first, self._unfinished_from(stream))
            for start, stop in [*kept.get(stream.number, ()), (rest, stream.next)]:
                if reached < min(start, rest):
                    yield Barred(stream.number, stream.tag, reached, min(start, rest))
                reached = stop

    @requires("mutex", "write")
    def refill(self, sample: SpliceSample | None, barred: Iterable[Barred] = ()) -> None:
        """Fill an empty `sample` from every step that is held and not `barred`, and let go of the rest."""
        self.sample, index = sample, self._index
        for number, tag, low, high in barred:
            if (owner := self._streams.get(number)) and owner.tag == tag:
                for start, stop in spans_of(owner.chunks.overlapping(low, high), low):
                    index.change(number, start, min(stop, high), remove=AWAITING_OFFER)
        for stream in self._streams.values():
            for start, stop in spans_of(stream.chunks):
                index.change(stream.number, start, stop, add=AWAITING_OFFER, remove=IN_RESERVOIR)
        for stream in self._streams.values():
            for start, stop in spans_of(stream.chunks):
                if sample is not None:
                    size = sample.settings.splice
                    for first in range(-(-start // size) * size, stop - size + 1, size):
                        self._offer(sample, stream, first)
                self._chunks.release(stream, start, min(stop, self._unfinished_from(stream)), AWAITING_OFFER)
