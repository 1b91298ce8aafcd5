"""Datasets that Minari itself wrote, and exports that it reads."""

import json
import shutil

import numpy as np
import pytest

import replaysvc
from replaysvc.transfer import export_data, import_data, minari_export
from tests.support.steps import make_steps
from tests.transfer.files import fingerprint, interrupt_after

minari = pytest.importorskip("minari")
gymnasium = pytest.importorskip("gymnasium")
h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def create(root, name, buffers, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(root))
        minari.create_dataset_from_buffers(name, buffers, **options)
    return root / name


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """Eight episodes, some terminated and some truncated."""
    env, buffers = gymnasium.make("CartPole-v1", max_episode_steps=18), []
    env.action_space.seed(0)
    for seed in range(8):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not steps or not any(steps[-1][2:]):
            action = env.action_space.sample()
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            steps.append((action, reward + len(steps), terminated, truncated and not terminated))
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(list, zip(*steps, strict=True)),
                strict=True,
            )
        )
        buffers.append(minari.data_collector.EpisodeBuffer(observations=observations, **columns))
    return create(tmp_path_factory.mktemp("datasets"), "cartpole-v0", buffers, env=env)


def episodes_of(folder):
    return list(minari.MinariDataset(folder / "data").iterate_episodes())


def test_a_dataset_reads_as_its_own_transitions(store, cartpole, monkeypatch):
    before, episodes = fingerprint(cartpole), episodes_of(cartpole)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 40)
        import_data(cartpole, store, "train")
    report = import_data(cartpole, store, "train")
    assert report.format == "minari" and report.already >= 40 and fingerprint(cartpole) == before
    expected = {
        (
            e.observations[t].tobytes(),
            e.actions[t],
            e.rewards[t],
            e.observations[t + 1].tobytes(),
            e.terminations[t],
            e.truncations[t],
        )
        for e in episodes
        for t in range(len(e))
    }
    assert {row[4:] for row in expected} == {(False, False), (True, False), (False, True)}
    buffer = replaysvc.ReplayBuffer(table=store.table("train"))
    assert len(buffer) == len(expected)
    t = buffer.sample(len(expected), replace=False)
    columns = map(np.ndarray.tobytes, t.obs), t.action, t.reward, map(np.ndarray.tobytes, t.next_obs)
    assert set(zip(*columns, t.terminated, t.truncated, strict=True)) == expected


def test_a_round_trip_gives_the_same_episodes(store, cartpole, tmp_path, monkeypatch):
    monkeypatch.setattr(minari_export, "SLICE_BYTES", 300)
    import_data(cartpole / "data", store, "train")
    monkeypatch.chdir(tmp_path)
    export_data(store, "again-v2", "train", format="minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("again-v2")
    assert dataset.spec.version == 2 and dataset.action_space == gymnasium.spaces.Discrete(2)
    for ours, theirs in zip(dataset.iterate_episodes(), episodes_of(cartpole), strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_nested_spaces_images_and_text(tmp_path, caplog, data_format):
    if data_format == "arrow":
        pytest.importorskip("pyarrow")
    spaces = gymnasium.spaces
    pair = spaces.Tuple((spaces.Discrete(5), spaces.Box(-1, 1, (2,))))
    observed = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), pair=pair, mission=spaces.Text(9))
    images = np.random.default_rng(0).integers(0, 255, (4, 32, 32, 3), np.uint8)
    episode = minari.data_collector.EpisodeBuffer(
        observations={"image": images, "pair": (np.arange(4), np.ones((4, 2), "f4")), "mission": ["go"] * 4},
        actions=np.full((3, 2), 0.5, "f4"),
        rewards=[1, 2, 3],
        terminations=[False] * 3,
        truncations=[False, False, True],
    )
    options = {"observation_space": observed, "action_space": pair[1], "data_format": data_format}
    folder = create(tmp_path, "nested-v0", [episode], **options)
    with replaysvc.open(tmp_path / "store") as store:
        assert import_data(folder, store, "train").skipped == ()
        rows = store.table("train").read(0, 0, 4)
        export_data(store, tmp_path / "out", "train", format="minari")
    assert "'obs/mission' is left out" in caplog.text
    decoded = episodes_of(folder)[0].observations["image"]
    assert np.array_equal(rows["obs/image"], decoded) and rows["obs/pair/0"].tolist() == [0, 1, 2, 3]
    assert np.array_equal(episodes_of(tmp_path / "out")[0].observations["image"], decoded)


