"""The shards that this rank holds of an engine's tables, described once for the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardemb import _C
from shardemb.layout import grid as grids
from shardemb.layout.table import TABLE_DTYPES, sum_dtype
from shardemb.table import cache
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import MAX_SLOTS, MappedStorage

_serials = itertools.count()


class Shard(NamedTuple):
    table: int
    rows: int
    width: int
    cut: bool  # other shards have the rest of its rows' columns
    row_blocks: int  # of its table


class Shards:
    """It holds while the tables keep their Parameters, grids, dtypes and device."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.tables, self.group, self.scale = tables, tables[0].group, tables[0].place.scale
        self.serial = next(_serials)  # by which others can tell that it has been replaced
        self.parameters = [table.parameter for table in tables]
        self.locals = [table.local for table in tables]
        self.mapped = {n: t for n, t in enumerate(tables) if isinstance(t, MappedStorage)}
        self.dtypes = [local.dtype for local in self.locals]
        devices = {local.device for local in self.locals}
        if len(devices) > 1 or torch.device("meta") in devices:
            raise RuntimeError(
                f"a module's tables must be on one real device, not {devices}. From the meta "
                "device, call to_empty(device=...) and then reset_parameters()."
            )
        (self.device,) = devices
        self.is_gpu = self.device.type == "cuda"
        self.group.require_device(self.device)
        # Weights, norms and the sums of replicas have one dtype for all tables.
        self.sum_dtype = torch.float64 if torch.float64 in self.dtypes else torch.float32
        self.paths = [_path(table) for table in tables]
        blocks = [grids.block_counts(table.grid) for table in tables]
        self.cut = [n > 1 and table.rows > 0 for table, (_, n) in zip(tables, blocks, strict=True)]
        self.local = [
            Shard(
                number,
                MAX_SLOTS if number in self.mapped else len(rectangle.rows),
                len(rectangle.columns),
                self.cut[number],
                max(blocks[number][0], 1),
            )
            for number, table in enumerate(tables)
            for rectangle in table.rectangles
        ]
        self.of_table: list[list[int]] = [[] for _ in tables]
        for number, shard in enumerate(self.local):
            self.of_table[shard.table].append(number)
        self.has_cuts = any(self.cut)
        self.offloaded = {n: t for n, t in enumerate(tables) if t.is_offloaded()}
        self._stand_ins = {
            dtype: torch.empty(0, dtype=dtype, device=self.device)
            for dtype in TABLE_DTYPES
            if self.offloaded
        }
        self._capacities: list[int] | None = None
        self.follow_capacities()
        self.follow_stamps()

    def follow_stamps(self) -> None:
        stamps = [table.stamps for table in self.tables]
        self.stamps = stamps if any(own is not None for own in stamps) else None

    def follow_capacities(self) -> None:
        """Describe the shards again, if a mapped table has grown. Routes don't depend on that."""
        capacities = [table.values().shape[0] for table in self.mapped.values()]
        if capacities != self._capacities:
            native = list(map(_native_grid, self.tables, self.paths, self.dtypes))
            self.grids = _C.Grids(native, self.group.rank, self.group.size)
            # A table grows in a step, after which all streams wait for this one anyway.
            self.description = self.upload(self.grids.shards(), waits=self._capacities is None)
            self._capacities = capacities

    def values(self) -> list[torch.Tensor]:
        """Each table's rows, but for those that an op gets through `caches`."""
        if not self.mapped and not self.offloaded:
            return self.locals
        return self.unless_offloaded([t.values() for t in self.tables], range(len(self.tables)))

    def unless_offloaded(self, tensors: list[Any], tables: Iterable[int]) -> list[torch.Tensor]:
        pairs = zip(tables, tensors, strict=False)
        return [self._stand_ins[own.dtype] if n in self.offloaded else own for n, own in pairs]

    def caches(self, tables: Iterable[int], changes: bool = False) -> list[torch.Tensor]:
        """The `offloaded` of the next op, which is on these tables."""
        caches = {
            self.of_table[n][0]: self.offloaded[n].cache()
            for n in tables
            if n in self.offloaded and self.of_table[n]
        }
        for own in caches.values():
            own.use(changes)
        return cache.listed(caches)

    def slot_versions(self) -> list[int]:
        return [table.version for table in self.mapped.values()]

    def for_lookup(self, most_ids: int, initial: bool) -> tuple[list[Any], ...]:
        """The `tables`, `maps` and `keyed` of an op that reads rows."""
        if not self.mapped and not self.offloaded:
            return self.locals, [], []
        mapped = self.mapped.values()
        numbers = [most_ids, initial, *itertools.chain(*(table.initial_rows() for table in mapped))]
        return self.values(), [table.slot_map() for table in mapped], numbers

    def upload(self, blob: bytearray, waits: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        """The bindings read a description on the host, and the kernels on the device."""
        on_host = torch.frombuffer(blob, dtype=torch.uint8).clone()
        return on_host, on_host.to(self.device, non_blocking=not waits)

    def sum_dtype_of(self, shard: Shard) -> torch.dtype:
        return sum_dtype(self.dtypes[shard.table])


def native_dtype(dtype: torch.dtype) -> _C.DType:
    return getattr(_C.DType, str(dtype).removeprefix("torch."))


def _path(table: ShardedTable) -> _C.Path:
    size = table.group.size
    if table.rows * table.dim == 0 or (size == 1 and grids.block_counts(table.grid) == (1, 1)):
        return _C.Path.LOCAL
    if not grids.is_replicated(table.grid):
        return _C.Path.ROUTED
    # max_norm changes the rows that any rank looks up, so every replica must see all ids.
    small = table.rows <= grids.SUMMED_ROWS_PER_RANK * size and not table.renormed
    return _C.Path.SUMMED if small else _C.Path.MIRRORED


def _native_grid(table: ShardedTable, path: _C.Path, kind: torch.dtype) -> _C.TableGrid:
    grid, dtype = table.grid, native_dtype(kind)
    rows, columns = ([size for size in sizes if size] for sizes in (grid.rows, grid.columns))
    if grid.owners is None or not (rows and columns):
        return _C.TableGrid([table.rows] * bool(rows), [table.dim] * bool(columns), [], dtype, path)
    owners = [
        owner
        for height, line in zip(grid.rows, grid.owners, strict=True)
        for width, owner in zip(grid.columns, line, strict=True)
        if height and width
    ]
    if not isinstance(table, MappedStorage):
        return _C.TableGrid(rows, columns, owners, dtype, path)
    positions = table.positions_by_block()
    keyed = True, len(table.values()), table.padding_key
    return _C.TableGrid(positions, columns, owners, dtype, path, *keyed)
