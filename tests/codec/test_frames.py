"""Images that are packed in memory come back exactly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaysvc.codec import frames
from replaysvc.core.schema import Field


def codec_for(shape):
    return frames.FrameCodec(Field("image", "uint8", shape, 0, 0, int(np.prod(shape))))


@given(
    shape=st.sampled_from([(32, 32), (4, 20, 20), (3, 19, 19), (19, 18, 3), (2, 400, 400)]),
    changed=st.lists(st.sampled_from([0, 0.001, 0.02, 1]), min_size=1, max_size=9),
    seed=st.integers(0, 99),
)
def test_any_rows_come_back_in_any_order(shape, changed, seed):
    rng, codec = np.random.default_rng(seed), codec_for(shape)
    rows = rng.integers(0, 256, (len(changed), np.prod(shape)), np.uint8)
    for row, share in enumerate(changed[1:], 1):
        np.copyto(rows[row], rows[row - 1], where=rng.random(rows.shape[1], np.float32) >= share)
    order = rng.integers(len(rows), size=5)
    for packed in (codec.pack(rows)[0], codec.wrap(rows)):
        assert codec.unpack(packed[order]).tobytes() == rows[order].tobytes()


@pytest.mark.parametrize("checksums_collide", [False, True])
def test_the_frames_of_stacks_are_kept_once(monkeypatch, checksums_collide):
    if checksums_collide:
        monkeypatch.setattr(frames, "crc32", lambda plane: 0)
    noise = np.random.default_rng(0).integers(0, 256, (35, 1600), np.uint8)
    rows, codec = np.array([noise[t : t + 4].reshape(-1) for t in range(32)]), codec_for((4, 40, 40))
    packed, size = codec.pack(rows)
    assert codec.unpack(packed).tobytes() == rows.tobytes()
    assert checksums_collide or size < 1.1 * noise.nbytes
