"""Programs that fork, spawn or forget to close. The arguments are a function's name, and its own."""

import contextlib
import gc
import multiprocessing
import os
import sys
import threading
import time

import numpy as np

import replaysvc
from replaysvc.client import lifetime
from tests.support.steps import check_windows, make_step, make_steps, write_steps
from tests.support.waiting import in_background

KEPT = []  # so that only the exit can flush them


def forget(table, worker):
    KEPT.append(table.writer(worker))
    KEPT[-1].extend(make_steps(worker, 0, 10))


def forget_after_main_thread(table, worker):
    writer = table.writer(worker)

    def write():
        threading.main_thread().join()
        writer.extend(make_steps(worker, 0, 10))

    threading.Thread(target=write).start()


def run_child(method, target, *arguments):
    child = multiprocessing.get_context(method).Process(target=target, args=arguments, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0, (method, child.exitcode)


def forget_everywhere(address):
    from replaysvc.client.transport.grpc_forks import SURVIVES_FORKS

    method = "fork" if SURVIVES_FORKS else "forkserver"  # whose children leave in the same way
    table = replaysvc.connect(address, timeout=60).table("train")
    forget(table, 0)
    table.writer(1).extend(make_steps(1, 0, 10))  # and dropped at once
    run_child(method, forget, table, 2)
    run_child("spawn", forget, table, 3)
    run_child(method, forget_after_main_thread, table, 4)
    forget_after_main_thread(table, 5)
    raise SystemExit(3)


def forget_in_process(directory):
    forget(replaysvc.open(directory).create_table("train", 100), 0)


def forget_while_server_is_gone(address):
    lifetime.EXIT_SECONDS = 0.5
    writer = replaysvc.connect(address, timeout=60).create_table("train", 100).writer()
    writer.add(make_step(0, 0))
    writer.flush()
    print("flushed", flush=True)
    sys.stdin.read()
    writer.add(make_step(0, 1))


def use_inherited(store, table, writer, batches, worker):
    with contextlib.suppress(replaysvc.Closed):
        writer.add(make_step(0, 0))
        raise AssertionError("two processes share a stream")
    writer.close()
    write_steps(table, worker, 10)
    for batch in (table.sample(32, 32), next(batches)):
        check_windows(batch)
        table.update(batch.step_ids, priorities=batch["t"])
    if worker % 2:
        store.close()


def be_refused(store, table, writer, batches, worker):
    fresh = replaysvc.connect(store._transport.name)
    for use in (store.tables, table.writer, lambda: table.sample(1, 1), lambda: next(batches), fresh.tables):
        try:
            use()
        except replaysvc.InvalidRequest as error:
            assert all(
                remedy in str(error) for remedy in ("spawn", "forkserver", "after the fork", "upgrade")
            )
        else:
            raise AssertionError(f"{use} was not refused")
    writer.close()
    if worker % 2:
        store.close()


def ignore_inherited(*inherited):
    for job in [in_background(time.sleep, 0.01) for _ in range(4)]:
        job.result(60)
    gc.collect()


def fork_while_busy(address, in_child="use_inherited"):
    """The parent is in the middle of calls at every fork, and must not notice the children."""
    store, stop = replaysvc.connect(address, timeout=60), threading.Event()
    table = store.table("train")
    writer, batches = table.writer(0), table.batches(32, 32)

    def write():
        while not stop.wait(0.002):
            writer.add(make_step(0, writer.position))

    def learn():
        while not stop.is_set():
            batch = next(batches)
            table.update(batch.step_ids, priorities=batch["t"])
            table.sample(1, 1), len(table)

    writer.extend(make_steps(0, 0, 100))
    check_windows(next(batches))
    jobs = [in_background(write), in_background(learn)]
    for worker in range(1, 1 + 6 * int(os.environ.get("FUZZ", "1"))):
        arguments = store, table, writer, batches, worker
        if worker % 3:
            run_child("fork", globals()[in_child], *arguments)
        elif child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            return globals()[in_child](*arguments)  # and leave through the interpreter's whole exit
    stop.set()
    for job in jobs:
        job.result(60)
    writer.close()
    print(writer.position)


def write_and_sample(table):
    with table.writer(1) as writer:
        writer.add(make_step(1, 0))
    check_windows(table.sample(1, 1))


def fork_often(address):
    """Each fork finds a thread of gRPC waiting on the parent's idle calls."""
    table = replaysvc.connect(address, timeout=60).table("train")
    with table.writer(0) as writer:
        for t in range(100):
            writer.add(make_step(0, t))
            writer.flush()
            table.update(table.sample(1, 1).step_ids, priorities=[1.0])
            table.flush()
            run_child("fork", write_and_sample, table)
    assert "GRPC_POLL_STRATEGY" not in os.environ


def fork_before_connecting(address):
    store = replaysvc.connect(address, timeout=60)
    for _ in range(3):
        run_child("fork", lambda: write_and_sample(store.table("train")))
    write_and_sample(store.table("train"))


def print_stack_size():
    print(threading.stack_size() > 0, flush=True)


def fork_around_a_connection(address):
    store = replaysvc.connect(address, timeout=60)
    run_child("fork", print_stack_size)
    store.tables()
    run_child("fork", print_stack_size)
    print_stack_size()
    store.close()
    gc.collect()
    run_child("fork", print_stack_size)


def sample_transitions(batches):
    assert all(next(batches).obs.shape == (4, 1) for _ in range(10))


def fork_with_transition_batches(address):
    buffer = replaysvc.ReplayBuffer(table=replaysvc.connect(address, timeout=60).table("train"))
    buffer.add([0.0], 0, 0.0, [1.0], False)
    batches = buffer.batches(4)
    sample_transitions(batches)
    run_child("fork", sample_transitions, batches)
    sample_transitions(batches)


def learn_after_main_has_ended(directory):
    def learn():
        threading.main_thread().join()
        with replaysvc.open(directory) as store:
            table = store.create_table("train", 100)
            with table.writer() as writer:
                writer.extend({"image": np.ones((10, 1 << 16), np.uint8)})
            with table.batches(8, 4) as batches:
                print(sum(next(batches)["image"].all() for _ in range(20)))

    replaysvc.open(directory).close()  # imports the engine, which an ending interpreter might refuse
    threading.Thread(target=learn).start()


def interrupt_while_decoders_start(directory):
    table = replaysvc.open(directory).create_table("train", 100)
    with table.writer() as writer:
        writer.extend({"image": np.ones((10, 1 << 16), np.uint8)})
    start = threading.Thread.start

    def interrupted(thread):
        start(thread)
        threading.Thread.start = start
        raise KeyboardInterrupt

    threading.Thread.start = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        table.sample(8, 4)
    print(table.sample(8, 4)["image"].all())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
