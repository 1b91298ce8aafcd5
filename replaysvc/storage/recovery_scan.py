"""Reads a table's folder without changing it, and works out what is whole. It opens no segment."""

import numpy as np

from replaysvc.core.errors import StorageError
from replaysvc.storage import checkpoint_file, journal, manifest, names, segment
from replaysvc.storage.directory import Directory
from replaysvc.storage.edit import Edit, SegmentEntry
from replaysvc.storage.format import Damage
from replaysvc.storage.format1.scan import scan_format_1
from replaysvc.storage.found import Found
from replaysvc.storage.meta import TableMeta
from replaysvc.storage.patch import Patch


def scan_table(directory: Directory) -> Found:
    """Raises StorageError for a file of a newer format."""
    found = Found(directory, directory.names())
    if _is_format_1(found.present):
        scan_format_1(found)
        return found
    found.manifest, edits, damaged_copies = manifest.read(directory)
    # An upgrade writes the first manifest, one copy after the other.
    upgrading = len(edits) == 1 and names.FORMAT_1_LOG in found.present
    for name, damage in damaged_copies.items():
        if name in found.present or not upgrading:
            found.damage.append(damage)
            found.to_copy.append(name)
    found.stored = stored = Edit.sum(edits or _rebuild(found))
    found.log = journal.replay(directory, stored.facts.get("era", 0) if edits else None)
    if found.log.damage:
        found.damage.append(found.log.damage)
        found.to_copy.append(names.LOG)
    copy = None
    with found.noting_damage("the manifest"):
        if "meta" in stored.facts:
            copy = TableMeta.from_bytes(stored.facts["meta"].encode(), names.MANIFESTS[0])
    found.read_small_files(found.log.meta, copy)
    doubts = len(found.damage)
    for checkpoint, name in stored.facts.get("checkpoints", ()):
        with found.noting_damage(name):
            found.checkpoints[checkpoint] = name, checkpoint_file.held_files(directory, name)
    in_doubt = not edits or len(found.damage) > doubts
    held = {name for _, sizes in found.checkpoints.values() for name in sizes}
    _take_back_segments(found, held)
    _check_sizes(found)
    _examine_patches(found)
    _sort_unlisted(found, held, in_doubt=in_doubt)
    return found


def _is_format_1(present: list[str]) -> bool:
    """An upgrade writes the log first, and counts once it has written a manifest."""
    if any(name in names.MANIFESTS or names.number_of(name) for name in present):
        return False
    return names.LOG not in present or names.FORMAT_1_LOG in present or any(map(names.is_format_1, present))


def _rebuild(found: Found) -> list[Edit]:
    """The last resort: what the segments say of themselves."""
    edits = []
    for name in found.present:
        if name.endswith(names.SEGMENT) and (number := names.number_of(name)):
            own = [edit for edit in segment.read_indexes(found.directory, name) if isinstance(edit, Edit)]
            edits += [*own, Edit(segments={number: _whole(found, name)})]
        elif steps := names.steps_of_patch(name):
            found.lost.append(steps)  # it may or may not have been compacted, so either value could be stale
    if any(map(names.is_format_1, found.present)):
        raise StorageError(
            f"{names.MANIFESTS[0]} and its copy are damaged, in the middle of an upgrade. "
            "Nothing was changed. Restore them, or the whole folder, from a copy."
        )
    # Chunks that were moved or rewritten are in several segments, and the newest counts.
    return sorted(edits, key=lambda edit: edit.facts.get("written", 0))


def _whole(found: Found, name: str) -> SegmentEntry:
    return SegmentEntry(name, size := found.directory.size(name), size)


def _take_back_segments(found: Found, held: set[str]) -> None:
    """A segment that someone has moved back from `damaged/` gets another chance with its lost chunks."""
    stored, present = (
        found.stored,
        {names.number_of(name): name for name in found.present if name not in held},
    )
    for number in np.unique(stored.lost["segment"]).tolist():
        if number and number not in stored.segments and number in present:
            stored.segments[number] = _whole(found, present[number])
            back = stored.lost["segment"] == number
            found.stored = stored = Edit.sum(
                [stored, Edit(chunks=stored.lost[back], lost=stored.lost[~back])]
            )
            found.manifest_is_current = False


def _check_sizes(found: Found) -> None:
    for number, entry in found.stored.segments.items():
        assert entry is not None
        try:
            found.directory.check_size(entry.name, entry.size)
        except Damage as damage:
            found.damage.append(damage)
            found.cut_segments[number] = (
                found.directory.size(entry.name) if entry.name in found.present else 0
            )


def _examine_patches(found: Found) -> None:
    for name, entry in found.stored.patches.items():
        assert entry is not None
        before = len(found.damage)
        with found.noting_damage(name):
            found.patches.append(Patch.examine(found.directory, name, entry, durable=True))
        if len(found.damage) > before:
            found.lost.append(entry[:3])


def _sort_unlisted(found: Found, held: set[str], *, in_doubt: bool) -> None:
    """Files that nothing lists are leftovers, unless the list that had them may be the one that was lost."""
    listed = {*found.stored.files(), *found.to_quarantine, *held}
    unlisted = [n for n in found.present if n not in listed and (names.is_data(n) or n == names.FORMAT_1_LOG)]
    (found.to_quarantine if in_doubt else found.leftovers).extend(unlisted)
