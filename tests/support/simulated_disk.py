"""A file system in memory that knows what is not yet synced, and can crash or fail at any call.

It promises no more than POSIX does. Until a file is synced, any sector of any write to it may
be lost. Until a directory is synced, any change to its entries may be. A failed fsync forgets
the writes that it was meant for, as Linux does: they can still be read, and are never stored.
"""

import errno
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from replaysvc.storage.filesystem import File, FileSystem

SECTOR = 512


@dataclass(eq=False)
class Inode:
    visible: bytes = b""
    stored: bytes = b""
    unsynced: tuple = ()  # (offset, bytes) for a write, (size, None) for a truncation

    def change(self, offset, data):
        self.visible = _changed(self.visible, offset, data)
        self.unsynced += ((offset, data),)

    def after(self, survives):
        """What is stored if each unsynced sector `survives()` or not."""
        content = bytearray(self.stored)
        for offset, data in self.unsynced:
            if data is None:
                if survives():
                    del content[offset:]
                continue
            for sector in range(offset - offset % SECTOR, offset + len(data), SECTOR):
                low = max(sector, offset)
                if survives():
                    piece = data[low - offset : sector + SECTOR - offset]
                    content.extend(bytes(max(0, low - len(content))))
                    content[low : low + len(piece)] = piece
        return bytes(content)


def _changed(content, offset, data):
    head = content[:offset].ljust(offset, b"\0")
    return head if data is None else head + data + content[offset + len(data) :]


@dataclass(eq=False)
class Folder:
    visible: dict = field(default_factory=dict)
    stored: dict = field(default_factory=dict)
    unsynced: tuple = ()  # each is {name: node or None}, and is atomic

    def change(self, entries):
        self.visible = _relinked(self.visible, entries)
        self.unsynced += (entries,)

    def after(self, survives):
        entries = self.stored
        for change in self.unsynced:
            if survives():
                entries = _relinked(entries, change)
        return entries


def _relinked(entries, change):
    return {name: node for name, node in (entries | change).items() if node is not None}


def _after_power_cut(node, survives):
    if isinstance(node, Inode):
        content = node.after(survives)
        return Inode(content, content)
    entries = {name: _after_power_cut(child, survives) for name, child in node.after(survives).items()}
    return Folder(entries, entries)


def _copied(node, copies):
    if node is None or node in copies:
        return copies.get(node)
    if isinstance(node, Inode):
        copies[node] = Inode(node.visible, node.stored, node.unsynced)
    else:
        visible, stored, *unsynced = (
            {name: _copied(child, copies) for name, child in entries.items()}
            for entries in (node.visible, node.stored, *node.unsynced)
        )
        copies[node] = Folder(visible, stored, tuple(unsynced))
    return copies[node]


def _error(number):
    return OSError(number, os.strerror(number))


class SimulatedFile(File):
    is_cheap_to_keep = True

    def __init__(self, disk, path, inode):
        self._disk, self._path, self._inode = disk, path, inode

    def __del__(self):
        pass

    def size(self):
        return len(self._inode.visible)

    def read_many(self, offsets, sizes):
        return list(map(self.read, offsets, sizes))

    def read(self, offset, size):
        return self._inode.visible[offset : offset + size]

    def will_read(self, offset, size):
        pass

    def write(self, offset, pieces):
        # Two calls, since a kill or a full disk can stop a write halfway.
        data = b"".join(pieces)
        middle = len(data) * 2 // 3 if len(data) > SECTOR else 0
        for low, high in ((0, middle), (middle, len(data))):
            if low < high:
                with self._disk.call("write", self._path):
                    self._inode.change(offset + low, data[low:high])

    def truncate(self, size):
        with self._disk.call("truncate", self._path):
            self._inode.change(size, None)

    def sync(self):
        inode = self._inode
        with self._disk.lock:
            try:
                with self._disk.call("sync", self._path):
                    inode.stored = inode.after(lambda: True)
            finally:
                inode.unsynced = ()


class SimulatedDisk(FileSystem):
    """Stands in for the directory `path`, which must exist, since a store locks the real one.

    `before_call(kind, path)` runs ahead of each call that opens or changes something, and may raise.
    """

    def __init__(self, path, root=None):
        self.path = str(path)
        self.lock = threading.RLock()
        self.before_call = lambda kind, path: None
        self.total_bytes = 1 << 40
        self._root = root or Folder()

    @classmethod
    def holding(cls, path, files):
        """A disk on which `files`, as from `files()`, are stored."""
        disk = cls(path)
        for name, content in files.items():
            disk.make_directory(os.path.dirname(f"{path}/{name}"))
            disk._link(f"{path}/{name}", Inode(content, content))
        return disk.power_cut(lambda: True)

    def killed(self):
        """The disk that the next process finds. What was not synced still is not."""
        with self.lock:
            return SimulatedDisk(self.path, _copied(self._root, {}))

    def power_cut(self, survives=lambda: False):
        with self.lock:
            return SimulatedDisk(self.path, _after_power_cut(self._root, survives))

    def files(self):
        """The contents of every file, by its path under the directory."""
        found, folders = {}, [("", self._root)]
        while folders:
            prefix, folder = folders.pop()
            for name, node in folder.visible.items():
                if isinstance(node, Inode):
                    found[prefix + name] = node.visible
                else:
                    folders.append((f"{prefix}{name}/", node))
        return found

    def used_bytes(self):
        return sum(map(len, self.files().values()))

    @contextmanager
    def call(self, kind, path):
        with self.lock:
            self.before_call(kind, path)
            yield

    def _find(self, path):
        node = self._root
        for name in path[len(self.path) :].split("/")[1:]:
            if (node := node.visible.get(name)) is None:
                raise _error(errno.ENOENT)
        return node

    def _link(self, path, node):
        parent, name = path.rsplit("/", 1)
        self._find(parent).change({name: node})
        return node

    def _exists(self, path):
        try:
            return self._find(path)
        except FileNotFoundError:
            return None

    def open(self, path, *, writable=False):
        with self.call("open", path):
            return SimulatedFile(self, path, self._find(path))

    def create(self, path):
        with self.call("create", path):
            if inode := self._exists(path):
                inode.change(0, None)
            return SimulatedFile(self, path, inode or self._link(path, Inode()))

    def rename(self, source, target):
        with self.call("rename", source):
            node = self._find(source)
            (parent, old), (new_parent, new) = source.rsplit("/", 1), target.rsplit("/", 1)
            if parent == new_parent:
                self._find(parent).change({old: None, new: node})
            else:
                self._link(target, node)
                self._link(source, None)

    def link(self, source, target):
        with self.call("link", target):
            self._link(target, self._find(source))

    def remove(self, path):
        with self.call("remove", path):
            self._find(path)
            self._link(path, None)

    def list(self, directory):
        return sorted(self._find(directory).visible)

    def size(self, path):
        return len(self._find(path).visible)

    def is_directory(self, path):
        return isinstance(self._exists(path), Folder)

    def make_directory(self, path):
        with self.call("mkdir", path):
            if not self._exists(path):
                self._link(path, Folder())

    def remove_directory(self, path):
        if self._find(path).visible:
            raise _error(errno.ENOTEMPTY)
        self.remove(path)

    def sync_directory(self, path):
        if path.startswith(self.path):
            with self.call("sync_directory", path):
                folder = self._find(path)
                folder.stored, folder.unsynced = folder.visible, ()

    def space(self, path):
        return max(0, self.total_bytes - self.used_bytes()), self.total_bytes
