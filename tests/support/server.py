"""A real server process for tests."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.waiting import wait_until


def clean_environment(**variables):
    return {
        key: value
        for key, value in os.environ.items()
        if not key.startswith("REPLAYSVC_") or key == "REPLAYSVC_CHECK_LOCKS"
    } | variables


def run_cli(*arguments, **variables):
    command = [sys.executable, "-m", "replaysvc", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=clean_environment(**variables), check=False
    )


class ServerProcess:
    """Picks a free port when it first starts, and keeps it across restarts.

    `prefix` is a command to run it under, such as strace. Its log goes beside `data` unless
    `log_path` is given.
    """

    def __init__(self, data, *flags, host="127.0.0.1", prefix=(), env=None, log_path=None):
        self.data = Path(data)
        self.flags = list(map(str, flags))
        self.prefix = list(map(str, prefix))
        self.env = env or {}
        self.address = f"{host}:0"
        self.log_path = Path(log_path or f"{data}.log")
        self.process = None

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def pid(self):
        return self.process.pid

    def launch(self):
        """Start the process without waiting for it."""
        self._log_start = len(self.log) if self.log_path.exists() else 0
        command = [
            sys.executable,
            "-m",
            "replaysvc",
            "serve",
            "--data",
            str(self.data),
            "--listen",
            self.address,
        ]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [*self.prefix, *command, *self.flags],
                stdout=log,
                stderr=log,
                env=clean_environment(**self.env),
            )

    def _outcome(self):
        exited = self.process.poll() is not None
        return re.search(r"listening on (\S+),", self.log[self._log_start :]) or exited

    def start(self):
        # While the server was down, some outgoing connection may have borrowed its port.
        for _ in range(20):
            self.launch()
            outcome = wait_until(self._outcome, timeout=120)
            if outcome is not True:
                self.address = outcome[1]
                return self
            if "in use. Choose another" not in self.log[self._log_start :]:
                break
            time.sleep(0.5)
        raise AssertionError(f"The server did not start:\n{self.log}")

    def stop(self, how=signal.SIGTERM):
        """Return its exit status."""
        if self.process.poll() is None:
            self.process.send_signal(how)
        return self.process.wait(120)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
        assert "Lock violation" not in self.log
