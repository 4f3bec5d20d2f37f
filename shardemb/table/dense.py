"""The storage of a table of a fixed shape: its rows are its Parameter's values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardemb.layout.grid import Grid, cells, on_rank
from shardemb.layout.table import Table, sum_dtype
from shardemb.runtime import memory, offloaded, ops
from shardemb.table import storage
from shardemb.table.blocks import Spread, spread_of
from shardemb.table.history import Base
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import Changes, Commit, Form, Listing, Named, StateNames
from shardemb.tensor.move import Move
from shardemb.tensor.operands import own_part
from shardemb.tensor.place import Kind, Place
from shardemb.tensor.sharded import ShardedTensor
from shardemb.tensor.whole import cropped, own_parts, plan_gather, plan_move, plan_scatter

_CPU = torch.device("cpu")


class DenseTable(ShardedTable, holds=Table):
    kind, fields = Kind.TABLE, ("weight",)

    def values(self) -> torch.Tensor:
        return self.parameter._local

    def initialize(self, std: float, padding_idx: int | None) -> None:
        self.note_write()
        for rows, columns, values in self.local_shards():
            for first, band in offloaded.bands(values):
                ops.initialize(band, rows.start + first, columns.start, self.seed, std)
            if padding_idx is not None and padding_idx in rows:
                values[padding_idx - rows.start].zero_()

    def place_of_state(self, rowwise: bool) -> Place:
        return self.place.replace(kind=Kind.ROWS) if rowwise else self.place

    def fit_state(self, state: Named, names: StateNames) -> None:
        device, dtype = self.local.device, sum_dtype(self.local.dtype)
        storage.fit_step_count(state, device)
        for name, rowwise in names.items():
            place, values = self.place_of_state(rowwise), state.get(name)
            if values is None or values.is_meta:
                values = ShardedTensor(place.zeros(dtype, device), place)
            elif not isinstance(values, ShardedTensor):  # as after unpickling
                values = own_part(values, place, device)
            elif values._place != place:
                raise RuntimeError(f"table {self.name!r} was resharded without this optimizer")
            moved: Any = values.to(device, dtype)
            local = place.kept(moved._local)
            state[name] = moved if local is moved._local else ShardedTensor(local, place)

    def saved_state(self, state: Named) -> Named:
        return state

    def plan_state_load(self, given: Named, names: StateNames) -> Callable[[Named], None]:
        """In place, since a captured CUDA graph follows the state by its addresses."""
        if given:
            shapes = {name: self.place_of_state(rowwise).shape for name, rowwise in names.items()}
            storage.check_state_shapes(self.name, given, {"step": (), **shapes})

        def load(state: Named) -> None:
            if given:
                self.fit_state(state, names)
            for name, own in state.items():
                if not given:
                    own.zero_()
                elif isinstance(own, ShardedTensor) and not isinstance(given[name], ShardedTensor):
                    own._local.copy_(own._place.cut(given[name]))
                else:
                    own.copy_(given[name])

        return load

    def local_entries(self) -> Named:
        return {}

    def plan_local_load(self, state: dict[str, Any], key: str, assign: bool) -> None:
        given = state[key]
        is_plain = isinstance(given, torch.Tensor) and not isinstance(given, ShardedTensor)
        if is_plain and given.shape == self.place.shape:
            state[key] = (
                own_part(given, self.place, given.device)
                if assign
                else ShardedTensor(self.place.cut(given.detach()), self.place)
            )

    def plan_gather(self, move: Move, everywhere: bool) -> Callable[[], Mapping[str, Any]]:
        return {"weight": plan_gather(move, self.local, self.place, _CPU, everywhere)}.copy

    def plan_scatter(self, move: Move, state: Mapping[str, Any], key: str) -> Callable[[], Commit]:
        plan_scatter(move, self.local, self.place, range(self.rows), state.get(key))
        return lambda: self.note_write  # the move writes the values

    def plan_reshard(
        self, move: Move, place: Place, state: Sequence[Any]
    ) -> Callable[[int], tuple[list[Any], Commit]]:
        weight, *moved = (_moved(move, tensor, place) for tensor in (self.parameter, *state))
        stamps = None if self.stamps is None else self.new_stamps(place)
        if self.stamps is not None and stamps is not None:
            old, new = _by_row(self.place, self.stamps), _by_row(place, stamps)
            move.add(old, self.grid, new, place.grid, stamps.dtype, rowwise=True)

        def commit() -> None:
            self.stamps = stamps
            self.reshard(place, weight._local)

        return lambda _: (moved, commit)

    def forms(self) -> dict[str, Form]:
        return {"weight": Form(self.local.dtype, self.place.shape)}

    def bands(self) -> Iterator[Named]:
        def plan(move: Move, rows: range) -> Named:
            parts = [part for part, _ in own_parts(self.local, self.place, rows)]
            return {"weight": self._plan_band(move, parts, cropped(self.grid, rows))}

        return self._in_bands(self.rows, plan)

    def changes_since(self, base: Base) -> Changes:
        """The changed rows of each block form a matrix, with a grid like the table's."""
        assert self.stamps is not None
        period = -1 if self.history.is_rewritten_since(base) else base.period
        stamps = _by_row(self.place, self.stamps)
        changed = self.group.locally(lambda: [(s[:, 0] > period).nonzero()[:, 0] for s in stamps])
        counts = [iter(own) for own in self.group.gather_objects(list(map(len, changed)))]
        heights = [0] * len(self.grid.rows)
        for cell in cells(self.grid, self.group.size):
            heights[cell.row_block] = next(counts[cell.owner])
        grid, count = Grid(heights, self.grid.columns, self.grid.owners), sum(heights)
        mine = (cell for cell in cells(self.grid, self.group.size) if cell.owner == self.group.rank)
        firsts = [sum(heights[: cell.row_block]) for cell in mine]

        def plan(move: Move, rows: range) -> Named:
            parts, ids = [], []
            for (own, _, values), all_, at in zip(
                self.local_shards(), changed, firsts, strict=True
            ):
                if len(some := all_[max(0, rows.start - at) : max(0, rows.stop - at)]):
                    parts.append(values.index_select(0, some))
                    ids.append((some + own.start)[:, None])
            return {
                "weight/ids": self._plan_band(move, ids, cropped(grid, rows), True)[:, 0],
                "weight/rows": self._plan_band(move, parts, cropped(grid, rows)),
            }

        forms = {
            "weight/ids": Form(torch.int64, (count,)),
            "weight/rows": Form(self.local.dtype, (count, self.dim)),
        }
        return Changes(forms, lambda: self._in_bands(count, plan))

    def _in_bands(self, count: int, plan: Callable[[Move, range], Named]) -> Iterator[Named]:
        row_bytes = self.dim * max(self.local.element_size(), 4)
        height = max(1, storage.BAND_BYTES // max(1, row_bytes))
        for first in range(0, count, height):
            rows, move = range(count)[first:][:height], Move(self.group, self.local.device)
            band = self.group.locally(functools.partial(plan, move, rows))
            move.run()
            yield band
            del band, move  # before the next is allocated

    def _plan_band(
        self, move: Move, parts: list[torch.Tensor], grid: Grid, are_ids: bool = False
    ) -> torch.Tensor:
        """The tensor on rank 0 that `move` will fill with a matrix of which these are parts."""
        height, dtype = sum(grid.rows), torch.int64 if are_ids else self.local.dtype
        shape = height * (self.group.rank == 0), 1 if are_ids else self.dim
        band = memory.empty(shape, dtype, _CPU)
        targets = [band] if band.numel() else []
        move.add(parts, grid, targets, on_rank(height, self.dim, 0), dtype, are_ids)
        return band

    def list_to_save(self, key: str, summaries: Sequence[Any], header: dict[str, Any]) -> Listing:
        return _Listing(self, key)

    def list_to_load(
        self, key: str, header: Mapping[str, Any], read: Callable[[Mapping[str, Spread]], None]
    ) -> Listing:
        if key in header.get("steps", ()):
            raise ValueError(f"{key!r} is keyed in only one of the model and the checkpoint")
        return _Listing(self, key)


class _Listing(Listing):
    def __init__(self, table: DenseTable, key: str) -> None:
        self._table, self.entries = table, {key: spread_of(table.parameter)}

    def spread(self, state: Any) -> Spread:
        return spread_of(state)

    def room(self, rowwise: bool, dtype: torch.dtype, present: Any) -> torch.Tensor:
        place, device = self._table.place_of_state(rowwise), self._table.local.device
        is_dense = isinstance(present, ShardedTensor) and not present._local.is_sparse
        if is_dense and (present._place, present.dtype, present.device) == (place, dtype, device):
            return present
        return ShardedTensor(place.zeros(dtype, device), place)


def _by_row(place: Place, stamps: torch.Tensor) -> list[torch.Tensor]:
    return place.replace(kind=Kind.ROWS).parts(stamps[:-1])


def _moved(move: Move, tensor: ShardedTensor, place: Place) -> ShardedTensor:
    local, old = tensor._local, tensor._place
    new = place.replace(kind=old.kind)
    if new.rectangles != old.rectangles or new.offload != old.offload:
        return ShardedTensor(plan_move(move, local, old, new), new)
    # A rank that keeps its rectangles keeps its values, but may still send them to replicas.
    parts = old.parts(local)
    move.add(parts, old.grid, parts, new.grid, local.dtype, tensor.dim() == 1)
    return ShardedTensor(local, new)
