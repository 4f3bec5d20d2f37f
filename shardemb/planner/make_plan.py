"""`make_plan`: describe the tables of a model to the planner, with any loads measured so far."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from itertools import chain

import numpy as np
from torch import nn

from shardemb.checkpoint.names import distinct_tables, group_of
from shardemb.layout.grid import block_counts, cells
from shardemb.layout.plan import Plan
from shardemb.layout.sharding import PLANNER
from shardemb.layout.table import Table
from shardemb.nn import convertible
from shardemb.nn.convert import describe_module
from shardemb.nn.module import ShardedModule, has_static_shapes, sharded_modules
from shardemb.planner.tables import plan_tables
from shardemb.table.sharded_table import ShardedTable

PLANNER.plan_tables = plan_tables


def make_plan(
    tables_or_model: Iterable[Table] | nn.Module,
    world_size: int,
    *,
    batch_size: int,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    ranks_per_node: int | None = None,
    optimizer: str = "rowwise_adagrad",
    measured: bool = False,
    static_shapes: bool = False,
) -> Plan:
    """Choose a `Grid` for each table, so that all shards fit and the busiest rank does little.

    This needs no process group, unless `measured` is set. Equal arguments give equal plans.

    Args:
        tables_or_model: `Table`s, or a model, which may be on the meta device. For a model that
            is sharded over `world_size` ranks, the plan moves as little as it can.
        world_size: The number of ranks to plan for.
        batch_size: Samples per rank.
        memory: Bytes per rank for weights, optimizer state and buffers, or a size such as "80GB".
        host_memory: Bytes of host memory per rank. With it, the plan offloads the tables that
            don't fit in `memory`, those with the fewest ids per byte first.
        ranks_per_node: The number of ranks that share fast links, 8 by default.
        optimizer: "sgd", "adagrad", "rowwise_adagrad", "adam", "rowwise_adam" or "ftrl". It sets
            the size of the state.
        measured: Use the ids that a sharded model has looked up. The call is then collective.
        static_shapes: Plan for lookups with that option. A sharded model says so itself.

    Raises:
        ValueError: The tables don't fit, and the message gives a `memory` that is enough; or an
            argument is out of range; or the model has no tables.
        TypeError: An argument has the wrong type.

    Example:
        >>> tables = [shardemb.Table("item", 3_000_000, 128, ids_per_sample=20)]
        >>> plan = shardemb.make_plan(tables, 4, batch_size=1024, memory="80GB")
    """
    specs = distinct_tables(tables_or_model) if isinstance(tables_or_model, nn.Module) else {}
    current, loads = {}, {}
    if specs:
        assert isinstance(tables_or_model, nn.Module)
        static_shapes = static_shapes or has_static_shapes(tables_or_model)
        loads = _measured_loads(tables_or_model, specs) if measured else {}
        tables = [
            dataclasses.replace(spec, ids_per_sample=sum(loads[spec.name]))
            if spec.name in loads
            else spec
            for spec in specs.values()
        ]
        if group_of(tables_or_model).size == world_size:
            current = {spec.name: table.grid for table, spec in specs.items()}
    elif measured:
        raise ValueError("measured=True needs a sharded model")
    elif isinstance(tables_or_model, nn.Module):
        tables = _unsharded_tables(tables_or_model)
    elif isinstance(tables_or_model, Iterable):
        tables = list(tables_or_model)
    else:
        kind = type(tables_or_model).__name__
        raise TypeError(f"make_plan takes a list of Tables or a model, not a {kind}")
    return plan_tables(
        tables,
        world_size,
        batch_size=batch_size,
        memory=memory,
        host_memory=host_memory,
        ranks_per_node=ranks_per_node,
        optimizer=optimizer,
        static_shapes=static_shapes,
        current=current,
        loads=loads if current else None,
    )


def plan_of(model: nn.Module) -> Plan:
    """The layout that the sharded tables of `model` have now, under their names in the model.

    Raises ValueError if it has none.

    Example:
        >>> shardemb.plan_of(model).save("plan.json")
    """
    size, specs = group_of(model).size, distinct_tables(model)
    if not specs:
        raise ValueError("the model has no sharded tables: call shardemb.parallelize first")
    offloaded = [spec.name for table, spec in specs.items() if table.offload]
    return Plan({spec.name: table.grid for table, spec in specs.items()}, size, offloaded)


def _unsharded_tables(model: nn.Module) -> list[Table]:
    """As `parallelize` names them: a weight by the first module that holds it."""
    tables: dict[int, Table] = {}
    for path, module in convertible.find(model, ignore=()).items():
        tables.setdefault(id(module.weight), describe_module(path, module))
    if not tables:
        raise ValueError(f"{type(model).__name__} has no embedding tables to plan")
    return list(tables.values())


def _measured_loads(model: nn.Module, specs: dict[ShardedTable, Table]) -> dict[str, list[float]]:
    """Ids per sample in each row block, or nothing before the first lookup."""
    by_rank = group_of(model).together(
        lambda: [_local_counts(module, specs) for module in sharded_modules(model)]
    )
    # A module that is called twice per step, or has no bags, counts more samples than there were.
    samples = [sum(n for n, _ in module) for module in zip(*by_rank, strict=True)]
    if not any(samples):
        return {}
    totals = {spec.name: np.zeros(block_counts(table.grid)[0]) for table, spec in specs.items()}
    for _, counts in chain(*by_rank):
        for name, row_block, ids in counts:
            totals[name][row_block] += ids
    return {name: (ids / min(filter(None, samples))).tolist() for name, ids in totals.items()}


def _local_counts(
    module: ShardedModule, specs: dict[ShardedTable, Table]
) -> tuple[int, list[tuple[str, int, int]]]:
    """This rank's samples, and (table name, row block, ids) for its shards."""
    samples, loads = module.local_loads()
    counts = []
    for table, sent in loads.items():
        mine = (c for c in cells(table.grid, table.group.size) if c.owner == table.group.rank)
        for cell, ids in zip(mine, sent, strict=True):
            if cell.column_block == 0:  # the other column blocks get the same ids
                counts.append((specs[table].name, cell.row_block, ids))
    return samples, counts
