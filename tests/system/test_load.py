"""Many writers, short-lived writers, a slow disk and a huge batch. Run with -s to see the figures."""

import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import replaysvc
from tests.support.raw import open_channel
from tests.support.server import ServerProcess
from tests.support.steps import check_streams, check_windows, make_step, write_steps
from tests.support.usage import MiB, disk_bytes, usage
from tests.support.waiting import in_background, wait_until

SHORT = bool(os.environ.get("SHORT"))
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def connected(server):
    with replaysvc.connect(server.address, timeout=60) as store:
        yield store


def timed(function, *arguments, **options):
    began = time.monotonic()
    return function(*arguments, **options), time.monotonic() - began


def close_together(writers):
    """With no deadline, which closing their store would have."""
    for closing in [in_background(writer.close) for writer in writers]:
        closing.result(600)


def test_health_and_stats_answer_among_256_writers_and_8_learners(server, connected):
    table, stop = connected.create_table("train", 1_000_000), threading.Event()
    at_rest = usage(server.pid)
    # A connection each, as separate processes would have.
    stores = [replaysvc.connect(server.address, timeout=60) for _ in range(256 + 8)]
    writers = [store.table("train").writer(worker) for worker, store in enumerate(stores[:256])]

    def learn(store):
        with store.table("train").batches(8, 2) as batches:
            for count, batch in enumerate(batches, 1):
                check_windows(batch)
                if stop.wait(0.1):
                    return count

    learners = [in_background(learn, store) for store in stores[256:]]
    rounds, health_times, stats_times = 2 if SHORT else 10, [], []
    with open_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for t in range(rounds):
            for writer in writers:
                writer.add(make_step(writer.worker, t))
            reply, seconds = timed(check, health_pb2.HealthCheckRequest(), timeout=30)
            health_times.append(seconds)
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
            stats, seconds = timed(table.stats)
            stats_times.append(seconds)
            assert stats["writers"] == 256
    stop.set()
    batches = [learner.result(60) for learner in learners]
    busy = usage(server.pid)
    close_together(writers)
    for store in stores:
        store.close()
    print(f"\nhealth: median {np.median(health_times):.3f} s, worst {max(health_times):.3f} s")
    print(f"stats: median {np.median(stats_times):.3f} s, worst {max(stats_times):.3f} s; {batches=}\n{busy}")
    assert check_streams(table) == [(worker, 0, rounds) for worker in range(256)]
    # Under a steady trickle of calls, too.
    wait_until(lambda: len(table) and usage(server.pid).threads < at_rest.threads + 32)
    wait_until(lambda: usage(server.pid).sockets <= at_rest.sockets)


def test_closing_a_store_flushes_all_of_its_writers(server, connected, recwarn):
    table = connected.create_table("train", 1000)
    with replaysvc.connect(server.address, timeout=60) as store:
        writers = [store.table("train").writer(worker) for worker in range(16)]
        for writer in writers:
            writer.add(make_step(writer.worker, 0))
    assert len(check_streams(table)) == len(writers)
    assert not recwarn.list


