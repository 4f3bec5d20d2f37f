"""Between a rank's part of a table and the whole: gathering, scattering and drawing values.

These take plain tensors. Their callers have already made sure that all ranks are in the same call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import torch

from shardemb.layout import grid as grids
from shardemb.layout.grid import Grid, Rectangle
from shardemb.layout.table import sum_dtype
from shardemb.tensor.move import BUFFER_BYTES, Move
from shardemb.tensor.place import Kind, Place
from shardemb.uneven.tensors import exchange_tensors

# Fills a matrix with random values from a generator, or from torch's own, and returns it.
Fill = Callable[[torch.Tensor, torch.Generator | None], torch.Tensor]

_DRAWN_AT_ONCE = 1 << 22


def plan_move(
    move: Move, local: torch.Tensor, old: Place, new: Place, device: torch.device | None = None
) -> torch.Tensor:
    """The tensor that `move` will fill with this rank's values in the `new` place."""
    target = new.zeros(local.dtype, device or local.device)
    is_rowwise = old.kind is Kind.ROWS
    move.add(old.parts(local), old.grid, new.parts(target), new.grid, local.dtype, is_rowwise)
    return target


def plan_gather(
    move: Move, local: torch.Tensor, place: Place, device: torch.device, everywhere: bool = True
) -> torch.Tensor | None:
    """The tensor that `move` will fill with the whole: on every rank, or on rank 0 alone."""
    shape, is_rowwise = grids.whole(place.grid).shape, place.kind is Kind.ROWS
    new = place.replace(grid=grids.replicated(*shape) if everywhere else grids.on_rank(*shape, 0))
    is_wanted = everywhere or place.group.rank == 0
    whole = local.new_empty(place.shape if is_wanted else 0, device=device)
    move.add(place.parts(local), place.grid, new.parts(whole), new.grid, local.dtype, is_rowwise)
    return whole if is_wanted else None


def gather(local: torch.Tensor, place: Place) -> torch.Tensor:
    """Collective. A copy of the whole. No GPU is waited for."""
    if local.is_meta:
        return local.new_empty(place.shape)
    if local.shape == place.shape and not place.is_cut:
        return local.clone()
    move = Move(place.group, local.device)
    whole = plan_gather(move, local, place, local.device)
    assert whole is not None
    # This bounds what any rank sends and receives, so all get the same number of rounds from it.
    most = whole.nbytes * place.group.size * place.is_cut
    move.run_unchecked(-(-most // BUFFER_BYTES))
    return whole


def moved(local: torch.Tensor, old: Place, new: Place) -> torch.Tensor:
    """Collective. This rank's values in another place."""
    move, made = Move(old.group, local.device), []
    old.group.together(lambda: made.append(plan_move(move, local, old, new)))
    move.run()
    return made[0]


def summed(whole: torch.Tensor, place: Place) -> torch.Tensor:
    """Collective. This rank's part of the sum of all ranks' `whole`, in float32 or wider."""
    group, dtype = place.group, whole.dtype
    total = torch.zeros(place.local_shape, dtype=sum_dtype(dtype), device=whole.device)
    if not place.is_cut:
        return group.all_reduce(total.add_(place.cut(whole)))
    send = [[whole[r.slices()] for r in theirs] for theirs in place.by_rank()]
    shapes = [[rectangle.shape for rectangle in place.rectangles]] * group.size
    for received in exchange_tensors(group, send, shapes, dtype, whole.device):
        for part, theirs in zip(place.parts(total), received, strict=True):
            part += theirs
    return total


def own_parts(
    local: torch.Tensor, place: Place, rows: range
) -> Iterator[tuple[torch.Tensor, tuple[slice, slice]]]:
    """What this rank holds of these rows, and where each part lies among them."""
    band = Rectangle(rows, range(place.shape[1]))
    for rectangle, view in zip(place.rectangles, place.parts(local), strict=True):
        if (part := rectangle.intersect(band)).size:
            yield view[part.slices(rectangle)], part.slices(band)


def cropped(grid: Grid, rows: range) -> Grid:
    """The layout of just these rows."""
    ends = (min(max(end, rows.start), rows.stop) for end in accumulate(grid.rows, initial=0))
    return Grid([stop - start for start, stop in pairwise(ends)], grid.columns, grid.owners)


def plan_scatter(
    move: Move, local: torch.Tensor, place: Place, rows: range, band: torch.Tensor | None
) -> None:
    """Let `move` set these rows from rank 0's `band`."""
    given = band if place.group.rank == 0 else None
    sources = [given.detach()] if given is not None and given.numel() else []
    targets = [part for part, _ in own_parts(local, place, rows)]
    origin = grids.on_rank(len(rows), place.shape[1], 0)
    move.add(sources, origin, targets, cropped(place.grid, rows), local.dtype)


def scatter(
    local: torch.Tensor, place: Place, band: torch.Tensor, rows: range | None = None
) -> None:
    """Collective. Set these rows, by default all, from rank 0's `band`."""
    group, own = place.group, range(place.shape[0]) if rows is None else rows
    if local.is_meta:
        return
    if place.kind is Kind.ROWS:
        local.copy_(place.cut(group.broadcast_object(band.cpu())))
    elif group.size == 1:
        _keep_own(local, place, own, band)
    else:
        move = Move(group, local.device)
        group.together(lambda: plan_scatter(move, local, place, own, band))
        move.run()


def draw(
    local: torch.Tensor, place: Place, rows: range, fill: Fill, generator: torch.Generator | None
) -> None:
    """Collective. Set these rows as if `fill` had been given them all on rank 0.

    Few rows get just the values that torch would give them. Many are drawn in bands with a seed
    each, so that a rank draws only those of which it holds a part.
    """
    dim = place.shape[1]
    height = max(1, _DRAWN_AT_ONCE // max(1, dim))
    if local.is_meta:
        return
    if len(rows) <= height:
        return scatter(local, place, fill(local.new_empty(len(rows), dim), generator), rows)
    seed = int(torch.randint(1 << 62, (), generator=generator, device=local.device))
    seed, own = place.group.broadcast_object(seed), torch.Generator(local.device)
    numbers = {
        number
        for _, (held, _) in own_parts(local, place, rows)
        for number in range(held.start // height, (held.stop - 1) // height + 1)
    }
    for number in numbers:
        some = rows[number * height :][:height]
        band = fill(local.new_empty(len(some), dim), own.manual_seed(seed + number))
        _keep_own(local, place, some, band)


def _keep_own(local: torch.Tensor, place: Place, rows: range, band: torch.Tensor) -> None:
    for part, where in own_parts(local, place, rows):
        part.copy_(band[where])
