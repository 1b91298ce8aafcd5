"""Runs a test on a private machine: only loopback, an empty /run, and processes that all end with it."""

import functools
import os
import sys

import pytest

from tests.system.programs import ROOT, attempt

_INSIDE = "ISOLATED_TEST"
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
# The shell stays, as PID 1, to reap orphans.
_INIT = 'ip link set lo up && mount -t tmpfs tmpfs /run && "$@"; exit $?'


def is_isolated():
    return _INSIDE in os.environ


def isolated(test):
    """Run the test in a pytest of its own, since gRPC's threads cannot follow us into a namespace.

    Its fixtures are set up on both sides, so start processes in its body. It must take `tmp_path`.
    """
    if is_isolated():
        return test

    @functools.wraps(test)
    def relay(tmp_path, **fixtures):
        if (probe := attempt(*_UNSHARE, "true")).returncode:
            pytest.skip(f"cannot make namespaces: {probe.stderr}")
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        options = [
            "-qs",
            "--tb=short",
            "-oaddopts=",
            "-p",
            "no:cacheprovider",
            f"--basetemp={tmp_path}/inside",
        ]
        command = [*_UNSHARE, "bash", "-c", _INIT, "init", sys.executable, "-m", "pytest", *options, name]
        result = attempt(*command, cwd=ROOT, env=os.environ | {_INSIDE: "1"}, timeout=None)
        print(result.stdout, result.stderr)
        if result.returncode or "1 passed" not in result.stdout:
            pytest.fail("The isolated test failed: see its captured output.", pytrace=False)

    return relay
