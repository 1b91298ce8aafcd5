"""A flipped bit, a cut and a missing file, for every kind of file."""

import errno
import os

import pytest

import replaysvc
from replaysvc.engine.verify import verify
from tests.support import specimen
from tests.support.promises import InspectedStore, check_sample, rewrite, versioned_steps
from tests.support.server import run_cli
from tests.support.simulated_disk import SimulatedDisk, SimulatedFile
from tests.support.specimen import named, read_files, surviving_steps, write_files
from tests.support.workloads import no_background_work  # noqa: F401 (a fixture)

FILES = read_files(specimen.FOLDER)


def steps(worker, start, stop):
    return {(worker, position) for position in range(start, stop)}


UNSEALED = steps(0, 96, 103) | steps(1, 0, 7)
EVERY_STEP = steps(0, 0, 16) | steps(0, 40, 96) | UNSEALED
# The end of a file's name, and the steps that go with it.
CHUNKS_AND_PATCHES = {
    "080-0.chunk": steps(0, 80, 96),
    "048-1.chunk": steps(0, 48, 64),
    "000-0.chunk": steps(0, 0, 16),  # only the reservoir holds it
    "064-0.patch": steps(0, 64, 80),
    "000-0.patch": steps(1, 0, 7),  # of a chunk that is still in the log
}


def flip(at):
    def flipped(content):
        offset = at if isinstance(at, int) else int(len(content) * at)
        return content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :]

    return flipped


