"""A client process to cut off, freeze or kill: writers, a learner, and a sample that waits for good.

It prints `ready` once all are at work. At the end of its input it flushes, checks every step that it
wrote, and prints `whole`.
"""

import itertools
import logging
import sys
import threading

import replaysvc
from tests.support.steps import check_streams, check_windows, make_step
from tests.support.waiting import in_background

WRITERS = 32


def write(writers, stop):
    for t in itertools.count():
        for writer in writers:
            writer.add(make_step(writer.worker, t))
        if stop.wait(0.25):
            return t + 1


def learn(batches, stop):
    while not stop.wait(0.1):
        check_windows(next(batches))
    check_windows(next(batches))


def main(address):
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    store = replaysvc.connect(address, timeout=None)
    table, stop = store.create_table("train", 1_000_000), threading.Event()
    # A store each, since those of one store would share a call, and the server would have one thread for all.
    stores = [replaysvc.connect(address, timeout=None) for _ in range(WRITERS)]
    writers = [own.table("train").writer(worker) for worker, own in enumerate(stores)]
    writing = in_background(write, writers, stop)
    batches = table.batches(2, 2)
    next(batches)
    learning = in_background(learn, batches, stop)
    in_background(table.sample, 1, 100_000)
    while not table.stats()["waiting_learners"]:
        stop.wait(0.01)
    print("ready", flush=True)

    sys.stdin.read()
    stop.set()
    count = writing.result()
    learning.result()
    for writer in writers:
        writer.close()
    assert check_streams(table) == [(worker, 0, count) for worker in range(WRITERS)]
    print("whole", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
