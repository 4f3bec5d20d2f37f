"""Sizes and times as people write them."""

from __future__ import annotations

import math
import numbers
import re

_UNLIMITED = 1e100  # larger sizes are capped at this, so that sums of them stay finite
_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *(?:([{_PREFIXES}])(i?))?b?")


def parse_memory(memory: float | str, least: int = 1, name: str = "memory") -> int:
    """Bytes, from a number or a string such as "80GB" (10**9) or "1.5 GiB" (2**30)."""
    expected = f'{name} must be a number of bytes or a size such as "80GB", not {memory!r}'
    if isinstance(memory, str):
        match = _SIZE.fullmatch(memory.strip().lower())
        if match is None:
            raise ValueError(expected)
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        memory = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(expected)
    if not (1 <= memory < math.inf or memory == least):
        raise ValueError(expected)
    return round(min(memory, _UNLIMITED))


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} PB"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
