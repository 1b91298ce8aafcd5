"""Where a table's chunks lie on disk, so that a test can damage one."""

from pathlib import Path
from typing import NamedTuple

from replaysvc.storage import manifest
from replaysvc.storage.directory import Directory, OpenFiles
from replaysvc.storage.edit import Edit
from replaysvc.storage.filesystem import FileSystem


class Place(NamedTuple):
    file: Path
    offset: int
    size: int


def chunk_places(data):
    """By (stream, start), as the manifest of the directory's only table has them."""
    (folder,) = Path(data).glob("table-*")
    stored = Edit.sum(manifest.read(Directory(str(folder), OpenFiles(FileSystem())))[1])
    return {
        (int(row["stream"]), int(row["start"])): Place(
            folder / stored.segments[row["segment"]].name, int(row["offset"]), int(row["size"])
        )
        for row in stored.chunks
    }


def flip_in_chunk(data, stream, start, share=0.5):
    """In place, so that it also reaches a store that has the file open. Return the file."""
    file, offset, size = chunk_places(data)[stream, start]
    with file.open("r+b") as opened:
        opened.seek(at := offset + int(size * share))
        byte = opened.read(1)[0]
        opened.seek(at)
        opened.write(bytes([byte ^ 4]))
    return file


def size_of(files):
    return sum(file.stat().st_size for file in files)
