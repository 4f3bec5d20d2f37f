"""Lay tables out so that no rank passes a given cost or a given memory.

Tables go largest first. One that fits on a rank stays whole; any other is cut to the room that the
emptiest ranks have left, in whichever shape adds the least cost.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .cost import ALIGNMENT, MIN_ROW_BYTES, Demand, Usage
from .grid import Grid, even_split, on_rank, replicated
from .table import MAX_SHARD_ROWS


class Limits(NamedTuple):
    cost: float
    memory: float
    replicas: bool = True
    narrowest: int = MIN_ROW_BYTES  # bytes in a row of a column block
    grain: float = 1  # the part of a rank that one shard may take


class Layout(NamedTuple):
    grids: dict[str, Grid]
    usage: Usage


def pack(demands: Sequence[Demand], base: Usage, limits: Limits) -> Layout | None:
    """Add the tables to what the ranks have already; None if they don't fit."""
    layout = Layout({}, base.copy())
    sharded = []
    for demand in demands:
        if limits.replicas and _better_replicated(demand, limits):
            layout.grids[demand.name] = grid = replicated(demand.rows, demand.dim)
            layout.usage.add(demand, grid)
        else:
            sharded.append(demand)
    if layout.usage.fullest > limits.memory:
        return None
    sharded.sort(key=lambda d: -max(d.uncut[0] / limits.cost, d.uncut[1] / limits.memory))
    for demand in sharded:
        placed = _place(demand, layout.usage, limits)
        if placed is None:
            return None
        layout.grids[demand.name] = placed
        layout.usage.add(demand, placed)
    return layout


def _better_replicated(demand: Demand, limits: Limits) -> bool:
    if not demand.cheap_to_replicate:
        return False
    if demand.replica[0] * demand.job.world_size <= demand.uncut[0]:
        return True
    # Replicas are more work in all, but the only way if even the smallest shard is too much.
    blocks = _most_column_blocks(demand, limits)
    smallest, _ = demand.rates(max(_even_columns(demand, blocks)), blocks).of(0, 0)
    return smallest > limits.cost


def _place(demand: Demand, usage: Usage, limits: Limits) -> Grid | None:
    cost, memory = demand.uncut
    cost_room = np.minimum(limits.cost - usage.cost, limits.grain * limits.cost)
    memory_room = np.minimum(limits.memory - usage.memory, limits.grain * limits.memory)
    share = np.minimum(cost_room / cost, memory_room / memory)
    fitting = np.flatnonzero(share >= 1)
    if len(fitting) and demand.rows <= MAX_SHARD_ROWS:
        # Prefer the rank that has used least of whatever this table needs most.
        crowding = usage.cost[fitting] * (cost / limits.cost / limits.cost)
        crowding += usage.memory[fitting] * (memory / limits.memory / limits.memory)
        return on_rank(demand.rows, demand.dim, int(fitting[crowding.argmin()]))
    order = np.argsort(-share, kind="stable")
    room = order.tolist(), cost_room[order].tolist(), memory_room[order].tolist()
    return _Cutter(demand, limits, *room).cheapest()


