"""The one checksum of files and payloads: plain CRC-32.

zlib-ng computes the same values as zlib, about ten times as fast. Every byte of a batch is
checked three times on its way, so that is a quarter of a server's work.
"""

from zlib_ng.zlib_ng import crc32, crc32_combine

__all__ = ["crc32", "crc32_combine"]
