"""The cost model: the seconds per step, and the bytes, that a shard costs the rank that owns it.

Links carry both directions at once, and what a rank sends and receives for its own batch is the
same on every rank, so the owner alone pays for transfers. docs/planning.md has the formulas.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from shardemb.layout.grid import SUMMED_ROWS_PER_RANK, Grid, block_counts, cells
from shardemb.layout.table import (
    CACHE_TAG_BYTES,
    MAX_SHARD_ROWS,
    KeyedTable,
    Table,
    offload_of,
    specs_by_feature,
    sum_dtype,
)

# Bytes per second, in round figures for a data-centre GPU. Only their ratios shape a plan.
MEMORY_BANDWIDTH = 2e12
NODE_BANDWIDTH = 200e9
NETWORK_BANDWIDTH = 50e9
EXCHANGE_SECONDS = 20e-6  # the latency of one more all-to-all
SEGMENT_SECONDS = 50e-9  # charged for each shard and rank, so that a cut is never free

ID_BYTES = 4
KEY_BYTES = 56  # a stored key, the step of its last use, and its share of a just-grown hash map
SORT_BYTES = 128  # read and written to bucket and sort one id
ALIGNMENT = 16  # rows of a multiple of this many bytes are read with vector loads
UNALIGNED_SLOWDOWN = 1.5
SECTOR_BYTES = 32  # a GPU reads its memory in units of this size
MIN_ROW_BYTES = 64  # a narrower row takes as long to read as one of this size

# For each choice of `optimizer=`: how many numbers of state it keeps per value, and per row.
OPTIMIZER_STATE = {
    "sgd": (0, 0),
    "adagrad": (1, 0),
    "rowwise_adagrad": (0, 1),
    "adam": (2, 0),
    "rowwise_adam": (1, 1),
    "ftrl": (2, 0),
}

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """The training run that a plan is for."""

    world_size: int
    batch_size: int
    ranks_per_node: int
    optimizer: str
    static_shapes: bool
    show_progress: bool

    def progress(self, items: Sequence[T], description: str) -> Iterable[T]:
        if not self.show_progress:
            return items
        from tqdm import tqdm  # type: ignore[import-untyped]

        return tqdm(items, description, leave=False, mininterval=0.5)

    @property
    def seconds_per_wire_byte(self) -> float:
        """For bytes that go evenly to all ranks. Those that a rank sends itself are free."""
        near = min(self.ranks_per_node, self.world_size)
        far = self.world_size - near
        return ((near - 1) / NODE_BANDWIDTH + far / NETWORK_BANDWIDTH) / self.world_size


class Charge(NamedTuple):
    """What holding something costs a rank, in seconds per step and in bytes."""

    cost: float
    memory: float


class Rates(NamedTuple):
    """The prices from which the charge for a shard of some width is computed."""

    fixed_cost: float
    cost_per_lookup: float
    cost_per_wire_byte: float
    bytes_per_id: float
    memory_per_row: float
    width: int


class Demand:
    """One table as the planner sees it: what any shard of it would be charged.

    `blocks` gives the rows and the ids per sample of each block of rows that was measured. Within
    a block, every row is taken to be looked up equally often.

    Attributes:
        ids: The ids per sample of the whole table.
        norms: How often in a step the owners of a row's columns add up their sums of squares.
        stored: The bytes of its weights and optimizer state.
        uncut: The charge for a rank that owns all of it.
        replica: The charge for every rank, if it is replicated.
        is_small: Whether its replicas would all-reduce their gradients, which makes them cheap.
        best_replicated: Whether replicas are less work in all than one owner is.
    """

    def __init__(
        self, table: Table, setup: Setup, blocks: Sequence[tuple[int, float]] | None = None
    ) -> None:
        self.table, self.setup = table, setup
        self.rows, self.dim = table.rows, table.dim
        self.is_keyed = isinstance(table, KeyedTable)
        self.offload = offload_of(table)
        self.itemsize = table.dtype.itemsize
        self.norms = OPTIMIZER_STATE[setup.optimizer][1] + (table.max_norm is not None)
        specs = specs_by_feature(table).values()
        # With both kinds of feature, it is charged as the dearer kind.
        self._features, self._is_pooled = len(specs), all(spec.pooling for spec in specs)
        if blocks is None:
            ids = self._features if table.ids_per_sample is None else table.ids_per_sample
            blocks = [(self.rows, ids)] if self.rows else []
        self._bounds = list(accumulate((rows for rows, _ in blocks), initial=0))
        self._ids_before = list(accumulate((ids for _, ids in blocks), initial=0.0))
        self._density = [ids / rows for rows, ids in blocks]
        self._rates: dict[tuple[int, int], Rates] = {}
        self.ids = self._ids_before[-1]
        self._sum_size = sum_dtype(table.dtype).itemsize
        self._samples = setup.world_size * setup.batch_size
        self.stored = self.rows * self.stored_per_row(self.dim)
        rates = self.rates(self.dim, 1)
        self.uncut = Charge(*self.charge(rates, 0, self.rows))
        self.is_small = (
            table.max_norm is None
            and self.offload is None
            and not self.is_keyed
            and (self.rows <= min(SUMMED_ROWS_PER_RANK * setup.world_size, MAX_SHARD_ROWS))
        )
        self.replica = self._replica_charge()
        # Without replicas, a rank spends about one lookup's time on each id that it deduplicates.
        deduplicates = self._per_sample(rates, self.ids, self.rows)[0] < self.ids
        on_requesters = deduplicates * self._samples * self.ids * rates.cost_per_lookup
        self.best_replicated = self.is_small and (
            self.replica.cost * setup.world_size < self.uncut.cost + on_requesters
        )

    def _ids_up_to(self, row: int) -> float:
        block = bisect_right(self._bounds, row) - 1
        if block == len(self._density):
            return self.ids
        return self._ids_before[block] + self._density[block] * (row - self._bounds[block])

    def charge(self, rates: Rates, start: int, rows: int) -> tuple[float, float]:
        """The cost and memory of a shard with `rows` rows from `start` on."""
        ids = self._ids_up_to(start + rows) - self._ids_up_to(start)
        lookups, sent = self._per_sample(rates, ids, rows)
        cost = self._samples * (lookups * rates.cost_per_lookup + sent * rates.cost_per_wire_byte)
        held = rows * rates.memory_per_row
        if self.offload is not None:
            size = self._offloaded_bytes(rows, rates.width)
            share = self.offload.cached_share(rows, size)
            held += share * (size + CACHE_TAG_BYTES * rows) - size
        return rates.fixed_cost + cost, self._samples * sent + held

    def _offloaded_bytes(self, rows: int, width: int) -> int:
        """A keyed table's keys stay on the device."""
        return rows * (self.stored_per_row(width) - KEY_BYTES * self.is_keyed)

    def host_memory(self, grid: Grid) -> np.ndarray:
        """Each rank's bytes of pinned memory."""
        memory = np.zeros(self.setup.world_size)
        if self.offload is not None and self.offload.folder is None:
            for cell in cells(grid, len(memory)):
                memory[cell.owner] += self._offloaded_bytes(*cell.rectangle.shape)
        return memory

    def _per_sample(self, rates: Rates, ids: float, rows: int) -> tuple[float, float]:
        """The lookups and the bytes on the wire of a shard that `ids` per sample fall in."""
        pooled, features = self._is_pooled, self._features
        # A bag's partial sums, and the summed gradients of a repeated id, travel in `sum_dtype`.
        sums = rates.width * self._sum_size
        row = sums if pooled and rows < self.rows else rates.width * self.itemsize
        if self.setup.static_shapes:  # the message to every block has room for all ids
            bags = min(features, self.ids) if pooled else self.ids
            return ids, self.ids * rates.bytes_per_id + bags * (2 * row + ID_BYTES * pooled)
        if ids <= 0:
            return 0, 0
        if pooled and self.ids > features:
            # A bag's row travels unless all of the bag's ids miss this shard.
            missed = max(0.0, 1 - ids / self.ids) ** (self.ids / features)
            return ids, ids * rates.bytes_per_id + features * (1 - missed) * (2 * row + ID_BYTES)
        per_rank = self.setup.batch_size
        # This is how many distinct rows a rank's batch is expected to hit, per sample.
        distinct = -math.expm1(-ids * per_rank / rows) * rows / per_rank
        plain = ids * (rates.bytes_per_id + 2 * row)
        deduplicated = distinct * (rates.bytes_per_id + row + sums)
        return (distinct, deduplicated) if deduplicated < plain else (ids, plain)

    def rows_within(self, start: int, rates: Rates, cost: float, memory: float) -> int:
        """The most rows from `start` on that this cost and memory pay for, to 1 part in 4,096."""

        def excess(rows: int) -> float:
            needed = self.charge(rates, start, rows)
            return max(needed[0] / cost, needed[1] / memory) - 1

        if cost <= 0 or memory <= 0:
            return 0
        high = min(self.rows - start, MAX_SHARD_ROWS)
        if (over := excess(high)) <= 0:
            return high
        low, under = 0, excess(0)
        # The charge is nearly linear in the rows, so interpolating beats bisecting. An end that
        # stays twice running has its excess halved, or it might never move (the Illinois method).
        last_moved = 0
        while under < 0 and high - low > max(1, high >> 12):
            guess = low + int((high - low) * under / (under - over))
            margin = max(1, guess >> 13)
            guess = min(max(guess, low + margin), high - margin)
            if (found := excess(guess)) <= 0:
                low, under, over, last_moved = guess, found, over / (1 + (last_moved < 0)), -1
            else:
                high, over, under, last_moved = guess, found, under / (1 + (last_moved > 0)), 1
        return low

    def stored_per_row(self, width: int) -> int:
        """Bytes of weights and optimizer state."""
        per_value, per_row = OPTIMIZER_STATE[self.setup.optimizer]
        state = (per_value * width + per_row) * self._sum_size
        return width * self.itemsize + state + KEY_BYTES * self.is_keyed

    def rates(self, width: int, column_blocks: int) -> Rates:
        key = width, column_blocks
        if key not in self._rates:
            self._rates[key] = self._shard_rates(width, column_blocks)
        return self._rates[key]

    def _shard_rates(self, width: int, column_blocks: int) -> Rates:
        setup, norms = self.setup, self.norms if column_blocks > 1 else 0
        # Each norm takes a pass of its own, since the update must wait for the other columns' part.
        extra_pass = norms * _bytes_moved(width * self.itemsize) / MEMORY_BANDWIDTH
        return Rates(
            fixed_cost=setup.world_size * SEGMENT_SECONDS,
            cost_per_lookup=self._lookup_seconds(width) + extra_pass,
            # Each byte on the wire passes through a buffer in the owner's memory.
            cost_per_wire_byte=setup.seconds_per_wire_byte + 1 / MEMORY_BANDWIDTH,
            bytes_per_id=ID_BYTES * (1 + self.is_keyed)
            + norms * (column_blocks - 1) * self._sum_size,
            memory_per_row=self.stored_per_row(width),
            width=width,
        )

    def _lookup_seconds(self, width: int) -> float:
        """For one id: read the row, read its gradient, then read and write the row and state."""
        row = width * self.itemsize
        state = self.stored_per_row(width) - row
        moved = 4 * _bytes_moved(row) + (2 * _bytes_moved(state) if state else 0)
        slowdown = UNALIGNED_SLOWDOWN if row % ALIGNMENT else 1
        return (moved * slowdown + SORT_BYTES) / MEMORY_BANDWIDTH

    def _replica_charge(self) -> Charge:
        setup = self.setup
        if not self.is_small:
            return self.uncut  # every rank sees all ids and gradients, as a sole owner does
        gradient = self.rows * self.dim * self._sum_size
        lookups = setup.batch_size * self.ids * self._lookup_seconds(self.dim)
        all_reduce = 2 * gradient * setup.seconds_per_wire_byte
        update = 2 * (gradient + self.stored) / MEMORY_BANDWIDTH
        return Charge(lookups + all_reduce + update + SEGMENT_SECONDS, self.stored + gradient)

    def charges(self, grid: Grid) -> Iterator[tuple[int | slice, float, float]]:
        """(owner, cost, memory) for each shard; a replica's owner is the slice of all ranks."""
        if not self.rows * self.dim:
            return
        if grid.owners is None:
            yield slice(None), *self.replica
            return
        start, column_blocks = 0, block_counts(grid)[1]
        for rows, owners in zip(grid.rows, grid.owners, strict=True):
            for width, owner in zip(grid.columns, owners, strict=True):
                if rows and width:
                    yield owner, *self.charge(self.rates(width, column_blocks), start, rows)
            start += rows

    def changes(self, old: Grid | None, new: Grid) -> Iterator[tuple[int | slice, float, float]]:
        """The charges of the `old` grid, negated, and then those of the `new` one."""
        for owner, cost, memory in self.charges(old) if old else ():
            yield owner, -cost, -memory
        yield from self.charges(new)


