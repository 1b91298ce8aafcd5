"""One run's options, and the scratch folders and processes that a group of measurements holds."""

import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import cache
from benchmarks.worker import Worker


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Bench:
    rounds: int
    seconds: float
    dreamerv3: Path | None
    # Lasts for the whole run, for stores that groups share.
    shared: Path
    # Unwound when the group ends.
    stack: ExitStack = field(default_factory=ExitStack)

    def folder(self) -> Path:
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir=self.shared)))

    def worker(self, environment: str | None, side: str, *args: object) -> Worker:
        """With no environment named, the worker runs in the project's own."""
        python = cache.python(environment) if environment else sys.executable
        return self.stack.enter_context(closing(Worker(python, side, *args)))

    def interleave(self, *sides: Callable[[], Any]) -> list[list[Any]]:
        """Each side's results, one a round. The order rotates, so that none always follows the same other."""
        results: list[list[Any]] = [[] for _ in sides]
        for turn in range(self.rounds):
            for offset in range(len(sides)):
                index = (turn + offset) % len(sides)
                results[index].append(sides[index]())
        return results
