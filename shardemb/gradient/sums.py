"""The ways to sum gradients by row: for an update, for norms, or into torch's own gradients."""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardemb.gradient.unsummed import SparseGradient, skip_of, tensors_of
from shardemb.runtime import memory, ops, streams
from shardemb.runtime.errors import is_out_of_memory, memory_error
from shardemb.runtime.exchange import Exchange
from shardemb.table.shards import Shards
from shardemb.table.storage import Commit, FoundSlots

Allocate = Callable[[Sequence[int], torch.dtype, torch.device], torch.Tensor]


class Rule(NamedTuple):
    """An optimizer's rule, with the options of a param group."""

    name: str
    is_rowwise: bool  # it needs each whole row's sum of g * g
    options: tuple[float, ...]  # from weight_decay on, as csrc/bindings/update.cpp lists them
    lr_tensor: torch.Tensor | None  # on the device; it replaces lr
    skip: torch.Tensor | None


class _RowNorms:
    """Each touched row's sum of |g| ** power, in parts: one from each shard that has its columns.

    Those shards get the same ids, so they list the touched rows in the same order.
    """

    def __init__(self, shards: Shards, tables: list[int], room: list[int]) -> None:
        self.tables, self.room, self.exchange = tables, room, None
        self.own = torch.zeros(sum(room), dtype=shards.sum_dtype, device=shards.device)
        if any(shards.cut[table] for table in tables):
            sizes = shards.grids.column_bytes(room)
            self.exchange = Exchange(shards.group, shards.device, sizes, sizes)


