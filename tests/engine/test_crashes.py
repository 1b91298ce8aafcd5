"""A kill or a power cut at every disk call, on a simulated disk."""

import itertools

import pytest

from tests.support.disk_faults import check_disk, crash_everywhere, record_crashes
from tests.support.promises import InspectedStore
from tests.support.simulated_disk import SimulatedDisk
from tests.support.workloads import WORKLOADS, Player, no_background_work  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("no_background_work")

REACHES = {
    "eviction": ["rename -0.chunk.tmp", "remove -0.chunk", "rename log.tmp"],
    "write_back": ["sync -0.patch", "rename -1.chunk.tmp", "remove -0.patch", "remove -1.patch"],
    "reservoir": ["sync -0.patch", "remove -0.chunk"],
    "tables": ["rename meta.tmp", "remove meta"],
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_promise_holds_after_a_crash_at_any_call(tmp_path, workload):
    counts, calls = crash_everywhere(tmp_path, workload, torn=1, recovery_every=200)
    assert counts["crashes in recovery"]
    for kind, ending in map(str.split, REACHES[workload]):
        assert any(call.startswith(f"{kind} ") and call.endswith(ending) for call in calls), (kind, ending)


def test_recovery_keeps_a_folded_chunk_until_its_successor_is_durable(tmp_path):
    player = Player(SimulatedDisk(tmp_path))
    crashes = record_crashes(player.disk, lambda: player.promises)
    with player.store:
        for line in WORKLOADS["write_back"][:7]:
            player.play(line)
    renamed = next(
        n for n, (call, *_) in enumerate(crashes) if call.startswith("rename") and "-1.chunk" in call
    )
    _, killed, promises = crashes[renamed + 1]
    in_recovery = record_crashes(killed, lambda: promises)
    InspectedStore(tmp_path, killed).close()
    removals = [disk for call, disk, _ in in_recovery if call.startswith("remove")]
    assert len(removals) == 2
    for pattern in itertools.product([False, True], repeat=3):
        check_disk(removals[1].power_cut(itertools.cycle(pattern).__next__), promises, pattern)


def test_the_check_notices_a_disk_that_ignores_fsync(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.simulated_disk.SimulatedFile.sync", lambda self: None)
    with pytest.raises(AssertionError):
        crash_everywhere(tmp_path, "tables", torn=0, recovery_every=1000)
