"""Keyed tables in checkpoints: one row block's keys after another's, as an ordinary matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardemb.keyed.contents import WAITING, KeyedContents
from shardemb.keyed.key_map import positions_of
from shardemb.keyed.shard import KeyedShard
from shardemb.runtime import growing
from shardemb.table.blocks import Block, Spread
from shardemb.table.storage import Commit, Listing, Named, StoredKeys

Read = Callable[[Mapping[str, Spread]], None]
# For each block of rows: the position at which it starts, and how many keys it has.
_Blocks = list[tuple[int, int]]


class _Rows(NamedTuple):
    """This rank's keys among the `total` of a checkpoint: from `first` on, or `chosen`."""

    total: int
    first: int
    size: int
    chosen: torch.Tensor | None = None


class KeyListing(Listing):
    is_staged = True

    def __init__(
        self, table: KeyedShard, key: str, contents: KeyedContents, rows: list[_Rows]
    ) -> None:
        """`rows` are those of the stored keys, and those of the waiting ones."""
        self._table, self._contents, self._rows = table, contents, rows[0]
        self.entries = {
            prefix + name: self.spread(values, own)
            for prefix, columns, own in zip(_prefixes(key), contents[:2], rows, strict=True)
            for name, values in columns.items()
        }

    def spread(self, state: torch.Tensor, rows: _Rows | None = None) -> Spread:
        table, dims, rows = self._table, state.dim(), rows or self._rows
        offsets, is_written = (rows.first, table.columns.start), dims == 2 or table.counts_keys()
        block = Block(offsets[:dims], state[: rows.size], is_written, rows.chosen)
        return Spread((rows.total, table.dim)[:dims], state.dtype, [block])

    def room(self, rowwise: bool, dtype: torch.dtype, present: Any) -> torch.Tensor:
        shape = self._rows.size, len(self._table.columns)
        where = self._table.local.device, self._table.offload
        return growing.zeros(shape[:1] if rowwise else shape, dtype, *where)

    def plan_commit(self) -> Commit:
        return self._table.plan_replacement(self._contents, copy=False)


def to_save(table: KeyedShard, key: str, summaries: Sequence[Any], header: Any) -> Listing:
    """Each rank's summary has its positions, and its numbers of stored and of waiting keys."""
    contents, rows = table.contents(), []
    for part, prefix in enumerate(_prefixes(key)):
        blocks = sorted({(own.start, counts[part]) for own, *counts in summaries if own})
        header.setdefault("key_blocks", {})[prefix] = blocks
        first = sum(size for start, size in blocks if start < table.positions.start)
        own = summaries[table.group.rank][1 + part]
        rows.append(_Rows(sum(size for _, size in blocks), first, own))
    header.setdefault("steps", {})[key] = table.steps
    return KeyListing(table, key, contents, rows)


def to_load(table: KeyedShard, key: str, header: Mapping[str, Any], read: Read) -> Listing:
    """It is read into new tensors, since its size is the checkpoint's."""
    if key not in header.get("steps", ()):
        raise ValueError(f"{key!r} is keyed in only one of the model and the checkpoint")
    rows = [_own_rows(table, header["key_blocks"][p], p + "keys", read) for p in _prefixes(key)]
    stored, waiting = map(_with_room, [table] * 2, table.nothing(table.local)[:2], rows)
    contents = KeyedContents(stored, waiting, header["steps"][key], table.seed)
    return KeyListing(table, key, contents, rows)


def to_import(
    table: KeyedShard,
    key: str,
    stored: StoredKeys,
    waiting: StoredKeys | None,
    numbers: Mapping[str, int],
) -> Listing:
    """Another program's keys are in no order, so each rank looks through all for its own."""
    rows, columns = [], []
    for given, like in zip((stored, waiting), table.nothing(table.local)[:2], strict=True):
        found = [(torch.empty(0, dtype=torch.int64, device="cpu"),) * 2]
        for keys, places in given.bands if given else ():
            is_own = _is_own(table, keys)
            found.append((keys[is_own], places[is_own]))
        keys, places = (torch.cat(parts) for parts in zip(*found, strict=True))
        del found
        if len(keys.unique()) < len(keys):
            raise ValueError(f"the checkpoint has a key of {key!r} twice")
        places, order = places.sort()
        rows.append(_Rows(given.rows if given else 0, 0, len(keys), places))
        columns.append(_with_room(table, like, rows[-1]))
        columns[-1]["keys"].copy_(keys[order])
    steps, seed = numbers.get("steps", 0), numbers.get("seed", table.seed)
    listing = KeyListing(table, key, KeyedContents(columns[0], columns[1], steps, seed), rows)
    for prefix in _prefixes(key):
        del listing.entries[prefix + "keys"]
    return listing


def _is_own(table: KeyedShard, keys: torch.Tensor) -> torch.Tensor:
    positions = positions_of(keys)
    return (table.positions.start <= positions) & (positions < table.positions.stop)


def _prefixes(key: str) -> tuple[str, str]:
    return key.removesuffix("weight"), key.removesuffix("weight") + WAITING


def _with_room(table: KeyedShard, like: Named, rows: _Rows) -> Named:
    return {
        name: growing.zeros((rows.size, *v.shape[1:]), v.dtype, v.device, table.offload)
        for name, v in like.items()
    }


def _own_rows(table: KeyedShard, blocks: _Blocks, key: str, read: Read) -> _Rows:
    """It reads the keys of those blocks that share positions with this rank."""
    starts, own = [start for start, _ in blocks], table.positions
    firsts = list(itertools.accumulate((size for _, size in blocks), initial=0))
    begin = firsts[sum(start <= own.start for start in starts) - 1]
    end = max(begin, firsts[sum(start < own.stop for start in starts)])
    keys = torch.empty(end - begin, dtype=torch.int64, device="cpu")
    read({key: Spread((firsts[-1],), torch.int64, [Block((begin,), keys, False)])})
    chosen = begin + _is_own(table, keys).nonzero()[:, 0]
    return _Rows(firsts[-1], 0, len(chosen), chosen)
