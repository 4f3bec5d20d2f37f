"""Lay tables out so that no rank passes a given cost or a given memory.

Tables go largest first. One that fits on a rank stays whole; any other is cut to the room that the
emptiest ranks have left, in whichever shape adds the least cost.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .cost import ALIGNMENT, MIN_ROW_BYTES, Demand, Usage
from .grid import Grid, even_split, on_rank, replicated
from .table import MAX_SHARD_ROWS


class Limits(NamedTuple):
    cost: float
    memory: float


class Layout(NamedTuple):
    grids: dict[str, Grid]
    usage: Usage


class _Room(NamedTuple):
    """What is left on each rank, the roomiest first."""

    ranks: list[int]
    cost: list[float]
    memory: list[float]


class _Cut(NamedTuple):
    """Block sizes. The cells go to the ranks of a `_Room` in row-major order."""

    cost: float
    rows: list[int]
    columns: list[int]


def pack(
    demands: Sequence[Demand], base: Usage, limits: Limits, *, grain: float, replicate: bool
) -> Layout | None:
    """Add the tables to `base`, or return None. A shard takes at most `grain` of a limit."""
    layout = Layout({}, base.copy())
    sharded = []
    for demand in demands:
        if replicate and _better_replicated(demand, limits):
            layout.grids[demand.name] = grid = replicated(demand.rows, demand.dim)
            layout.usage.add(demand, grid)
        else:
            sharded.append(demand)
    if layout.usage.fullest > limits.memory:
        return None
    if len(sharded) < len(demands) and layout.usage.cost.min() > limits.cost:
        return None
    sharded.sort(key=lambda d: -max(d.uncut[0] / limits.cost, d.uncut[1] / limits.memory))
    for demand in sharded:
        placed = _place(demand, layout.usage, limits, grain)
        if placed is None:
            return None
        layout.grids[demand.name] = placed
        layout.usage.add(demand, placed)
    return layout


def width_steps(demand: Demand) -> tuple[int, int]:
    """The planner cuts columns at multiples of the first, and no narrower than the second."""
    return ALIGNMENT // demand.itemsize, MIN_ROW_BYTES // demand.itemsize


def _better_replicated(demand: Demand, limits: Limits) -> bool:
    if not demand.cheap_to_replicate:
        return False
    if demand.replica[0] * demand.job.world_size <= demand.uncut[0]:
        return True
    # Replicas are more work in all, but the only way if even the smallest shard is too much.
    columns = _even_columns(demand, max(1, demand.dim // width_steps(demand)[1]))
    smallest, _ = demand.rates(max(columns), len(columns)).of(1, demand.ids / demand.rows)
    return smallest > limits.cost


def _place(demand: Demand, usage: Usage, limits: Limits, grain: float) -> Grid | None:
    cost, memory = demand.uncut
    cost_room = np.minimum(limits.cost - usage.cost, grain * limits.cost)
    memory_room = np.minimum(limits.memory - usage.memory, grain * limits.memory)
    share = np.minimum(cost_room / cost, memory_room / memory)
    fitting = np.flatnonzero(share >= 1)
    if len(fitting) and demand.rows <= MAX_SHARD_ROWS:
        # Prefer the rank that has used least of whatever this table needs most.
        crowding = usage.cost[fitting] * (cost / limits.cost**2)
        crowding += usage.memory[fitting] * (memory / limits.memory**2)
        return on_rank(demand.rows, demand.dim, int(fitting[crowding.argmin()]))
    order = np.argsort(-share, kind="stable")
    room = _Room(order.tolist(), cost_room[order].tolist(), memory_room[order].tolist())
    best = _cut_columns(demand, room)
    for columns in _column_choices(demand):
        best = _cut_rows(demand, room, columns, best) or best
    if best is None:
        return _stack_rows(demand, room) if demand.rows > MAX_SHARD_ROWS else None
    across = len(best.columns)
    owners = [room.ranks[i * across : (i + 1) * across] for i in range(len(best.rows))]
    return Grid(best.rows, best.columns, owners)


def _column_choices(demand: Demand) -> Iterator[list[int]]:
    most = min(max(1, demand.dim // width_steps(demand)[1]), demand.job.world_size)
    count = 1
    while count < most:
        yield _even_columns(demand, count)
        count += 1 + count // 4
    yield _even_columns(demand, most)


def _even_columns(demand: Demand, count: int) -> list[int]:
    step = width_steps(demand)[0]
    columns = [step * steps for steps in even_split(demand.dim // step, count)]
    columns[-1] += demand.dim % step
    return columns


def _cut_rows(demand: Demand, room: _Room, columns: list[int], rival: _Cut | None) -> _Cut | None:
    """Given the columns, make each row block as tall as its ranks allow; None unless cheapest."""
    across = len(columns)
    rates = [demand.rates(width, across) for width in columns]
    cost = demand.ids * sum(rate.cost_per_id for rate in rates)
    block_cost = sum(rate.cost for rate in rates)
    rows: list[int] = []
    start = 0
    for first in range(0, len(room.ranks) - across + 1, across):
        cost += block_cost
        if rival and cost >= rival.cost:
            return None
        height = min(
            demand.rows_within(start, rate, room.cost[i], room.memory[i])
            for i, rate in enumerate(rates, first)
        )
        if not height:
            return None
        rows.append(height)
        start += height
        if start == demand.rows:
            return _Cut(cost, rows, columns)
    return None


def _cut_columns(demand: Demand, room: _Room) -> _Cut | None:
    """One row block, with each column block as wide as its rank allows."""
    step, narrowest = width_steps(demand)
    most = min(demand.dim // narrowest, len(room.ranks))
    extra, count = demand.dim % step, 2
    while count <= most and demand.rows <= MAX_SHARD_ROWS:
        # More blocks make each one dearer, so guess their number and retry if it was too few.
        columns: list[int] = []
        left = demand.dim
        while left and len(columns) < most:
            i = len(columns)
            if _fits(demand, room, i, left, count):
                columns.append(left)
            else:
                low, high = narrowest // step - 1, (left - extra - narrowest) // step
                while low < high:
                    middle = (low + high + 1) // 2
                    if _fits(demand, room, i, middle * step, count):
                        low = middle
                    else:
                        high = middle - 1
                if low * step < narrowest:
                    return None
                columns.append(low * step)
            left -= columns[-1]
        if left:
            return None
        if len(columns) <= count:
            even = _even_columns(demand, len(columns))
            costs = (demand.rates(w, len(columns)).of(demand.rows, demand.ids)[0] for w in columns)
            return _Cut(sum(costs), [demand.rows], columns)
        count = len(columns)
    return None


def _fits(demand: Demand, room: _Room, index: int, width: int, column_blocks: int) -> bool:
    cost, memory = demand.rates(width, column_blocks).of(demand.rows, demand.ids)
    return cost <= room.cost[index] and memory <= room.memory[index]


def _stack_rows(demand: Demand, room: _Room) -> Grid | None:
    """Several row blocks to a rank, for a table with more rows than one shard each can hold."""
    rates = demand.rates(demand.dim, 1)
    rows, owners, start = [], [], 0
    for rank, cost, memory in zip(*room, strict=True):
        while height := demand.rows_within(start, rates, cost, memory):
            used = rates.of(height, demand.ids_between(start, start + height))
            cost, memory, start = cost - used[0], memory - used[1], start + height
            rows.append(height)
            owners.append([rank])
    return Grid(rows, [demand.dim], owners) if start == demand.rows else None
