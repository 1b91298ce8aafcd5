"""Folders of one .npz for each episode, as DreamerV2 and dreamerv3-torch write them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaysvc.client.values import count_steps
from replaysvc.core import stream_keys
from replaysvc.core.schema import Spec
from replaysvc.transfer import npz
from replaysvc.transfer.pieces import Piece, Source, Steps, Unreadable

_FOLDERS = (".", "train_eps", "train_episodes")
_NAME = re.compile(r"\d{8}T\d{6}.*-\d+\.npz", re.ASCII)


@dataclass
class _Episode(Piece):
    """Episodes share a stream, so one that lacks `is_first` gets it.

    Early files mark a termination only by a `discount` of 0, and get `is_terminal` from that.
    """

    path: Path

    def _check(self, archive: npz.Archive) -> npz.Archive:
        if _key(self.path, archive) != self.key:
            raise Unreadable("it changed during the import")
        return archive

    def specs(self) -> dict[str, Spec]:
        with npz.open_archive(self.path) as archive:
            specs = self._check(archive).specs
        added = ["is_first", "is_terminal"] if _has_discounts(specs) else ["is_first"]
        return dict.fromkeys(added, ("bool", ())) | specs

    def read(self) -> Iterator[Steps]:
        with npz.open_archive(self.path) as archive:
            for number, steps in enumerate(self._check(archive).slices()):
                is_first = np.zeros(count_steps(steps), bool)
                is_first[0] = number == 0
                ends = (
                    {"is_terminal": steps["discount"].reshape(-1) == 0}
                    if _has_discounts(archive.specs)
                    else {}
                )
                yield {"is_first": is_first} | ends | steps


def _has_discounts(specs: dict[str, Spec]) -> bool:
    return "discount" in specs and math.prod(specs["discount"][1]) == 1


def _key(path: Path, archive: npz.Archive) -> bytes:
    return stream_keys.digest("episode", path.name, archive.steps, archive.checksums)


def find_files(directory: Path) -> list[Path]:
    """Beside files that are named as those tools name them, any other .npz is a stray."""
    listed = [npz.list_files(directory / folder) for folder in _FOLDERS if (directory / folder).is_dir()]
    named = [[path for path in paths if _NAME.fullmatch(path.name)] for paths in listed]
    return sorted(next(filter(None, [*named, *listed]), []), key=_in_natural_order)


def _in_natural_order(path: Path) -> tuple[list[str], str]:
    return [part.zfill(32) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)], path.name


def scan(directory: Path) -> Source:
    source = Source([[]], of_episodes=True, action_leads_to_row=True, derived=("is_terminal",))
    for number, path in enumerate(find_files(directory)):
        try:
            with npz.open_archive(path) as archive:
                source.chains[-1].append(
                    _Episode(str(path), _key(path, archive), archive.steps, (number,), path)
                )
        except Unreadable as problem:
            source.break_chain(f"{path}: {problem}")
    return source
