"""The keys of a table's stored rows: our own `keys`, or TorchRec's managed collisions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from shardemb.checkpoint.foreign.stored import BAND_BYTES, Stored
from shardemb.table.blocks import Block
from shardemb.table.storage import StoredKeys

_RAW_IDS, _ROWS, _HASHED = (
    "_mch_sorted_raw_ids",
    "_mch_remapped_ids_mapping",
    "_hash_zch_identities",
)
# What each kind of list has in a place that no key has taken.
_EMPTY = {"keys": None, _RAW_IDS: torch.iinfo(torch.int64).max, _HASHED: -1}


def stored_keys(key: str, rows: int, fields: Mapping[str, Stored], prefix: str = "") -> StoredKeys:
    """For a table of so many stored `rows`, or with a `prefix` for another list of its fields."""
    name = next((name for name in _EMPTY if prefix + name in fields), None)
    if name is None or (name == _RAW_IDS and _ROWS not in fields):
        raise KeyError(
            f"{key!r} is keyed, but the checkpoint has neither its keys nor the raw ids of a "
            "managed-collision module for it. To load rows by number, use a Table."
        )
    lists = [fields[prefix + name], *([fields[_ROWS]] if name == _RAW_IDS else [])]
    for own in lists:
        if own.dtype != torch.int64:
            raise TypeError(f"the keys of {key!r} are {own.dtype}, not int64")
        if own.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"{key!r} has {rows:,} rows, but keys of shape {own.shape}")

    def bands() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for first in range(0, rows, BAND_BYTES // 8):
            numbers = torch.arange(first, min(rows, first + BAND_BYTES // 8), device="cpu")
            keys = torch.empty_like(numbers)
            for own, values in zip(lists, (keys, numbers), strict=False):
                dims = len(own.shape)
                own.read([Block((first, 0)[:dims], values.view((-1, 1)[:dims]), False)])
            if (empty := _EMPTY[name]) is not None:
                keys, numbers = keys[keys != empty], numbers[keys != empty]
            if ((numbers < 0) | (numbers >= rows)).any():
                raise ValueError(f"a key of {key!r} is mapped to a row outside its {rows:,}")
            yield keys, numbers

    return StoredKeys(rows, bands())
