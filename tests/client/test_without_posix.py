"""The client uses nothing that Windows lacks. This stands in for a run there."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import replaysvc
from tests.support.server import clean_environment


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tests.support.without_posix", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_a_client_works(server):
    result = run("client", server.address)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    stats = run("stats", server.address, "--timeout", 60)
    assert stats.returncode == 0 and "transitions" in stats.stdout, stats.stderr


def test_episode_files_can_be_imported_to_a_server(server, tmp_path):
    (tmp_path / "episodes").mkdir()
    np.savez(tmp_path / "episodes/0.npz", reward=np.arange(5.0), is_first=np.arange(5) == 0)
    flags = "--table", "train", "--timeout", 60
    result = run("import", tmp_path / "episodes", "--to", server.address, *flags)
    assert result.returncode == 0, result.stderr
    with replaysvc.connect(server.address, timeout=60) as store:
        assert len(store.table("train")) == 5


@pytest.mark.parametrize("command", ["serve --data", "verify", "demo --game", "export data --table t --to"])
def test_commands_that_need_a_data_directory_say_where_to_run(command, tmp_path):
    result = run(*command.split(), tmp_path)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and "WSL" in result.stderr
