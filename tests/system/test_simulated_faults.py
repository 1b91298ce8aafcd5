"""The exhaustive form of tests/engine/test_crashes.py and tests/engine/test_disk_errors.py."""

import errno
import os

import pytest

from tests.support.disk_faults import crash_everywhere, fail_everywhere
from tests.support.workloads import WORKLOADS, no_background_work  # noqa: F401 (a fixture)

pytestmark = [
    pytest.mark.skipif(bool(os.environ.get("SHORT")), reason="the short form is in tests/"),
    pytest.mark.timeout(3600),
    pytest.mark.parametrize("workload", WORKLOADS),
]


@pytest.mark.usefixtures("no_background_work")
def test_a_crash_at_every_call_and_again_in_recovery(tmp_path, workload):
    counts, calls = crash_everywhere(tmp_path, workload, torn=3, recovery_every=5)
    print(workload, len(calls), "calls", dict(counts))


def test_a_crash_at_every_call_with_the_background_threads_running(tmp_path, workload):
    counts, calls = crash_everywhere(tmp_path, workload, torn=2, recovery_every=1000)
    print(workload, len(calls), "calls", dict(counts))


@pytest.mark.usefixtures("no_background_work")
@pytest.mark.parametrize("error", ["EIO", "ENOSPC"])
def test_an_error_at_every_call(tmp_path, workload, error):
    print(workload, fail_everywhere(tmp_path, workload, getattr(errno, error)), "calls failed with", error)
