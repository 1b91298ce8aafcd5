"""A writer's steps, from `add` until the server says that they are durable."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from replaysvc.client.write.packer import Packer
from replaysvc.core.schema import Array, Schema
from replaysvc.core.settings import TableSettings

_BLOCK_OVERHEAD = 400  # the Python objects of a block in memory
_STOP = attrgetter("stop")


class PackedBlock(NamedTuple):
    """A block, ready to be sent."""

    start: int
    stop: int
    parts: list[bytes]
    total: int  # the bytes of all the stream's blocks up to and including this one


class Outbox:
    """Positions: `durable <= accepted <=` the last block's stop `<= position`. Its sender's lock guards it.

    `add` runs on the caller's thread and may be interrupted at any line. So each of its changes is
    one statement: a step counts once `position` has passed it, and a block once it is in `_blocks`.
    """

    def __init__(self, position: int = 0) -> None:
        self.durable = self.accepted = self.position = position
        self.packer: Packer | None = None  # until the fields are known
        self._cell = (0, 0)  # the positions that the packer's rows stand for
        self._blocks = [
            PackedBlock(position, position, [], 0)
        ]  # the first is durable, and marks where the rest begin
        self._accepted_total = 0

    def use_fields(self, schema: Schema, settings: TableSettings) -> Schema:
        """The first call fixes them."""
        if self.packer is None:
            self._grid = settings.grid(schema)
            self.packer = Packer(schema, settings.mutable_columns(schema))
        return self.packer.schema

    @property
    def held_bytes(self) -> int:
        return self._blocks[-1].total - self._blocks[0].total

    @property
    def unsent_bytes(self) -> int:
        return self._blocks[-1].total - self._accepted_total

    def start_block_if_full(self) -> bool:
        """Call before adding. It returns whether it packed the rows so far, to make way for the next."""
        if self.position < self._cell[1]:
            return False
        self.pack()
        self._cell = self.position, self._grid.block_end(self.position)
        return True

    def add(self, step: Mapping[str, Any]) -> None:
        assert self.packer is not None
        self.packer.write(self.position - self._cell[0], step)
        self.position += 1

    def add_some(self, arrays: Mapping[str, Array], start: int, stop: int) -> int:
        """Take as many of the steps [start, stop) of `arrays` as fit the present block, and say how many."""
        assert self.packer is not None
        count = min(stop - start, self._cell[1] - self.position)
        self.packer.write_many(self.position - self._cell[0], arrays, start, count)
        self.position += count
        return count

    def pack(self) -> None:
        """Make a block of the steps that are in none yet."""
        last, stop, origin = self._blocks[-1], self.position, self._cell[0]
        if self.packer is not None and last.stop < stop:
            parts = self.packer.pack(last.stop - origin, stop - origin)
            block = PackedBlock(last.stop, stop, parts, last.total + sum(map(len, parts)) + _BLOCK_OVERHEAD)
            if self._blocks[-1].stop == block.start:  # or a signal handler has flushed these meanwhile
                self._blocks.append(block)

    def _last_before(self, position: int) -> int:
        """The index of the last block that lies wholly before `position`."""
        return max(0, bisect_right(self._blocks, position, key=_STOP) - 1)

    def unsent(self, max_bytes: int, max_steps: float) -> tuple[list[PackedBlock], bool]:
        """The next blocks to send, of which there is at least one if any is left, and whether more are."""
        blocks: list[PackedBlock] = []
        for block in islice(self._blocks, self._last_before(self.accepted) + 1, None):
            if blocks and (
                block.total - self._accepted_total > max_bytes or block.stop - blocks[0].start > max_steps
            ):
                return blocks, True
            blocks.append(block)
        return blocks, False

    def acknowledge(self, accepted: int, durable: int) -> None:
        """After a crash of the server `accepted` can go back, and those blocks are then sent again."""
        self.accepted, self.durable = accepted, max(self.durable, durable)
        if done := self._last_before(self.durable):
            self._blocks[: done + 1] = [self._blocks[done]._replace(parts=[])]
        self._accepted_total = self._blocks[self._last_before(accepted)].total
