"""Sizes and counts as people write and read them."""

import re

from replaysvc.core import limits
from replaysvc.core.errors import SettingsError, quoted

_SIZE = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def parse_size(what: str, value: object) -> int:
    """Read a number of bytes. `256MiB` is binary and `256 MB` is decimal."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise SettingsError(f"{what} must be a size such as 256MiB or 2 GB, not {quoted(value)}.")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = round(min(float(number.replace("_", "")) * (1024 if binary else 1000) ** power, 1e30))
    return limits.check_int(what, value, 1, 1 << 62, SettingsError)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
