"""How release 0.1 said which part of a table a rank's values are."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

from shardemb.layout.grid import Rectangle

# In an optimizer's param group: for each Parameter, the checksum of its label, or 0.
CHECKSUMS = "shardemb_shards"

_KEY = re.compile(r"(.*)(\[[\d:,;]*\]of\d+x\d+)(?:\.(\w+))?", re.DOTALL)


class Label(str):
    """Such as "[0:4,0:2]of8x2": a rank's rectangles, and the table's shape."""

    @property
    def rectangles(self) -> list[Rectangle]:
        found = re.findall(r"(\d+):(\d+),(\d+):(\d+)", self)
        return [Rectangle(range(int(a), int(b)), range(int(c), int(d))) for a, b, c, d in found]

    @property
    def table_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.rpartition("of")[2].split("x")))

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.encode()) + 1


class Key(NamedTuple):
    """A table's key in a state dict, such as "tables.shard_user[0:4,0:2]of8x2.keys"."""

    parameter: str
    label: Label
    field: str | None  # of a keyed table


def parsed(key: object) -> Key | None:
    found = _KEY.fullmatch(key) if isinstance(key, str) else None
    return found and Key(found[1], Label(found[2]), found[3])


def name_in_collection(table: str) -> str:
    """That of a table's Parameter."""
    if table.isascii() and f"_{table}".isidentifier():
        return f"shard_{table}"
    return f"shardx_{table.encode(errors='surrogatepass').hex()}"
