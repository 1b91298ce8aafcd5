"""Importance weights."""

import numpy as np

from replaysvc.schema import Array


def importance_weights(probability: Array, beta: float) -> Array:
    """`(N * probability) ** -beta` over its largest value, in which N cancels.

    A chance so small that it was rounded to 0 counts as the rarest of the others.
    """
    if not beta or not len(possible := probability[probability > 0]):
        return np.ones(len(probability), np.float32)
    rarest = possible.min()
    weights: Array = ((rarest / np.maximum(probability, rarest)) ** beta).astype(np.float32)
    return weights
