"""Reads a table's directory without changing it, and works out what is whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from replaysvc.core import limits
from replaysvc.core.errors import ReplayError
from replaysvc.core.schema import Array, Schema
from replaysvc.core.settings import TableSettings
from replaysvc.storage import chunk_file, format, journal, log, meta, records, small_file
from replaysvc.storage.block import MARK, Block
from replaysvc.storage.chunk import LOST_FILE, Chunk, OpenBlocks
from replaysvc.storage.chunk_file import Loaded
from replaysvc.storage.directory import TEMPORARY, ChunkName, Directory
from replaysvc.storage.format import Damage
from replaysvc.storage.meta import TableMeta
from replaysvc.storage.patch import Patch

_SLAB_STEPS = 1 << 22


@dataclass
class Found:
    chunk: Chunk
    marks: Array
    key: str | None = None  # a sealed chunk knows its stream even if the log has lost it
    worker: int | str = "unknown"


@dataclass
class RecoveryScan:
    directory: Directory
    log: journal.Replayed
    meta: TableMeta | None = None
    meta_file_is_current: bool = False
    chunks: list[Found] = field(default_factory=list)  # in order of stream and position
    damage: list[Damage] = field(default_factory=list)
    lost: list[ChunkName] = field(default_factory=list)  # the chunks that the damage cost
    to_quarantine: list[str] = field(default_factory=list)  # damaged files, and those that depend on them
    leftovers: list[str] = field(default_factory=list)  # what a crash left half made or half deleted
    _slab: Array = field(default_factory=lambda: np.empty(0, MARK))

    def in_slab(self, marks: Array) -> Array:
        """A copy in a large block. That returns to the system after recovery, as small ones would not."""
        if len(self._slab) < len(marks):
            self._slab = np.empty(max(len(marks), _SLAB_STEPS), MARK)
        copy, self._slab = self._slab[: len(marks)], self._slab[len(marks) :]
        copy.view(np.uint8)[:] = marks.view(np.uint8)
        return copy


def scan_table(directory: Directory) -> RecoveryScan:
    """Raises StorageError for a file of a newer format."""
    found = RecoveryScan(directory, journal.replay(directory))
    if found.log.damage:
        found.damage.append(found.log.damage)
    _choose_meta(found)
    present = set(directory.names())
    if small_file.IMPORTS in present:
        with _noting_damage(found, small_file.IMPORTS):
            small_file.read(directory, small_file.IMPORTS)
    found.leftovers += sorted(name for name in present if name.endswith(TEMPORARY))
    _prefetch_headers(directory, sorted(present))
    generations: dict[ChunkName, set[ChunkName]] = {name: {name} for name in found.log.blocks}
    for name in filter(None, map(ChunkName.parse, present | found.log.files)):
        generations.setdefault(name._replace(generation=0), set()).add(name)
    for _, names in sorted(generations.items()):
        # Never fall back on an older generation: its rewritten fields would be silently stale.
        *older, newest = sorted(names)
        files = [name.file(suffix) for name in older for suffix in ("chunk", "patch")]
        try:
            found.chunks += _examine(found, newest, present)
            found.leftovers += [name for name in files if name in present]
        except Damage as damage:
            found.damage.append(damage)
            found.lost.append(newest)
            files += [newest.file("chunk"), newest.file("patch")]
            found.to_quarantine += [name for name in files if name in present]
    return found


def _prefetch_headers(directory: Directory, names: Iterable[str]) -> None:
    """After a reboot, the reads then overlap, and the kernel's read-ahead fetches no whole files."""
    for name in names:
        with suppress(OSError):  # the read itself will report it
            directory.open_once(name).will_read(0, chunk_file.FIRST_READ)


