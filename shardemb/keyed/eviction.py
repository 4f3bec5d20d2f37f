"""Which keys `evict` removes. The choice depends on the keys and their steps, not on the layout."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch

from shardemb.keyed import moving
from shardemb.keyed.contents import checked_keys
from shardemb.keyed.key_map import KeyMap
from shardemb.keyed.shard import KeyedShard
from shardemb.runtime.signals import signals_deferred

_INT64 = torch.iinfo(torch.int64)


def count_keys(table: KeyedShard, own: int) -> int:
    """Collective. The sum of a number that the holders of a row's columns have in common."""
    mine = torch.full((1,), own * table.counts_keys(), device=table.local.device)
    return int(table.group.all_reduce(mine))


def evict(table: KeyedShard, idle_steps: int | None, keep: int | None, keys: Any) -> int:
    """Collective. Returns how many stored keys went. Each rank brings its own `keys`, or None."""
    named = table.stored.used()["keys"][:0]

    def prepare() -> bool:
        nonlocal named
        _check("idle_steps", idle_steps)
        _check("keep", keep)
        if keys is not None:
            named = checked_keys(keys, f"evict of table {table.name!r}").to(named.device)
        for state in table.states():
            table.give_slots(state, table.stored.size)
        return keys is not None

    facts = {"the table": table.name, "idle_steps": idle_steps, "keep": keep}
    with torch.inference_mode(False), signals_deferred():
        has_keys = any(table.group.together(prepare, facts))
        if idle_steps is None and keep is None and not has_keys:
            raise ValueError("evict needs idle_steps, keep or keys")
        stored, waiting, before = table.stored, table.waiting, count_keys(table, table.stored.size)
        named_slots = named_waiting = named[:0]
        if has_keys:
            named = moving.to_owners(table, {"keys": named})["keys"]
            named_slots, named_waiting = table.group.locally(
                lambda: [_slots_of(named, own) for own in (stored, waiting)]
            )
        oldest = 0 if idle_steps is None else max(0, table.steps - int(idle_steps) + 1)
        last_steps, has_too_many = stored.used()["last_steps"], keep is not None and keep < before
        table.note_change()
        if has_too_many or len(named_slots) or (stored.size and last_steps.min() < oldest):
            with stored.removing(table.state_by_slot()) as (unwanted, spare):
                if has_too_many:
                    _mark_all_but_most_recent(table, int(keep or 0), unwanted, spare)
                unwanted |= torch.lt(last_steps, oldest, out=spare)
                unwanted.index_fill_(0, named_slots, True)
                _note_removal(table, unwanted)
        with waiting.removing() as (unwanted, spare):
            torch.eq(waiting.used()["counts"], 0, out=unwanted)
            unwanted |= torch.lt(waiting.used()["last_steps"], oldest, out=spare)
            unwanted.index_fill_(0, named_waiting, True)
        table.stale = 0
        stored.release_room(table.state_by_slot())
        waiting.release_room()
    return before - count_keys(table, stored.size)


def _slots_of(keys: torch.Tensor, among: KeyMap) -> torch.Tensor:
    slots = among.find(keys)
    return slots[slots >= 0]


def _note_removal(table: KeyedShard, unwanted: torch.Tensor) -> None:
    """A few keys at a time, since the device's memory may be full."""
    if not table.history.is_tracked:
        return table.history.note_change() if unwanted.any() else None
    keys = table.stored.used()["keys"]
    for some, marks in zip(keys.split(1 << 18), unwanted.split(1 << 18), strict=True):
        table.note_keys(some[marks])


def _check(name: str, value: Any) -> None:
    if value is not None and (not isinstance(value, numbers.Integral) or isinstance(value, bool)):
        raise TypeError(f"evict: {name} must be an integer, not {value!r}")
    if value is not None and value < 0:
        raise ValueError(f"evict: {name} must be at least 0, not {value}")


def _mark_all_but_most_recent(
    table: KeyedShard, count: int, unwanted: torch.Tensor, spare: torch.Tensor
) -> None:
    """Collective. There are more than `count` keys. This bisects, since a sort needs memory."""
    keys, last_steps, _ = table.stored.used().values()

    def total(mask: torch.Tensor) -> int:
        return count_keys(table, int(mask.count_nonzero()))

    def later_than(step: int) -> int:
        return total(torch.gt(last_steps, step, out=spare))

    def of_that_step_up_to(key: int) -> int:
        return total(torch.le(keys, key, out=spare).logical_and_(unwanted))

    # The first key that goes is of this step. Of equally recent keys, the lower ones stay.
    step = _least(lambda step: later_than(step) <= count, -1, table.steps)
    left = count - later_than(step)
    torch.eq(last_steps, step, out=unwanted)
    first = _least(lambda key: of_that_step_up_to(key) > left, _INT64.min, _INT64.max)
    unwanted &= torch.ge(keys, first, out=spare)
    unwanted |= torch.lt(last_steps, step, out=spare)


def _least(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The least number for which it holds, given that it does for all greater ones, and `high`."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low
