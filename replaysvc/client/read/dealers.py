"""Repeated draws from a store in this process, which deals them from pools."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from replaysvc.client.transport.base import Dealer, Transport
from replaysvc.client.write.group import WriterGroup
from replaysvc.core.interrupts import shielded

T = TypeVar("T")
Builder = Callable[[list[Any]], T]  # makes a batch of what a dealer gives
_KINDS_KEPT = 8


class Dealers(Generic[T]):
    """One for each kind of batch. The first of a kind is a plain draw, which checks, waits and raises."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._dealers: dict[Hashable, tuple[Dealer, Builder[T]]] = {}  # replaced whole

    def start(self, kind: Hashable, request: Any, builder: Callable[[Dealer], Builder[T] | None]) -> None:
        """After a plain draw of this request: deal the next ones, if the table allows it."""
        if (dealer := self._transport.dealer(request)) and (build := builder(dealer)):
            self._dealers = dict([*self._dealers.items()][1 - _KINDS_KEPT :]) | {kind: (dealer, build)}

    def draw(self, kind: Hashable, writers: WriterGroup, timeout: float) -> T | None:
        """A batch that sees the steps of `writers`, or None if this kind has no dealer."""
        if (found := self._dealers.get(kind)) is None:
            return None
        self._transport.check_open()
        dealer, build = found
        hand = dealer.take()
        batch = hand and dealer.play(hand, *writers.undelivered(), writers.undelivered_streams)
        batch = batch or shielded(partial(self._settle, kind, dealer, hand, writers, timeout))
        return build(batch) if batch else None

    def _settle(
        self, kind: Hashable, dealer: Dealer, hand: Any, writers: WriterGroup, timeout: float
    ) -> list[Any] | None:
        writers.wait_until_visible(timeout)
        if (batch := dealer.settle(hand)) is None:
            self._dealers = {other: own for other, own in self._dealers.items() if other != kind}
        return batch
