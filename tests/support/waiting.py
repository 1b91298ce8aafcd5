"""Waits with generous bounds, in place of sleeps that a busy machine would outlast."""

import threading
import time
from concurrent.futures import Future


def wait_until(condition, timeout=60):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return result


def in_background(function, *args, **kwargs):
    """A future of a call on a daemon thread, so that a call that hangs fails only its own test."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
