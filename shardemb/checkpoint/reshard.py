"""From one layout to another, in place and between steps. See docs/checkpoints.md."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint.names import distinct_tables, finish_lookups, group_of, named_tables
from shardemb.gradient.compact import CompactGradient
from shardemb.layout.plan import positive_integer
from shardemb.layout.sharding import Sharding, resolve, with_offload
from shardemb.layout.table import offload_of
from shardemb.nn.convert import with_aliases
from shardemb.nn.module import has_static_shapes, sharded_modules
from shardemb.optim.base import TableOptimizer
from shardemb.runtime.signals import signals_deferred
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import Commit
from shardemb.tensor.move import Move
from shardemb.tensor.place import Place

_MOST_BYTES_IF_OFFLOADED = 32 << 20  # the bus or the disk sets the pace, so more would gain nothing


def reshard(
    model: nn.Module,
    sharding: Sharding,
    optimizers: states.Optimizers = (),
    *,
    max_bytes: int = 1 << 30,
) -> None:
    """Collective. Move the tables, and their optimizers' state, to another layout in place.

    `sharding` is as for `parallelize`, but tables that a dict leaves out stay. Each Parameter stays
    the same object. The state of shardemb's optimizers always moves. That of torch's moves if they
    are given, and otherwise stays right, but makes each step slow. What changes owner travels in
    one all-to-all, or in as few as keep each rank's send and receive buffers together within
    `max_bytes`.

    Every rank raises the same error, and nothing has then changed: ValueError for a bad layout,
    RuntimeError if a table has a gradient, and MemoryError, or on a disk OSError, if the new shards
    don't fit beside the old. Ctrl-C takes effect when the call has ended.

        shardemb.reshard(model, {"item": "row", "user*": "table"}, [optimizer])
    """
    change = _Change(model)
    group = change.group
    group.enter("reshard")
    with signals_deferred(), torch.inference_mode(False), torch.no_grad():
        group.together(lambda: change.inspect(sharding, optimizers, max_bytes), change.facts)
        if change.places:
            if any(place.offload for place in change.places.values()):
                max_bytes = min(max_bytes, _MOST_BYTES_IF_OFFLOADED)
            finish_lookups(model)
            group.together(change.allocate)
            change.move.run(max_bytes)
            moved = {table: finish(max_bytes) for table, finish in change.plans.items()}
            new_states = group.locally(lambda: change.make_states(moved))
            change.adopt([commit for _, commit in moved.values()], new_states)


class _Change:
    """Only `adopt` changes the model, and it has nothing left to allocate."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.group = model, group_of(model)
        self.facts: dict[str, object] = {}  # which must be the same on all ranks

    def inspect(self, sharding: Sharding, optimizers: states.Optimizers, max_bytes: int) -> None:
        specs, size = distinct_tables(self.model), self.group.size
        if not specs:
            raise ValueError("the model has no sharded tables: call shardemb.parallelize first")
        if positive_integer(max_bytes, "max_bytes", 2**63) < 2 * size:
            raise ValueError(f"max_bytes must be at least {2 * size}, not {max_bytes}")
        self.names = names = {table: spec.name for table, spec in specs.items()}
        aliases = {alias: names[table] for alias, table in named_tables(self.model).items()}
        current = {name: table.grid for table, name in names.items()}
        grids = resolve(
            with_aliases(sharding, aliases),
            list(specs.values()),
            size,
            current,
            has_static_shapes(self.model),
        )
        for table, name in names.items():
            _check_idle(table, name)
        given = states.listed(optimizers)
        self.places: dict[ShardedTable, Place] = {}
        for table, spec in specs.items():
            offload = table.offload or offload_of(with_offload(spec, sharding))
            is_new = (grids[spec.name], offload) != (table.grid, table.offload)
            if is_new or any(_lags(optimizer, table) for optimizer in given):
                self.places[table] = table.place.replace(grid=grids[spec.name], offload=offload)
            self.facts[f"whether {spec.name!r} is offloaded"] = offload is not None
        self.holders = _holders(self.places, given)
        self.facts["max_bytes"] = max_bytes
        self.facts |= {f"the new layout of table {name!r}": grid for name, grid in grids.items()}
        self.fields: dict[ShardedTable, list[states.Fields]] = {}
        for table, holders in self.holders.items():
            for optimizer, _ in holders:
                if isinstance(optimizer, TableOptimizer):
                    optimizer.check_place(self.places[table])
            name, kinds = names[table], [states.name_of(optimizer) for optimizer, _ in holders]
            self.fields[table] = [states.fields_of(o, table.parameter, name) for o, _ in holders]
            self.facts[f"the dtype and optimizers of {name!r}"] = specs[table].dtype, kinds
            self.facts[f"the state of {name!r}"] = list(map(states.in_common, self.fields[table]))

    def allocate(self) -> None:
        """Make the new tensors, and plan the move that fills them."""
        self.move = Move(self.group, *(table.local.device for table in self.places))
        self.plans = {}
        for table, place in self.places.items():
            state = [
                states.dense_state(optimizer, table.parameter, name)
                for (optimizer, _), fields in zip(
                    self.holders[table], self.fields[table], strict=True
                )
                for name in states.in_shards(fields)
            ]
            self.plans[table] = table.plan_reshard(self.move, place, state)

    def make_states(self, moved: Mapping[ShardedTable, tuple[list[Any], Commit]]) -> list[Any]:
        new_states = []
        for table, (state, _) in moved.items():
            rest = iter(state)
            for holder, fields in zip(self.holders[table], self.fields[table], strict=True):
                tensors = {name: next(rest) for name in states.in_shards(fields)}
                new = states.new_state(*holder, table.parameter, fields, tensors)
                new_states.append((holder[0], table.parameter, new))
        return new_states

    def adopt(self, commits: list[Commit], new_states: list[Any]) -> None:
        for table, commit in zip(self.places, commits, strict=True):
            table.parameter.grad = None
            commit()
        for optimizer, parameter, state in new_states:
            states.set_state(optimizer, parameter, state)
        # So that the loads of all modules are measured over the same steps.
        for module in sharded_modules(self.model):
            module.reset_statistics()
            module.follow_tables()


