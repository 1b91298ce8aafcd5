"""An object in a process and an environment of its own, called by lines of JSON over pipes."""

import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

from benchmarks.cache import ROOT

PATIENCE = 900


class Worker:
    """Holds `benchmarks.sides.MODULE.CLASS(*args)`, where `side` is `MODULE.CLASS`."""

    def __init__(self, python: str, side: str, *args: object) -> None:
        self._side = side
        # Frameworks are noisy, so their output is shown only after a failure.
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            text=True,
            cwd=ROOT,
            # gRPC would send even loopback traffic to a proxy.
            env=os.environ | {"no_grpc_proxy": "127.0.0.1,localhost"},
        )
        self.pid = self._process.pid
        self.call(side, *args)

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, args, kwargs], default=os.fspath), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], PATIENCE)[0]:
            raise RuntimeError(f"{self._side} did not finish {method} in {PATIENCE} s")
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._output.seek(0)
        raise RuntimeError(f"{self._side} failed in {method}:\n{self._output.read()[-3000:]}")

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        if self._output.closed:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        self._process.kill()
        self._process.wait()
        self._output.close()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Keeps libraries' prints out of the replies.
    side = None
    for line in sys.stdin:
        name, args, kwargs = json.loads(line)
        if side is None:
            module, _, kind = name.partition(".")
            side, result = getattr(importlib.import_module(f"benchmarks.sides.{module}"), kind)(*args), None
        else:
            result = getattr(side, name)(*args, **kwargs)
        print(json.dumps(result), file=replies, flush=True)
    if close := getattr(side, "close", None):
        close()


if __name__ == "__main__":
    try:
        serve()
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # A peer's threads would keep the process alive, and its caller waiting.
