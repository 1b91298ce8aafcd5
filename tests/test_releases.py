"""The released client works with today's server, and today's client with the released server."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
