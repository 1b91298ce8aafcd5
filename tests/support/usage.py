"""What a process holds, as Linux reports it."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

MiB = 1 << 20


class Usage(NamedTuple):
    memory: int  # resident bytes that no file backs
    peak: int  # the most resident bytes so far
    files: int
    sockets: int
    threads: int


def usage(pid):
    if not os.path.exists("/proc/self/status"):
        pytest.skip("needs Linux's /proc")
    status = dict(re.findall(r"^(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE))
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            files.append(os.readlink(link))
    sockets = sum(name.startswith("socket:") for name in files)
    memory, peak = int(status["RssAnon"]) << 10, int(status["VmHWM"]) << 10
    return Usage(memory, peak, len(files), sockets, int(status["Threads"]))


def disk_bytes(directory):
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # evicted meanwhile
                total += os.path.getsize(os.path.join(folder, name))
    return total
