"""A real server on a disk that is really full, and with errors injected into its system calls."""

import contextlib
import os
import subprocess

import pytest

import replaysvc
from tests.support.load import Load, check_directory
from tests.support.mounts import mounted, require, require_mount
from tests.support.promises import check_sample, versioned_steps
from tests.support.server import ServerProcess
from tests.support.waiting import wait_until

SHORT = bool(os.environ.get("SHORT"))
TMPFS = ("-t", "tmpfs", "-o", "size=16m", "tmpfs")
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def small_disk(tmp_path):
    require()
    require_mount(tmp_path / "disk", *TMPFS)
    with mounted(tmp_path / "disk", *TMPFS) as point:
        yield point


def fill(disk):
    def is_full():
        with contextlib.suppress(OSError), open(disk / "ballast", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        return os.statvfs(disk).f_bavail == 0

    wait_until(is_full)  # the server may free a block at any moment


def test_a_table_that_outgrows_its_disk_stops_at_the_reserve(small_disk, tmp_path):
    server = ServerProcess(small_disk / "data", log_path=tmp_path / "server.log")
    with server, replaysvc.connect(server.address, timeout=60) as store:
        table = store.create_table("main", 10**6, chunk_size=256)
        writer = table.writer(0)
        with pytest.raises(replaysvc.StorageFull, match="disk is full"):
            for _ in range(100):
                writer.extend(versioned_steps(0, writer.position, writer.position + 300))
                writer.flush()
        check_sample(table.sample(8, 300, timeout=30))
        assert len(table) > 9000
        table.configure(capacity=2000)
        wait_until(lambda: table.stats()["inserted"] == writer.position)
        writer.close()
        assert table.streams()[0].ranges == ((writer.position - 2000, writer.position),)
    assert "ERROR" not in server.log, "the reserve did not keep its own writes from failing"


def test_a_disk_filled_by_others_serves_samples_restarts_and_resumes(small_disk, tmp_path):
    with ServerProcess(small_disk / "data", log_path=tmp_path / "server.log") as server:
        with Load(server.address) as load, replaysvc.connect(server.address, timeout=60) as store:
            for stop in (server.kill,) if SHORT else (server.kill, server.stop) * 3:
                load.wait_for_progress()
                load.errors.clear()
                wait_until(lambda: fill(small_disk) or load.errors)
                check_sample(store.table("main").sample(8, 20, timeout=30))
                stop()
                fill(small_disk)
                server.start()
                check_sample(store.table("main").sample(8, 20, timeout=30))
                assert store.table("main").stats()["inserted"] >= sum(load.promised().flushed.values())
                assert {type(error) for error in load.errors} == {replaysvc.StorageFull}
                (small_disk / "ballast").unlink()
            load.wait_for_progress()
        server.kill()
    check_directory(server.data, load.promise)


# strace counts each thread's calls, and these spare the first few, which start the server.
INJECTIONS = {
    "fdatasync": "fdatasync:error=EIO:when=4+17",
    "fsync": "fsync:error=EIO:when=6+11",
    "write": "pwritev,pwritev2:error=ENOSPC:when=20+53",
    "rename": "?rename,renameat,renameat2:error=EIO:when=3+11",
    "unlink": "?unlink,unlinkat:error=EIO:when=2+7",
}


def traced(tmp_path, injections):
    """With -D the server stays this process's child, so that killing it ends strace too."""
    require("strace")
    calls = ",".join(injection.split(":")[0] for injection in injections)
    prefix = [
        "strace",
        "-D",
        "-f",
        "-qq",
        "-Z",
        "--seccomp-bpf",
        "-o",
        tmp_path / "trace",
        f"-etrace={calls}",
    ]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).stderr:
        pytest.skip("strace may not trace here")
    prefix += [f"-einject={injection}" for injection in injections]
    return ServerProcess(tmp_path / "data", prefix=prefix, env={"PYTHONDONTWRITEBYTECODE": "1"})


@pytest.mark.parametrize("calls", ["all"] if SHORT else ["all", *INJECTIONS])
def test_injected_errors_are_reported_and_outlived(tmp_path, calls):
    injections = list(INJECTIONS.values()) if calls == "all" else [INJECTIONS[calls]]

    def injected():
        return (tmp_path / "trace").read_text().count("(INJECTED)")

    with traced(tmp_path, injections) as server:
        with Load(server.address) as load:
            while injected() < (15 if SHORT else 40):
                load.wait_for_progress()
            load.wait_for_progress()
        server.kill()
    assert load.errors or "cannot write to disk" in server.log
    assert "Traceback" not in server.log
    check_directory(server.data, load.promise)
    print(f"{calls}: {injected()} errors injected, {len(load.errors)} seen by clients")
