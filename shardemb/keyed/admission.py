"""How keys come to be stored. docs/keyed.md has the rules.

Gradients go by key until something sums them. Then each key gets its slot, and those that are not
stored get the free slots that follow: first the keys that have been seen often enough, and then the
rest. The update treats all alike, and afterwards the first ones keep their slots.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardemb._C import wire
from shardemb.keyed.contents import by_slot
from shardemb.keyed.shard import KeyedShard
from shardemb.runtime import memory, offloaded, ops
from shardemb.table.storage import Commit, Named


class _NewKeys(NamedTuple):
    keys: torch.Tensor  # in the order of their slots
    admitted: int  # so many of the first will be stored
    count_uses: Commit


class KeySlots:
    """The `FoundSlots` of table/storage.py. Making it reads from the device once."""

    def __init__(
        self,
        tables: Mapping[int, KeyedShard],
        handle: Sequence[Any],
        most: int,
        known: Sequence[Any],
    ) -> None:
        self._tables, device = tables, handle[1].device
        self._versions = {number: table.version for number, table in tables.items()}
        words = memory.empty((3, most), torch.int32, device)
        keys = memory.empty((most,), torch.int64, device)
        maps = [table.stored.entries for table in tables.values()]
        self.jobs = ops.find_slots(handle, list(tables), maps, known, words, keys)
        self.slots, self._of_table, self._uses = words
        self._new: dict[int, _NewKeys] = {}
        self._drawn: set[int] = set()  # the tables whose new keys have their initial rows
        self._place_new(words, keys)

    def holds_for(self, numbers: list[int]) -> bool:
        tables = self._tables
        return all(n in tables and tables[n].version == self._versions[n] for n in numbers)

    def _place_new(self, words: torch.Tensor, keys: torch.Tensor) -> None:
        """Give the keys that are not stored their slots. csrc/common/keys.h describes the lists."""
        most, device = len(keys), keys.device
        choosy = {n: t for n, t in self._tables.items() if t.min_count > 1 or t.waiting.size}
        for table in choosy.values():
            _drop_stale(table)
        rules = (
            [table.waiting.entries for table in choosy.values()],
            [table.waiting.columns["counts"] for table in choosy.values()],
            [table.min_count for table in choosy.values()],
        )
        listed = memory.empty((4, most), torch.int32, device)
        counts = memory.empty((most,), torch.int64, device)
        tally = counts.new_empty(1 + wire.FATES * (max(self._tables) + 1))
        ops.list_new_keys(words, keys, list(choosy), *rules, listed, counts, tally)
        missing, *by_group = tally.tolist()
        if not missing:
            return
        entries, firsts, groups, waiting_slots = listed[:, :missing]
        distinct = torch.nonzero_static(groups >= 0, size=sum(by_group))[:, 0]
        distinct = distinct[keys[entries[distinct]].argsort()]
        distinct = distinct[groups[distinct].argsort(stable=True)]
        standing, end = entries[distinct], 0
        keys, slots = keys[standing], torch.empty_like(standing)
        for number, table in sorted(self._tables.items()):
            at_once, after_waiting, *rest = by_group[wire.FATES * number :][: wire.FATES]
            if not (count := at_once + after_waiting + sum(rest)):
                continue
            start, end, size, commit = end, end + count, table.stored.size, _nothing
            table.stored.reserve(count)
            torch.arange(size, size + count, out=slots[start:end])
            if count > at_once:
                noted = distinct[start + at_once : end]
                own = keys[start + at_once : end], waiting_slots[noted].long(), counts[noted]
                commit = _plan_counts(table, *own, after_waiting, rest[-1])
            self._new[number] = _NewKeys(keys[start:end], at_once + after_waiting, commit)
        self.slots[standing] = slots
        self.slots[entries] = self.slots[firsts]

    def ids_and_uses(self, number: int, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Uses count only up to `min_count`. None at all would mean no gradient, so 0 is a half."""
        table = self._tables[number]
        self._write_new_keys(number)
        has_row = (self.slots >= 0) & (self.slots < len(table.values()))  # unlike padding
        own = ((self._of_table == number) & has_row).nonzero()[:, 0]
        places = torch.searchsorted(slots, self.slots[own].long())
        uses = torch.zeros_like(slots).index_add_(0, places, self._uses[own].long())
        return table.stored.columns["keys"][slots], uses.clamp(max=table.min_count).float().clamp(
            min=0.5
        )

    def _write_new_keys(self, number: int) -> None:
        if new := self._new.get(number):
            stored = self._tables[number].stored
            stored.columns["keys"][stored.size :][: len(new.keys)].copy_(new.keys)

    def has_new_ids(self) -> bool:
        return bool(self._new)

    def prepare_update(self, number: int) -> None:
        self._write_new_keys(number)
        if (new := self._new.get(number)) and number not in self._drawn:
            table = self._tables[number]
            rows = table.values()[table.stored.size :][: len(new.keys)]
            drawn = torch.empty_like(rows) if table.is_offloaded() else rows
            ops.initialize_keys(drawn, new.keys, table.columns.start, table.seed, table.init_std)
            if drawn is not rows:
                offloaded.uncached(rows).copy_(drawn)
            self._drawn.add(number)

    def finish_update(self, states: Mapping[int, Named]) -> None:
        tables = [self._tables[number] for number in states]
        for table in tables:
            table.steps += 1
            table.note_change()
        last_steps = [table.stored.columns["last_steps"] for table in tables]
        steps = [table.steps for table in tables]
        ops.touch_slots(self.slots, self._of_table, list(states), last_steps, steps)
        for number in self._new.keys() & states.keys():
            stored, (keys, admitted, count_uses) = self._tables[number].stored, self._new[number]
            for values in by_slot(states[number]).values() if admitted < len(keys) else ():
                offloaded.uncached(values[stored.size + admitted : stored.size + len(keys)]).zero_()
            stored.add(admitted)
            count_uses()


def _nothing() -> None:
    pass


def _drop_stale(table: KeyedShard) -> None:
    """Remove the waiting keys that have since been stored, once they are many."""
    waiting = table.waiting
    if 8 * table.stale > waiting.size:
        with waiting.removing() as (unwanted, _):
            torch.eq(waiting.used()["counts"], 0, out=unwanted)
        table.stale = 0


def _plan_counts(
    table: KeyedShard,
    keys: torch.Tensor,
    slots: torch.Tensor,
    counts: torch.Tensor,
    admitted: int,
    fresh: int,
) -> Commit:
    """The first `admitted` of these keys stop waiting, and the last `fresh` start to."""
    waiting = table.waiting
    waiting.reserve(fresh)
    torch.arange(waiting.size, waiting.size + fresh, out=slots[len(slots) - fresh :])

    def commit() -> None:
        waiting.columns["keys"].index_copy_(0, slots, keys)
        waiting.columns["counts"].index_copy_(0, slots, counts)
        waiting.columns["last_steps"].index_fill_(0, slots, table.steps)
        waiting.add(fresh)
        table.stale += admitted

    return commit
