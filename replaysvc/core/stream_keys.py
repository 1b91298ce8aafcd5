"""The keys by which writers and imports know their streams. The proto and the files call one a `token`.

A table forgets a closed stream once its steps are evicted, unless its key ends in the mark.
So an import that is run again still learns how far it got, and brings no old step back.
"""

import hashlib
import os

import numpy as np

from replaysvc.core.schema import Array

SIZE, TAG_SIZE = 16, 3
_MARK = b"IMPT"


def tag_of(key: bytes) -> int:
    """The part of a key that is in its stream's step ids."""
    return int.from_bytes(key[:TAG_SIZE], "big")


def tags_of(keys: Array) -> Array:
    """As `tag_of`, for a uint8 array with a row for each key."""
    tags: Array = np.ascontiguousarray(keys).view(">u4")[:, 0].astype(np.int64) >> 8
    return tags


def with_tag(tag: int) -> bytes:
    """A key that no writer has, for a stream whose own was lost."""
    return tag.to_bytes(TAG_SIZE, "big") + os.urandom(SIZE - TAG_SIZE)


def for_import(key: bytes) -> bytes:
    return key[: SIZE - len(_MARK)] + _MARK


def is_imported(key: bytes) -> bool:
    return key.endswith(_MARK)


def are_imported(keys: Array) -> Array:
    imported: Array = (keys[:, -len(_MARK) :] == np.frombuffer(_MARK, np.uint8)).all(axis=1)
    return imported


def digest(*facts: object) -> bytes:
    """A name for the data that `facts` describe, which is the same in every run."""
    return hashlib.blake2b(repr(facts).encode(), digest_size=SIZE).digest()
