"""Real file systems for tests that run as root."""

import contextlib
import os
import shutil
import subprocess

import pytest


def require(*programs):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, timeout=120)


@contextlib.contextmanager
def mounted(point, *arguments):
    point.mkdir(exist_ok=True)
    run("mount", *arguments, point)
    try:
        yield point
    finally:
        run("umount", "--lazy", point)


def require_mount(point, *arguments):
    """Skip where even root may not mount, as in most containers."""
    try:
        with mounted(point, *arguments):
            pass
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot mount here: {error.stderr.decode().strip()}")
