"""A stream's series of chunks, against a plain list."""

import random

import pytest

from replaysvc.storage.chunk import Chunk, OpenBlocks
from replaysvc.storage.chunk_series import ChunkSeries
from replaysvc.storage.directory import ChunkName


@pytest.mark.parametrize("seed", range(5))
def test_every_earlier_series_still_shows_its_own_chunks(seed):
    rng, end = random.Random(seed), 0
    series, model, kept = ChunkSeries(), [], []
    for _ in range(600):
        roll = rng.random()
        if roll < 0.7 or not model:
            start = end + rng.choice((0, 0, 0, 3))
            end = start + rng.randint(1, 5)
            chunk = Chunk(ChunkName(0, 0, start, 0), end, OpenBlocks(()))
            series, model = series.extended([chunk]), [*model, chunk]
        else:
            gone = model[: rng.randint(1, 2)] if roll < 0.95 else rng.sample(model, min(3, len(model)))
            series = series.without(sorted(gone, key=lambda chunk: chunk.start))
            model = [chunk for chunk in model if chunk not in gone]
        kept.append((series, model))

    for series, model in kept:
        assert (list(series), len(series), series.last) == (model, len(model), model[-1] if model else None)
        for _ in range(10):
            start = rng.randrange(end + 2)
            stop = start + rng.randint(1, 12)
            assert series.overlapping(start, stop) == [c for c in model if c.start < stop and c.stop > start]
            assert series.first_from(start) is next((c for c in model if c.stop > start), None)
