"""Keyed tables between layouts.

Once each block of rows has counted its keys, they form an ordinary matrix with an ordinary grid:
one block's keys after another's. So they move as the rows of any table do.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from shardemb.keyed.contents import KeyedContents, position_bounds, selected
from shardemb.keyed.key_map import positions_of
from shardemb.keyed.shard import KeyedShard
from shardemb.layout.grid import Grid, on_rank, rectangles_of, replicated
from shardemb.layout.table import Offload
from shardemb.runtime import growing
from shardemb.table import storage
from shardemb.table.storage import Named
from shardemb.tensor.move import BUFFER_BYTES, Move

_CPU = torch.device("cpu")


def moved(
    table: KeyedShard,
    columns: Named,
    old: Grid,
    new: Grid,
    device: torch.device,
    offload: Offload | None = None,
    max_bytes: int = BUFFER_BYTES,
) -> Named:
    """Collective. This rank's part of `columns` under the `new` grid.

    They have a row for each of their "keys". Matrices are cut by column as the table is.
    """
    group, after = table.group, position_bounds(new)
    grouped: Named = {}

    def count() -> dict[tuple[int, int], int]:
        """By new block and old."""
        ends = torch.tensor(after[1:], device=columns["keys"].device)
        blocks = torch.searchsorted(ends, positions_of(columns["keys"]), right=True)
        blocks, order = blocks.sort(stable=True)
        found, counts = (part.tolist() for part in blocks.unique_consecutive(return_counts=True))
        grouped.update(selected(columns, order) if len(found) > 1 else columns)
        own = [n for n, line in enumerate(old.owners or ()) if _holds(old, n, line, group.rank)]
        return {(block, own[0]): n for block, n in zip(found, counts, strict=True)}

    counts = {pair: n for theirs in group.together(count) for pair, n in theirs.items()}
    pairs, heights = sorted(counts), [0] * len(new.rows)
    for (block, _), number in counts.items():
        heights[block] += number
    move, results = Move(group, table.local.device), {}

    def plan() -> None:
        target = Grid(heights, new.columns, new.owners)
        cells = rectangles_of(target, group.rank)
        height = sum(len(cell.rows) for cell in cells)
        width = sum(len(cell.columns) for cell in rectangles_of(new, group.rank))
        for name, values in grouped.items():
            shape = (height, width)[: values.dim()]
            results[name] = growing.zeros(shape, values.dtype, device, offload)
            if pairs:
                owners = [old.owners[block] for _, block in pairs]  # type: ignore[index]
                source = Grid([counts[pair] for pair in pairs], old.columns, owners)
                parts = values.split([len(r.rows) for r in rectangles_of(source, group.rank)] or 1)
                sources = [_matrix(part) for part in parts if len(part)]
                targets = [_matrix(results[name])] * len(cells)
                move.add(sources, source, targets, target, values.dtype, values.dim() == 1)

    group.together(plan)
    move.run(max_bytes)
    return results


def to_owners(table: KeyedShard, own: Named) -> Named:
    """Collective. From each rank's whole rows: this rank's parts, by sender and in their order."""
    ranks = range(table.group.size)
    senders = Grid([1] * len(ranks), [table.dim], [[rank] for rank in ranks])
    return moved(table, own, senders, table.grid, table.local.device)


def _holds(grid: Grid, block: int, owners: Sequence[int], rank: int) -> bool:
    held = (width and owner == rank for width, owner in zip(grid.columns, owners, strict=True))
    return bool(grid.rows[block]) and any(held)


def _matrix(values: torch.Tensor) -> torch.Tensor:
    return values if values.dim() == 2 else values[:, None]


def gathered(table: KeyedShard, own: KeyedContents, everywhere: bool) -> KeyedContents:
    """Collective. The whole table on the CPU, by rising key: on every rank, or on rank 0."""
    shape = table.rows, table.dim
    grid = replicated(*shape) if everywhere else on_rank(*shape, 0)
    parts = [moved(table, part, table.grid, grid, _CPU) for part in own[:2]]

    stored, waiting = table.group.locally(lambda: [selected(p, p["keys"].argsort()) for p in parts])
    return own._replace(stored=stored, waiting=waiting)


def scattered(table: KeyedShard, whole: KeyedContents) -> KeyedContents:
    """Collective. This rank's part of rank 0's `whole`, which is `on_cpu`."""
    source, (steps, seed) = (
        on_rank(table.rows, table.dim, 0),
        table.group.broadcast_object(whole[2:]),
    )
    stored, waiting = (
        moved(table, part, source, table.grid, table.local.device, table.offload)
        for part in whole[:2]
    )
    return KeyedContents(stored, waiting, steps, seed)


def on_cpu(table: KeyedShard, given: KeyedContents) -> KeyedContents:
    """With the columns in the table's own order and dtypes."""
    stored, waiting = (
        {name: part[name].to(_CPU, like.dtype) for name, like in own.items()}
        for part, own in zip(given[:2], table.nothing(table.local)[:2], strict=True)
    )
    return given._replace(stored=stored, waiting=waiting)


def bands(table: KeyedShard, columns: Named, only: torch.Tensor | None = None) -> Iterator[Named]:
    """Collective. `columns`, or `only` some slots, on rank 0's CPU, by rising key and in bands.

    In each round the ranks offer their next keys, and send those that no rank can undercut.
    """
    group, keys = table.group, columns["keys"]
    # Half as many bytes, since a band of keys is also sorted.
    per_key = 2 * (16 + table.dim * max(table.parameter.element_size(), 4))
    count = max(1, storage.BAND_BYTES // per_key // group.size)
    slots = group.locally(lambda: keys.argsort() if only is None else only[keys[only].argsort()])
    while True:
        offer = int(keys[slots[:count][-1]]) if len(slots) else None
        if not (offers := [key for key in group.gather_objects(offer) if key is not None]):
            return
        taken = int((keys[slots[:count]] <= min(offers)).sum())
        own, slots = selected(columns, slots[:taken]), slots[taken:]
        band = moved(table, own, table.grid, on_rank(table.rows, table.dim, 0), _CPU)
        yield selected(band, band["keys"].argsort())
