import warnings

import numpy as np
import pytest

from replaysvc import InvalidRequest, RolloutBuffer, SchemaError, gae

# With gamma = lambda = 0.5, the TD errors are 1 + 2 - 2, 2 + 0 - 4, 3 + 4 - 6, 4 + 5 - 8 and 5 + 6 - 10.
REWARDS = [1, 2, 3, 4, 5]
VALUES = [2, 4, 6, 8, 10]
NEXT_VALUES = [4, np.nan, 8, 10, 12]
TERMINATED = [False, True, False, False, False]
TRUNCATED = [False, True, True, False, False]
ADVANTAGES = [1 - 2 / 4, -2, 1, 1 + 1 / 4, 1]
RETURNS = [2.5, 2, 7, 9.25, 11]


def filled(capacity=5, final_value=8):
    rollout = RolloutBuffer(capacity)
    for t, step in enumerate(zip(REWARDS, TERMINATED, TRUNCATED, strict=True)):
        rollout.add({"x": [t, 0.5]}, t, *step, value=VALUES[t], log_prob=-t, final_value=final_value)
    return rollout


def test_gae_worked_by_hand():
    arrays = REWARDS, VALUES, NEXT_VALUES, TERMINATED, TRUNCATED
    assert [a.tolist() for a in gae(*arrays, gamma=0.5, gae_lambda=0.5)] == [ADVANTAGES, RETURNS]
    rows = [np.array([array] * 3, np.float32) for array in arrays]
    for axis in (1, -1):
        advantages, returns = gae(*rows, 0.5, 0.5, axis=axis)
        assert (advantages.tolist(), returns.dtype) == ([ADVANTAGES] * 3, np.float32)
    assert gae(*(array.T for array in rows), 0.5, 0.5)[1].T.tolist() == [RETURNS] * 3


def test_gae_refuses_shapes_that_would_broadcast():
    with pytest.raises(SchemaError, match=r"values has shape \(5, 1\)"):
        gae(REWARDS, np.ones((5, 1)), NEXT_VALUES, TERMINATED, TRUNCATED)
    with pytest.raises(InvalidRequest, match="axis"):
        gae(REWARDS, VALUES, NEXT_VALUES, TERMINATED, TRUNCATED, axis=1)


@pytest.mark.parametrize("capacity", [5, 8])
def test_a_rollout_worked_by_hand(capacity):
    rollout = filled(capacity)
    assert (len(rollout), rollout.full) == (5, capacity == 5)
    rollout.compute_advantages(12, gamma=0.5, gae_lambda=0.5)
    steps, advantages, returns = rollout.get()
    assert len(rollout) == 0
    rollout.add(
        {"x": [9, 9]}, 9, 9, False, False, value=9, log_prob=-0.5
    )  # must not touch what was handed over
    assert (advantages.tolist(), returns.tolist()) == (ADVANTAGES, RETURNS)
    assert steps["obs"]["x"][:, 0].tolist() == steps["action"].tolist() == [0, 1, 2, 3, 4]
    assert (steps["value"].tolist(), steps["truncated"].tolist()) == (VALUES, TRUNCATED)
    assert steps["log_prob"].dtype == steps["reward"].dtype == advantages.dtype == np.float32


def test_last_done_drops_the_last_value():
    rollout = filled()
    rollout.compute_advantages(12, last_done=True, gamma=0.5, gae_lambda=0.5)
    assert rollout.get().advantages[-2:].tolist() == [1 - 5 / 4, -5]


def test_a_truncated_last_step_bootstraps_from_its_final_value():
    rollout = RolloutBuffer(1)
    rollout.add(0.0, 0, 1, False, True, value=np.ones(1), final_value=6)
    rollout.compute_advantages(100, last_done=True, gamma=0.5)
    assert rollout.get().returns.tolist() == [4]


def test_a_missing_final_value_is_zero_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rollout = filled(final_value=None)
        for _ in range(2):
            rollout.compute_advantages(12, gamma=0.5, gae_lambda=0.5)
    assert ["final_value" in str(warning.message) for warning in caught] == [True]
    assert rollout.get().returns[2] == 3


def test_calls_out_of_order_raise():
    with pytest.raises(InvalidRequest, match="empty"):
        RolloutBuffer(1).compute_advantages(0)
    rollout = filled(6)
    with pytest.raises(InvalidRequest, match="compute_advantages"):
        rollout.get()
    rollout.compute_advantages(0)
    step = {"x": [0, 0]}, 0, 0, False, False
    rollout.add(*step, value=0, log_prob=0)
    with pytest.raises(InvalidRequest, match="compute_advantages"):
        rollout.get()
    with pytest.raises(InvalidRequest, match="full"):
        rollout.add(*step, value=0, log_prob=0)


@pytest.mark.parametrize(
    "bad", [{"obs": np.zeros((2, 4))}, {"value": 0.0}, {"terminated": [True]}, {"final_value": [1, 2]}]
)
def test_a_bad_step_is_named_and_leaves_nothing(bad):
    rollout = RolloutBuffer(4)
    step = dict.fromkeys(("action", "reward", "terminated", "value"), np.zeros(3)) | {"obs": np.zeros((3, 4))}
    for length in range(2):
        with pytest.raises(SchemaError, match=next(iter(bad))):
            rollout.add(**step | bad)
        assert len(rollout) == length
        rollout.add(**step)


def test_minibatches_serve_each_step_of_each_environment_once():
    buffer = RolloutBuffer(10)
    for ids in np.arange(30).reshape(10, 3):
        buffer.add({"x": np.stack((ids, ids), 1)}, ids, ids, [True] * 3, value=-ids[:, None])
    buffer.compute_advantages(0)
    rollout = buffer.get()
    assert rollout.advantages.shape == (10, 3)

    def epoch(seed):
        for steps, advantages, returns in rollout.minibatches(8, seed):
            ids = steps["action"].tolist()
            assert steps["obs"]["x"][:, 1].tolist() == (advantages / 2).tolist() == returns.tolist() == ids
            yield ids

    served = list(epoch(0))
    assert [len(ids) for ids in served] == [8, 8, 8, 6]
    assert sorted(np.concatenate(served)) == list(range(30)) != np.concatenate(served).tolist()
    assert served == list(epoch(0)) != list(epoch(1))
