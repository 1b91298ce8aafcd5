"""A table's patches, by stream."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from replaysvc.core.grid import Grid
from replaysvc.storage.patch import Patch, over


class Patches:
    """A stream's patches are in order and do not overlap. The mutex guards it all.

    Taking a patch away also needs the index lock, so that a reader sees it together with its chunks.
    """

    def __init__(self) -> None:
        self.by_stream: dict[int, tuple[Patch, ...]] = {}  # each is replaced whole
        self.bytes = 0
        self.unsynced: set[Patch] = set()
        self.dropped: list[Patch] = []  # whose files have yet to be retired

    def __iter__(self) -> Iterator[Patch]:
        return (patch for patches in self.by_stream.values() for patch in patches)

    def over(self, stream: int, start: int, stop: int) -> Sequence[Patch]:
        return over(self.by_stream.get(stream, ()), start, stop)

    def at(self, stream: int, position: int, grid: Grid) -> Patch | tuple[int, int]:
        """The patch that lies over a step, or else the range that a new one would have."""
        patches = self.by_stream.get(stream, ())
        at = bisect_right(patches, position, key=lambda patch: patch.stop)
        if at < len(patches) and patches[at].start <= position:
            return patches[at]
        start, stop = grid.chunk_span(position)
        return max(start, patches[at - 1].stop if at else 0), min(
            stop, patches[at].start if at < len(patches) else stop
        )

    def add(self, patch: Patch) -> None:
        patches = self.by_stream.get(patch.stream, ())
        at = bisect_right(patches, patch.start, key=lambda other: other.start)
        self.by_stream[patch.stream] = (*patches[:at], patch, *patches[at:])
        self.recount(patch)

    def recount(self, patch: Patch) -> None:
        size = 0 if patch.dropped else patch.size
        self.bytes, patch.counted = self.bytes + size - patch.counted, size

    def drop(self, patch: Patch) -> None:
        if not patch.dropped:
            patch.dropped = True
            self.by_stream[patch.stream] = tuple(p for p in self.by_stream[patch.stream] if p is not patch)
            if not self.by_stream[patch.stream]:
                del self.by_stream[patch.stream]
            self.recount(patch)
            self.unsynced.discard(patch)
            self.dropped.append(patch)
