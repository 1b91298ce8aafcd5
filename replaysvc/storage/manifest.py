"""The manifest: a snapshot of what a table's files hold, and the edits since. It describes them unopened.

It is kept in two copies, and either repairs the other. An edit counts once both have it on stable storage.
"""

import contextlib
import errno
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from replaysvc.storage import format, names, records
from replaysvc.storage.arrays import MALFORMED
from replaysvc.storage.directory import TEMPORARY, Directory
from replaysvc.storage.edit import Edit
from replaysvc.storage.format import LOST_FILE, Damage
from replaysvc.storage.records import Entry

_LABEL = struct.Struct("<Q?")  # the edit's number, and whether it is a snapshot


class Copies(NamedTuple):
    """What the two copies hold between them."""

    entries: Sequence[Entry] = ()  # a snapshot and its edits. None if both copies are damaged
    number: int = 0  # the highest that any record has


def read(directory: Directory) -> tuple[Copies, list[Edit], dict[str, Damage]]:
    """With the edits that the records are, and any damage by copy."""
    merged: dict[bytes, tuple[Edit, bytes]] = {}
    damage = {}
    for name in names.MANIFESTS:
        try:
            _read_copy(directory, name, merged)
        except Damage as error:
            damage[name] = error
        except OSError as error:
            if error.errno not in LOST_FILE:
                raise
            damage[name] = format.unreadable(name, error)
    labels = sorted(merged, key=_LABEL.unpack)
    number = _LABEL.unpack(labels[-1])[0] if labels else 0
    snapshots = [at for at, label in enumerate(labels) if _LABEL.unpack(label)[1]]
    labels = labels[snapshots[-1] :] if snapshots and len(damage) < len(names.MANIFESTS) else []
    return Copies([Entry(k, [merged[k][1]]) for k in labels], number), [merged[k][0] for k in labels], damage


def _read_copy(directory: Directory, name: str, merged: dict[bytes, tuple[Edit, bytes]]) -> None:
    file, count = directory.open_once(name), 0
    for record in records.salvage(file, records.read_header(file, format.MANIFEST, name)):
        if record is None:
            raise Damage(name, "has a damaged or missing record")
        label, payload = record
        try:
            if not (count or _LABEL.unpack(label)[1]):
                raise ValueError("it does not start with a snapshot")
            if label not in merged:
                _LABEL.unpack(label)
                merged[label] = Edit.unpack(payload), payload
        except MALFORMED as error:
            raise Damage(name, f"has a malformed record ({error})") from None
        count += 1
    if not count:
        raise Damage(name, "has no snapshot")


class Manifest:
    """One thread at a time changes it.

    It is `broken` when it is unknown what a crash would leave of it: after any failure, and until what a
    start found has been written again. Nothing that rests on it may be deleted or promised meanwhile.
    """

    def __init__(self, directory: Directory, found: Copies | None = None, *, durable: bool = False) -> None:
        self._directory = directory
        entries, self._number = found or Copies()
        self._unconfirmed = () if durable else entries
        self._outdated = not entries
        self.in_doubt = False  # a replacement has failed, and may have taken effect even so
        self.size = records.HEADER_BYTES + sum(entry.size for entry in entries)  # of each copy
        self.snapshot_size = records.HEADER_BYTES + sum(entry.size for entry in entries[:1])

    @property
    def broken(self) -> bool:
        return self._outdated or bool(self._unconfirmed)

    def invalidate(self) -> None:
        """Declare that it no longer matches the table, so that it is replaced before use."""
        self._outdated = True

    def confirm(self) -> None:
        """Make what the start found durable. A kill may have left it in the page cache alone."""
        if self._unconfirmed:
            self._write(self._unconfirmed)
            self._unconfirmed = ()

    def replace(self, snapshot: Edit) -> None:
        self._number += 1
        with self._invalid_on_failure():
            self._write([Entry(_LABEL.pack(self._number, True), [snapshot.pack()])])
        self._unconfirmed, self._outdated = (), False

    def _write(self, entries: Sequence[Entry]) -> None:
        pieces = records.whole_file(format.MANIFEST, entries)
        with self._directory.drafts(names.MANIFESTS, pieces):
            self.in_doubt = True
            for name in names.MANIFESTS:
                self._directory.rename(name + TEMPORARY, name)
        self._directory.sync()
        self.size, self.snapshot_size = sum(map(len, pieces)), records.HEADER_BYTES + entries[0].size
        self.in_doubt = False

    def append(self, edit: Edit) -> None:
        if self.broken:
            raise OSError(errno.EIO, "the manifest must be written anew")
        self._number += 1
        entry = Entry(_LABEL.pack(self._number, False), [edit.pack()])
        with self._invalid_on_failure():
            for name in names.MANIFESTS:
                file = self._directory.open(name, writable=True)
                size = records.append(file, self.size, [entry])
                file.sync()
                records.mark_committed(file, size)
        self.size = size

    @contextlib.contextmanager
    def _invalid_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.invalidate()
            raise

    def check(self) -> None:
        """Raise Damage, once, if a copy was deleted or cut while in use. The manifest is then broken."""
        for name in () if self.broken else names.MANIFESTS:
            try:
                self._directory.check_size(name, self.size)
            except Damage:
                self._directory.mark_for_quarantine([name], keep_original=True)
                self.invalidate()
                raise
