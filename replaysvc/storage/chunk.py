"""A chunk through its life: growing in memory, sealed in a file, and perhaps patched."""

import contextlib
import errno
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from replaysvc import codec
from replaysvc.codec import Run
from replaysvc.core.schema import Array, Column
from replaysvc.storage.block import Block
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.directory import ChunkName
from replaysvc.storage.format import Damage
from replaysvc.storage.patch import Patch

Wanted = tuple[int, int, int, list[Run]]  # a column, its row bytes, a window's steps of it, and its runs
_START = attrgetter("start")
_TRIM_ABOVE_BYTES = 4096
# Errors that speak of the file. Others, such as too many open files, speak of the process.
LOST_FILE = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.EBADMSG)


class OpenBlocks:
    """The blocks of a chunk that is not sealed. Immutable: growing makes a new one."""

    __slots__ = ("blocks", "size")

    def __init__(self, blocks: tuple[Block, ...], size: int | None = None) -> None:
        self.blocks = blocks
        self.size = sum(block.size for block in blocks) if size is None else size

    def read(self, column: int, start: int, stop: int) -> Run:
        blocks = self.blocks
        first = bisect_right(blocks, start, key=_START) - 1
        parts = [block.parts[column] for block in blocks[first : bisect_left(blocks, stop, key=_START)]]
        return Run(b"".join(parts), start - blocks[first].start, stop - start)


class Footprint(NamedTuple):
    """A chunk's bytes."""

    on_disk: int = 0
    in_memory: int = 0
    in_patch: int = 0  # among those on disk


class ChunkDamage(Damage):
    """Damage, with the chunk in which it was found."""

    def __init__(self, chunk: "Chunk", cause: Damage | OSError) -> None:
        if isinstance(cause, Damage):
            Exception.__init__(self, str(cause))
        else:
            super().__init__(chunk.name.file("chunk"), f"or its patch cannot be read: {cause.strerror}")
        self.chunk = chunk


class Chunk:
    """Consecutive steps of one stream.

    `version` is replaced whole, under the table's mutex, so a reader needs no lock. `lock`
    orders those who change the chunk's files, and is taken before any lock of the table.
    """

    __slots__ = ("counted", "dropped", "growing", "lock", "name", "start", "stop", "version")

    def __init__(self, name: ChunkName, stop: int, body: ChunkFile | OpenBlocks) -> None:
        self.name = name
        self.start = name.start
        self.stop = stop
        self.version: tuple[ChunkFile | OpenBlocks, Patch | None] = body, None
        self.growing = False
        self.dropped = False
        self.counted = Footprint()  # what its table's totals include for it
        self.lock = threading.Lock()

    @property
    def body(self) -> ChunkFile | OpenBlocks:
        return self.version[0]

    @body.setter
    def body(self, body: ChunkFile | OpenBlocks) -> None:
        self.version = body, self.version[1]

    @property
    def patch(self) -> Patch | None:
        return self.version[1]

    def file_names(self) -> list[str]:
        return [held.name for held in self.version if isinstance(held, ChunkFile | Patch)]

    def read(self, wanted: Sequence[Wanted], origin: int, start: int, stop: int) -> None:
        """Append the runs of [start, stop), for a window that begins at `origin`.

        All columns come from one version, so an update is seen whole or not at all.
        """
        body, patch = self.version
        try:
            index = patch.index() if patch else None
            for column, row_bytes, steps, runs in wanted:
                end = stop if stop < origin + steps else origin + steps
                if end <= start:
                    continue
                if patch is None or index is None:
                    found: Sequence[Run] = (body.read(column, start, end),)
                else:
                    cover = patch.overlay(index, column, start, end)
                    found = [run or body.read(column, low, high) for low, high, run in cover]
                for run in found:
                    # A few rows of a large block are smaller decoded than the block is packed.
                    if len(run.data) > 2 * run.take * row_bytes + _TRIM_ABOVE_BYTES:
                        run = Run(codec.encode_plain(codec.decode([run], row_bytes)), 0, run.take)
                    runs.append(run)
        except (Damage, OSError) as error:
            raise self.as_damage(error) from None

    def rows(self, column: Column, start: int, stop: int) -> Array:
        """Decoded, as a uint8 array of shape (steps, row bytes)."""
        runs: list[Run] = []
        self.read([(column.index, column.row_bytes, stop - start, runs)], start, start, stop)
        return codec.decode(runs, column.row_bytes)

    def will_read(self, column: int, start: int, stop: int) -> None:
        if isinstance(body := self.body, ChunkFile):
            with contextlib.suppress(OSError):  # the read itself will report it
                body.will_read(column, start, stop)

    def as_damage(self, error: Damage | OSError) -> Exception:
        """The exception to raise for a failed read of this chunk's files."""
        return ChunkDamage(self, error) if isinstance(error, Damage) or error.errno in LOST_FILE else error