HARMS = {
    "flip in the version": flip(8),
    "flip in the header": flip(21),
    "flip in the middle": flip(0.5),
    "cut in half": lambda content: content[: len(content) // 2],
    "cut by a byte": lambda content: content[:-1],
    "emptied": lambda content: b"",
    "missing": lambda content: None,
}


def harm_file(path, ending, harm):
    """In place, so that it also reaches a store that has the file open."""
    file = path / named(FILES, ending)
    if (content := HARMS[harm](file.read_bytes())) is None:
        file.unlink()
    else:
        file.write_bytes(content)
    return file, content


def check_set_aside(file, content):
    if content is not None:
        assert (file.parent / "damaged" / file.name).read_bytes() == content


def check_healed(path, survivors, damaged_files=1):
    """The damage is dealt with once: it is not found again, and the table takes new steps."""
    assert [report.problems for report in verify(str(path))] == [[]]
    with replaysvc.open(path) as store:
        table = store.table("main")
        assert surviving_steps(table) == survivors
        with table.writer(2) as writer:
            writer.extend(versioned_steps(2, 0, 9))
        assert steps(2, 0, 9) <= surviving_steps(table)
        assert table.stats()["damaged_files"] == damaged_files


def open_damaged(path, ending, harm, caplog):
    """Return the steps that survive, and the table's stats."""
    write_files(path, FILES)
    file, content = harm_file(path, ending, harm)
    ((problem, *doubts),) = [report.problems for report in verify(str(path))]
    assert problem.startswith(file.name)
    assert all("unless the log lost the record" in doubt for doubt in doubts)
    with replaysvc.open(path) as store:
        table = store.table("main")
        assert table.settings.capacity == 70
        survivors, stats = surviving_steps(table), table.stats()
    assert stats["damaged_files"] == 1 + len(doubts)
    assert any(file.name in record.message and record.levelname == "ERROR" for record in caplog.records)
    check_set_aside(file, content)
    check_healed(path, survivors, stats["damaged_files"])
    return survivors, stats


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("ending", CHUNKS_AND_PATCHES)
def test_a_damaged_chunk_or_patch_costs_its_own_steps_only(tmp_path, caplog, ending, harm):
    survivors, stats = open_damaged(tmp_path, ending, harm, caplog)
    assert EVERY_STEP - survivors == CHUNKS_AND_PATCHES[ending]
    assert stats["lost_steps"] == len(CHUNKS_AND_PATCHES[ending])


@pytest.mark.parametrize(
    ("ending", "harm"),
    [("/meta", harm) for harm in HARMS] + [("/imports", harm) for harm in HARMS if harm != "missing"],
)
def test_a_damaged_meta_or_imports_file_costs_no_step(tmp_path, caplog, ending, harm):
    assert open_damaged(tmp_path, ending, harm, caplog)[0] == EVERY_STEP


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_log_costs_no_sealed_step(tmp_path, caplog, harm):
    survivors, _ = open_damaged(tmp_path, "/log", harm, caplog)
    assert survivors >= (
        EVERY_STEP if harm in ("flip in the version", "flip in the header") else EVERY_STEP - UNSEALED
    )


@pytest.mark.parametrize("harm", ["flip in the middle", "cut in half", "missing"])
@pytest.mark.parametrize("ending", ["080-0.chunk", "064-0.patch"])
def test_learners_get_whole_batches_when_a_file_is_damaged_while_it_is_served(backend, ending, harm):
    backend.stop()
    write_files(backend.data, FILES)
    table = backend.start().table("main")
    file, content = harm_file(backend.data, ending, harm)
    for seed in range(3):
        check_sample(batch := table.sample(64, 6, seed=seed, timeout=30))
        assert batch["t"].shape == (64, 6)
    stats = table.stats()
    assert (stats["damaged_files"], stats["lost_steps"], stats["sampled"]) == (1, 16, 6 + 3 * 64 * 6)
    start = min(CHUNKS_AND_PATCHES[ending])[1]
    assert table.streams()[0].ranges == ((40, start), (start + 16, 103))
    assert table.count_windows(6) == (start - 40 - 5) + (103 - start - 16 - 5) + 2
    check_set_aside(file, content)


@pytest.mark.parametrize("harm", ["flip in the middle", "missing"])
def test_folding_never_gives_damaged_bytes_a_new_checksum(tmp_path, harm):
    write_files(tmp_path, FILES)
    with replaysvc.open(tmp_path) as store:
        table = store.table("main")
        window = table.read(0, 80, 96)
        file, content = harm_file(tmp_path, "080-0.chunk", harm)
        for version in range(8, 16):
            rewrite(table, window, version)
        table.flush()
        assert table.stats()["damaged_files"] == 1
    check_set_aside(file, content)
    check_healed(tmp_path, EVERY_STEP - steps(0, 80, 96))


@pytest.mark.usefixtures("no_background_work")
@pytest.mark.parametrize("harm", ["cut in half", "missing"])
def test_a_log_that_is_lost_while_in_use_is_written_again_before_a_flush_returns(tmp_path, harm):
    write_files(tmp_path / "live", FILES)
    with replaysvc.open(tmp_path / "live") as store:
        harm_file(tmp_path / "live", "/log", harm)
        store.table("main").flush()
        write_files(tmp_path / "killed", read_files(tmp_path / "live"))
    check_healed(tmp_path / "killed", EVERY_STEP)


def test_a_flush_notices_that_its_open_patch_was_deleted(tmp_path):
    write_files(tmp_path, FILES)
    with replaysvc.open(tmp_path) as store:
        table = store.table("main")
        rewrite(table, table.read(0, 66, 67), 9)
        assert table.stats()["damaged_files"] == 0
        harm_file(tmp_path, "064-0.patch", "missing")
        table.flush()
        assert table.stats()["lost_steps"] == 16


def test_chunks_alone_are_enough_to_open_a_table(tmp_path):
    write_files(tmp_path, {name: content for name, content in FILES.items() if "-0000" in name})
    with replaysvc.open(tmp_path) as store:
        assert surviving_steps(store.table("main")) == steps(0, 0, 16) | steps(0, 32, 96)


def test_a_chunk_under_the_name_of_another_is_not_served(tmp_path):
    write_files(tmp_path, FILES | {named(FILES, "080-0.chunk"): FILES[named(FILES, "032-0.chunk")]})
    with replaysvc.open(tmp_path) as store:
        assert surviving_steps(store.table("main")) == EVERY_STEP - steps(0, 80, 96)


def test_a_chunk_that_the_disk_could_not_read_can_be_put_back(tmp_path, monkeypatch):
    name, read = named(FILES, "080-0.chunk"), SimulatedFile.read

    def read_all_but_one(file, offset, size):
        if file.size() == len(FILES[name]) and read(file, 0, file.size()) == FILES[name]:
            raise OSError(errno.EIO, "Input/output error")
        return read(file, offset, size)

    disk = SimulatedDisk.holding(tmp_path, FILES)
    with InspectedStore(tmp_path, disk) as store, monkeypatch.context() as patched:
        patched.setattr(SimulatedFile, "read", read_all_but_one)
        assert surviving_steps(store.table("main")) == EVERY_STEP - steps(0, 80, 96)
    write_files(tmp_path, {name.replace("damaged/", ""): content for name, content in disk.files().items()})
    check_healed(tmp_path, EVERY_STEP)


@pytest.mark.parametrize("ending", ["064-0.patch", "/log"])
def test_damage_found_on_a_full_disk_is_set_aside_once_there_is_room(tmp_path, ending):
    def full(kind, path):
        if kind in ("mkdir", "create", "write"):
            raise OSError(errno.ENOSPC, "No space left on device")

    name = named(FILES, ending)
    disk = SimulatedDisk.holding(tmp_path, FILES | {name: FILES[name][:-1]})
    disk.before_call = full
    with InspectedStore(tmp_path, disk) as store:
        survivors = surviving_steps(store.table("main"))
        disk.before_call = lambda kind, path: None
        store.table("main").flush()
        disk = disk.power_cut()
    assert disk.files()[f"{os.path.dirname(name)}/damaged/{os.path.basename(name)}"] == FILES[name][:-1]
    write_files(tmp_path, disk.files())
    check_healed(tmp_path, survivors)


def test_the_verify_command_names_every_damaged_file_and_changes_nothing(tmp_path):
    write_files(tmp_path, FILES)
    harms = {
        "/meta": "missing",
        "/log": "cut by a byte",
        "080-0.chunk": "flip in the middle",
        "048-1.chunk": "missing",
        "064-0.patch": "flip in the middle",
    }
    names = [harm_file(tmp_path, ending, harm)[0].name for ending, harm in harms.items()]
    before = read_files(tmp_path)
    result = run_cli("verify", tmp_path)
    assert result.returncode == 1
    assert [name for name in names if f": {name} " not in result.stdout] == []
    assert result.stdout.endswith("Damaged files: 5.\n")
    assert read_files(tmp_path) == before


def test_verify_refuses_what_is_not_a_data_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(replaysvc.InvalidRequest, match="holds no replaysvc tables"):
        verify(str(tmp_path))
    with pytest.raises(replaysvc.InvalidRequest, match="is not a directory"):
        verify(str(tmp_path / "notes.txt"))
