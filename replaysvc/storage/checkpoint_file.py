"""A checkpoint's file: the files that it holds, and then a snapshot like the manifest's."""

import json

from replaysvc.storage import format, names, records
from replaysvc.storage.arrays import MALFORMED
from replaysvc.storage.directory import Directory
from replaysvc.storage.edit import Edit
from replaysvc.storage.format import LOST_FILE, Damage
from replaysvc.storage.records import Entry


def write(directory: Directory, name: str, snapshot: Edit, sizes: dict[str, int]) -> int:
    """Durable once it returns. It returns the file's size."""
    entries = [Entry(b"F", [json.dumps(sizes).encode()]), Entry(b"E", [snapshot.pack()])]
    size = records.write_file(directory, name, format.CHECKPOINT, entries)
    directory.sync()
    return size


def held_files(directory: Directory, name: str) -> dict[str, int]:
    """The size of each, its own among them. It reads only the first record. Raises Damage."""
    try:
        sizes = json.loads(_payload(directory, name, 0))
        own = {name: directory.size(name)}
        return {names.checked(held): int(size) for held, size in sizes.items()} | own
    except MALFORMED as error:
        raise Damage(name, f"has a malformed record ({error})") from None


def read(directory: Directory, name: str) -> Edit:
    """Raises Damage."""
    try:
        return Edit.unpack(_payload(directory, name, 1))
    except MALFORMED as error:
        raise Damage(name, f"has a malformed record ({error})") from None


def _payload(directory: Directory, name: str, number: int) -> bytes:
    try:
        file = directory.open_once(name)
        for at, record in enumerate(
            records.salvage(file, records.read_header(file, format.CHECKPOINT, name))
        ):
            if record is None:
                break
            if at == number:
                return record[1]
    except OSError as error:
        if error.errno not in LOST_FILE:
            raise
        raise format.unreadable(name, error) from None
    raise Damage(name, "has a damaged or missing record")
