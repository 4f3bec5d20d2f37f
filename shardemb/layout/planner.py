"""Choose the tables' layouts: search for the lowest cost that every rank can stay under."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from .cost import OPTIMIZER_STATE, Demand, Job, Usage
from .grid import Grid, by_row, check_fits, on_rank
from .packing import Layout, Limits, pack
from .plan import MAX_WORLD_SIZE, Estimate, Plan, positive_integer, with_estimates
from .table import MAX_SHARD_ROWS, Table
from .units import counted, format_bytes, parse_memory

DEFAULT_RANKS_PER_NODE = 8
_PRECISION = 1.02  # a smaller gain is not worth more cuts
_BALANCED = 1.05
_GRAINS = (1, 0.5)
_SMALL_MEMORY = 64 * 2**20


def plan_tables(
    tables: Sequence[Table],
    world_size: int,
    *,
    batch_size: int,
    memory: int | str | None = None,
    ranks_per_node: int | None = None,
    optimizer: str = "rowwise_adagrad",
    fixed: Mapping[str, Grid] | None = None,
    current: Mapping[str, Grid] | None = None,
    loads: Mapping[str, Sequence[float]] | None = None,
) -> Plan:
    """Lay out `tables`, for `batch_size` samples and at most `memory` bytes a rank.

    Tables in `fixed` keep that grid. Given the `current` grids, few bytes move. `loads[name]` is
    the measured ids a sample in each non-empty row block of `current[name]`.
    """
    job = _job(world_size, batch_size, ranks_per_node, optimizer)
    capacity = None if memory is None else parse_memory(memory)
    fixed, current = dict(fixed or {}), dict(current or {})
    demands = _demands(tables, job, fixed, current, loads or {})
    for name, demand in demands.items():
        if name not in fixed and (job.world_size == 1 or not demand.rows * demand.dim):
            fixed[name] = current.get(name) if job.world_size > 1 else None or _on_rank_0(demand)
            fixed[name] = fixed[name] or _on_rank_0(demand)
    base = Usage(job.world_size, ((demands[name], grid) for name, grid in fixed.items()))
    free = [demand for name, demand in demands.items() if name not in fixed]

    layout, limit = _lay_out(free, base, capacity)

    grids = fixed | layout.grids
    usage = layout.usage
    estimates = map(Estimate, map(round, usage.memory.tolist()), usage.cost.tolist())
    return with_estimates(Plan({name: grids[name] for name in demands}, world_size), estimates)


def _job(world_size: int, batch_size: int, ranks_per_node: int | None, optimizer: str) -> Job:
    if not isinstance(optimizer, str) or optimizer not in OPTIMIZER_STATE:
        known = ", ".join(OPTIMIZER_STATE)
        raise ValueError(f"optimizer must be one of {known}, not {optimizer!r}")
    if ranks_per_node is None:
        ranks_per_node = DEFAULT_RANKS_PER_NODE
    return Job(
        positive_integer(world_size, "world_size", MAX_WORLD_SIZE),
        positive_integer(batch_size, "batch_size", 2**40),
        positive_integer(ranks_per_node, "ranks_per_node", MAX_WORLD_SIZE),
        optimizer,
    )


def _demands(
    tables: Sequence[Table],
    job: Job,
    fixed: Mapping[str, Grid],
    current: Mapping[str, Grid],
    loads: Mapping[str, Sequence[float]],
) -> dict[str, Demand]:
    by_name: dict[str, Table] = {}
    for table in tables:
        if not isinstance(table, Table):
            raise TypeError(f"tables must hold Tables, not {table!r}")
        if table.name in by_name:
            raise ValueError(f"two tables are named {table.name!r}")
        by_name[table.name] = table
    for argument, grids in (("fixed", fixed), ("current", current)):
        for name, grid in grids.items():
            if name not in by_name:
                raise ValueError(f"{argument} names {name!r}, which is not one of the tables")
            check_fits(grid, name, by_name[name].rows, by_name[name].dim, job.world_size)
            if max(grid.rows) > MAX_SHARD_ROWS and by_name[name].dim:
                raise ValueError(f"table {name!r} has a shard of more than {MAX_SHARD_ROWS} rows")
    blocks = {}
    for name, measured in loads.items():
        if name not in current:
            raise ValueError(f"loads names {name!r}, which has no current layout")
        if not by_name[name].rows * by_name[name].dim:
            continue
        heights, ids = [rows for rows in current[name].rows if rows], list(map(float, measured))
        if len(ids) != len(heights) or not all(0 <= count < math.inf for count in ids):
            raise ValueError(
                f"loads[{name!r}] must be {counted(len(heights), 'finite number')} of at least 0, "
                f"one for each row block, not {measured!r}"
            )
        blocks[name] = list(zip(heights, ids, strict=True))
    return {name: Demand(table, job, blocks.get(name)) for name, table in by_name.items()}


def _on_rank_0(demand: Demand) -> Grid:
    return by_row(demand.rows, demand.dim, [0] * max(1, -(-demand.rows // MAX_SHARD_ROWS)))


def _lay_out(demands: Sequence[Demand], base: Usage, capacity: int | None) -> tuple[Layout, float]:
    """The best layout found, and the memory limit that it was held to."""
    most = math.inf if capacity is None else capacity
    limit = min(most, _even_memory(demands, base, capacity))
    while True:
        layout = _balance(demands, base, limit)
        if layout:
            return layout, limit
        if limit >= most:
            raise ValueError(_shortfall(demands, base, most))
        limit = min(most, 1.5 * limit)


def _even_memory(demands: Sequence[Demand], base: Usage, capacity: int | None) -> float:
    """A limit that spreads memory, but not so evenly that it forces cuts for nothing."""
    ranks = len(base.memory)
    stored = sum(demand.rows * demand.stored_per_row(demand.dim) for demand in demands)
    buffers = sum(demand.uncut[1] for demand in demands) - stored
    # Cuts multiply the buffers, which balancing the cost spreads anyway.
    mean = (1.25 * (stored + sum(base.memory.tolist())) + 4 * buffers) / ranks
    return max(mean, base.fullest, _SMALL_MEMORY if capacity is None else capacity / 2)


def _any_layout(demands: Sequence[Demand], base: Usage, memory: float) -> tuple[Layout | None, bool]:
    """A layout within `memory` at any cost, and whether it had the room for replicas."""
    for replicate in (True, False):
        layout = pack(demands, base, Limits(math.inf, memory), grain=1, replicate=replicate)
        if layout:
            break
    return layout, replicate


def _balance(demands: Sequence[Demand], base: Usage, memory: float) -> Layout | None:
    best, replicate = _any_layout(demands, base, memory)
    if best is None or not demands:
        return best
    ranks = len(base.cost)
    work = sum(min(demand.uncut[0], demand.replica[0] * ranks) for demand in demands)
    floor = max(base.mean_cost + work / ranks, base.busiest)
    for grain in _GRAINS:
        low, high = floor, best.usage.busiest
        level = low * _PRECISION
        while high > low * _PRECISION * 1.001:
            layout = pack(demands, base, Limits(level, memory), grain=grain, replicate=replicate)
            if layout and layout.usage.busiest < high:
                best, high = layout, layout.usage.busiest
            else:
                low = level
            level = math.sqrt(low * high)
        if best.usage.busiest <= _BALANCED * max(best.usage.mean_cost, base.busiest):
            break
    return best


def _shortfall(demands: Sequence[Demand], base: Usage, capacity: float) -> str:
    low = high = capacity
    while (layout := _any_layout(demands, base, high)[0]) is None:
        low, high = high, 2 * high
    while high > 1.001 * low:
        middle = (low + high) / 2
        if _any_layout(demands, base, middle)[0]:
            high = middle
        else:
            low = middle
    return (
        f"the tables don't fit on {counted(len(base.memory), 'rank')} of {format_bytes(capacity)}: "
        f"with optimizer state and buffers they need {format_bytes(high)} a rank, "
        f"which is {format_bytes(high - capacity)} more"
    )