def test_dreamer_rows_are_exported_with_the_action_taken_at_them(tmp_path, monkeypatch):
    with replaysvc.open(tmp_path / "store") as store:
        table = store.create_table("train", 70, mutable=["dyn/"])
        with table.writer() as writer:
            t = np.arange(80)
            writer.extend(make_steps(0, 0, 80) | {"action": t - 1000, "is_terminal": t == 32, "dyn/deter": t})
        export_data(table, tmp_path / "out", format="minari")
        monkeypatch.setattr(minari_export, "SLICE_BYTES", 5000)
        monkeypatch.setattr(minari_export, "_EXPORTED_EPISODE_BYTES", 10_000)
        export_data(table, tmp_path / "cut", format="minari")
    episodes = episodes_of(tmp_path / "out")
    assert [(e.observations["t"][0], len(e), e.terminations[-1]) for e in episodes] == [
        (10, 22, 1),
        (33, 32, 0),
        (66, 13, 0),
    ]
    for episode in episodes:
        assert set(episode.observations) == {"image", "worker", "t"}
        assert np.array_equal(episode.actions, episode.observations["t"][:-1] - 1000)
        assert np.array_equal(episode.rewards, episode.observations["t"][1:] * 0.25)
    cut = episodes_of(tmp_path / "cut")
    assert len(cut) > 3
    assert np.array_equal(*(np.concatenate([e.actions for e in some]) for some in (cut, episodes)))


def test_a_table_without_actions_is_refused_and_nothing_is_left(tmp_path):
    with replaysvc.open(tmp_path / "store") as store:
        with store.create_table("train", 70).writer() as writer:
            writer.extend(make_steps(0, 0, 40))
        with pytest.raises(replaysvc.SchemaError, match="'action'"):
            export_data(store, tmp_path / "out", "train", format="minari")
    assert not list((tmp_path / "out").iterdir())


def test_bad_episodes_are_named_and_leave_gaps(cartpole, tmp_path):
    folder, lengths = (
        shutil.copytree(cartpole, tmp_path / "copy"),
        [len(e) + 1 for e in episodes_of(cartpole)],
    )
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_1/actions"]
        del file["episode_3/observations"], file["episode_5/rewards"]
        file["episode_3"].create_dataset("observations", (1 << 40, 4), "f4", chunks=True)
        file["episode_5/rewards"] = h5py.ExternalLink(
            cartpole / "data" / "main_data.hdf5", "episode_5/rewards"
        )
    with replaysvc.open(tmp_path / "store") as store:
        report = import_data(folder, store, "train")
        sizes = [stream.stop for stream in store.table("train").streams()]
    assert sorted(line.split(" of ")[0] for line in report.skipped) == ["episode 1", "episode 3", "episode 5"]
    assert sizes == [lengths[0], lengths[2], lengths[4], lengths[6] + lengths[7]]


def test_no_environment_is_made_to_learn_the_spaces(cartpole, tmp_path, monkeypatch):
    path = shutil.copytree(cartpole, tmp_path / "copy") / "data" / "metadata.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "action_space"})
    )
    monkeypatch.delattr(gymnasium, "make")
    with pytest.raises(replaysvc.InvalidRequest, match="spaces"):
        import_data(tmp_path / "copy", tmp_path / "store", "train")


@pytest.mark.parametrize("stated", [True, False], ids=["0.5.4", "earlier"])
@pytest.mark.parametrize("jpeg", [True, False], ids=["jpeg", "raw"])
def test_the_stored_array_shows_how_images_are_encoded(tmp_path, jpeg, stated):
    if minari.__version__ == "0.5.2":
        pytest.skip("needs a Minari that can write both")
    frames = np.arange(3, dtype=np.uint8)[:, None, None, None] * np.full((32, 32, 3), 100, np.uint8)
    image = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    spaces = {
        "observation_space": gymnasium.spaces.Dict({"views": gymnasium.spaces.Tuple([image])}),
        "action_space": gymnasium.spaces.Discrete(2),
    }
    steps = {"actions": [0, 1], "rewards": [0, 0], "terminations": [False, True], "truncations": [False] * 2}
    buffer = minari.data_collector.EpisodeBuffer(observations={"views": (frames,)}, **steps)
    dataset = create(tmp_path, "images-v0", [buffer], jpeg_encoding=jpeg, **spaces)
    if not stated:
        path = dataset / "data" / "metadata.json"
        path.write_text(
            json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "jpeg_encoding"})
        )
    with replaysvc.open(tmp_path / "data") as store:
        assert import_data(dataset, store, "t").skipped == ()
        assert np.array_equal(store.table("t").read(0, 0, 3)["obs/views/0"], frames)
