import json
import re
import signal
import subprocess
import sys

import pytest

from tests.support.server import clean_environment, run_cli
from tests.support.waiting import wait_until
from tests.support.web import request

pytest.importorskip("ale_py")


def test_the_demo_prints_a_page_that_shows_its_game(tmp_path):
    command = [sys.executable, "-m", "replaysvc", "demo", "--seconds", "200"]
    environment = clean_environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            url = next(found[0] for line in demo.stdout if (found := re.search(r"http://\S+", line)))
            wait_until(lambda: request(url + "api/window?table=demo").status == 200, timeout=120)
            image = json.loads(request(url + "api/window?table=demo").text)["fields"][0]
            assert (image["name"], image["height"], image["channels"]) == ("image", 64, 3)
        finally:
            demo.send_signal(signal.SIGTERM)
            demo.communicate(timeout=120)
    assert list(tmp_path.glob("replaysvc-demo-*")) == []


def test_the_demo_runs_to_its_summary():
    result = run_cli("demo", "--seconds", "0.5")
    assert result.returncode == 0, result.stderr
    assert "batches/s of shape (16, 65, 64, 64, 3)" in result.stdout
