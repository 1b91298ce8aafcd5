"""What the tables of one store share: the disk, open files and the cache."""

from replaysvc.core import machine
from replaysvc.core.errors import StorageFull
from replaysvc.core.units import format_size
from replaysvc.engine.row_caches import RowCaches
from replaysvc.engine.table.head import Head
from replaysvc.storage.directory import OpenFiles
from replaysvc.storage.filesystem import FileSystem
from replaysvc.storage.lock import DirectoryLock

_MIN_HEAD_BYTES, _DEFAULT_HEAD_BYTES = 4 << 20, 128 << 20
_MAX_RESERVE = 256 << 20


class Resources:
    """Half of the cache is for the tables' heads, and the rest for decoded rows. None is the default size.

    Long windows need no cache of ours: their blocks are sent as stored, from the kernel's page cache.
    """

    def __init__(self, path: str, fs: FileSystem, cache_size: int | None, reserve: int | None) -> None:
        self.path = path
        self.fs = fs
        if cache_size is None:
            # Larger heads would make a restart slower. Rows take memory only once they are drawn.
            self.cache_size = machine.usable_memory() // 4
            self._heads_limit = min(self.cache_size // 2, _DEFAULT_HEAD_BYTES)
        else:
            self.cache_size, self._heads_limit = cache_size, cache_size // 2
        self.row_caches = RowCaches(self.cache_size - self._heads_limit)
        self.open_files = OpenFiles(fs)
        self.heads: tuple[Head, ...] = ()  # of every table
        self.appenders: set[int] = set()  # the calls that are bringing steps
        self.watched = False  # whether a web page may ask how old the sampled steps are
        self.lock: DirectoryLock | None = None
        self._reserve = reserve
        self.reserve = _MAX_RESERVE  # as of the latest look at the disk

    def check_directory(self) -> None:
        """Raise OSError if the data directory is no longer the one that the store locked."""
        if self.lock is not None:
            self.lock.check()

    def head_share(self) -> int:
        """The memory that the head of each table being written may take."""
        busy = sum(1 for head in self.heads if head.bytes)
        return max(_MIN_HEAD_BYTES, self._heads_limit // max(1, busy))

    def check_room(self, size: int) -> None:
        """Refuse new data early enough that what was accepted can still be sealed and logged."""
        try:
            free, total = self.fs.space(self.path)
        except FileNotFoundError:
            self.check_directory()
            raise
        if not total:  # some network and FUSE file systems report no size
            return
        self.reserve = min(_MAX_RESERVE, total // 10) if self._reserve is None else self._reserve
        reserve = self.reserve + sum(head.bytes for head in self.heads)
        if free - size < reserve:
            raise StorageFull(
                f"The disk is full: {format_size(free)} is free, and {format_size(reserve)} is kept in "
                "reserve. Free some space, or lower a table's capacity or max_bytes; writing then resumes."
            )
