"""Makes glibc give freed memory back.

It keeps an arena for each few threads, and only the first can be trimmed in full. With a thread
for every call, a server's resident memory would creep up for hours while what it uses stays level.
"""

import ctypes
import functools
import time

from replaysvc.core.threads import start_thread

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8  # from malloc.h
_KEPT_BYTES = 64 << 20
_ARENAS = 1  # most allocations are made under the GIL, so more would hardly lessen contention
_LOOK_SECONDS, _TRIM_SECONDS = 0.25, 5


@functools.cache
def keep_heap_small() -> None:
    """For the rest of the process's life. It does nothing with another C library."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(_M_ARENA_MAX, _ARENAS)
    # Between trims the memory of requests, replies and sealed blocks is kept, or the next ones would
    # fault their pages in anew.
    libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 2)
    libc.mallopt(_M_TOP_PAD, _KEPT_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 4 * _KEPT_BYTES)

    def trim() -> None:
        """As soon as a burst of work is over, and now and then while one lasts."""
        used, waited, owed = 0.0, 0.0, False
        while True:
            time.sleep(_LOOK_SECONDS)
            before, used, waited = used, time.process_time(), waited + _LOOK_SECONDS
            busy = used - before > _LOOK_SECONDS / 10
            if (owed and not busy) or waited >= _TRIM_SECONDS:
                libc.malloc_trim(ctypes.c_size_t(0))
                used, waited = time.process_time(), 0.0
            owed = busy

    start_thread("trim", trim)
