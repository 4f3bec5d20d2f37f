"""The planner's entry point: check the arguments, then search for a placement."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from shardemb.layout.grid import Grid, by_row
from shardemb.layout.plan import MAX_WORLD_SIZE, Estimate, Plan, positive_integer, with_estimates
from shardemb.layout.table import MAX_SHARD_ROWS, Table
from shardemb.layout.units import parse_memory
from shardemb.planner.cost import OPTIMIZER_STATE, Demand, Placement, Setup
from shardemb.planner.offloading import spread, to_offload
from shardemb.planner.search import place_afresh, rebalance

_MAX_BATCH_SIZE = 2**40
_MAX_IDS = 1e12  # per sample, which keeps every cost finite
_QUICK_SEARCH = 4096  # with up to this many tables plus ranks, no progress bar is shown


def plan_tables(
    tables: Sequence[Table],
    world_size: int,
    *,
    batch_size: int,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    ranks_per_node: int | None = None,
    optimizer: str = "rowwise_adagrad",
    static_shapes: bool = False,
    fixed: Mapping[str, Grid] | None = None,
    current: Mapping[str, Grid] | None = None,
    loads: Mapping[str, Sequence[float]] | None = None,
) -> Plan:
    """`make_plan` for a list of tables. A caller may add either `fixed` or `current`.

    Tables in `fixed` keep that grid, and the others are planned around them. `current` has the
    present grid of every table, and the plan then moves as few bytes as it can.
    `loads[name]` is the measured ids per sample in each non-empty row block of `current[name]`.
    """
    if not isinstance(optimizer, str) or optimizer not in OPTIMIZER_STATE:
        known = ", ".join(OPTIMIZER_STATE)
        raise ValueError(f"optimizer must be one of {known}, not {optimizer!r}")
    world_size = positive_integer(world_size, "world_size", MAX_WORLD_SIZE)
    per_node = 8 if ranks_per_node is None else ranks_per_node
    is_rank_0 = not dist.is_initialized() or dist.get_rank() == 0
    setup = Setup(
        world_size,
        positive_integer(batch_size, "batch_size", _MAX_BATCH_SIZE),
        positive_integer(per_node, "ranks_per_node", MAX_WORLD_SIZE),
        optimizer,
        bool(static_shapes),
        show_progress=is_rank_0 and len(tables) + world_size > _QUICK_SEARCH,
    )
    capacity = math.inf if memory is None else parse_memory(memory)
    fixed, current, loads = fixed or {}, current or {}, loads or {}
    demands: dict[str, Demand] = {}
    base, to_place = Placement(setup), []
    for table in tables:
        _check(table, demands)
        name, empty, blocks = table.name, not table.rows * table.dim, None
        if name in loads and not empty:
            blocks = list(zip(filter(None, current[name].rows), loads[name], strict=True))
        demands[name] = demand = Demand(table, setup, blocks)
        if name in fixed:
            base.put(demand, fixed[name])
        elif empty:
            base.put(demand, current[name] if current else _on_rank_0(table))
        elif demand.offload is not None:
            base.put(demand, current[name] if current else spread(demand))
        else:
            to_place.append(demand)
    if host_memory is not None:
        moved = to_offload(to_place, base, capacity, parse_memory(host_memory, 0, "host_memory"))
        to_place = [demand for demand in to_place if demand not in moved]
        for demand in moved.values():
            demands[demand.table.name] = demand
            base.put(demand, spread(demand))
    if world_size == 1:
        while to_place:
            base.put(demand := to_place.pop(), _on_rank_0(demand.table))
    if current and to_place and base.fullest < capacity:
        now = Placement(setup, ((d, current[d.table.name]) for d in to_place))
        chosen = rebalance(now, capacity - base.fullest)
    else:
        chosen = place_afresh(to_place, base, capacity)
    grids = base.grids | chosen.grids
    # The charges are summed again in the tables' order, so that their rounding doesn't depend on
    # the order in which the search placed them.
    final = Placement(setup, ((demand, grids[demand]) for demand in demands.values()))
    offloaded = {name: d for name, d in demands.items() if d.offload is not None}
    on_host = sum((d.host_memory(grids[d]) for d in offloaded.values()), 0 * final.memory)
    held, pinned = (map(round, own.tolist()) for own in (final.memory, on_host))
    estimates = map(Estimate, held, final.cost.tolist(), pinned)
    plan = Plan({name: grids[d] for name, d in demands.items()}, world_size, offloaded)
    return with_estimates(plan, estimates)


def _check(table: object, earlier: Mapping[str, Demand]) -> None:
    if not isinstance(table, Table):
        raise TypeError(f"tables must hold Tables, not {table!r}")
    if table.name in earlier:
        raise ValueError(f"two tables are named {table.name!r}")
    if (table.ids_per_sample or 0) > _MAX_IDS:
        raise ValueError(f"table {table.name!r}: ids_per_sample is above {_MAX_IDS:g}")


def _on_rank_0(table: Table) -> Grid:
    return by_row(table.rows, table.dim, [0] * max(1, -(-table.rows // MAX_SHARD_ROWS)))