def _most_column_blocks(demand: Demand, limits: Limits) -> int:
    return min(max(1, demand.dim * demand.itemsize // limits.narrowest), demand.job.world_size)


def _even_columns(demand: Demand, count: int) -> list[int]:
    step = ALIGNMENT // demand.itemsize
    columns = [step * steps for steps in even_split(demand.dim // step, count)]
    columns[-1] += demand.dim % step
    return columns


class _Cutter(NamedTuple):
    """Cuts a table to the room that `ranks` have left. They take its cells in row-major order."""

    demand: Demand
    limits: Limits
    ranks: list[int]
    cost_room: list[float]
    memory_room: list[float]

    def cheapest(self) -> Grid | None:
        demand = self.demand
        rows, columns, least = [demand.rows], self._fill_columns(), math.inf
        if columns:
            rates = (demand.rates(width, len(columns)) for width in columns)
            least = sum(rate.of(demand.rows, demand.ids)[0] for rate in rates)
        for even_columns in self._column_choices():
            if columns and len(even_columns) > len(rows) * len(columns):
                break  # more cells, and narrower ones: that can't be cheaper
            if cut := self._fill_rows(even_columns, least):
                (least, rows), columns = cut, even_columns
        if not columns:
            return self._stack_rows() if demand.rows > MAX_SHARD_ROWS else None
        rows, columns = self._evened(rows, columns)
        across = len(columns)
        owners = [self.ranks[i * across : (i + 1) * across] for i in range(len(rows))]
        return Grid(rows, columns, owners)

    def _fits(self, cell: int, rows: int, ids: float, width: int, across: int) -> bool:
        cost, memory = self.demand.rates(width, across).of(rows, ids)
        return cost <= self.cost_room[cell] and memory <= self.memory_room[cell]

    def _column_choices(self) -> Iterator[list[int]]:
        count, most = 1, _most_column_blocks(self.demand, self.limits)
        while count < most:
            yield _even_columns(self.demand, count)
            count += 1 + count // 4
        yield _even_columns(self.demand, most)

    def _fill_rows(self, columns: list[int], to_beat: float) -> tuple[float, list[int]] | None:
        """The cost and heights of row blocks that are each as tall as their ranks allow."""
        demand, across = self.demand, len(columns)
        by_width = {width: demand.rates(width, across) for width in set(columns)}
        rates = [by_width[width] for width in columns]
        cost = demand.ids * sum(rate.cost_per_id for rate in rates)
        block_cost = sum(rate.cost for rate in rates)
        rows, start = [], 0
        for first in range(0, len(self.ranks) - across + 1, across):
            cost += block_cost
            if cost >= to_beat:
                break
            height = min(
                demand.rows_within(start, rate, self.cost_room[cell], self.memory_room[cell])
                for cell, rate in enumerate(rates, first)
            )
            if not height:
                break
            rows.append(height)
            start += height
            if start == demand.rows:
                return cost, rows
        return None

    def _fill_columns(self) -> list[int]:
        """With rows uncut, the widths of blocks that are each as wide as their rank allows."""
        demand, across = self.demand, 2
        narrowest = self.limits.narrowest // demand.itemsize
        most = _most_column_blocks(demand, self.limits) if demand.rows <= MAX_SHARD_ROWS else 0
        # More blocks make each one dearer, so guess their number and retry if it was too few.
        while across <= most:
            columns: list[int] = []
            left = demand.dim
            while left:
                width = self._widest(len(columns), left, across) if len(columns) < most else 0
                if width < narrowest:
                    return []
                columns.append(width)
                left -= width
            if len(columns) <= across:
                return columns
            across = len(columns)
        return []

    def _widest(self, cell: int, left: int, across: int) -> int:
        rows, ids, itemsize = self.demand.rows, self.demand.ids, self.demand.itemsize
        if self._fits(cell, rows, ids, left, across):
            return left
        step = ALIGNMENT // itemsize
        low, high = 0, (left - self.limits.narrowest // itemsize) // step
        while low < high:
            middle = (low + high + 1) // 2
            if self._fits(cell, rows, ids, middle * step, across):
                low = middle
            else:
                high = middle - 1
        return low * step

    def _evened(self, rows: list[int], columns: list[int]) -> tuple[list[int], list[int]]:
        """Equal blocks, where they fit and are nearly what filling gave."""
        across = len(columns)
        even_rows = even_split(self.demand.rows, len(rows))
        even_columns = _even_columns(self.demand, across)
        if min(rows) * min(columns) < 0.8 * even_rows[0] * even_columns[0]:
            return rows, columns
        start = 0
        for i, height in enumerate(even_rows):
            ids = self.demand.ids_between(start, start + height)
            for cell, width in enumerate(even_columns, i * across):
                if not self._fits(cell, height, ids, width, across):
                    return rows, columns
            start += height
        return even_rows, even_columns

    def _stack_rows(self) -> Grid | None:
        """Several row blocks to a rank, for a table with more rows than one each can hold."""
        demand, rates = self.demand, self.demand.rates(self.demand.dim, 1)
        rows, owners, start = [], [], 0
        for rank, cost, memory in zip(self.ranks, self.cost_room, self.memory_room, strict=True):
            while height := demand.rows_within(start, rates, cost, memory):
                used = rates.of(height, demand.ids_between(start, start + height))
                cost, memory, start = cost - used[0], memory - used[1], start + height
                rows.append(height)
                owners.append([rank])
        return Grid(rows, [demand.dim], owners) if start == demand.rows else None
