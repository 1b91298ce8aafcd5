"""The tokens by which writers and imports know their streams.

A table forgets a closed stream once its steps are evicted, unless its token ends in the mark.
So an import that is run again still learns how far it got, and brings no old step back.
"""

import hashlib

SIZE = 16
_MARK = b"IMPT"


def tag_of(token: bytes) -> int:
    """The part of a token that is in its stream's step ids and file names."""
    return int.from_bytes(token[:3], "big")


def for_import(token: bytes) -> bytes:
    return token[: SIZE - len(_MARK)] + _MARK


def is_imported(token: bytes) -> bool:
    return token.endswith(_MARK)


def digest(*facts: object) -> bytes:
    """A name for the data that `facts` describe, which is the same in every run."""
    return hashlib.blake2b(repr(facts).encode(), digest_size=SIZE).digest()
