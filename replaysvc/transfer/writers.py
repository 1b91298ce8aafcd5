"""The writers of an import, which takes turns among its streams to keep their steps in order of age."""

import contextlib
from types import TracebackType

from typing_extensions import Self

from replaysvc.client.link import Link
from replaysvc.client.write.route import Route
from replaysvc.client.write.senders import Senders
from replaysvc.client.write.writer import Writer

_OPEN_AT_ONCE = 64  # each holds a buffer, and on a server of release 0.1 a call


class Writers:
    def __init__(self) -> None:
        self._open: dict[bytes, Writer] = {}  # by stream key, with the most recently used last
        # Its own, so that steps which a rate limit holds back are not in its way.
        self._senders: dict[Link, Senders] = {}

    def switch_to(self, shard: Link, token: bytes, worker: int | str) -> Writer:
        if self._open and (latest := next(reversed(self._open))) != token:
            self._open[latest]._wait_until_visible()
        if token not in self._open and len(self._open) == _OPEN_AT_ONCE:
            self.close(next(iter(self._open)))
        if shard not in self._senders:
            self._senders[shard] = Senders(Route(shard.transport, shard.name), imports=True)
        writer = self._open.pop(token, None) or Writer(self._senders[shard], worker, None, key=token)
        self._open[token] = writer
        return writer

    def close(self, token: bytes) -> None:
        if writer := self._open.get(token):
            writer.close()
            del self._open[token]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with contextlib.ExitStack() as closing:
            for writer in self._open.values():
                closing.callback(writer.__exit__, kind, error, traceback)
