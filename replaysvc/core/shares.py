"""How capacity and chance are shared out. A table, and a client that joins several shards, both use this."""

from collections.abc import Sequence

import numpy as np

from replaysvc.core.errors import InvalidRequest
from replaysvc.core.policies import Reservoir
from replaysvc.core.schema import Array


def importance_weights(probability: Array, beta: float) -> Array:
    """`(N * probability) ** -beta` over its largest value, in which N cancels.

    A chance so small that it was rounded to 0 counts as the rarest of the others.
    """
    if not beta or not len(possible := probability[probability > 0]):
        return np.ones(len(probability), np.float32)
    rarest = possible.min()
    weights: Array = ((rarest / np.maximum(probability, rarest)) ** beta).astype(np.float32)
    return weights


def share_of(whole: int, shards: int) -> int:
    return -(-whole // shards)


def side_shares(counts: Sequence[int], reservoir: Reservoir | None) -> tuple[float, float]:
    """The shares of the FIFO and the reservoir, by their windows. An empty side gets none."""
    long_term = 0.0 if reservoir is None or not counts[1] else reservoir.fraction if counts[0] else 1.0
    return 1 - long_term, long_term


def count_possible(possible: Array, shares: Array) -> Array:
    """The windows that have a chance, from those of each source along the last axis.

    The components of one side share their priorities, so the windows of one include those of the others.
    """
    counts: Array = (possible * (shares > 0)).reshape(*shares.shape[:-1], 2, -1).max(axis=-1).sum(axis=-1)
    return counts


def too_few_distinct(rows: int, table: str, count: int, possible: int) -> InvalidRequest:
    has = f"{possible}" if count < rows else f"{count}, but only {possible} whose chance is above 0"
    return InvalidRequest(
        f"{rows} transitions cannot be drawn without replacement from the {table}, which has {has}. "
        "Ask for fewer, or pass replace=True."
    )
