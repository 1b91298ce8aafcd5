"""The keys by which writers and imports know their streams. The proto and the files call one a `token`.

A table forgets a closed stream once its steps are evicted, unless its key ends in the mark.
So an import that is run again still learns how far it got, and brings no old step back.
"""

import hashlib

SIZE = 16
_MARK = b"IMPT"


def tag_of(key: bytes) -> int:
    """The part of a key that is in its stream's step ids and file names."""
    return int.from_bytes(key[:3], "big")


def for_import(key: bytes) -> bytes:
    return key[: SIZE - len(_MARK)] + _MARK


def is_imported(key: bytes) -> bool:
    return key.endswith(_MARK)


def digest(*facts: object) -> bytes:
    """A name for the data that `facts` describe, which is the same in every run."""
    return hashlib.blake2b(repr(facts).encode(), digest_size=SIZE).digest()
