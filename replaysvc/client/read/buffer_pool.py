"""Memory for batches, taken back once nothing refers to it."""

import math
import weakref
from collections import defaultdict, deque
from functools import partial
from typing import Any

import numpy as np

from replaysvc.core.machine import keep_freed_memory
from replaysvc.core.schema import Array

_SMALLEST_BYTES = 256 << 10
_KEPT = 4  # free buffers of each size


class BufferPool:
    """The allocator gives large blocks back to the kernel, and faulting one in costs a third of its decode.

    Every view of an array, and every tensor that aliases one, keeps it alive. So its memory
    comes back here at just the moment when it would otherwise have been freed.
    """

    def __init__(self) -> None:
        keep_freed_memory()  # for the buffers of replies
        self._free: defaultdict[int, deque[Array]] = defaultdict(partial(deque, maxlen=_KEPT))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        free = self._free[size]
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that views lead back to `lent` and not past it to `memory`.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory).atexit = False
        return lent.view(dtype).reshape(shape)


def _give_back(owner: weakref.ref[BufferPool], memory: Array) -> None:
    if (buffers := owner()) is not None:
        buffers._free[len(memory)].append(memory)