def _check_idle(table: ShardedTable, name: str) -> None:
    if table.parameter.is_meta:
        raise ValueError(f"table {name!r} is on the meta device: call to_empty(device=...) first")
    gradient: Any = table.parameter.grad
    if isinstance(gradient, CompactGradient):
        pending = gradient._sum() is not None and table.engine().pending.with_values([table.number])
    else:
        pending = gradient is not None and any(gradient._powers(math.inf))
    if pending:
        raise RuntimeError(
            f"table {name!r} has a pending gradient: reshard between steps, after zero_grad()"
        )


def _lags(optimizer: Optimizer, table: ShardedTable) -> bool:
    """Whether some of its state for the table is whole, or in an earlier layout."""
    state = optimizer.state.get(table.parameter, {}).values() if not table.place.is_list else ()
    alike = (v for v in state if torch.is_tensor(v) and v.shape == table.parameter.shape)
    return any(getattr(value, "_place", None) != table.place for value in alike)


def _holders(
    tables: Iterable[ShardedTable], given: Sequence[Optimizer]
) -> dict[ShardedTable, list[tuple[Optimizer, dict[str, Any]]]]:
    """By table: the given optimizers and shardemb's that hold it, each with the param group."""
    by_parameter = {id(table.parameter): table for table in tables}

    def others() -> list[Optimizer]:
        return list({o for table in by_parameter.values() for o in table.optimizers} - {*given})

    if others():
        gc.collect()  # ranks would otherwise differ in which abandoned optimizers they still see
    holders: dict[ShardedTable, list[Any]] = {table: [] for table in by_parameter.values()}
    left_out = sorted(others(), key=states.name_of)
    for optimizer in (*given, *left_out):
        for group in optimizer.param_groups:
            for table in filter(None, (by_parameter.get(id(p)) for p in group["params"])):
                holders[table].append((optimizer, group))
    for table, own in holders.items():
        kinds = [states.name_of(optimizer) for optimizer, _ in own if optimizer in left_out]
        if len(kinds) > len(set(kinds)):
            raise ValueError(f"{kinds} all hold table {table.name!r}: give them to reshard")
    return holders
