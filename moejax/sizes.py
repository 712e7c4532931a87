"""Numbers of bytes, as people write them."""

import re
from decimal import Decimal
from numbers import Real
from typing import Any

from moejax.errors import MoejaxError

_LARGEST_SIZE = 1 << 60
_PLAIN = re.compile(r"\d{4,19}")  # a shorter number has more likely lost its unit
_WITH_UNIT = re.compile(r"(?P<number>\d{1,19}(?:\.\d{1,19})?|\.\d{1,19})\s*(?:(?P<prefix>[KMGT])(?P<binary>I?)B?|B)")
_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}


def _bytes_in(text: str) -> Decimal:
    """Returns 0 if the text is not a size."""
    if _PLAIN.fullmatch(text):
        return Decimal(text)
    if match := _WITH_UNIT.fullmatch(text):
        return Decimal(match["number"]) * (1024 if match["binary"] else 1000) ** _POWERS[match["prefix"]]
    return Decimal(0)


def parse_size(what: str, size: object) -> int:
    """Parses a size such as "12GB" or "7.5GiB". A plain number counts bytes."""
    is_number = isinstance(size, Real) and not isinstance(size, bool)
    found: Any = size if is_number else _bytes_in(str(size).strip().upper())
    if not 1 <= found <= _LARGEST_SIZE:
        raise MoejaxError(f"{what} is a size such as 500MB, 12GB or 7.5GiB, not {size!r:.60}")
    return int(found)


def in_words(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
