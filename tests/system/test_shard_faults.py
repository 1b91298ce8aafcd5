"""Three shards, each in a network namespace of its own, lose one to a kill and one to a partition."""

import contextlib
import itertools
import logging
import threading
import time

import pytest

import replaysvc
from tests.support.server import ServerProcess
from tests.support.steps import check_streams, check_windows, make_steps
from tests.support.waiting import in_background, wait_until
from tests.system.isolation import isolated
from tests.system.programs import SHORT, needs, run

pytestmark = [needs("nft"), pytest.mark.timeout(900)]

TOKEN, WORKERS, SLAB = "a-token-for-the-test", range(12), 16
# The long form outlasts every keepalive, and holds learners to the promised 5 s. CI may be too busy for that.
ROUNDS, OUTAGE_SECONDS, STALL_SECONDS = (1, 0, 20) if SHORT else (3, 20, 5)
DROP_ALL = """table inet partition {
    chain in { type filter hook input priority 0; policy drop; }
    chain out { type filter hook output priority 0; policy drop; }
}"""


class Shard:
    def __init__(self, number, folder):
        name, network = f"shard{number}", f"10.77.{number}"
        self.there = ["ip", "netns", "exec", name]
        run("ip", "netns", "add", name)
        run("ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name)
        for place, device, host in [([], name, 1), (self.there, "eth0", 2)]:
            run(*place, "ip", "address", "add", f"{network}.{host}/24", "dev", device)
            run(*place, "ip", "link", "set", device, "up")
        variables = {"REPLAYSVC_TOKEN": TOKEN}
        self.server = ServerProcess(folder / name, host=f"{network}.2", prefix=self.there, env=variables)

    def workers(self):
        with replaysvc.connect(self.server.address, token=TOKEN, timeout=60) as store:
            return {stream.worker for stream in store.table("train").streams()}

    @contextlib.contextmanager
    def killed(self):
        self.server.kill()
        yield
        self.server.start()

    @contextlib.contextmanager
    def partitioned(self):
        run(*self.there, "nft", "--file", "-", input=DROP_ALL)
        yield
        run(*self.there, "nft", "delete", "table", "inet", "partition")


class Load:
    """Actors that flush now and then, and two kinds of learner that check every batch."""

    def __init__(self, store):
        self.table = store.create_table("train", 30_000_000, selector=replaysvc.Prioritized())
        self.flushed = dict.fromkeys(WORKERS, 0)
        self.batches = {"sample": [], "batches": []}  # for each batch, its time and its workers
        self._stop = threading.Event()
        self._actors = [in_background(self._act, worker) for worker in WORKERS]
        self._learners = [in_background(self._learn, kind) for kind in self.batches]

    def _act(self, worker):
        with self.table.writer(worker) as writer:
            for stop in range(SLAB, 1_000_000, SLAB):
                writer.extend(make_steps(worker, stop - SLAB, stop))
                if stop % (5 * SLAB) == 0:
                    writer.flush()
                    self.flushed[worker] = stop
                if self._stop.wait(0.1):
                    break
        return worker, 0, stop

    def _learn(self, kind):
        with self.table.batches(16, 12) if kind == "batches" else contextlib.nullcontext() as prefetched:
            while not self._stop.wait(0.01):
                batch = next(prefetched) if prefetched else self.table.sample(16, 12)
                self.batches[kind].append((time.monotonic(), {worker for worker, _ in check_windows(batch)}))
                self.table.update(batch.step_ids, priorities=1 + batch["t"] % 2)

    def until(self, condition):
        def check():
            for future in (*self._actors, *self._learners):
                assert not future.done(), future.result()
            return condition()

        wait_until(check, timeout=120)

    def until_all_is_well_for(self, workers):
        """These workers flush anew, and each learner's last 20 batches show them all and no other."""
        before, began = dict(self.flushed), time.monotonic()
        self.until(lambda: all(self.flushed[worker] > before[worker] for worker in workers))
        for seen in self.batches.values():
            self.until(
                lambda seen=seen: (
                    len(seen) >= 20
                    and seen[-20][0] > began
                    and set().union(*(w for _, w in seen[-20:])) == workers
                )
            )

    def longest_stall(self, since):
        series = [[since, *(at for at, _ in list(seen) if at > since)] for seen in self.batches.values()]
        return max(later - earlier for times in series for earlier, later in itertools.pairwise(times))

    def finish(self):
        """The (worker, start, stop) of what was written."""
        self._stop.set()
        for learner in self._learners:
            learner.result(120)
        return [actor.result(120) for actor in self._actors]


@isolated
def test_learners_carry_on_and_nothing_is_lost(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    shards = [Shard(number, tmp_path) for number in range(3)]
    for starting in [in_background(shard.server.start) for shard in shards]:
        starting.result(180)
    everyone = set(WORKERS)
    with replaysvc.connect([shard.server.address for shard in shards], token=TOKEN, timeout=60) as store:
        load = Load(store)
        load.until_all_is_well_for(everyone)
        homes = {shard: shard.workers() for shard in shards}
        assert all(homes.values())
        assert sum(map(len, homes.values())) == len(everyone)

        faults = itertools.cycle([Shard.killed, Shard.partitioned])
        for shard, fault in zip((shards * 2)[: 2 * ROUNDS], faults, strict=False):
            caplog.clear()
            began = time.monotonic()
            with fault(shard):
                load.until_all_is_well_for(everyone - homes[shard])
                load.until(lambda began=began: time.monotonic() > began + OUTAGE_SECONDS)
                assert shard.server.address in caplog.text
            restored = time.monotonic()
            load.until_all_is_well_for(everyone)
            stall, rejoin = load.longest_stall(began), time.monotonic() - restored
            print(
                f"{fault.__name__}: learners stalled {stall:.2f} s; all was well {rejoin:.1f} s after its end"
            )
            assert stall < STALL_SECONDS

        written = load.finish()
        assert sorted(check_streams(load.table)) == written
        assert len(load.table) == sum(stop for _, _, stop in written)
        print(f"{len(load.table)} steps and {sum(map(len, load.batches.values()))} batches were checked")
