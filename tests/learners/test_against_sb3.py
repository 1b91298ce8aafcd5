"""n-step returns and GAE beside Stable-Baselines3, on the same random episodes."""

import numpy as np
import pytest

import replaysvc

buffers = pytest.importorskip("stable_baselines3.common.buffers")
gymnasium = pytest.importorskip("gymnasium")
torch = pytest.importorskip("torch")

GAMMA = 0.9


@pytest.mark.parametrize("n_step", [1, 3, 10])
def test_n_step_returns(store, n_step):
    rng, count = np.random.default_rng(n_step), 400
    spaces = gymnasium.spaces.Box(-9, 9, (3,)), gymnasium.spaces.Discrete(count)
    theirs = buffers.NStepReplayBuffer(count + 1, *spaces, device="cpu", n_steps=n_step, gamma=GAMMA)
    ours = replaysvc.ReplayBuffer(
        table=store.create_table("t", 1000, chunk_size=64), n_step=n_step, gamma=GAMMA
    )
    obs, age = rng.random(3, np.float32), 0
    for action in range(count):
        next_obs, reward, terminated = rng.random(3, np.float32), rng.normal(), rng.random() < 0.07
        age += 1
        truncated = age == 12
        ours.add(obs, action, reward, next_obs, terminated, truncated)
        info = {"TimeLimit.truncated": truncated and not terminated}
        theirs.add(obs, next_obs, np.array(action), reward, terminated or truncated, [info])
        obs, age = (rng.random(3, np.float32), 0) if terminated or truncated else (next_obs, age)

    t = ours.sample(count, replace=False)
    expected = theirs._get_samples(t.action)
    assert t.terminated.any() and t.truncated.any()
    assert np.array_equal(t.obs, expected.observations.numpy())
    assert np.array_equal(t.next_obs, expected.next_observations.numpy())
    assert np.array_equal(t.terminated, expected.dones.numpy()[:, 0])
    assert np.allclose(t.reward, expected.rewards.numpy()[:, 0], atol=1e-5)
    assert np.allclose(t.discount, (expected.discounts * (1 - expected.dones)).numpy()[:, 0], atol=1e-6)


@pytest.mark.parametrize("envs", [1, 8])
def test_advantages(envs):
    rng, length = np.random.default_rng(envs), 200
    spaces = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Discrete(2)
    theirs = buffers.RolloutBuffer(length, *spaces, device="cpu", gae_lambda=0.8, gamma=GAMMA, n_envs=envs)
    ours = replaysvc.RolloutBuffer(length)
    obs, action, done = np.zeros((envs, 1)), np.zeros(envs), np.ones(envs, bool)
    for _ in range(length):
        reward, value, final_value = rng.normal(size=(3, envs))
        terminated, truncated = rng.random((2, envs)) < 0.15
        value = torch.tensor(value[:, None], requires_grad=True)
        ours.add(obs, action, reward, terminated, truncated, value=value, final_value=final_value)
        # Its algorithms add the bootstrap of a time limit to the reward before the buffer sees it.
        reward += GAMMA * final_value * (truncated & ~terminated)
        theirs.add(obs, action, reward, done, value.detach(), torch.zeros(envs))
        done = terminated | truncated
    last_value = torch.tensor(rng.normal(size=envs))
    ours.compute_advantages(last_value, done, GAMMA, 0.8)
    theirs.compute_returns_and_advantage(last_value, done)

    _, advantages, returns = ours.get()
    assert np.allclose(advantages, theirs.advantages, atol=1e-5)
    assert np.allclose(returns, theirs.returns, atol=1e-5)
