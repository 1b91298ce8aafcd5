"""The preamble that starts every file: its kind and format version, checksummed.

The checksum tells a newer version from a flipped bit.
"""

import errno
import struct

from replaysvc.codec.checksum import crc32
from replaysvc.core.errors import StorageError

VERSION = 2
META, LOG, MANIFEST, IMPORTS = b"RSVCMETA", b"RSVC_LOG", b"RSVCMNFT", b"RSVCIMPT"
SEGMENT, PATCH, PRIORITIES, CHECKPOINT = b"RSVCSGMT", b"RSVCPTCH", b"RSVCPRIO", b"RSVCCKPT"
FORMAT_1_CHUNK = b"RSVCCHNK"

# Errors that speak of the file. Others, such as too many open files, speak of the process.
LOST_FILE = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.EBADMSG)
_PREAMBLE = struct.Struct("<8sI")
_CRC = struct.Struct("<I")
PREAMBLE_BYTES = _PREAMBLE.size + _CRC.size


class Damage(Exception):
    """A file does not hold what was written to it."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")


def unreadable(name: str, error: OSError) -> Damage:
    return Damage(name, "is missing" if error.errno == errno.ENOENT else f"cannot be read: {error.strerror}")


def with_checksum(data: bytes) -> bytes:
    return data + _CRC.pack(crc32(data))


def without_checksum(data: bytes) -> bytes | None:
    """What `with_checksum` was given, or None if it was changed since."""
    body = data[: -_CRC.size]
    return body if body and with_checksum(body) == data else None


def preamble(kind: bytes) -> bytes:
    return with_checksum(_PREAMBLE.pack(kind, VERSION))


def check_preamble(data: bytes, kind: bytes, name: str) -> None:
    body = without_checksum(data[:PREAMBLE_BYTES])
    if body is None or len(body) != _PREAMBLE.size or body[:8] != kind:
        raise Damage(name, "has a damaged preamble")
    version = _PREAMBLE.unpack(body)[1]
    if not 1 <= version <= VERSION:
        raise StorageError(
            f"{name} has format version {version}, and this replaysvc reads versions up to {VERSION}. "
            "Nothing was changed. Upgrade replaysvc to open it."
        )
