"""Writers that are waited for, flushed and closed together."""

import contextlib
from collections.abc import Sequence

from replaysvc.client.write.base_writer import BaseWriter
from replaysvc.client.write.feed import Feed
from replaysvc.core.errors import ReplayError
from replaysvc.core.interrupts import shield
from replaysvc.core.retry import Deadline


class WriterGroup:
    """Lets a sample see the steps of any number of writers, at no cost for those that are idle."""

    def __init__(self) -> None:
        # A feed enters itself before each step, under its lock. It is taken out under the same lock.
        self._unseen: dict[Feed, None] = {}

    def add(self, writer: BaseWriter) -> None:
        """Call it before the writer's first step."""
        writer._feed.unseen = self._unseen

    def wait_until_visible(self, timeout: float, *, quietly: bool = False) -> None:
        """Return once every step so far can be sampled, or is held back. It costs no fsync."""
        if self._unseen:
            self._deliver(Deadline(timeout), quietly)

    @shield
    def _deliver(self, deadline: Deadline, quietly: bool) -> None:
        feeds = [feed for feed in self._unseen.copy() if feed.owner.is_this_process]
        for feed, targets in [(feed, feed.send_now()) for feed in feeds]:
            with contextlib.suppress(*([ReplayError] if quietly else [])):
                feed.wait_until_accepted(targets, deadline.left)
            with feed.lock:
                if feed.stopped or not feed.unaccepted:
                    self._unseen.pop(feed, None)


@shield
def flush_all(writers: Sequence[BaseWriter], timeout: float) -> None:
    """All start before any is awaited, so that they share their requests and syncs."""
    deadline, feeds = Deadline(timeout), [writer._feed for writer in writers]
    for feed in feeds:
        feed.check_process()
    for feed, targets in [(feed, feed.begin_flush()) for feed in feeds]:
        feed.wait_until_flushed(targets, deadline.left)


@shield
def abandon_all(writers: Sequence[BaseWriter]) -> list[Feed]:
    """They take no more steps, and all start to end their streams. Return what there is to wait for."""
    for writer in writers:
        writer._feed.abandon()
    return [writer._feed for writer in writers]


@shield
def close_all(writers: Sequence[BaseWriter], timeout: float) -> None:
    deadline = Deadline(timeout)
    for feed in abandon_all(writers):
        feed.finish(deadline.left)
