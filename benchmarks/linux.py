"""What Linux reports about our own processes and files."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    """User plus system time, over all threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _entry(pid: int, file: str, key: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def peak_rss(pid: int) -> int:
    return _entry(pid, "status", "VmHWM") * 1024


def rss(pid: int) -> int:
    """Resident memory, with the pages of mapped files."""
    return _entry(pid, "status", "VmRSS") * 1024


@contextmanager
def most_threads(*pids: int) -> Iterator[list[int]]:
    """The most threads that each process is seen to have during the block."""
    most, done = [0] * len(pids), threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            most[:] = (
                max(seen, _entry(pid, "status", "Threads")) for seen, pid in zip(most, pids, strict=True)
            )

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield most
    finally:
        done.set()
        watcher.join()


def heap(pid: int) -> int:
    return _entry(pid, "status", "RssAnon") * 1024


def device_reads(pid: int) -> int:
    """Bytes fetched from the device, read-ahead included."""
    return _entry(pid, "io", "read_bytes")


def device_writes(pid: int) -> int:
    """Bytes sent to the device, in whole pages."""
    return _entry(pid, "io", "write_bytes")


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def disk_bytes(folder: Path) -> int:
    """The size of every file, less the holes in sparse ones. A file with several names counts once."""
    sizes = {}
    for path in _files(folder):
        with suppress(FileNotFoundError):  # A server may be running.
            stat = path.stat()
            sizes[stat.st_ino] = min(stat.st_size, stat.st_blocks * 512)
    return sum(sizes.values())


def file_count(folder: Path) -> int:
    return len(_files(folder))


def evict(folder: Path) -> None:
    """Drops these files, and no others, from the page cache."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fdatasync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
