"""Folders as other tools write them, and what a table or folder holds."""

import hashlib

import numpy as np

from tests.support.steps import assert_steps, make_steps


def chunk_id(worker, number):
    return f"{worker + 1:011d}{number:011d}"


def write_chain(folder, worker, lengths, first=0, start=0, **extra):
    """Chunks of one worker as DreamerV3 names them; those of all workers take turns in time."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, length in enumerate(lengths, first):
        time = f"20240101T120000F{number:03d}{worker:03d}"
        paths.append(
            folder / f"{time}-{chunk_id(worker, number)}-{chunk_id(worker, number + 1)}-{length}.npz"
        )
        steps = make_steps(worker, start, start + length) | {"stepid": np.zeros((length, 20), np.uint8)}
        np.savez_compressed(
            paths[-1], **steps, **{k: np.zeros((length, *shape), "f4") for k, shape in extra.items()}
        )
        start += length
    return paths


def held(table):
    """The (worker, start, stop) of each unbroken range, going by its checked contents."""
    found = []
    for stream in table.streams():
        for start, stop in stream.ranges:
            steps = table.read(stream.id, start, stop)
            worker, first = int(steps["worker"][0]), int(steps["t"][0])
            assert_steps(steps, worker, first, first + stop - start)
            found.append((worker, first, first + stop - start))
    return sorted(found)


def fingerprint(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in [folder, *folder.rglob("*")]
    }


def flip_byte(path, fraction=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * fraction)] ^= 0x40
    path.write_bytes(data)


def interrupt_after(monkeypatch, steps):
    """Press Ctrl-C once a transfer has counted that many steps."""
    from replaysvc.transfer.report import Tally

    advance = Tally.advance

    def counted(tally, more):
        advance(tally, more)
        if tally.steps >= steps:
            raise KeyboardInterrupt

    monkeypatch.setattr(Tally, "advance", counted)
