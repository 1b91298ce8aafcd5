"""Short runs of the programs in client/, and the config that goes with them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import replaysvc
from replaysvc.server.config import load_config
from tests.support.server import clean_environment

ROOT = Path(__file__).parents[1]


def run(program, *arguments):
    command = [sys.executable, str(ROOT / "client" / program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, env=clean_environment())
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


# Only PPO repeats exactly, so only it is held to a return.
@pytest.mark.parametrize(("program", "steps", "least"), [("dqn.py", 1400, 0), ("ppo.py", 4096, 60)])
def test_cartpole_through_a_server(shared_server, program, steps, least):
    pytest.importorskip("torch")
    pytest.importorskip("gymnasium")
    output = run(program, "--address", shared_server.address, "--steps", steps)
    learned, random = map(float, re.search(r"learned (\S+), random (\S+)", output).groups())
    assert learned > least and 15 < random < 35
    assert int(re.search(r"([\d,]+) steps", output)[1].replace(",", "")) > 1000
    with replaysvc.connect(shared_server.address, timeout=60) as store:
        assert store.tables() == []


def test_only_the_reservoir_remembers_earlier_games(tmp_path):
    pytest.importorskip("ale_py")
    pytest.importorskip("matplotlib")
    output = run("continual.py", "--steps", 256, "--plot", tmp_path / "shares.png")
    alone, augmented = (list(map(int, re.findall(r"(\d+)%", line))) for line in output.splitlines()[-3:-1])
    assert alone == [0, 0, 0, 100]
    assert all(4 < share < 22 for share in augmented[:3])  # an eighth each is expected
    assert (tmp_path / "shares.png").read_bytes().startswith(b"\x89PNG")


def test_the_wmar_config():
    settings = load_config(str(ROOT / "server" / "wmar.toml"))["train"].settings
    assert (settings.capacity, settings.reservoir) == (2**18, replaysvc.Reservoir(2**18, 512, 0.5, True))