@contextmanager
def _noting_damage(found: RecoveryScan, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        found.damage.append(Damage(name, "is missing"))
    except OSError as error:
        if error.errno not in LOST_FILE:
            raise
        found.damage.append(Damage(name, f"cannot be read: {error.strerror}"))
        found.to_quarantine.append(name)
    except Damage as damage:
        found.damage.append(damage)
        found.to_quarantine.append(name)


def _choose_meta(found: RecoveryScan) -> None:
    from_file = None
    with _noting_damage(found, meta.NAME):
        from_file = meta.load(found.directory)
    copies = [copy for copy in (from_file, found.log.meta) if copy]
    found.meta = max(copies, key=lambda copy: copy.revision, default=None)
    found.meta_file_is_current = from_file is not None and found.meta is from_file


def _examine(found: RecoveryScan, name: ChunkName, present: set[str]) -> list[Found]:
    file_name = name.file("chunk")
    try:
        patch = _examine_patch(found, name.file("patch"), present)
        if file_name in present:
            chunks = [_sealed(found, name, chunk_file.load(found.directory, name))]
        elif file_name in found.log.files:
            doubt = ", unless the log lost the record of its deletion" if found.log.damage else ""
            raise Damage(file_name, f"is missing{doubt}")
        elif name in found.log.ever_sealed:
            chunks = []  # it was evicted
        else:
            chunks = _from_log(found, name, patched=patch is not None)
    except OSError as error:
        if error.errno not in LOST_FILE:
            raise
        raise Damage(file_name, f"or its patch cannot be read: {error.strerror}") from None
    if chunks and found.chunks:
        before = found.chunks[-1].chunk
        if before.name.stream == name.stream and (
            before.name.tag != name.tag or before.stop > chunks[0].chunk.start
        ):
            raise Damage(file_name, "conflicts with another chunk of its stream")
    if patch and chunks:
        chunks[0].chunk.version = chunks[0].chunk.body, patch
    elif patch:
        (found.to_quarantine if found.log.damage else found.leftovers).append(patch.name)
    return chunks


def _examine_patch(found: RecoveryScan, name: str, present: set[str]) -> Patch | None:
    expected = name in found.log.files
    if name not in present:
        if expected:
            raise Damage(name, "is missing")
        return None
    file = found.directory.open_once(name)
    try:
        committed = records.read_header(file, format.PATCH, name)
    except Damage:
        if expected or found.log.damage:
            raise
        found.leftovers.append(name)  # it was never synced, so no flush has covered it
        return None
    if committed > file.size():
        raise Damage(name, "is cut short")
    return Patch(found.directory, name, file.size(), durable=expected)


def _sealed(found: RecoveryScan, name: ChunkName, loaded: Loaded) -> Found:
    about = loaded.about
    try:
        layout = [(field, dtype, tuple(shape), column) for field, dtype, shape, column in about["fields"]]
        if found.meta is None:  # both copies are lost: keep every step until someone sets a capacity
            found.meta = TableMeta(
                int(about["table_id"]), str(about["table"]), TableSettings(limits.CAPACITY)
            )
        if found.meta.schema is None and about["table_id"] == found.meta.id:
            found.meta = found.meta.revised(found.meta.settings, Schema(layout))
            found.meta_file_is_current = False
        ours = (
            about["table_id"] == found.meta.id
            and found.meta.schema
            and layout == found.meta.schema.to_layout()
        )
        key, worker = bytes.fromhex(about["token"]).hex(), about["worker"]
    except (ValueError, KeyError, TypeError, ReplayError) as error:
        raise Damage(loaded.file.name, f"has a malformed header ({error})") from None
    if not ours:
        raise Damage(loaded.file.name, "belongs to another table")
    return Found(Chunk(name, loaded.file.stop, loaded.file), found.in_slab(loaded.marks), key, worker)


def _from_log(found: RecoveryScan, name: ChunkName, *, patched: bool) -> list[Found]:
    """A chunk that was not sealed. If the log lost blocks from its middle, it comes back in pieces."""
    groups: list[list[Block]] = []
    for block in found.log.blocks.get(name, ()):
        if groups and groups[-1][-1].stop == block.start:
            groups[-1].append(block)
        elif not groups or groups[-1][-1].stop < block.start:
            groups.append([block])
    schema = found.meta.schema if found.meta else None
    if groups and (schema is None or any(len(b.parts) != len(schema.columns) for g in groups for b in g)):
        found.log.damage = Damage(log.NAME, "holds steps whose fields are unknown")
        raise found.log.damage
    if patched:  # a piece under another name would lose its patch
        groups = [group for group in groups if group[0].start == name.start]
    return [
        Found(
            Chunk(name._replace(start=group[0].start), group[-1].stop, OpenBlocks(tuple(group))),
            np.frombuffer(b"".join(block.marks for block in group), MARK),
        )
        for group in groups
    ]
