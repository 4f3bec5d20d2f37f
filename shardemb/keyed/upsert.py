"""Setting keys' rows outside training."""

from __future__ import annotations

from typing import Any

import torch

from shardemb.keyed import moving
from shardemb.keyed.contents import checked_keys, selected
from shardemb.keyed.shard import KeyedShard
from shardemb.runtime.signals import signals_deferred
from shardemb.table.storage import Commit, Named


def upsert(table: KeyedShard, keys: Any, rows: Any) -> None:
    """Collective. Each rank brings its own, or None for both."""
    group = table.group
    with torch.inference_mode(False), torch.no_grad():
        given = group.locally(lambda: _checked(table, keys, rows))
        arrived = moving.to_owners(table, given)
        with signals_deferred():
            group.locally(lambda: _plan(table, arrived))()


def _checked(table: KeyedShard, keys: Any, rows: Any) -> Named:
    like, where = table.local, f"upsert of table {table.name!r}"
    if keys is None and rows is None:
        keys, rows = torch.empty(0, dtype=torch.int64), torch.empty(0, table.dim)
    keys = checked_keys(keys, where).to(like.device)
    if not isinstance(rows, torch.Tensor) or not rows.is_floating_point() or rows.is_sparse:
        kind = getattr(rows, "dtype", type(rows).__name__)
        raise TypeError(f"{where}: rows must be a dense floating-point tensor, not {kind}")
    if rows.shape != (len(keys), table.dim):
        raise ValueError(
            f"{where}: rows has shape {tuple(rows.shape)}, not {(len(keys), table.dim)}"
        )
    given = {"keys": keys, "weight": rows.detach().to(like.device, like.dtype)}
    return given if table.padding_key is None else selected(given, keys != table.padding_key)


def _plan(table: KeyedShard, arrived: Named) -> Commit:
    """The keys come by rank, and each rank's in its order, so the last of equal ones wins."""
    stored, waiting = table.stored, table.waiting
    keys, order = arrived["keys"].sort(stable=True)
    is_last = torch.ones_like(keys, dtype=torch.bool)
    is_last[:-1] = keys[:-1] != keys[1:]
    keys, rows = selected(arrived, order[is_last]).values()
    slots = stored.find(keys)
    is_new = slots < 0
    count = int(is_new.sum())
    stored.reserve(count)
    for state in table.states():
        table.give_slots(state, len(table.values()))
    slots[is_new] = torch.arange(stored.size, stored.size + count, device=slots.device)
    counted = waiting.find(keys)
    counted = counted[counted >= 0]
    stale = int(waiting.columns["counts"][counted].count_nonzero())

    def commit() -> None:
        table.values().index_copy_(0, slots, rows)
        for values in table.state_by_slot():
            values.index_fill_(0, slots, 0)
        stored.columns["keys"].index_copy_(0, slots, keys)
        stored.columns["last_steps"].index_fill_(0, slots, table.steps)
        stored.add(count)
        waiting.columns["counts"].index_fill_(0, counted, 0)
        table.stale += stale
        table.note_keys(keys)
        table.note_change()

    return commit
