"""The outside programs that system tests run, most of which install.sh brings."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "replaysvc"
SHORT = bool(os.environ.get("SHORT"))


def find(program):
    return shutil.which(program, path=f"{CACHE}/tools/bin:{os.environ['PATH']}")


def needs(*programs):
    """A mark that skips a test unless it runs as root, with these programs."""
    missing = [program for program in (*programs, "unshare", "ip") if not find(program)]
    reason = f"needs {', '.join(missing)}: see tests/system/install.sh" if missing else "needs root"
    return pytest.mark.skipif(bool(missing) or os.geteuid() != 0, reason=reason)


def attempt(program, *arguments, timeout=300, **options):
    command = [find(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def run(*command, **options):
    """The output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{result.args} failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout.strip()


@contextlib.contextmanager
def running(program, *arguments, log, **options):
    """A process for the length of a block. The end of its log is shown if the block fails."""
    with log.open("a") as output:
        command = [find(program), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    except BaseException:
        print(f"--- {log.name}\n{log.read_text()[-3000:]}")
        raise
    finally:
        process.kill()
        process.wait()
