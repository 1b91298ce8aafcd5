"""Runs decoded side by side into one array, where a frame's skipped rows land on its neighbours' places."""

import numpy as np
import pytest

from replaysvc import codec
from replaysvc.codec.framing import HALVED, ZSTD
from replaysvc.core.schema import Schema

COLUMN = Schema([("x", "float32", (512,), 0)]).columns[0]


def some_rows(rng):
    """Compressible, noisy or half-empty words, in parts above and below the size that decodes in place."""
    shape = int(rng.choice([1, 5, 20, 32])), 512
    kind = rng.choice(["few", "few", "few", "noise", "halves", "few halves"])
    words = rng.integers(4 if "few" in kind else 1 << 32, size=shape, dtype=np.uint32)
    return (words << 16 if "halves" in kind else words).view(np.uint8)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_runs_decodes_to_its_rows_and_touches_nothing_else(seed):
    rng, encodings = np.random.default_rng(seed), set()
    for _ in range(40):
        runs, expected = [], []
        for _ in range(rng.integers(1, 8)):
            blocks = [some_rows(rng) for _ in range(rng.integers(1, 4))]
            parts, rows = [codec.encode(block, COLUMN) for block in blocks], np.concatenate(blocks)
            encodings |= {codec.HEADER.unpack_from(part)[2] for part in parts}
            skip = int(rng.integers(len(rows)))
            take = int(rng.integers(1, len(rows) - skip + 1))
            runs.append(codec.Run(b"".join(parts), skip, take))
            expected.append(rows[skip : skip + take])
        margin = np.full((32, COLUMN.row_bytes), 0xAB, np.uint8)
        expected = np.concatenate([margin, *expected, margin])
        out = np.full_like(expected, 0xAB)
        codec.decode_into(out[32:-32].reshape(-1).data, runs, COLUMN.row_bytes)
        assert np.array_equal(out, expected)
    assert encodings == {0, ZSTD, HALVED, ZSTD | HALVED}


@pytest.mark.parametrize("skip", [0, 3])
def test_a_cut_frame_is_refused(skip):
    whole = codec.encode(np.random.default_rng(0).integers(4, size=(32, 2048), dtype=np.uint8), COLUMN)
    payload = whole[codec.HEADER.size : -100]
    cut = codec.HEADER.pack(len(payload), 32, ZSTD) + payload
    with pytest.raises(codec.BadPart, match="cut short"):
        codec.decode([codec.Run(whole, 0, 32), codec.Run(cut, skip, 32 - skip)], COLUMN.row_bytes)
