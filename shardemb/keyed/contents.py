"""A keyed table's contents as named tensors, with a row for each key."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardemb._C import wire
from shardemb.layout.grid import Grid
from shardemb.lookup.sources import signed
from shardemb.runtime import offloaded
from shardemb.table.storage import Named
from shardemb.tensor.place import Place
from shardemb.tensor.sharded import ShardedTensor

WAITING = "waiting_"
_STORED, _WAITING = ("keys", "weight", "last_steps"), ("keys", "counts", "last_steps")
FIELDS = (*_STORED, *(WAITING + name for name in _WAITING), "steps", "seed")
# In an optimizer's state that is not in the order of the slots: the key of each of its rows.
STATE_KEYS = "keys"


class KeyedContents(NamedTuple):
    """All that a rank, or a whole table, knows of its keys."""

    stored: Named  # keys, last_steps, weight
    waiting: Named  # keys, last_steps, counts: of the keys that are not yet stored
    steps: int
    seed: int


def flattened(contents: KeyedContents) -> Named:
    fields = {name: contents.stored[name] for name in _STORED}
    fields |= {WAITING + name: contents.waiting[name] for name in _WAITING}
    numbers = {"steps": contents.steps, "seed": contents.seed}
    return fields | {name: torch.tensor(value, device="cpu") for name, value in numbers.items()}


def labelled(columns: Named, place: Place) -> Named:
    """For a state dict. Each of several ranks has other keys, so its entries say whose they are."""
    if place.group.size == 1:
        return columns
    return {n: ShardedTensor(v, place) if v.dim() else v for n, v in columns.items()}


def unlabelled(columns: Mapping[str, Any], place: Place) -> Named:
    labels = [values for values in columns.values() if isinstance(values, ShardedTensor)]
    if any(values._place != place for values in labels) or not (labels or place.group.size == 1):
        raise RuntimeError(
            f"table {place.name!r} is keyed, so a state dict of it fits only the rank and layout "
            "that made it. Use shardemb.save and shardemb.load, which take any."
        )
    return {n: v._local if isinstance(v, ShardedTensor) else v for n, v in columns.items()}


def parsed(state: Mapping[str, Any], prefix: str, width: int, seed: int) -> KeyedContents:
    """From the `FIELDS` under `prefix`, of which only the keys and the weight must be there."""

    def column(name: str, shape: tuple[int, ...] | None, needed: bool) -> torch.Tensor:
        key = prefix + name
        if key not in state and needed:
            raise KeyError(f"the state lacks the key {key!r}")
        value = state.get(key, torch.zeros((0,) if shape is None else shape[:1], dtype=torch.int64))
        if not isinstance(value, torch.Tensor) or value.is_meta or value.is_sparse:
            raise TypeError(f"{key!r} must be a dense tensor with values")
        if not (value.is_floating_point() if name == "weight" else value.dtype == torch.int64):
            kind = "floating point" if name == "weight" else "int64"
            raise TypeError(f"{key!r} must be {kind}, not {value.dtype}")
        if value.dim() != 1 if shape is None else value.shape != shape:
            raise ValueError(f"{key!r} has shape {tuple(value.shape)}, not {shape or '(keys,)'}")
        return value.detach()

    def keys_of(name: str, needed: bool) -> torch.Tensor:
        keys = column(name, None, needed)
        if len(keys.unique()) < len(keys):
            raise ValueError(f"{prefix + name!r} has a key twice")
        return keys

    keys, others = keys_of("keys", True), keys_of(WAITING + "keys", False)
    stored = {"keys": keys, "weight": column("weight", (len(keys), width), True)}
    stored["last_steps"] = column("last_steps", (len(keys),), False)
    waiting = {name: column(WAITING + name, (len(others),), len(others) > 0) for name in _WAITING}
    seed = int(column("seed", (), True)) if prefix + "seed" in state else seed
    steps = int(column("steps", (), prefix + "last_steps" in state))
    return KeyedContents(stored, waiting, steps, seed)


def checked_keys(keys: Any, where: str) -> torch.Tensor:
    """A caller's keys, as int64."""
    is_dense = isinstance(keys, torch.Tensor) and keys.layout is torch.strided
    if not is_dense or keys.dtype not in (torch.int32, torch.int64, torch.uint64):
        kind = getattr(keys, "dtype", type(keys).__name__)
        raise TypeError(f"{where}: keys must be a tensor of int64, uint64 or int32, not {kind}")
    if keys.dim() != 1:
        raise ValueError(f"{where}: keys must be 1-D, not of shape {tuple(keys.shape)}")
    return signed(keys).long().contiguous()


def position_bounds(grid: Grid) -> list[int]:
    """Where each of the grid's row blocks starts among the hashes, and where the last ends."""
    total, rows = sum(grid.rows), itertools.accumulate(grid.rows, initial=0)
    return [row * wire.POSITIONS // total for row in rows]


def by_slot(state: Mapping[str, torch.Tensor]) -> Named:
    """Those tensors of an optimizer's state that have a row for each key."""
    return {name: values for name, values in state.items() if values.dim() and name != STATE_KEYS}


def selected(columns: Named, index: torch.Tensor) -> Named:
    index = index.nonzero()[:, 0] if index.dtype == torch.bool else index
    return {name: _rows_of(column, index) for name, column in columns.items()}


def _rows_of(column: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Many rows of an offloaded column are offloaded too."""
    offload, shape = offloaded.offload_of(column), (len(index), *column.shape[1:])
    if offload is None or math.prod(shape) * column.itemsize <= offloaded.BAND_BYTES:
        return column.index_select(0, index)
    rows = offloaded.zeros(shape, column.dtype, column.device, offload)
    for first, band in offloaded.bands(rows):
        band.copy_(column.index_select(0, index[first : first + len(band)]))
    return rows


def copies(columns: Named) -> Named:
    """Without the unused slots, which a pickle of a view would have too."""
    return {name: offloaded.copy(column) for name, column in columns.items()}