class Placement:
    """The grids of the tables that have been placed, and each rank's cost and memory with them."""

    def __init__(self, setup: Setup, grids: Iterable[tuple[Demand, Grid]] = ()) -> None:
        self.setup = setup
        self.grids: dict[Demand, Grid] = {}
        self.cost, self.memory = np.zeros(setup.world_size), np.zeros(setup.world_size)
        for demand, grid in grids:
            self.put(demand, grid)

    def put(self, demand: Demand, grid: Grid) -> None:
        """Place a table, or move it if it has been placed before."""
        for owner, cost, memory in demand.changes(self.grids.get(demand), grid):
            self.cost[owner] += cost
            self.memory[owner] += memory
        self.grids[demand] = grid

    def copy(self) -> Placement:
        other = Placement(self.setup)
        other.grids = dict(self.grids)
        other.cost, other.memory = self.cost.copy(), self.memory.copy()
        return other

    @property
    def busiest(self) -> float:
        return float(self.cost.max())

    @property
    def latency(self) -> float:
        """The seconds that all ranks wait for sums over columns, however few tables need them."""
        cut = (d.norms for d, grid in self.grids.items() if d.norms and block_counts(grid)[1] > 1)
        return EXCHANGE_SECONDS * max(cut, default=0)

    @property
    def fullest(self) -> float:
        return float(self.memory.max())

    @property
    def mean_cost(self) -> float:
        # All ranks must find the same plan, and numpy's sum may round differently on another CPU.
        return float(sum(self.cost.tolist())) / len(self.cost)


def _bytes_moved(size: int) -> int:
    return max(MIN_ROW_BYTES, -(-size // SECTOR_BYTES) * SECTOR_BYTES)
