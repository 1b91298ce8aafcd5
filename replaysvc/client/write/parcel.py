"""Encoded blocks on their way to a table, and the payload of an Append request that carries them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replaysvc.codec import Bytes
from replaysvc.core.schema import Array, Schema

if TYPE_CHECKING:
    from replaysvc.client.write.outbox import Outbox


class Blocks(NamedTuple):
    """Blocks of one outbox's streams. A stream's blocks are in order, and the bytes are as they are sent."""

    schema: Schema
    positions: bytes  # int64, where each block starts
    sizes: list[bytes]  # for each column: uint32, the size of each block's part
    data: Sequence[Bytes]  # for each column: those parts, end to end
    # A plain writer's single block needs none of these.
    members: Array | None = None  # each block's stream, as an index among the outbox's
    counts: Array | None = None  # each block's steps
    ranks: Array | None = None  # each step's place in the order of arrival, or None for that of the blocks


class Parcel(NamedTuple):
    """The steps [start, stop) of an outbox, counted over all its streams. One request carries all of them."""

    outbox: "Outbox"
    start: int
    stop: int
    size: int  # its bytes in memory
    total: int  # those of all the outbox's parcels, up to and including this one
    blocks: Blocks


def payload_of(parcels: Sequence[Parcel]) -> list[Bytes]:
    """The parcels must have equally many columns. Their steps arrive parcel after parcel."""
    if not parcels:
        return []
    blocks = [parcel.blocks for parcel in parcels]
    columns = range(len(blocks[0].data))
    data = [some.data[column] for column in columns for some in blocks]
    return [
        b"".join([parcel.outbox.ids_of(parcel.blocks) for parcel in parcels]),
        b"".join([some.positions for some in blocks]),
        _ranks(parcels) if any(some.ranks is not None for some in blocks) else b"",
        b"".join([some.sizes[column] for column in columns for some in blocks]),
        data[0] if len(data) == 1 else b"".join(data),
    ]


def _ranks(parcels: Sequence[Parcel]) -> bytes:
    ranks, at = np.arange(sum(parcel.stop - parcel.start for parcel in parcels), dtype="<u4"), 0
    for parcel in parcels:
        steps = parcel.stop - parcel.start
        if parcel.blocks.ranks is not None:
            ranks[at : at + steps] = parcel.blocks.ranks + at
        at += steps
    return ranks.tobytes()
