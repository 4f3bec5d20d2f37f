"""Brings the parts of a table that the ranks have read into the layout that it has now."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from shardemb.keyed import moving
from shardemb.keyed.table import ShardedKeys
from shardemb.layout.grid import Grid, Rectangle, rectangles_of
from shardemb.migrate.labels import Label
from shardemb.runtime import memory
from shardemb.runtime.group import Group
from shardemb.table.storage import Named
from shardemb.tensor.move import Move
from shardemb.tensor.place import Kind, Place
from shardemb.tensor.sharded import ShardedTensor


def joined(
    parts: Mapping[Label, torch.Tensor], place: Place, like: torch.Tensor, what: str
) -> ShardedTensor:
    """Collective. One tensor in `place`, on the device of `like`."""
    group, rowwise = place.group, place.kind is Kind.ROWS
    own: dict[Rectangle, torch.Tensor] = {}
    table_shape = sum(place.grid.rows), sum(place.grid.columns)

    def split() -> tuple[list[Rectangle], list[torch.dtype]]:
        for label, values in parts.items():
            if label.table_shape != table_shape:
                raise ValueError(f"{what} is for the shape {label.table_shape}, not {table_shape}")
            shapes = [(len(r.rows), 1) if rowwise else r.shape for r in label.rectangles]
            sizes = [rows * columns for rows, columns in shapes]
            is_matrix = len(shapes) == 1 and not rowwise
            if not torch.is_tensor(values) or values.shape != (
                shapes[0] if is_matrix else (sum(sizes),)
            ):
                raise ValueError(f"{what} is neither one number nor like the part {label}")
            flat = values.detach().to_dense().reshape(-1).split(sizes) if sizes else ()
            own.update(zip(label.rectangles, map(torch.reshape, flat, shapes), strict=True))
        return list(own), [values.dtype for values in parts.values()]

    held, dtypes = zip(*group.together(split), strict=True)
    old = _grid_of(_owners(held), table_shape, what)
    dtype = next((dtype for theirs in dtypes for dtype in theirs), like.dtype)
    move, made = Move(group, like.device), []

    def plan() -> None:
        made.append(memory.zeros(place.local_shape, dtype, like.device))
        sources = [own[rectangle] for rectangle in rectangles_of(old, group.rank)]
        move.add(sources, old, place.parts(made[0]), place.grid, dtype, rowwise)

    group.together(plan)
    move.run()
    return ShardedTensor(made[0], place)


def joined_keys(parts: Mapping[Label, Named], table: ShardedKeys, what: str) -> Named:
    """Collective. The keys that are this rank's now, each with its row of every column."""
    group: Group = table.group
    own = {r: columns for label, columns in parts.items() for r in label.rectangles}
    kinds = {name: (v.dtype, v.dim()) for columns in own.values() for name, v in columns.items()}
    rows = [label.table_shape[0] for label in parts]
    held, all_kinds, all_rows = zip(*group.gather_objects((list(own), kinds, rows)), strict=True)
    owners = _owners(held)
    _grid_of(owners, (max(sum(all_rows, [1])), table.dim), what)

    # A rank has either one cell, or whole blocks of rows, which then count as one cell.
    cells: dict[int, Rectangle] = {}
    for rectangle, rank in owners.items():
        first = cells.setdefault(rank, rectangle)
        cells[rank] = first if first == rectangle else Rectangle(first.rows, range(table.dim))
    lines: dict[range, list[int]] = {}
    for rank, cell in cells.items():
        lines.setdefault(cell.rows, []).append(rank)
    widths = [len(cells[rank].columns) for rank in next(iter(lines.values()))]
    old = Grid([1] * len(lines), widths, list(lines.values()))
    columns: Named = {}

    def merge() -> None:
        blocks: dict[range, list[Named]] = {}
        for rectangle, rank in owners.items():
            if rank == group.rank:
                blocks.setdefault(rectangle.rows, []).append(own[rectangle])
        for name, (dtype, dims) in next(filter(None, all_kinds)).items():
            sides = [[cell[name].cpu() for cell in block] for block in blocks.values()]
            stacked = [torch.cat(side, 1) if dims == 2 else side[0] for side in sides]
            empty = torch.empty((0,) * dims, dtype=dtype, device="cpu")
            columns[name] = torch.cat(stacked) if stacked else empty

    group.together(merge)
    return moving.moved(table, columns, old, table.grid, table.local.device, table.offload)


def _owners(held: tuple[list[Rectangle], ...]) -> dict[Rectangle, int]:
    """The lowest rank that has each rectangle, row by row."""
    owners = {r: rank for rank, own in reversed(list(enumerate(held))) for r in own}
    return {r: owners[r] for r in sorted(owners, key=lambda r: (r.rows.start, r.columns.start))}


def _grid_of(owners: Mapping[Rectangle, int], shape: tuple[int, int], what: str) -> Grid:
    if not shape[0] * shape[1]:
        return Grid(shape[:1], shape[1:], [[0]])
    rows, columns = (sorted({r[side] for r in owners}, key=lambda b: b.start) for side in (0, 1))
    tiled = all(
        [0, *(block.stop for block in blocks)] == [*(block.start for block in blocks), size]
        for blocks, size in zip((rows, columns), shape, strict=True)
    )
    if not tiled or len(owners) != len(rows) * len(columns):
        raise ValueError(
            f"the ranks' parts of {what} don't make up the table. Run as many ranks as wrote the "
            "state dicts, and give each rank another of them."
        )
    lines = [[owners[Rectangle(r, c)] for c in columns] for r in rows]
    return Grid(list(map(len, rows)), list(map(len, columns)), lines)
