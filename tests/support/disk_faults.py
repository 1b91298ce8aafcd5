"""Plays a workload with a crash, or an error, at each call that it makes to the disk."""

import errno
import os
import random
from collections import Counter

from replaysvc import StorageFull
from tests.support.promises import InspectedStore, check_checkpoints, check_store, versioned_steps
from tests.support.simulated_disk import SimulatedDisk
from tests.support.workloads import WORKLOADS, Player


def _copied(promises):
    return {name: promise.copy() for name, promise in dict(promises).items()}


def record_crashes(disk, promises):
    """A list that gains (where, the disk after a kill, what was promised) before each change."""
    crashes = []

    def record(kind, path):
        if kind != "open":
            crashes.append((f"{kind} {os.path.basename(path)}", disk.killed(), _copied(promises())))

    disk.before_call = record
    return crashes


def _power_cuts(disk, rng, torn):
    return [disk.power_cut()] + [disk.power_cut(lambda: rng.random() < 0.7) for _ in range(torn)]


def check_disk(disk, promises, where):
    try:
        with InspectedStore(disk.path, disk) as store:
            check_store(store, promises)
            check_checkpoints(store, promises)
    except BaseException as error:
        print(f"{type(error).__name__} after {where}")
        raise


def _write_more(store, promises):
    promise = promises["main"]
    inserted = store.table("main").stats()["inserted"]
    if promise.or_else and inserted == len(promise.or_else.order):
        promise = promises["main"] = promise.or_else.copy()
    promise.order, promise.or_else = promise.order[:inserted], None
    promise.streams[99] = (writer := store.table("main").writer(99, timeout=60)).stream
    promise.order += [(99, position) for position in range(9)]
    with writer:
        writer.extend(versioned_steps(99, 0, 9))
    promise.flushed[99] = 9


def _crash_in_recovery(disk, promises, where, rng):
    """Recover and carry on, with a power cut at each call of that. Return how many there were."""
    crashes = record_crashes(disk, lambda: promises)
    with InspectedStore(disk.path, disk) as store:
        if "main" in store.tables():
            _write_more(store, promises)
    for again, killed, promised in crashes:
        check_disk(_power_cuts(killed, rng, 1)[1], promised, f"{where}, then a power cut before {again}")
    check_disk(disk.power_cut(), promises, f"{where}, recovery and a power cut")
    return len(crashes)


def crash_everywhere(path, workload, *, torn, recovery_every, every=1):
    """Check a kill, a power cut and `torn` partial ones before `every`th call. Return counts and calls."""
    disk, rng, counts = SimulatedDisk(path), random.Random(0), Counter()
    player = Player(disk)
    crashes = record_crashes(disk, lambda: player.promises)
    try:
        for line in WORKLOADS[workload]:
            player.play(line)
            disk.before_call("returning from", line[0])
    finally:
        player.store.close()
    checked = set()
    for number, (call, killed, promises) in enumerate(crashes):
        where = f"a crash before call {number}, {call}"
        for crashed in () if number % every else (killed.killed(), *_power_cuts(killed, rng, torn)):
            counts["crashes"] += 1
            if (outcome := hash((frozenset(crashed.files().items()), repr(promises)))) not in checked:
                checked.add(outcome)
                check_disk(crashed, promises, where)
        if number % recovery_every == recovery_every // 2:
            for crashed in (killed.killed(), _power_cuts(killed, rng, 1)[1]):
                counts["crashes in recovery"] += _crash_in_recovery(crashed, _copied(promises), where, rng)
    return counts, [call for call, *_ in crashes]


class Fault:
    """Fails one call. A full disk then stays full until `clear`."""

    _NEED_ROOM = ("create", "write", "mkdir")

    def __init__(self, call, number):
        self.where = None
        self._countdown, self._number, self._full = call, number, False

    def __call__(self, kind, path):
        self._countdown -= 1
        if self._countdown == -1:
            self.where = f"{errno.errorcode[self._number]} at {kind} {os.path.basename(path)}"
            if kind == "open":  # EIO would rightly count as damage
                self._number = errno.EMFILE
            self._full = self._number == errno.ENOSPC
        elif not (self._full and kind in self._NEED_ROOM):
            return
        raise OSError(self._number, os.strerror(self._number))

    def clear(self):
        self._full = False

    def reported(self, error):
        assert self.where, error
        assert isinstance(error, StorageFull) == (self._number == errno.ENOSPC), (self.where, error)
        self.clear()


def fail_once(path, workload, call, number):
    """Play to the end despite the error. Return False if the workload has fewer calls."""
    disk, rng = SimulatedDisk(path), random.Random(call)
    fault = disk.before_call = Fault(call, number)
    player, moments = Player(disk, fault.reported), []
    try:
        for line in WORKLOADS[workload]:
            player.play(line)
            if fault.where:
                fault.clear()
                moments.append((disk.killed(), _copied(player.promises)))
        disk.before_call = lambda kind, path: None
        check_store(player.store, player.promises)
    except BaseException as error:
        print(f"{type(error).__name__} after {fault.where}, call {call}")
        raise
    finally:
        player.store.close()
    # A flush that hid a failed fsync shows here, as steps or values that are gone.
    for killed, promises in moments[:2] + moments[2:][-1:]:
        for crashed in _power_cuts(killed, rng, 1):
            check_disk(crashed, promises, f"{fault.where}, call {call}, and a power cut")
    return fault.where is not None


def fail_everywhere(path, workload, number, *, first=0, every=1):
    """Return how many calls were failed."""
    count = 0
    while fail_once(path, workload, first + count * every, number):
        count += 1
    return count
