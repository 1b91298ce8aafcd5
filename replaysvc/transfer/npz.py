"""Reads .npz files that nobody vouches for, a slice at a time, and writes them.

`numpy.load` would allocate whatever a header states, and decompress a whole array at once.
"""

import contextlib
import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from replaysvc.core import limits
from replaysvc.core.errors import SchemaError, quoted
from replaysvc.core.schema import Array, Spec, check_specs
from replaysvc.transfer.pieces import SLICE_BYTES, Steps, Unreadable

_MAX_HEADER_BYTES = 8192
_MAX_DEFLATE_RATIO = 1032  # the most that the method can reach
_MAX_TRANSPOSED_BYTES = 256 << 20  # arrays in Fortran order cannot be read in slices
_READ_HEADER = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, SyntaxError, OverflowError, RuntimeError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def list_files(directory: Path) -> list[Path]:
    """Hidden files are left out, as are folders and devices with such a name."""
    with os.scandir(directory) as entries:
        return [Path(e.path) for e in entries if e.name.endswith(".npz") and e.name[0] != "." and e.is_file()]


class _Member(NamedTuple):
    entry: zipfile.ZipInfo
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    transposed: bool


class Archive:
    """Arrays of one length. Opening it checks every size, and decompresses only the headers."""

    def __init__(self, file: zipfile.ZipFile, size: int, ignore: tuple[str, ...]) -> None:
        self._file = file
        entries = [entry for entry in file.infolist() if entry.filename.removesuffix(".npy") not in ignore]
        if len(entries) > limits.FIELDS or sum(entry.compress_size for entry in entries) > size:
            raise Unreadable("it lists more arrays, or more bytes, than it can hold")
        self._members = {entry.filename.removesuffix(".npy"): self._examine(entry) for entry in entries}
        try:
            self.specs: dict[str, Spec] = check_specs(
                {name: (member.dtype.name, member.shape[1:]) for name, member in self._members.items()}
            )
        except SchemaError as error:
            raise Unreadable(str(error)) from None
        lengths = sorted({member.shape[0] for member in self._members.values()})
        if len(lengths) > 1 or not 0 < lengths[0] <= limits.STREAM_STEPS:
            raise Unreadable(f"its arrays must have one length, above 0, and have {lengths[:8]}")
        self.steps = lengths[0]
        if sum(m.entry.file_size for m in self._members.values() if m.transposed) > _MAX_TRANSPOSED_BYTES:
            raise Unreadable(f"it has more than {_MAX_TRANSPOSED_BYTES} bytes of arrays in Fortran order")
        self._step_bytes = sum(member.entry.file_size for member in self._members.values()) // self.steps
        self.checksums = sorted((entry.filename, entry.CRC) for entry in entries)

    def _examine(self, entry: zipfile.ZipInfo) -> _Member:
        what = f"its array {quoted(entry.filename.removesuffix('.npy'))}"
        # Python bounds the output of no other method.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unreadable(f"{what} is compressed in a way that NumPy does not write")
        if entry.file_size > entry.compress_size * _MAX_DEFLATE_RATIO:
            raise Unreadable(
                f"{what} states {entry.file_size} bytes, which {entry.compress_size} cannot hold"
            )
        with self._file.open(entry) as data:
            head = io.BytesIO(data.read(_MAX_HEADER_BYTES))
        if (read_header := _READ_HEADER.get(np.lib.format.read_magic(head))) is None:
            raise Unreadable(f"{what} has an unknown version of the .npy format")
        shape, transposed, dtype = read_header(head)
        if dtype.kind not in "biufc":
            raise Unreadable(
                f"{what} has dtype {dtype}; only numbers and bools are read, and nothing is unpickled"
            )
        if not shape:
            raise Unreadable(f"{what} has no time axis")
        if head.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
            raise Unreadable(
                f"{what} has {entry.file_size} bytes, which does not fit its shape {quoted(shape)}"
            )
        return _Member(entry, head.tell(), shape, dtype, transposed)

    def slices(self) -> Iterator[Steps]:
        """Checksums are verified as the last slice is read."""
        steps = max(1, SLICE_BYTES // max(1, self._step_bytes))
        readers = [self._slices_of(member, steps) for member in self._members.values()]
        for arrays in zip(*readers, strict=True):
            yield dict(zip(self._members, arrays, strict=True))

    def _slices_of(self, member: _Member, steps: int) -> Iterator[Array]:
        with self._file.open(member.entry) as data:
            data.read(member.offset)
            whole = _read(data, member.shape[::-1], member.dtype).T if member.transposed else None
            for start in range(0, self.steps, steps):
                shape = (min(steps, self.steps - start), *member.shape[1:])
                yield _read(data, shape, member.dtype) if whole is None else whole[start : start + steps]


def _read(data: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(data.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


@contextlib.contextmanager
def open_archive(path: Path, ignore: tuple[str, ...] = ()) -> Iterator[Archive]:
    """Whatever goes wrong with the file within the block is raised as Unreadable."""
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file, path.stat().st_size, ignore)
    except _DAMAGE as error:
        raise Unreadable(f"it is damaged or cannot be read ({str(error)[:200]})") from None


def write(path: Path, steps: Steps) -> None:
    """Unlike `numpy.savez_compressed`, this takes any name for an array."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as file:
        for name, array in steps.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as data:
                np.lib.format.write_array(data, array, allow_pickle=False)
