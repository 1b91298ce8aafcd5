"""The released client works with today's server, and today's client with the released server."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import replaysvc
from tests.support.server import ServerProcess, clean_environment

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "5f3fd23"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    command = ["git", "archive", "--output", folder / "code.tar", RELEASE, "replaysvc"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs git, and a history that has {RELEASE}")
    subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
    command = [sys.executable, "-c", "import replaysvc.server.serve"]
    if (tried := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
        pytest.skip(f"the release does not run on this stack: {tried.stderr.splitlines()[-1]}")
    return folder


@pytest.mark.parametrize("old", ["client", "servers", "one shard"])
def test_a_client_and_servers_of_different_releases_work_together(released, old, tmp_path, monkeypatch):
    client, *codes = {
        "client": (released, ROOT, ROOT),
        "servers": (ROOT, released, released),
        "one shard": (ROOT, ROOT, released),
    }[old]
    monkeypatch.chdir(tmp_path)  # or `python -m` would find today's code in the working directory
    first, second = (
        ServerProcess(tmp_path / f"data-{n}", env={"PYTHONPATH": str(code)}) for n, code in enumerate(codes)
    )
    with first, second:
        result = subprocess.run(
            [sys.executable, ROOT / "tests/support/any_release.py", tmp_path, first.address, second.address],
            env=clean_environment(PYTHONPATH=str(client)),
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.strip()) == client
    assert "Traceback" not in result.stderr + first.log + second.log


PICKLES = """
import pickle, sys, numpy as np, replaysvc as r
one, both = r.connect(sys.argv[1]), r.connect(sys.argv[1:3])
table = one.create_table("one", 100, selector=r.Mixture([(0.5, r.Uniform()), (0.5, r.Prioritized())]))
with r.ReplayBuffer(table=table) as buffer:
    buffer.add([1.0], 0, 0.0, [2.0], False)
rollout = r.RolloutBuffer(2)
rollout.add([1.0], 0, 1.0, False, value=0.0)
buffer = r.ReplayBuffer(table=table, n_step=2)
values = [table, both.create_table("both", 100), one, buffer, table.settings]
values += [table.sample(1, 2), buffer.sample(1), r.gae]
sys.stdout.buffer.write(pickle.dumps([*values, rollout, r.TLS(ca="ca.pem"), r.NotEnoughData("none")]))
"""


def test_what_the_release_pickled_loads_and_works(released, tmp_path):
    with ServerProcess(tmp_path / "a") as a, ServerProcess(tmp_path / "b") as b:
        command = [sys.executable, "-c", PICKLES, a.address, b.address]
        data = subprocess.run(command, cwd=released, capture_output=True, check=True, timeout=120).stdout
        table, sharded, store, buffer, settings, *rest = pickle.loads(data)
        batch, transitions, gae, rollout, tls, error = rest
        assert gae is replaysvc.gae
        assert (len(table), sharded.stats()["shards"], store.tables()) == (2, 2, ["both", "one"])
        assert settings == table.settings and batch["obs"].tolist() == [[[1.0], [2.0]]]
        assert buffer.sample(1).next_obs.tolist() == transitions.next_obs.tolist() == [[2.0]]
        rollout.add([2.0], 0, 1.0, False, value=0.0)
        rollout.compute_advantages(0.0)
        assert rollout.get().steps["obs"].tolist() == [[1.0], [2.0]]
        assert tls == replaysvc.TLS(ca="ca.pem") and isinstance(error, replaysvc.NotEnoughData)
        for one in (table, sharded):
            one._link.transport.close()
