"""Release 0.1, taken from git, to measure beside today's code."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.cache import ROOT

COMMIT = "5f3fd23"


def unpack(folder: Path) -> Path | None:
    """The folder that then holds its package, or None if git or the commit is missing."""
    command = ["git", "archive", "--output", str(folder / "code.tar"), COMMIT, "replaysvc"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        return None
    subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
    return folder
