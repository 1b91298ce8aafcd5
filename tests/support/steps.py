"""Steps whose every byte follows from their worker and position, so any window can be checked alone."""

import numpy as np

EPISODE = 33


def make_steps(worker, start, stop, episode=EPISODE):
    """`image` is large enough for a column of its own, and the other fields share one."""
    t = np.arange(start, stop, dtype=np.int64)
    pixels = (t[:, None] * 7 + worker * 31 + np.arange(1200) // 5 * (t[:, None] % 3 + 1)) % 256
    return {
        "image": pixels.astype(np.uint8).reshape(-1, 20, 20, 3),
        "worker": np.full(len(t), worker, np.int32),
        "t": t,
        "reward": (t * 0.25 - worker).astype(np.float32),
        "is_first": t % episode == 0,
        "is_last": t % episode == episode - 1,
    }


def make_step(worker, t, episode=EPISODE):
    return {name: array[0] for name, array in make_steps(worker, t, t + 1, episode).items()}


def write_steps(table, worker, count, episode=EPISODE):
    """One closed stream of `count` steps."""
    with table.writer(worker) as writer:
        writer.extend(make_steps(worker, 0, count, episode))


def assert_steps(actual, worker, start, stop, episode=EPISODE):
    for name, expected in make_steps(worker, start, stop, episode).items():
        assert actual[name].dtype == expected.dtype, name
        assert np.array_equal(actual[name], expected), f"{name} of worker {worker}, steps {start} to {stop}"


def check_windows(batch, episode=EPISODE):
    """Assert that each window is consecutive steps of one worker, and return their (worker, start)."""
    starts = list(zip(batch["worker"][:, 0].tolist(), batch["t"][:, 0].tolist(), strict=True))
    for row, (worker, start) in enumerate(starts):
        window = {name: array[row] for name, array in batch.items()}
        assert_steps(window, worker, start, start + batch["t"].shape[1], episode)
    return starts


def check_streams(table, episode=EPISODE):
    """Read and check every live step, and return the (worker, start, stop) of each range."""
    found = []
    for stream in table.streams():
        for start, stop in stream.ranges:
            assert_steps(table.read(stream.id, start, stop), stream.worker, start, stop, episode)
            found.append((stream.worker, start, stop))
    return found
