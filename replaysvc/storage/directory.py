"""One table's directory: file names, atomic writes and a bounded set of open files."""

import contextlib
import errno
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from replaysvc.codec import Bytes
from replaysvc.storage.filesystem import NO_LINKS, File, FileSystem
from replaysvc.storage.format import Damage

DAMAGED = "damaged"
TEMPORARY = ".tmp"


class OpenFiles:
    """The files that a store keeps open. The least recently used go first."""

    def __init__(self, fs: FileSystem, limit: int = 1024) -> None:
        self.fs = fs
        self._limit = limit
        self._files: OrderedDict[tuple[str, str, bool], File] = OrderedDict()
        self._lock = threading.Lock()
        _open_files_of_all_stores.add(self)

    def get(self, directory: str, name: str, writable: bool) -> File:
        key = directory, name, writable
        with self._lock:
            if (file := self._files.get(key)) is not None:
                self._files.move_to_end(key)
                return file
        file = self._open(f"{directory}/{name}", writable)
        keep = file.is_cheap_to_keep
        with self._lock:
            if keep:
                self._files[key] = file
            # Closing the oldest also frees a descriptor that the next file can be kept on.
            if self._files and (not keep or len(self._files) > self._limit):
                self._files.popitem(last=False)
        return file

    def _open(self, path: str, writable: bool) -> File:
        try:
            return self.fs.open(path, writable=writable)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        for kept in _open_files_of_all_stores.copy():
            with kept._lock:
                kept._files.clear()
        return self.fs.open(path, writable=writable)

    def forget(self, directory: str, name: str | None = None) -> None:
        """Let go of one file, or of all in `directory`."""
        with self._lock:
            one = [(directory, name, False), (directory, name, True)] if name else None
            for key in one or [key for key in self._files if key[0] == directory]:
                self._files.pop(key, None)


_open_files_of_all_stores: weakref.WeakSet[OpenFiles] = weakref.WeakSet()


class Directory:
    def __init__(self, path: str, open_files: OpenFiles, *, read_only: bool = False) -> None:
        self.path = path
        self.fs = open_files.fs
        self._open_files = open_files
        self._read_only = read_only
        self._to_quarantine: dict[str, bool] = {}  # by name: whether to copy the file, and not move it
        self._quarantine_lock = threading.Lock()  # no lock of the table is taken under it

    def names(self) -> list[str]:
        return self.fs.list(self.path)

    def open(self, name: str, *, writable: bool = False) -> File:
        return self._open_files.get(self.path, name, writable and not self._read_only)

    def open_once(self, name: str) -> File:
        """For reading a file that is not worth keeping open."""
        return self.fs.open(f"{self.path}/{name}")

    def size(self, name: str) -> int:
        return self.fs.size(f"{self.path}/{name}")

    def check_size(self, name: str, at_least: int) -> None:
        """Writes and syncs succeed on an open file that was deleted or cut, so look it up by name."""
        try:
            if self.size(name) < at_least:
                raise Damage(name, "is cut short")
        except FileNotFoundError:
            raise Damage(name, "is missing") from None

    def create(self, name: str) -> File:
        self._open_files.forget(self.path, name)
        return self.fs.create(f"{self.path}/{name}")

    def write_whole(self, name: str, pieces: Sequence[Bytes]) -> None:
        """Replace a file all at once. It is durable after the next `sync`."""
        with self.drafts([name], pieces):
            self.rename(name + TEMPORARY, name)

    @contextlib.contextmanager
    def drafts(self, names: Sequence[str], pieces: Sequence[Bytes]) -> Iterator[None]:
        """Write and sync the same bytes under each temporary name, for the block to rename."""
        try:
            for name in names:
                file = self.create(name + TEMPORARY)
                file.write(0, pieces)
                file.sync()
            yield
        except OSError:
            for name in names:
                with contextlib.suppress(OSError):
                    self.remove(name + TEMPORARY)
            raise

    def rename(self, source: str, target: str) -> None:
        self.fs.rename(f"{self.path}/{source}", f"{self.path}/{target}")
        self._open_files.forget(self.path, source)
        self._open_files.forget(self.path, target)

    def link(self, name: str, other: "Directory") -> None:
        """Give another folder the same file, under the same name."""
        self.fs.link(f"{self.path}/{name}", f"{other.path}/{name}")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.remove(f"{self.path}/{name}")
        self._open_files.forget(self.path, name)

    def sync(self) -> None:
        self.fs.sync_directory(self.path)

    def mark_for_quarantine(self, names: Iterable[str], *, keep_original: bool = False) -> None:
        """Note files that belong in the folder of damaged files. It touches no disk."""
        self._to_quarantine.update(dict.fromkeys(names, keep_original))

    def apply_quarantine(self) -> None:
        """Move or copy the marked files. What fails waits for the next call."""
        with self._quarantine_lock:
            for name, keep_original in list(self._to_quarantine.items()):
                self._quarantine(name, keep_original)
                del self._to_quarantine[name]

    def _quarantine(self, name: str, keep_original: bool) -> None:
        folder = f"{self.path}/{DAMAGED}"
        if not self.fs.is_directory(self.path):  # a table whose folder was deleted carries on in a new one
            self.fs.make_directory(self.path)
        self.fs.make_directory(folder)
        self.sync()
        taken = set(self.fs.list(folder))
        target, copies = name, 0
        while target in taken:
            copies += 1
            target = f"{name}.{copies}"
        with contextlib.suppress(FileNotFoundError):
            if keep_original:
                self._keep(name, f"{DAMAGED}/{target}")
            else:
                self.rename(name, f"{DAMAGED}/{target}")
        self.fs.sync_directory(folder)
        self.sync()

    def _keep(self, name: str, target: str) -> None:
        """A link needs no room, and no byte of the damaged file to be readable."""
        try:
            self.fs.link(f"{self.path}/{name}", f"{self.path}/{target}")
        except OSError as error:
            if error.errno not in NO_LINKS:
                raise
            file = self.open_once(name)
            self.write_whole(target, [file.read(0, file.size())])

    def close(self) -> None:
        self._open_files.forget(self.path)


def remove_tree(fs: FileSystem, path: str) -> None:
    for name in fs.list(path):
        if fs.is_directory(f"{path}/{name}"):
            remove_tree(fs, f"{path}/{name}")
        else:
            fs.remove(f"{path}/{name}")
    fs.remove_directory(path)