def test_short_lived_writers_leak_nothing(server, connected):
    table = connected.create_table("train", 100)

    def churn(count):
        def work():
            for worker in range(count // 20):
                write_steps(table, worker, 3)

        for job in [in_background(work) for _ in range(20)]:
            job.result(1000)
        return usage(server.pid), usage(os.getpid()), disk_bytes(server.data)

    before = churn(60 if SHORT else 500)
    after = churn(200 if SHORT else 10_000)
    print("", *before, *after, sep="\n")
    for old, new in zip(before[:2], after[:2], strict=True):
        assert new.memory - old.memory < 8 * MiB
        assert new.files - old.files < 40
        assert new.threads - old.threads < 32
    assert after[2] - before[2] < 1 * MiB
    assert table.stats()["streams"] <= 40


def test_tables_that_are_unpickled_and_dropped_leave_no_connection(server, connected):
    """As when each task of a cluster is handed a table."""
    table = connected.create_table("train", 100)
    write_steps(table, 0, 10)
    before, pickled, count = usage(server.pid), pickle.dumps(table), 10 if SHORT else 200
    for _ in range(count):
        copy = pickle.loads(pickled)
        batch = copy.sample(1, 2)
        copy.update(batch.step_ids, priorities=np.ones((1, 2)))
    del copy
    wait_until(lambda: usage(server.pid).sockets <= before.sockets)
    assert table.stats()["updated"] == 2 * count


def test_a_one_step_stream_costs_far_less_than_a_chunk(server, connected):
    """A chunk of these steps is 12 MiB."""
    table, count = connected.create_table("train", 1_000_000), 32 if SHORT else 500
    frame = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with table.writer() as first:
        first.add({"image": frame})
    before = usage(server.pid), usage(os.getpid())
    writers = [table.writer(worker) for worker in range(count)]
    for writer in writers:
        writer.add({"image": frame})
    wait_until(lambda: len(table) == count + 1)
    after = usage(server.pid), usage(os.getpid())
    each = [(new.memory - old.memory) // count for old, new in zip(before, after, strict=True)]
    print(f"\nbytes for each open stream, in the server and the client: {each}")
    assert max(each) < 1 * MiB
    close_together(writers)


def test_fast_writers_wait_for_a_slow_disk_in_bounded_memory(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace, to slow the disk")
    count, seconds = (8, 2) if SHORT else (64, 40)
    slow = ["strace", "-D", "-f", "--seccomp-bpf", "-o", os.devnull, "-e", "trace=fsync,fdatasync"]
    slow += ["-e", "inject=fsync,fdatasync:delay_enter=100ms"]
    frames = np.random.default_rng(0).integers(0, 256, (32, 64, 64, 3), np.uint8)
    with (
        ServerProcess(tmp_path / "data", "--cache-size", "32MiB", prefix=slow) as server,
        replaysvc.connect(server.address, timeout=60) as store,
    ):
        table = store.create_table("train", 20_000, fields={"image": ("uint8", (64, 64, 3))})
        writers = [table.writer(worker, timeout=0.2) for worker in range(count)]
        before, end = (usage(server.pid), usage(os.getpid())), time.monotonic() + seconds

        def write(writer):
            waited = False
            while not waited or time.monotonic() < end:
                try:
                    writer.extend({"image": frames})
                except replaysvc.WriteTimeout:
                    waited = True

        for job in [in_background(write, writer) for writer in writers]:
            job.result(300)
        after = usage(server.pid), usage(os.getpid())
        stats = table.stats()
        grown = after[0].peak - before[0].peak, after[1].memory - before[1].memory
        print(
            f"\nserver peak +{grown[0] // MiB} MiB, client +{grown[1] // MiB} MiB, {stats['inserted']} steps"
        )
        assert stats["writer_waits"] + stats["waiting_writers"]
        assert grown[0] < 96 * MiB + count * 10 * MiB
        assert grown[1] < 32 * MiB + count * 28 * MiB

        server.kill()
        server.prefix = []  # the disk is quick again, and nothing that waited was dropped
        server.start()
        for writer in writers:
            writer.close(timeout=600)
        assert table.stats()["inserted"] == sum(writer.position for writer in writers)


def test_a_batch_of_500_mb(server, connected):
    """Noise, so that all of it crosses the network."""
    frames = np.random.default_rng(0).integers(0, 256, (200, 100_000), np.uint8)
    table = connected.create_table("train", 1000)
    with table.writer() as writer:
        writer.extend({"image": frames, "t": np.arange(200)})
    batch, seconds = timed(table.sample, 50, 101)
    print(f"\n{batch['image'].nbytes} bytes in {seconds:.1f} s; server {usage(server.pid)}")
    assert batch["image"].nbytes > 500e6
    for window, times in zip(batch["image"], batch["t"], strict=True):
        assert np.array_equal(window, frames[times[0] : times[0] + 101])
    wait_until(lambda: usage(server.pid).memory < 300 * MiB)
