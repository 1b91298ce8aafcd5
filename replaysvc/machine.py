"""How much of the machine this process may use, container limits included."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _words(*names: str) -> list[str]:
    try:
        return [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _words("cpu.max") or _words("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2 and all(word.isdigit() for word in quota):
        cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cpus)


def memory_limit() -> int | None:
    limit = _words("memory.max") or _words("memory/memory.limit_in_bytes")
    return int(limit[0]) if limit and limit[0].isdigit() else None
