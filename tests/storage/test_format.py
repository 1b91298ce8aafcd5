"""A directory that version 1 of the format wrote must open whole, for good."""

import struct
import zlib

import pytest

import replaysvc
from replaysvc.engine.write import imports
from tests.support import specimen
from tests.support.promises import InspectedStore, Promise, check_table
from tests.support.server import run_cli
from tests.support.specimen import named, read_files, write_files

FILES = read_files(specimen.FOLDER)
KINDS = ["/meta", "/log", "/imports", "080-0.chunk", "064-0.patch"]


def test_version_1_opens_whole_and_again_after_it_was_rewritten(tmp_path):
    write_files(tmp_path, FILES)
    order = [(0, t) for t in range(101)] + [(1, t) for t in range(7)] + [(0, 101), (0, 102)]
    promise = Promise(True, (70,), {0: 0, 1: 1}, {0: 103, 1: 7}, order, specimen.VERSIONS, 4, (6, 6))
    for _ in range(2):
        with InspectedStore(tmp_path) as store:
            check_table(store, "main", promise)
            table = store.create_table("main", 70, **specimen.OPTIONS)
            assert [(s.worker, s.ranges, s.long_term) for s in table.streams()] == [
                (0, ((40, 103),), ((0, 16), (48, 64))),
                (1, ((0, 7),), ()),
            ]
            assert len(specimen.surviving_steps(table)) == 86
            plans = imports.load_or_forget(store.engine.table("main").state)
            assert list(plans.values()) == [specimen.PLAN]


def test_verify_passes_it_and_changes_nothing(tmp_path):
    write_files(tmp_path, FILES)
    result = run_cli("verify", tmp_path)
    assert result.returncode == 0, result
    assert result.stdout.splitlines() == ["table 'main': 94 steps in 7 whole chunks", "No damage found."]
    assert read_files(tmp_path) == FILES


@pytest.mark.parametrize("kind", KINDS)
def test_a_newer_version_is_refused_by_name_and_nothing_is_touched(tmp_path, kind):
    name = named(FILES, kind)
    preamble = FILES[name][:8] + struct.pack("<I", 2)
    files = FILES | {name: preamble + struct.pack("<I", zlib.crc32(preamble)) + FILES[name][16:]}
    # Recovery would otherwise delete the first of these, and set the second aside.
    files[f"{name}.tmp"] = files[named(FILES, "032-0.chunk")] = b"half a file"
    write_files(tmp_path, files)
    for _ in range(2):  # a refusal lets go of the lock
        with pytest.raises(replaysvc.StorageError, match=f"{name} has format version 2.* reads version 1"):
            replaysvc.open(tmp_path)
    assert read_files(tmp_path) == files
