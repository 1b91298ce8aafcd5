"""DreamerV3's replay folders: one file TIME-ID-SUCCESSOR-LENGTH.npz for each chunk of a worker's steps."""

import itertools
import re
import string
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from replaysvc.client.values import count_steps
from replaysvc.core import limits, stream_keys
from replaysvc.core.nested import names_under
from replaysvc.core.schema import DREAMER_LATENTS, Array, Spec
from replaysvc.transfer import npz
from replaysvc.transfer.pieces import Piece, Source, Steps, Unreadable, part_of, widened
from replaysvc.transfer.report import Tally
from replaysvc.transfer.stored import StoredTable

_NAME = re.compile(r"(\w+)-(\w+)-(\w+)-(\d{1,12})\.npz", re.ASCII)
_TIME = re.compile(r"\d{8}T\d{6}")
_STEP_ID = "stepid"
_DIGITS = string.digits + string.ascii_letters
_ID_DIGITS = 22
_CHUNK_STEPS = 1024
_CHUNK_BYTES = 64 << 20


@dataclass
class _Chunk(Piece):
    path: Path
    time: str
    id: str
    successor: str

    def _check(self, archive: npz.Archive) -> npz.Archive:
        # The releases that had `id` in place of `stepid` saved an unfinished chunk with its unused rows.
        padded = archive.steps > self.steps and "id" in archive.specs
        if archive.steps != self.steps and not padded:
            raise Unreadable(f"it has {archive.steps} steps, and its name says {self.steps}")
        return archive

    def specs(self) -> dict[str, Spec]:
        with npz.open_archive(self.path, (_STEP_ID,)) as archive:
            return self._check(archive).specs

    def read(self) -> Iterator[Steps]:
        with npz.open_archive(self.path, (_STEP_ID,)) as archive:
            left = self.steps
            for steps in self._check(archive).slices():  # to the end, where the checksums are
                if left > 0:
                    yield part_of(steps, 0, left)
                left -= count_steps(steps)


def _list_chunks(directory: Path) -> list[_Chunk]:
    """From names alone, so that an import with nothing left to do opens no file."""
    chunks = []
    for path in sorted(npz.list_files(directory)):
        if match := _NAME.fullmatch(path.name):
            time, own, successor, steps = match[1], match[2], match[3], int(match[4])
            if (_TIME.match(time) or len(own) == _ID_DIGITS) and 0 < steps <= limits.STREAM_STEPS:
                key = stream_keys.digest("dreamer", time, own)
                chunks.append(_Chunk(str(path), key, steps, (), path, time, own, successor))
    return chunks


def has_chunks(directory: str | Path) -> bool:
    return Path(directory).is_dir() and bool(_list_chunks(Path(directory)))


def find_folders(directory: Path) -> list[Path]:
    """The directory itself, or a log directory's training replay, which has a folder for each replica."""
    for folder in (directory, directory / "replay"):
        if has_chunks(folder):
            return [folder]
        if replicas := list(filter(has_chunks, sorted(folder.glob("[0-9]" * 5)))):
            return replicas
    return []


def scan(directory: Path) -> Source:
    chains = [chain for folder in find_folders(directory) for chain in _rejoin(_list_chunks(folder))]
    return Source(chains, mutable=DREAMER_LATENTS, action_leads_to_row=False)


def _rejoin(chunks: list[_Chunk]) -> Iterator[list[Piece]]:
    # Earlier releases saved a chunk again as it grew. Only its longest copy counts.
    left = {chunk.id: chunk for chunk in sorted(chunks, key=lambda chunk: chunk.steps)}
    followers = {chunk.successor for chunk in chunks}
    # Heads go first. Whatever remains after them is a loop, which may be entered anywhere.
    for first in sorted(chunks, key=lambda chunk: chunk.id in followers):
        chain: list[Piece] = []
        following, time = first.id, ""
        while chunk := left.pop(following, None):
            following, time = chunk.successor, max(time, chunk.time)  # a clock may have been set back
            chunk.order = time, len(chain)
            chain.append(chunk)
        if chain:
            yield chain


def export(table: StoredTable, directory: Path, tally: Tally) -> None:
    """DreamerV3 sorts by name, and needs a chunk before its successor and these before its own new ones."""
    newest = datetime.now() - timedelta(days=2)  # names are in local time, and may be read in another zone
    steps = min(_CHUNK_STEPS, max(1, _CHUNK_BYTES // max(1, table.schema.step_bytes)))
    for run in table.runs():
        own = uuid.uuid4().bytes
        slices = table.read_run(run, steps, tally)
        for start, arrays in _with_actions_taken(slices) if table.settings.action_leads_to_row else slices:
            if arrays is None:  # a gap: the last chunk names a successor that does not exist
                own = uuid.uuid4().bytes
                continue
            count = count_steps(arrays)
            time = newest - timedelta(microseconds=table.age(run[0], start))
            successor = uuid.uuid4().bytes
            name = f"{time:%Y%m%dT%H%M%SF%f}-{_spell(own)}-{_spell(successor)}-{count}.npz"
            npz.write(directory / name, widened(arrays) | {_STEP_ID: _step_ids(own, count)})
            tally.advance(count)
            own = successor


def _with_actions_taken(slices: Iterator[tuple[int, Steps | None]]) -> Iterator[tuple[int, Steps | None]]:
    """Move each action from the row that it led to back to where it was taken, as DreamerV3 has it."""
    for (start, steps), (_, following) in itertools.pairwise(itertools.chain(slices, [(0, None)])):
        if steps is None:
            yield start, None
            continue

        def moved(name: str, steps: Steps = steps, following: Steps | None = following) -> Array:
            last = np.zeros_like(steps[name][:1]) if following is None else following[name][:1]
            return np.concatenate((steps[name][1:], last))

        actions = {name: moved(name) for name in names_under("action", steps)}
        if "is_first" in steps:  # no action is taken at an episode's last row
            for array in actions.values():
                array[moved("is_first").reshape(-1) != 0] = 0
        yield start, steps | actions


def _spell(chunk_id: bytes) -> str:
    number = int.from_bytes(chunk_id, "big")
    base = len(_DIGITS)
    return "".join(_DIGITS[number // base**place % base] for place in reversed(range(_ID_DIGITS)))


def _step_ids(chunk_id: bytes, count: int) -> Array:
    indexes = np.arange(count, dtype=">u4").view(np.uint8).reshape(count, 4)
    return np.hstack((np.tile(np.frombuffer(chunk_id, np.uint8), (count, 1)), indexes))
