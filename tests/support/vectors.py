"""Steps for vector writers, whose every byte follows from their environment and position."""

import numpy as np


def steps_at(env, t):
    """`image` is large enough for a column of its own, and the other fields share one."""
    env, t = np.broadcast_arrays(env, t)
    pixels = (t[..., None] * 7 + env[..., None] * 31 + np.arange(1100) // 5) % 256
    return {
        "image": pixels.astype(np.uint8),
        "env": env.astype(np.int32),
        "t": t.copy(),
        "is_first": t % 9 == 0,
    }


class Player:
    """Writes such steps, and remembers those that the writer took."""

    def __init__(self, writer):
        self.writer = writer
        self.envs = np.arange(writer.num_envs)
        self.positions = np.zeros(writer.num_envs, np.int64)
        self.order = []  # (environment, position)

    def add(self, mask=None, interrupt=lambda call: call()):
        before, steps = self.writer.steps, steps_at(self.envs, self.positions)
        interrupt(lambda: self.writer.add(steps, mask))
        if self.writer.steps != before:
            self._note(self.envs if mask is None else self.envs[mask])

    def extend(self, times):
        self.writer.extend(steps_at(self.envs, self.positions + np.arange(times)[:, None]))
        for _ in range(times):
            self._note(self.envs)

    def _note(self, envs):
        self.order += zip(envs.tolist(), self.positions[envs].tolist(), strict=True)
        self.positions[envs] += 1


def check_vector(table, player, starts=None):
    """Each stream holds just what was written to it, from its start on."""
    assert player.writer.steps == player.positions.sum()
    held = {stream.id: stream.ranges for stream in table.streams()}
    for env, (stream, stop) in enumerate(zip(player.writer.streams, player.positions.tolist(), strict=True)):
        start = starts[env] if starts else 0
        assert held[stream] == ((start, stop),)
        steps = table.read(stream, start, stop)
        for name, expected in steps_at(np.array(env), np.arange(start, stop)).items():
            assert np.array_equal(steps[name], expected), f"{name} of environment {env}"


def arrivals(table):
    """The (environment, position) of each step that the table holds."""
    return {
        (int(stream.worker.rpartition("/")[2]), position)
        for stream in table.streams()
        for position in range(stream.start, stream.stop)
    }
