"""A table as it was at one moment, read out as the messages of a copy."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from replaysvc import codec
from replaysvc.core import limits, stream_keys
from replaysvc.core.errors import Unavailable
from replaysvc.core.schema import Array
from replaysvc.core.threads import start_thread
from replaysvc.engine.maintenance.snapshot import saved_state
from replaysvc.engine.table.messages import describe, stream_state
from replaysvc.engine.table.state import TableState
from replaysvc.engine.write import imports
from replaysvc.engine.write.patching import patched
from replaysvc.protocol.wire import CopyMessage
from replaysvc.sampling.index import PAGE, PAGE_BITS
from replaysvc.storage import chunk_file
from replaysvc.storage.block import Block
from replaysvc.storage.chunk import LOST_FILE, Chunk, OpenBlocks
from replaysvc.storage.chunk_file import ChunkFile
from replaysvc.storage.directory import ChunkName
from replaysvc.storage.format import Damage
from replaysvc.storage.patch import Patch
from replaysvc.v1 import replay_pb2 as pb

# These keep a message within what a server takes in one request.
_STREAMS_PER_MESSAGE = 1024
_PIECES_PER_MESSAGE = 32768
_MESSAGE_BYTES = 4 << 20
_IDLE_SECONDS = 600


class FrozenChunk(NamedTuple):
    """Sealed files never change and patches only grow, so this stays readable while it is pinned."""

    name: ChunkName
    stop: int
    body: ChunkFile | OpenBlocks
    patch: Patch | None
    patch_index: Array | None  # None if the patch could not be read

    @classmethod
    def of(cls, chunk: Chunk) -> "FrozenChunk":
        body, patch = chunk.version
        return cls(chunk.name, chunk.stop, body, patch, _index_of(patch))


def _index_of(patch: Patch | None) -> Array | None:
    try:
        return patch.index() if patch else None
    except (Damage, OSError) as error:
        if isinstance(error, OSError) and error.errno not in LOST_FILE:
            raise
        return None


class Frozen:
    """The caller keeps the table's files pinned from before it is made until it was read."""

    def __init__(self, state: TableState, no_updates: AbstractContextManager[object]) -> None:
        self._state = state
        contents, index = state.contents, state.contents.index
        with state.locks.mutex:
            patches = [chunk.patch for stream in contents.streams.values() for chunk in stream.chunks]
        for patch in patches:  # scanned now, so that no lock is held for it
            _index_of(patch)
        with no_updates, state.locks.mutex, state.locks.reading():
            state.check_open()
            self.info = describe(state)
            self._counters = json.dumps(saved_state(state))
            streams = [stream for _, stream in sorted(contents.streams.items())]
            self.streams = list(map(stream_state, streams))
            by_name = {(stream.id, stream_keys.tag_of(stream.token)): stream for stream in self.streams}
            for number, tag, start, stop in state.meta.barred:
                if copied := by_name.get((number, tag)):
                    copied.barred.add(start=start, stop=stop)
            self.chunks = [FrozenChunk.of(chunk) for stream in streams for chunk in stream.chunks]
            pages = index.all_pages()
            self._page_keys = index.page_keys[pages]
            self._priorities = None if index.priorities is None else index.priorities[pages]

    def blocks(self, chunk: FrozenChunk) -> list[Block]:
        """Read and check a whole chunk, with its updates applied. Raises Damage."""
        schema, file_name = self._state.schema, chunk.name.file("chunk")
        try:
            if isinstance(chunk.body, OpenBlocks):
                blocks = list(chunk.body.blocks)
            else:
                loaded = chunk_file.load(self._state.directory, chunk.name)
                blocks = loaded.file.blocks(loaded.marks)
            if chunk.patch is None:
                return blocks
            if chunk.patch_index is None:
                raise Damage(chunk.patch.name, "is damaged or missing")
            return patched(blocks, chunk.patch, chunk.patch_index, schema)
        except codec.BadPart as error:
            raise Damage(file_name, f"has a bad part: {error}") from None
        except OSError as error:
            self._state.check_open()  # the table may have been deleted
            self._state.resources.check_directory()
            if error.errno not in LOST_FILE:
                raise
            raise Damage(file_name, f"or its patch cannot be read: {error.strerror}") from None

    def priorities(self, stream: int, start: int, stop: int) -> Array | None:
        """None if the table keeps none. Steps that were evicted get any."""
        if self._priorities is None or not len(self._priorities):
            return None
        positions = np.arange(start, stop)
        pages = self._page_keys.searchsorted(stream << 32 | positions >> PAGE_BITS)
        values: Array = self._priorities[np.minimum(pages, len(self._page_keys) - 1), positions % PAGE]
        return values

    def messages(self, known_damage: Sequence[str] = ()) -> Iterator[CopyMessage]:
        steps = sum(chunk.stop - chunk.name.start for chunk in self.chunks)
        yield pb.CopyPart(info=self.info, counters=self._counters, steps=steps), ()
        for first in range(0, len(self.streams), _STREAMS_PER_MESSAGE):
            yield pb.CopyPart(streams=self.streams[first : first + _STREAMS_PER_MESSAGE]), ()
        # Plans that are newer than the streams do no harm: only what lies below a position counts.
        for plan in imports.load_or_forget(self._state).values():
            for first in range(0, len(plan.lengths), _PIECES_PER_MESSAGE):
                stop = first + _PIECES_PER_MESSAGE
                keys = plan.keys[first * stream_keys.SIZE : stop * stream_keys.SIZE]
                some = pb.ImportPlan(
                    token=plan.token, keep=first, keys=keys, lengths=plan.lengths[first:stop]
                )
                yield pb.CopyPart(plans=[some]), ()
        for problem in known_damage:
            yield pb.CopyPart(damage=[problem]), ()
        for chunk in self.chunks:
            try:
                blocks = self.blocks(chunk)
            except Damage as damage:
                yield pb.CopyPart(damage=[f"{self._state.directory.path}/{damage}"]), ()
                continue
            for group in self.grouped(blocks, limits.REQUEST_BYTES // 2):
                start, stop = group[0].start, group[-1].stop
                priorities = self.priorities(chunk.name.stream, start, stop)
                payload = [
                    b"".join(block.marks for block in group),
                    b"" if priorities is None else priorities.tobytes(),
                    *(part for block in group for part in block.parts),
                ]
                yield (
                    pb.CopyPart(stream=chunk.name.stream, start=start, ends_chunk=stop == chunk.stop),
                    payload,
                )
        yield pb.CopyPart(last=True), ()

    def grouped(self, blocks: list[Block], decoded_bytes: int) -> Iterator[list[Block]]:
        """Neighbouring blocks in groups of bounded size."""
        max_steps = decoded_bytes // max(1, self._state.schema.step_bytes)
        group: list[Block] = []
        size = parts = 0
        for block in blocks:
            size, parts = size + block.size, parts + len(block.parts)
            if group and (size > _MESSAGE_BYTES or parts > 4096 or block.stop - group[0].start > max_steps):
                yield group
                group, size, parts = [], block.size, len(block.parts)
            group.append(block)
        yield group


class Backup:
    """One Backup call on a live table. It holds back the deletion of files, so it must not idle for long."""

    def __init__(self, state: TableState, no_updates: AbstractContextManager[object]) -> None:
        self._state = state
        self._pin = contextlib.ExitStack()
        self._closed = threading.Event()
        self._active = True
        with contextlib.ExitStack() as pin:
            pin.enter_context(state.pins.pinned())
            self._messages = Frozen(state, no_updates).messages()
            start_thread("backup", self._close_when_idle)
            self._pin = pin.pop_all()

    def _close_when_idle(self) -> None:
        while not self._closed.wait(_IDLE_SECONDS) and self._active:
            self._active = False
        self.close()

    def next_message(self) -> CopyMessage:
        self._active = True
        part = next(self._messages, (pb.CopyPart(last=True), ()))
        # Checked afterwards, since files that went with the pin would have looked like damage.
        self._state.check_open()
        if self._closed.is_set():
            raise Unavailable("The backup had ended, or its client had stopped reading. Start it again.")
        if part[0].last:
            self.close()
        return part

    def close(self) -> None:
        with self._state.locks.mutex:
            self._closed.set()
            self._pin.close()
