"""Runs `replaysvc serve` on loopback, with a client in another process."""

import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.bench import Bench, free_port
from benchmarks.cache import ROOT
from benchmarks.datasets import TABLE
from benchmarks.worker import Worker

_ACTORS_A_PROCESS = 64


class Service:
    def __init__(
        self,
        bench: Bench,
        folder: Path | None = None,
        cache_size: str | None = None,
        *,
        side: str = "replaysvc.Client",
        code: Path = ROOT,
    ) -> None:
        """`side` is its client's class, and `code` the folder with the release that the server runs."""
        self._bench, self._cache_size, self._side, self._code = bench, cache_size, side, code
        self.folder = folder or bench.folder()
        self._log = bench.folder() / "server.log"
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._start()
        bench.stack.callback(self._stop_server)
        self.client = self.new_client()

    @classmethod
    def filled(
        cls,
        bench: Bench,
        data: str,
        steps: int,
        *,
        streams: int = 1,
        mutable: Sequence[str] = (),
        folder: Path | None = None,
        cache_size: str | None = None,
    ) -> "Service":
        service = cls(bench, folder, cache_size)
        service.client.call("create", steps, mutable)
        service.client.call("fill", data, steps, streams)
        return service

    @property
    def pid(self) -> int:
        return self._process.pid

    def new_client(self) -> Worker:
        return self._bench.worker(None, self._side, self.address, self.pid)

    def start_actors(self, count: int, data: str, rate: float) -> list[Worker]:
        """Processes with `count` actors in all, which each add `rate` steps a second until `stop`."""
        processes = [
            self._bench.worker(
                None,
                "actors.Actors",
                self.address,
                TABLE,
                self._code,
                first,
                min(_ACTORS_A_PROCESS, count - first),
            )
            for first in range(0, count, _ACTORS_A_PROCESS)
        ]
        for process in processes:
            process.call("start", data, rate)
        return processes

    def inserted(self) -> int:
        return self.client.call("stats")["inserted"]

    def _start(self) -> None:
        flags = ["--data", str(self.folder), "--listen", self.address]
        flags += ["--cache-size", self._cache_size] if self._cache_size else []
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "replaysvc", "serve", *flags], stdout=log, stderr=log, cwd=self._code
            )
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port), timeout=1):
                return
            time.sleep(0.01)
        self._process.kill()
        raise RuntimeError(f"the server did not start:\n{self._log.read_text()[-3000:]}")

    def kill_and_restart(self) -> float:
        """Seconds from `kill -9` to a new server's first batch."""
        start = time.perf_counter()
        self._process.kill()
        self._process.wait()
        self._start()
        self.client.call("attach", self.address, self.pid)
        self.client.call("latency", 1)
        return time.perf_counter() - start

    def stop(self) -> None:
        self.client.close()
        self._stop_server()

    def _stop_server(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=30)
        self._process.kill()
        self._process.wait()
