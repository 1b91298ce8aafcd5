"""A ReplayBuffer's extras, seed and directory."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import replaysvc
from replaysvc import InvalidRequest, Prioritized, ReplayBuffer, SchemaError, SettingsError


def add(buffer, n, **options):
    """Episodes have five transitions, and the observation counts through all of them."""
    buffer.add([float(n)], n % 3, 1.0, [n + 1.0], n % 5 == 4, **options)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("batched", [False, True])
def test_extras_are_those_of_the_first_step(store, n_step, batched):
    table = store.create_table("dqn", 1000)
    with ReplayBuffer(table=table) as actor:
        for n in range(40):
            if batched:
                obs, ends = np.array([[n], [n + 100]], np.float32), np.full(2, n % 5 == 4)
                extras = {"cost": obs[:, 0] / 2, "a/b": {"pair": (obs, obs[:, 0])}}
                actor.add_batch(obs, [0, 1], [1, 1], obs + 1, ends, ends, extras)
            else:
                add(actor, n, extras={"cost": n / 2, "a/b": {"pair": ([float(n)], float(n))}})
    learner = ReplayBuffer(table=table, n_step=n_step)
    for t in (learner.sample(len(learner), replace=False), next(learner.batches(200))):
        assert t.extras.keys() == {"cost", "a/b"}
        assert np.array_equal(t.extras["cost"], t.obs[:, 0] / 2)
        whole, number = t.extras["a/b"]["pair"]
        assert np.array_equal(whole, t.obs) and np.array_equal(number, t.obs[:, 0])


def test_wrong_extras_are_named_and_store_nothing():
    with ReplayBuffer(100) as buffer:
        with pytest.raises(SchemaError, match="extras must be a mapping"):
            add(buffer, 0, extras=[0.5])
        add(buffer, 0, extras={"cost": 0.5})
        for extras in (None, {}, {"cots": 0.5}, {"cost": "high"}, {"cost": [1.0, 2.0]}):
            with pytest.raises(SchemaError, match="extras/co"):
                add(buffer, 1, extras=extras)
        assert len(buffer) == 1


def test_an_extra_can_be_added_later():
    with ReplayBuffer(100) as buffer:
        add(buffer, 0)
        assert buffer.sample(1).extras == {}
        buffer.table.add_field("extras/cost", "float32", (), default=-1)
        add(buffer, 1, extras={"cost": 0.5})
        t = buffer.sample(2, replace=False)
        assert dict(zip(t.obs[:, 0], t.extras["cost"], strict=True)) == {0: -1, 1: 0.5}


def test_extras_become_tensors():
    torch = pytest.importorskip("torch")
    with ReplayBuffer(100) as buffer:
        add(buffer, 0, extras={"cost": 0.5})
        assert torch.equal(buffer.sample(2).torch().extras["cost"], torch.full((2,), 0.5))


def test_a_batch_given_to_add_points_to_add_batch():
    obs, ends = np.zeros((8, 4)), np.zeros(8, bool)
    with ReplayBuffer(100) as buffer:
        for stored in (0, 1):
            for reward, terminated in ((np.ones(8), ends), ([1.0] * 8, False), (1.0, ends)):
                with pytest.raises(SchemaError, match="8 environments at once, use add_batch"):
                    buffer.add(obs, np.zeros(8), reward, obs, terminated)
            assert len(buffer) == stored
            buffer.add(obs[0], 0, 1.0, obs[0], False)


def series(seed, *, fail_first=False):
    drawn = []
    with ReplayBuffer(50, seed=seed) as buffer:
        if fail_first:
            with pytest.raises(replaysvc.NotEnoughData):
                buffer.sample(8, timeout=0)
        for n in range(100):
            add(buffer, n)
            if n % 10 == 9:
                if fail_first:
                    with pytest.raises(InvalidRequest):
                        buffer.sample(60, replace=False)
                drawn += [buffer.sample(8).obs.tobytes() for _ in range(2)]
        batches = buffer.batches(8)
        return drawn + [next(batches).obs.tobytes() for _ in range(3)]


def test_a_seed_repeats_the_whole_series():
    first = series(0)
    assert len(set(first)) == len(first)
    assert series(0) == series(0, fail_first=True) == first
    assert not set(first) & {*series(1), *series(None)}


def test_pickled_copies_do_not_repeat_a_seeded_series(server):
    with replaysvc.connect(server.address) as store:
        buffer = ReplayBuffer(table=store.create_table("dqn", 1000), seed=0)
        for n in range(100):
            add(buffer, n)
        buffer.flush()
        copies = [pickle.loads(pickle.dumps(buffer)) for _ in range(2)]
        assert len({one.sample(32).obs.tobytes() for one in (buffer, *copies)}) == 3


def test_a_directory_resumes_after_a_kill(tmp_path):
    program = f"""
import os, replaysvc
buffer = replaysvc.ReplayBuffer(100, directory={str(tmp_path / "run" / "replay")!r})
for n in range(7):
    buffer.add([float(n)], 0, 1.0, [n + 1.0], False)
buffer.flush()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == -9
    for held in (7, 8):
        with ReplayBuffer(100, directory=tmp_path / "run" / "replay") as buffer:
            assert sorted(buffer.sample(held, replace=False).obs[:, 0]) == list(range(held))
            add(buffer, held)
        buffer.close()


def test_a_directory_takes_new_settings_unless_steps_would_go(tmp_path):
    with pytest.raises(ZeroDivisionError), ReplayBuffer(100, directory=tmp_path) as buffer:
        for n in range(20):
            add(buffer, n)
        with pytest.raises(replaysvc.StorageError, match="in use"):
            ReplayBuffer(100, directory=tmp_path)
        add(buffer, 1 / 0)
    with pytest.raises(SettingsError, match="holds 24 steps"):
        ReplayBuffer(10, directory=tmp_path)
    with ReplayBuffer(500, directory=tmp_path, selector=Prioritized()) as buffer:
        settings = buffer.table.settings
        assert (len(buffer), settings.capacity, settings.selector) == (20, 500, Prioritized())
        with pytest.raises(InvalidRequest, match="either table= or directory="):
            ReplayBuffer(table=buffer.table, directory=tmp_path)
