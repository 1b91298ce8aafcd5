"""The chunks of all of a table's streams, and what they add up to."""

from replaysvc.core.locks import TableLocks, requires
from replaysvc.engine.table.streams import Stream, Streams
from replaysvc.sampling.index import StepIndex
from replaysvc.storage.block import Block
from replaysvc.storage.chunk import Chunk, Footprint, OpenBlocks
from replaysvc.storage.directory import ChunkName

_BLOCK_OVERHEAD = 400  # the Python objects of a block in memory


class Chunks:
    """The totals are the sums of `counted` over the chunks in the streams. The mutex guards them.

    A chunk in which nobody holds a step leaves its stream, and waits in `dropped` to be deleted.
    """

    def __init__(self, locks: TableLocks, index: StepIndex, streams: Streams) -> None:
        self.locks = locks
        self._index = index
        self._streams = streams
        self.count = self.steps = 0
        self.file_bytes = self.patch_bytes = 0  # `file_bytes` includes the patches
        self.open_bytes = 0  # of the unsealed chunks, in memory
        self.unsealed: dict[Chunk, None] = {}  # oldest first
        self.dropped: list[Chunk] = []

    @requires("mutex", "write")
    def add(self, stream: Stream, chunks: list[Chunk]) -> None:
        stream.chunks = stream.chunks.extended(chunks)
        for chunk in chunks:
            self.count += 1
            self.steps += chunk.stop - chunk.start
            self.recount(chunk)

    def append(self, stream: Stream, name: ChunkName, block: Block, *, full: bool) -> None:
        """Add a block to the chunk `name`, which is the stream's growing chunk or a new one."""
        chunk = stream.growing_chunk
        if chunk is None or chunk.name != name:
            stream.stop_growing()
            self.add(stream, [chunk := Chunk(name, block.start, OpenBlocks(()))])
        body = chunk.body
        assert isinstance(body, OpenBlocks)
        chunk.body = OpenBlocks((*body.blocks, block), body.size + block.size)
        self.steps += block.stop - chunk.stop
        chunk.stop, chunk.growing = block.stop, not full
        self.recount(chunk)

    @requires("mutex")
    def recount(self, chunk: Chunk) -> None:
        """Bring the totals up to date after a chunk has grown, or been sealed, patched or dropped."""
        (body, patch), before = chunk.version, chunk.counted
        in_patch = patch.size if patch else 0
        if isinstance(body, OpenBlocks) and not chunk.dropped:
            self.unsealed[chunk] = None
            now = Footprint(in_patch, body.size + _BLOCK_OVERHEAD * len(body.blocks), in_patch)
        else:
            self.unsealed.pop(chunk, None)
            now = Footprint() if chunk.dropped else Footprint(body.size + in_patch, 0, in_patch)
        self.file_bytes += now.on_disk - before.on_disk
        self.open_bytes += now.in_memory - before.in_memory
        self.patch_bytes += now.in_patch - before.in_patch
        chunk.counted = now

    @requires("mutex", "write")
    def release(self, stream: Stream, start: int, stop: int, holder: int) -> None:
        """One of the index's holders, such as the FIFO, lets go of a range of steps."""
        self._index.change(stream.number, start, stop, remove=holder)
        self.drop_unheld(stream, start, stop)

    def drop_unheld(self, stream: Stream, start: int, stop: int) -> None:
        if unheld := [
            chunk
            for chunk in stream.chunks.overlapping(start, stop)
            if chunk.stop <= stream.first
            and not self._index.count_held(stream.number, chunk.start, chunk.stop)
        ]:
            self.remove(stream, unheld)
            self.dropped += unheld

    @requires("mutex", "write")
    def remove(self, stream: Stream, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.dropped, chunk.growing = True, False
            self.count -= 1
            self.steps -= chunk.stop - chunk.start
            self.recount(chunk)
        stream.chunks = stream.chunks.without(chunks)
        if not stream.chunks:
            self._streams.emptied.add(stream)
