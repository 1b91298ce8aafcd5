"""Imports gRPC, and works around what it does to a process that forks or exits."""

import atexit
import ctypes
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from replaysvc.core.errors import InvalidRequest
from replaysvc.core.process import Owner, PerProcess

__all__ = [
    "SURVIVES_FORKS",
    "grpc",
    "never_free",
    "poller_that_survives_forks",
    "prepare_for_forks",
    "track",
]

_POLLER = "GRPC_POLL_STRATEGY"
_environment_lock = PerProcess(threading.Lock)


@contextmanager
def poller_that_survives_forks() -> Iterator[None]:
    """gRPC reads this variable once: at its import or for its first channel, depending on its version.

    Its default poller keeps pointers into the stacks of waiting threads, on which a forked child
    crashes now and then. The variable goes again, so that a server started from here keeps epoll.
    """
    with _environment_lock.get(), ExitStack() as undo:
        if _POLLER not in os.environ and hasattr(os, "fork"):
            os.environ[_POLLER] = "poll"
            undo.callback(os.environ.pop, _POLLER, None)
        yield


with poller_that_survives_forks():
    import grpc

# With earlier versions, a child that uses gRPC after its parent did may hang, or crash itself or the parent.
SURVIVES_FORKS = tuple(map(int, re.findall(r"\d+", grpc.__version__)[:2])) >= (1, 86)
_first_to_connect: list[Owner] = []  # this process, or one that it was forked from
_channels_and_calls: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_exiting = threading.Event()


def never_free(value: object) -> None:
    """A global would not do, since the interpreter frees those as it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def track(channel_or_call: object) -> None:
    _channels_and_calls[channel_or_call] = None
    if _exiting.is_set():
        never_free(channel_or_call)


def _keep_until_the_end() -> None:
    """Freeing one takes locks, which gRPC's threads may hold when the exiting interpreter stops them."""
    _exiting.set()
    never_free([reference() for reference in _channels_and_calls.keyrefs()])


def prepare_for_forks() -> None:
    """Call before making a channel."""
    if not _first_to_connect:
        _first_to_connect.append(Owner())
        atexit.register(_keep_until_the_end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_leave_parents_connections_alone)
    if not SURVIVES_FORKS and not _first_to_connect[0].is_this_process:
        raise InvalidRequest(
            f"This process was forked after its parent connected, which grpcio {grpc.__version__} does not "
            "survive. Start processes with multiprocessing's spawn or forkserver method, connect only "
            "after the fork, or upgrade to grpcio 1.86 or later."
        )


def _leave_parents_connections_alone() -> None:
    if inherited := list(_channels_and_calls):
        # Freeing one would act on the parent's sockets, or wait for a thread that only the parent has.
        never_free(inherited)
        if sys.platform == "linux":
            _leave_parents_stacks_alone()


def _leave_parents_stacks_alone() -> None:
    """In a child, gRPC soon fails the parent's calls, and then touches the stacks of the threads that
    waited on them. glibc hands those to new threads, unless these ask for larger ones."""
    import resource  # which Windows lacks

    default, _ = resource.getrlimit(resource.RLIMIT_STACK)
    size = threading.stack_size() or (default if default > 0 else 8 << 20)
    with suppress(ValueError, RuntimeError):
        threading.stack_size(size + (64 << 10))
