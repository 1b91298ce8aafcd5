"""`ReplayBuffer.add_batch` stores the rows that `add` stores for each environment."""

import numpy as np
import pytest

import replaysvc
from replaysvc import InvalidRequest, SchemaError
from replaysvc.core.nested import map_leaves
from tests.support.interrupts import every_line


def rows_of(buffer):
    buffer.flush()
    table = buffer.table
    steps = {s.worker: table.read(s, s.start, s.stop) for s in table.streams()}
    return table.fields, {worker: {k: v.tobytes() for k, v in rows.items()} for worker, rows in steps.items()}


def observe(state):
    """With a tuple that is one field, one that is two, and a NaN."""
    return {"pair": (state, state + 1), "odd": (np.stack([state * 0.5, state * np.nan], 1), state % 2 == 0)}


def test_it_stores_the_same_rows_as_add():
    rng, state = np.random.default_rng(0), np.arange(5) * 1000
    with replaysvc.ReplayBuffer(10_000) as batched, replaysvc.ReplayBuffer(10_000) as single:
        for t in range(80):
            mask = np.ones(5, bool) if t % 3 == 0 else rng.random(5) < 0.7
            state += 10 * (rng.random(5) < 0.1)  # a break that no flag announces
            ends = rng.random((2, 5)) < 0.1
            values = observe(state), rng.integers(9, size=(5, 2)), rng.random(5), observe(state + 1), *ends
            batched.add_batch(*values, mask=mask)
            for env in np.flatnonzero(mask):
                single.add(*map_leaves(lambda array, env=env: array[env], values), env=env)
            state += mask  # in place, as a simulator would
        assert rows_of(batched) == rows_of(single)
        assert isinstance(batched.sample(1).obs["odd"], tuple)


def test_a_bad_batch_says_why_and_changes_nothing():
    good = {"obs": np.zeros((3, 2)), "action": [0, 1, 2], "reward": np.ones((3, 1))}
    good |= {"next_obs": np.ones((3, 2)), "terminated": np.zeros(3), "truncated": [False] * 3}
    bad = [{"obs": np.zeros((2, 2))}, {"next_obs": np.ones((3, 3))}, {"reward": 1.0}, {"action": 0}]
    bad += [{"reward": np.ones(4)}, {"terminated": [0, 0.5, 0]}, {"obs": {}}, {"reward": np.ones((3, 2))}]
    with replaysvc.ReplayBuffer(100) as buffer:
        for stored in (0, 3):
            for change in bad:
                with pytest.raises(SchemaError):
                    buffer.add_batch(**good | change)
            with pytest.raises(InvalidRequest, match="mask"):
                buffer.add_batch(**good, mask=[0, 1, 2])
            assert (len(buffer), bool(buffer.table.fields)) == (stored, bool(stored))
            buffer.add_batch(**good)
        with pytest.raises(SchemaError, match="Earlier batches had 3"):
            buffer.add_batch(**{name: value[:2] for name, value in good.items()})
        assert buffer.table.stats()["writers"] == 3


def test_an_interrupted_batch_is_stored_whole_or_not_at_all():
    with replaysvc.ReplayBuffer(100_000) as buffer:
        n = 0

        def add():
            obs = np.full((2, 1), n, np.float32)
            buffer.add_batch(obs, [n, n], [1.0, 1.0], obs + 1, [False, True], [False, False])

        add()
        for interrupt in every_line():
            n += 1
            interrupt(add)
            n, odd = divmod(len(buffer), 2)
            assert not odd
            add()
        t = buffer.sample(len(buffer), replace=False)
    assert sorted(t.obs[:, 0]) == sorted([*range(n + 1)] * 2) and not t.truncated.any()
