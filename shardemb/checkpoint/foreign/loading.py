"""Loading another program's files. As with our own, all is checked before anything changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.foreign import state as foreign_state
from shardemb.checkpoint.foreign.formats import Entries
from shardemb.checkpoint.foreign.keyed import stored_keys
from shardemb.checkpoint.foreign.matching import Matching, shown
from shardemb.checkpoint.foreign.stored import Stored, verify_share
from shardemb.checkpoint.loading import Loading, Request
from shardemb.checkpoint.names import module_prefixes
from shardemb.checkpoint.progress import Advance
from shardemb.layout.table import sum_dtype
from shardemb.optim.base import TableOptimizer
from shardemb.table.blocks import Spread
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import Listing, MappedStorage, key_of

_Read = Callable[[Advance], None]


class ForeignLoading(Loading):
    def __init__(self, request: Request, entries: Entries) -> None:
        super().__init__(request)
        self.entries, self.used = entries, dict[str, Stored]()
        self.dense_reads, self.table_reads = list[_Read](), list[_Read]()
        self.staged_reads, self.total = list[_Read](), 0

    def prepare(self) -> None:
        self.contents = contents = Contents(self.model)
        self.matching = matching = Matching(self.entries, self.request.rename, contents)
        self.request.facts["the stored keys that are loaded"] = matching.sources, matching.states
        self.sources = sources = self._sources()
        for key, spread in contents.tensors.items():
            if key in sources:
                self._plan(self.dense_reads, sources[key], spread)
        for key in contents.objects.keys() & sources:
            self.objects[key] = self._value(sources[key])
        self.tables = {key: table for key, table in contents.tables.items() if key in sources}
        self.listings = {key: self._listing(key, table) for key, table in self.tables.items()}
        for optimizer in self.request.optimizers:
            self._prepare_optimizer(optimizer)
        verify_share([own for _, own in sorted(self.used.items())], contents.group)
        self.show_progress(self.total)
        for read in self.staged_reads:
            read(self.advance)
        self.commits = [listing.plan_commit() for listing in self.listings.values()]

    def _sources(self) -> dict[str, str]:
        """By the model's keys. As in torch, the last stored key of a tied Parameter counts."""
        contents, matching = self.contents, self.matching
        self.ties = ties = _first_keys(self.model, contents)
        last = {ties[key]: key for key in contents.values if key in matching.sources}
        missing = [key for key in contents.values if ties[key] not in last]
        if self.request.strict and (missing or matching.unknown):
            raise KeyError(
                f"{self.path} doesn't match the model: it lacks the keys {shown(missing)} and has "
                f"the unknown keys {shown(matching.unknown)}. {matching.advice(missing)}"
            )
        for keys, side in ((missing, "model"), (matching.unknown, "checkpoint")):
            self.notes += [f"the keys {shown(keys)} are only in the {side}"] * bool(keys)
        return {first: matching.sources[key] for first, key in last.items()}

    def _stored(self, source: str) -> Stored:
        if not isinstance(stored := self.entries[source], Stored):
            raise TypeError(f"{source!r} in {self.path} is not a plain, dense tensor with values")
        self.used[source] = stored
        return stored

    def _value(self, source: str) -> Any:
        entry = self.entries[source]
        return self._stored(source).whole() if isinstance(entry, Stored) else entry()

    def _plan(
        self, reads: list[_Read], source: str, target: Spread, rows: int | None = None
    ) -> None:
        """`rows` are those of a table that has grown since."""
        stored, where = self._stored(source), f"in {self.path}"
        shape = tuple(target.shape) if rows is None else (rows, *target.shape[1:])
        if stored.shape != shape:
            raise ValueError(
                f"{source!r} has shape {stored.shape} {where}, not {tuple(target.shape)}"
            )
        is_cast = stored.dtype.is_floating_point and target.dtype.is_floating_point
        if stored.dtype != target.dtype and not is_cast:
            raise TypeError(f"{source!r} is {stored.dtype} {where}, not {target.dtype}")
        reads.append(functools.partial(stored.read, target.blocks))
        self.total += sum(block.values.nbytes for block in target.blocks)

    def _listing(self, key: str, table: ShardedTable) -> Listing:
        source = self.sources[key]
        rows = (*self._stored(source).shape, 0)[0]
        if not isinstance(table, MappedStorage):
            listing = table.list_to_load(key, {}, lambda _: None)
            if not self.request.strict and rows < table.rows:
                self.grown.add(key)
                self.notes.append(f"{key!r} has grown from {rows:,} to {table.rows:,} rows")
            self._plan(self.table_reads, source, listing.entries[key], self._saved_rows(key))
            return listing
        beside = self.matching.beside[key]
        fields = {name: self._stored(own) for name, own in beside.items()}
        waiting = fields.get("waiting_keys")
        listing = table.list_to_import(
            key,
            stored_keys(key, rows, fields),
            waiting and stored_keys(key, (*waiting.shape, 0)[0], fields, "waiting_"),
            {name: int(fields[name].whole()) for name in fields.keys() & {"steps", "seed"}},
        )
        for field, own in (beside | {"weight": source}).items():
            if (target := listing.entries.get(key_of(key, field))) is not None:
                self._plan(self.staged_reads, own, target)
        return listing

    def _saved_rows(self, key: str) -> int | None:
        return self._stored(self.sources[key]).shape[0] if key in self.grown else None

    def _prepare_optimizer(self, optimizer: Optimizer) -> None:
        found = {self.ties[key]: own for key, own in self.matching.states.items()}
        without, unused, name = [], [], states.name_of(optimizer)
        groups = zip(optimizer.param_groups, self.contents.groups_of(optimizer), strict=True)
        for group, keys in groups:
            has_state = foreign_state.needed_fields(optimizer, group) != {}
            for parameter, key in zip(group["params"], keys, strict=True):
                is_stored = key in found and key in self.sources
                if is_stored and has_state:
                    self._prepare_state(optimizer, group, parameter, key, dict(found[key]))
                elif is_stored:
                    unused.append(key)
                elif has_state and parameter.requires_grad:
                    without.append(key)
        if without:
            self.notes.append(
                f"it has no state of {shown(without)} for {name}, which keeps its own"
            )
        if unused:
            self.notes.append(f"its state of {shown(unused)} is left out, since {name} keeps none")

    def _prepare_state(
        self,
        optimizer: Optimizer,
        group: dict[str, Any],
        parameter: torch.Tensor,
        key: str,
        sources: dict[str, str],
    ) -> None:
        is_ours, present = isinstance(optimizer, TableOptimizer), optimizer.state.get(parameter, {})
        fields, tensors, step = {}, {}, present.get("step", torch.tensor(0.0))
        for name in sources.keys() & {"step", "iter"}:
            step = self._value(sources.pop(name))
            step = step.max() if torch.is_tensor(step) else step  # TorchRec has one for each shard
        if not isinstance(optimizer, torch.optim.SGD):
            fields["step"] = states.scalar_field(torch.as_tensor(step).long() if is_ours else step)
        dtype = sum_dtype(parameter.dtype) if is_ours else parameter.dtype
        for own, (name, rowwise) in foreign_state.matched_fields(
            optimizer, group, key, sources
        ).items():
            entry = self.entries[sources[own]]
            if not is_ours and (
                not isinstance(entry, Stored) or (parameter.dim() and not entry.shape)
            ):
                fields[name] = states.scalar_field(self._value(sources[own]))
                continue
            fields[name] = states.Field(states.ROWWISE if rowwise else states.ELEMENTWISE, dtype)
            tensors[name], target = self.room(
                key, group, parameter, name, fields[name], present.get(name)
            )
            self._plan_state(optimizer, key, sources[own], target, rowwise)
        self.new_states.append((optimizer, group, parameter, fields, tensors))

    def _plan_state(
        self, optimizer: Optimizer, key: str, source: str, target: Spread, rowwise: bool
    ) -> None:
        if (listing := self.listings.get(key)) is None:
            return self._plan(self.table_reads, source, target)
        reads = self.staged_reads if listing.is_staged else self.table_reads
        state, weight = self._stored(source), self._stored(self.sources[key])
        if not rowwise and len(state.shape) != 1:
            return self._plan(reads, source, target, self._saved_rows(key))
        if not (shares := rowwise and foreign_state.column_shares(state, weight)):
            raise ValueError(
                f"{source!r} has shape {state.shape}, but {states.name_of(optimizer)} keeps one "
                f"value for each {'row' if rowwise else 'element'} of a table of {weight.shape}: "
                "give the optimizer of the same rule, or leave it out"
            )
        reads.append(functools.partial(foreign_state.read_rowwise, state, shares, target.blocks))
        self.total += sum(block.values.nbytes for block in target.blocks)

    def fill_dense(self) -> None:
        _run(self.dense_reads, self.advance)

    def fill_tables(self) -> None:
        _run(self.table_reads, self.advance)

    def finish(self) -> None:
        for table in self.tables.values():
            table.restart_history(None)


def _run(reads: Sequence[_Read], advance: Advance) -> None:
    for read in reads:
        read(advance)


def _first_keys(model: nn.Module, contents: Contents) -> dict[str, str]:
    """For each of the model's keys, the first key of the same Parameter."""
    firsts = {key: contents.aliases.get(key, key) for key in contents.values}
    for module, prefix in module_prefixes(model).values():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if prefix + name in contents.tensors and contents.keys[parameter] in contents.tensors:
                firsts[prefix + name] = contents.keys[parameter]
    return firsts