class GradientSum:
    """The sum of some gradients, times a factor for each table.

    The first reduction sorts their entries by row, and keeps the order for those that follow. Each
    takes the numbers of the tables that it is for, rising.
    """

    factors: torch.Tensor | None = None
    found: FoundSlots | None = None  # without it, reductions leave the mapped tables out
    _order: torch.Tensor | None = None  # the sorted entries
    _is_ahead = False  # whether they were sorted by their ids alone
    _sorted_for: object = None  # the description of the shards

    def __init__(self, shards: Shards, gradients: Sequence[SparseGradient] = ()) -> None:
        self.shards, self.gradients = shards, gradients

    def tensors(self) -> Iterator[torch.Tensor | None]:
        """All that it holds on the device."""
        yield from (self.factors, self._order, *tensors_of(self.gradients))
        if self.found is not None:
            yield from (self.found.jobs, self.found.slots)

    def forget_order(self) -> None:
        self._order = None

    def find_slots(self, tables: list[int]) -> None:
        """Collective, if any of the tables is mapped. Call this before a reduction on them."""
        if not self.shards.mapped.keys().isdisjoint(tables):
            on_all_or_none(self.shards, lambda: self.find_own_slots(tables))

    def find_own_slots(self, tables: list[int]) -> FoundSlots:
        """That call's work on this rank. The mapped tables grow as they must."""
        mapped = {n: self.shards.mapped[n] for n in tables if n in self.shards.mapped}
        if self.found is None or not self.found.holds_for(list(mapped)):
            self.found = self._order = None
            first, versions = next(iter(mapped.values())), self.shards.slot_versions()
            known = [g.slots if g.versions == versions else None for g in self.gradients]
            self.found = first.find_slots(mapped, self._handle(()), self._most_entries(), known)
        return self.found

    def row_norms(self, tables: list[int], power: float) -> torch.Tensor:
        """For each local part of each touched row, the sum of |g| ** power; and some zeros."""
        shards = self.shards
        norms = torch.zeros(self._most_entries(), dtype=shards.sum_dtype, device=shards.device)
        self._run(ops.row_norms, tables, None, norms, [], power, shards.scale, 0.0, None, None)
        return norms

    def plan_update(
        self, tables: list[int], state: list[torch.Tensor], noise: torch.Tensor, rule: Rule
    ) -> Commit:
        """The commit is collective. `state` has each table's step count, and then each kind."""
        shards, norms = self.shards, None
        if shards.offloaded:
            state = _put_in_caches(shards, tables, state)
        needs_whole_rows = rule.is_rowwise and shards.has_cuts
        if needs_whole_rows and (cut := [table for table in tables if shards.cut[table]]):
            norms = _RowNorms(shards, cut, self._most_touched(cut))
        # After a call for all tables, no other needs the sorted entries.
        keep = memory.empty if len(tables) < len(shards.tables) else None

        def commit() -> None:
            scale = shards.scale
            squares = self._fill(norms, 2.0, scale, rule.options[0]) if norms else (None, [], None)
            ids = self._slot_ids(tables) if shards.mapped else []
            options = rule.name, (scale, *rule.options), rule.lr_tensor, rule.skip
            given = *squares, state, ids, noise, *options
            self._run(ops.update, tables, None, *given, keep=keep, changes=True)
            torch.autograd.graph.increment_version(chosen(shards.parameters, tables))

        return commit

    def count_touched(self, tables: list[int]) -> list[int]:
        """How many rows each shard has touched, or 0 outside `tables`. It waits for the device."""
        return self._touched_rows(tables, memory.empty)

    def coalesce_into(
        self, tables: list[int], ids: list[torch.Tensor], sums: list[torch.Tensor], scale: float
    ) -> None:
        """For each shard: its touched rows, rising, and their summed gradients times `scale`."""
        self._run(ops.coalesce, tables, None, ids, sums, scale, keep=None, exact=True)

    def copy_rows(
        self,
        tables: list[int],
        state: list[torch.Tensor],
        rows: tuple[list[int], torch.Tensor, list[torch.Tensor]],
        noise: torch.Tensor | None = None,
        is_step: bool = False,
    ) -> None:
        """Copy touched rows and their `state` out, or with `noise` back, perhaps counting a step.

        `rows` has the op's pieces, ids and copies.
        """
        if self.shards.offloaded:
            state = _put_in_caches(self.shards, tables, state)
        count, is_back = len(tables), noise is not None
        given = state[count:], *rows, state[: count * is_step], self._slot_ids(tables), noise
        self._run(ops.copy_rows, tables, None, *given, exact=True, changes=is_back)

    def _slot_ids(self, tables: list[int]) -> list[torch.Tensor]:
        mapped = self.shards.mapped
        return [mapped[table].slot_ids() for table in tables if table in mapped]

    def sort(self) -> None:
        """Now, so that a later update has only a few small buffers left to allocate."""
        self.shards.follow_capacities()
        if self._order is None or self._sorted_for is not self.shards.description:
            counts = torch.zeros(
                len(self.shards.local), dtype=torch.int64, device=self.shards.device
            )
            self._run(ops.count_rows, list(range(len(self.shards.tables))), counts, exact=True)

    def renorm(self, tables: list[int], limit: float, power: float) -> None:
        """Collective. Shrink each touched row of the tables that is longer than `limit`."""
        norms = _RowNorms(self.shards, tables, self._most_touched(tables))
        # With no share of the gradient and a decay of 1, these are the norms of the rows' values.
        filled = self._fill(norms, power, 0.0, 1.0)
        for table in tables:
            self.shards.tables[table].history.note_change()
        self._run(ops.renorm, tables, None, *filled, power, limit, changes=True)
        torch.autograd.graph.increment_version(chosen(self.shards.parameters, tables))

    def add_to(self, tables: list[int], targets: list[torch.Tensor]) -> None:
        """Add the averaged gradients to tensors like the tables' local values."""
        self._run(ops.add_rows, tables, targets, self.shards.scale, keep=None)

    def as_coo(self, tables: list[int]) -> list[torch.Tensor]:
        """The averaged gradients, as torch gives them with `sparse=True`."""
        for table in tables:
            self.shards.tables[table].allow("cleared gradient")
        shards, room = self.shards, self._touched_rows(tables, memory.empty)
        ids, sums = self._coalesce(tables, room, shards.scale, memory.empty)
        return [
            _coo(shards, table, [(ids[s], sums[s]) for s in shards.of_table[table]])
            for table in tables
        ]

    def touched(self, table: int) -> list[torch.Tensor]:
        """Collective for a mapped table. The averaged gradients of each shard's touched rows."""
        self.find_slots([table])
        room = self._touched_rows([table], memory.empty)
        sums = self._coalesce([table], room, self.shards.scale, memory.empty)[1]
        return [sums[shard] for shard in self.shards.of_table[table]]

    def merged(self) -> SparseGradient:
        """Collective. The same sum as one gradient, with one row for each touched row."""
        shards, gradients = self.shards, self.gradients
        everything = list(range(len(shards.tables)))
        self.find_slots(everything)
        static = any(g.static for g in gradients) and all(g.entries for g in gradients)
        # Each merge is larger than the last, so its buffers would stay idle in the pool.
        room = (
            self._most_touched(everything)
            if static
            else self._touched_rows(everything, memory.zeros)
        )
        ids, sums = self._coalesce(everything, room, 1.0, memory.zeros)
        uses = []
        for number, shard in enumerate(shards.local):
            if self.found is not None and shard.table in shards.mapped:
                ids[number], own_uses = self.found.ids_and_uses(shard.table, ids[number])
                uses.append(own_uses)
        if static:
            whole = sum(4 * table.rows * table.dim for table in shards.tables)
            load = min(sum(gradient.load for gradient in gradients), whole)
        else:
            own = torch.tensor(sum(part.nbytes for part in sums), device=shards.device)
            load = int(shards.group.all_reduce(own))
        limits = [gradient.tables for gradient in gradients if gradient.tables is not None]
        return SparseGradient(
            jobs=ops.list_rows(*shards.description, range(len(ids)), ids, sums, uses),
            kept=ids + sums + uses,
            most_entries=sum(room),
            entries=room.copy,
            tables=set().union(*limits) if len(limits) == len(gradients) else None,
            load=load,
            skip=skip_of(gradients),
            static=static,
            sums=sums,
        )

    def _run(
        self,
        op: Callable[..., None],
        tables: list[int],
        tensors: list[torch.Tensor] | torch.Tensor | None,
        *arguments: Any,
        keep: Allocate | None = memory.empty,
        exact: bool = False,
        changes: bool = False,
    ) -> None:
        """Call a reduction on `tensors`, by default the tables. `keep` allocates for the sort.

        An op that lists the touched rows needs an `exact` sort. One that is made ahead also has the
        rows whose ids turn out not to reach the loss.
        """
        shards = self.shards
        if shards.is_gpu:
            self._sort_ahead_unless(exact)
        handle = self._handle(shards.mapped)
        order = None
        if keep is not None and self._order is None:
            size = 32 * self._most_entries() + 64 * len(shards.local) + 512
            order = keep((size,), torch.uint8, shards.device)
        numbers = [] if len(tables) == len(shards.tables) else tables
        if tensors is None:
            tensors = chosen(shards.values(), tables)
            caches = shards.caches(tables, changes) if shards.offloaded else None
            stamps = [chosen(shards.stamps, tables)] if changes and shards.stamps else ()
            arguments = *arguments, caches, *stamps
        if changes and shards.is_gpu and streams.is_capturing(shards.device):
            for table in chosen(list(shards.tables), tables):
                table.history.note_capture(op is ops.update, table.stamps is not None)
        op(handle, order, numbers, tensors, *arguments)
        if order is not None:
            self._order, self._sorted_for = order, shards.description

    def _sort_ahead_unless(self, exact: bool) -> None:
        early = [gradient.early for gradient in self.gradients if gradient.early]
        is_ahead = not exact and 0 < len(early) == len(self.gradients)
        if is_ahead != self._is_ahead:
            self._order, self._is_ahead = None, is_ahead
        if not is_ahead or self._order is not None:
            return

        def sort() -> torch.Tensor:
            pairs = zip(self.gradients, early, strict=True)
            without_rows = [g._replace(jobs=ids.list_jobs(), kept=ids.kept) for g, ids in pairs]
            ids_alone = GradientSum(self.shards, without_rows)
            ids_alone._is_ahead = True
            return ops.sort_ahead(ids_alone._handle(()))

        self._order = streams.run_early(self.shards.device, [ids.written for ids in early], sort)

    def _handle(self, leave_out: Collection[int]) -> list[torch.Tensor | None]:
        """The sum as its ops take it. csrc/bindings/reduce_call.h reads it."""
        shards, found = self.shards, self.found
        if shards.mapped:
            shards.follow_capacities()
            self._order = self._order if self._sorted_for is shards.description else None
        jobs, repeats, kept, entries, padded = [], [], [], 0, False
        dropped: list[int] = []
        for number, gradient in enumerate(self.gradients):
            jobs.append(gradient.jobs)
            repeats.append(gradient.is_repeat)
            kept += gradient.kept
            entries += gradient.most_entries
            padded |= gradient.padded
            if found is None and (gradient.tables is not None or leave_out):
                every = set(range(len(shards.tables)))
                own = every if gradient.tables is None else gradient.tables
                for table in (every - own).union(leave_out):
                    dropped += number, table
        if found is not None:
            jobs, repeats, kept = [found.jobs], [False], [*kept, found.slots]
        words = array.array("q", [entries, padded, self._is_ahead, len(jobs), *repeats, *dropped])
        sizes = torch.frombuffer(words, dtype=torch.int64)
        return [*shards.description, sizes, self.factors, self._order, *jobs, *kept]

    def _most_entries(self) -> int:
        return sum(gradient.most_entries for gradient in self.gradients)

    def _most_touched(self, tables: list[int]) -> list[int]:
        """For each shard of the tables, the most rows that can be touched; 0 for other shards."""
        local, room = self.shards.local, [0] * len(self.shards.local)
        counts = [gradient.entries() for gradient in self.gradients if gradient.entries]
        for table in tables:
            for shard in self.shards.of_table[table]:
                room[shard] = min(sum(own[shard] for own in counts), local[shard].rows)
        return room

    def _touched_rows(self, tables: list[int], allocate: Allocate) -> list[int]:
        """As `_most_touched`, but exactly, which takes a read from the device."""
        shards, wanted = self.shards, set(tables)
        counts = torch.zeros(len(shards.local), dtype=torch.int64, device=shards.device)
        self._run(ops.count_rows, tables, counts, keep=allocate, exact=True)
        return [n * (s.table in wanted) for n, s in zip(counts.tolist(), shards.local, strict=True)]

    def _fill(
        self, norms: _RowNorms, power: float, scale: float, weight_decay: float
    ) -> tuple[torch.Tensor, list[int], torch.Tensor | None]:
        """Collective. Returns the norms as `renorm` and `update` take them."""
        exchange, options = norms.exchange, (power, scale, weight_decay)
        buffers = (exchange.sent, exchange.received) if exchange else (None, None)
        self._run(ops.row_norms, norms.tables, None, norms.own, norms.room, *options, *buffers)
        return norms.own, norms.room, exchange.start().wait() if exchange else None

    def _coalesce(
        self, tables: list[int], room: list[int], scale: float, allocate: Allocate
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Each shard's touched rows, rising and then -1, and their sums."""
        shards = self.shards
        all_ids = torch.full((sum(room),), -1, device=shards.device)
        ids = list(all_ids.split_with_sizes(room)) if room else []
        sums = [
            allocate((count, shard.width), shards.sum_dtype_of(shard), shards.device)
            for count, shard in zip(room, shards.local, strict=True)
        ]
        self.coalesce_into(tables, ids, sums, scale)
        return ids, sums


def _put_in_caches(shards: Shards, tables: list[int], state: list[Any]) -> list[torch.Tensor]:
    """Have the offloaded tables' caches hold their `state`, and return what the op needs beside."""
    count = len(tables)
    for at, table in enumerate(tables):
        if table in shards.offloaded:
            shards.offloaded[table].cache(state[count + at :: count])
    return state[:count] + shards.unless_offloaded(state[count:], itertools.cycle(tables))


def on_all_or_none(shards: Shards, grow: Callable[[], object]) -> None:
    """Collective. If `grow` fails on one rank, all raise. That costs one small all-reduce."""
    error: Exception | None = None
    group, device = shards.group, shards.device
    try:
        with torch.inference_mode(False):
            grow()
    except (MemoryError, OSError, RuntimeError) as caught:
        is_memory = is_out_of_memory(caught)
        error = memory_error("a keyed table can't grow", caught) if is_memory else caught
    failed = error is not None
    if group.size > 1:
        failed = bool(group.all_reduce(torch.full((1,), int(failed), device=device)).item())
    if failed:
        group.agree(error)


def chosen(tensors: list[Any], tables: list[int]) -> list[Any]:
    """Those of these tables, from a list with one for each of an engine's."""
    return tensors if len(tables) == len(tensors) else [tensors[table] for table in tables]


def _coo(
    shards: Shards, number: int, parts: list[tuple[torch.Tensor, torch.Tensor]]
) -> torch.Tensor:
    rectangles, dtype, device = (
        shards.tables[number].rectangles,
        shards.dtypes[number],
        shards.device,
    )
    if len(parts) == 1:
        # Always a new tensor: all tables' ids share a buffer, and torch resizes indices in place.
        indices, values = parts[0][0] - rectangles[0].rows.start, parts[0][1]
    else:
        # The local values are flat, so each element has an index.
        elements, at = [torch.empty(0, dtype=torch.int64, device=device)], 0
        for (ids, _), rectangle in zip(parts, rectangles, strict=True):
            width = len(rectangle.columns)
            firsts = (ids - rectangle.rows.start) * width + at
            elements.append((firsts[:, None] + torch.arange(width, device=device)).view(-1))
            at += rectangle.size
        indices = torch.cat(elements)
        values = torch.cat(
            [indices.new_empty(0, dtype=dtype), *(sums.view(-1) for _, sums in parts)]
        )
    return torch.sparse_coo_tensor(
        indices.unsqueeze(0),
        values,
        shards.locals[number].shape,
        dtype=dtype,
        device=device,
        is_coalesced=True,
        check_invariants=False,
    )
