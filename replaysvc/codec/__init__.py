"""Parts: a few rows of one column, packed. The same bytes are sent, logged and stored."""

from replaysvc.codec.framing import HEADER, BadPart, Bytes, Run, rows_in
from replaysvc.codec.parts import cut, decode, decode_into, encode, encode_plain, join, join_runs, verify

__all__ = ["HEADER", "BadPart", "Bytes", "Run", "rows_in"]
__all__ += ["cut", "decode", "decode_into", "encode", "encode_plain", "join", "join_runs", "verify"]
