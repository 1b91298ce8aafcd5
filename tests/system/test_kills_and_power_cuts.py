"""A real server dies again and again under clients that live on."""

import contextlib
import os
import random
import shutil
import time

import pytest

from tests.support.load import Load, check_directory
from tests.support.mounts import mounted, require, require_mount, run
from tests.support.server import ServerProcess

SHORT = bool(os.environ.get("SHORT"))
KILLS, POWER_CUTS = (6, 3) if SHORT else (200, 20)
# With no commit by the clock, only an fsync stores anything.
LOOP = ("-o", "loop,commit=600")

pytestmark = pytest.mark.timeout(3600)


def kill_at_some_moment(server, load, rng):
    load.wait_for_progress()
    time.sleep(rng.random() * 0.3)
    server.kill()
    return load.promised()


def check_copy(data, promise, scratch):
    """On a copy, so that the next server has to do its own recovery."""
    shutil.copytree(data, scratch)
    check_directory(scratch, promise)
    shutil.rmtree(scratch)


def kill_during_recovery(server):
    """Recovery ends by writing a new log, so kill the server as soon as that shows."""
    (log,) = server.data.glob("table-*/wal")
    draft = log.with_suffix(".tmp")
    old_log, had_draft = log.stat().st_ino, draft.exists()
    server.launch()
    while server.process.poll() is None and log.stat().st_ino == old_log and draft.exists() == had_draft:
        time.sleep(0.0005)
    server.kill()


def test_kills_lose_nothing_flushed_and_clients_carry_on(tmp_path):
    rng = random.Random(0)
    with ServerProcess(tmp_path / "data") as server:
        with Load(server.address) as load:
            for kill in range(KILLS):
                promise = kill_at_some_moment(server, load, rng)
                if kill % 10 == 5:
                    kill_during_recovery(server)
                check_copy(server.data, promise, tmp_path / "copy")
                server.start()
            load.wait_for_progress()
        server.kill()
    check_directory(server.data, load.promise)
    assert load.errors == []
    assert "ERROR" not in server.log
    print(f"{KILLS} kills: {sum(load.promise.flushed.values())} steps, {load.batches} batches rewritten")


def device_contents(image):
    """What the mounted device holds now. The kernel may be writing, so read until two reads agree."""
    contents = image.read_bytes()
    while contents != (contents := image.read_bytes()):
        pass
    return contents


def test_power_cuts_lose_nothing_flushed_and_clients_carry_on(tmp_path):
    require("mkfs.ext4")
    rng, image, point = random.Random(0), tmp_path / "disk.img", tmp_path / "disk"
    run("mkfs.ext4", "-q", "-b", 4096, "-E", "lazy_itable_init=0,lazy_journal_init=0", image, "48M")
    require_mount(point, *LOOP, image)
    server = ServerProcess(point / "data", log_path=tmp_path / "server.log")
    with contextlib.ExitStack() as disk, contextlib.ExitStack() as processes:
        disk.enter_context(mounted(point, *LOOP, image))
        processes.enter_context(server)
        unsynced_files_lost = 0
        with Load(server.address) as load:
            for _ in range(POWER_CUTS):
                promise = kill_at_some_moment(server, load, rng)
                (point / "canary").write_text("never synced")
                contents = device_contents(image)
                disk.close()
                image.unlink()
                image.write_bytes(contents)
                disk.enter_context(mounted(point, *LOOP, image))
                unsynced_files_lost += not (point / "canary").exists()
                (point / "canary").unlink(missing_ok=True)
                check_copy(server.data, promise, tmp_path / "copy")
                server.start()
            load.wait_for_progress()
        server.kill()
        check_directory(server.data, load.promise)
    image.unlink()
    assert unsynced_files_lost, "these were no power cuts"
    assert load.errors == []
    assert "ERROR" not in server.log
    print(f"{POWER_CUTS} power cuts, {unsynced_files_lost} of which lost the canary: {load.promise.flushed}")
