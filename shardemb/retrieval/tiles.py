"""A table as tiles of whole rows, each of which one rank scores.

A rank that holds whole rows scores them where they are. Where rows are cut by column, their holders
share them out, and send each other the missing columns a few megabytes at a time. Adding up partial
scores instead would send a number per query and row, which is more once the queries outnumber the
columns.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardemb.layout import grid as grids
from shardemb.layout.grid import Cell, Rectangle
from shardemb.retrieval.by_key import ByKey
from shardemb.runtime.offloaded import on_device
from shardemb.table.sharded_table import ShardedTable
from shardemb.uneven.tensors import exchange_tensors

_VALUES_PER_ROUND = 1 << 20


class Span(NamedTuple):
    """Rows that one rank scores, and the cells that hold them."""

    rows: range
    cells: list[Cell]


class Tile(NamedTuple):
    rows: range
    values: torch.Tensor
    gradient: torch.Tensor | None  # for the caller to fill
    normalized: tuple[torch.Tensor, torch.Tensor] | None = None  # the unit rows, and the norms


def spans_by_rank(table: ShardedTable | ByKey) -> dict[int, list[Span]]:
    """For each rank that holds a cell, its spans. Both ranks and rows are in rising order."""
    cells = grids.cells(table.grid, table.group.size)
    if grids.is_replicated(table.grid):
        cells = [cells[table.group.rank]]
    spans: dict[int, list[Span]] = {rank: [] for rank in sorted({cell.owner for cell in cells})}
    for _, block in itertools.groupby(cells, operator.attrgetter("row_block")):
        parts = list(block)
        rows, holders = parts[0].rectangle.rows, sorted({cell.owner for cell in parts})
        for holder, size in zip(holders, grids.even_split(len(rows), len(holders)), strict=True):
            if size:
                spans[holder].append(Span(rows[:size], parts))
                rows = rows[size:]
    return spans


def tiles(
    table: ShardedTable, spans: dict[int, list[Span]], height: int, gradient: torch.Tensor | None
) -> Iterator[Tile]:
    """Collective. This rank's spans, in tiles of at most `height` rows.

    `gradient` is like the table's Parameter. By the end, it has what all ranks wrote to their
    tiles' gradients.
    """
    if grids.block_counts(table.grid)[1] > 1:
        slabs = _assembled(table, spans, height, gradient)
    else:
        gradients = itertools.repeat(None) if gradient is None else table.views(gradient)
        slabs = map(Tile, [r.rows for r in table.rectangles], table.views(), gradients)
    for rows, values, part, _ in slabs:
        for at in range(0, len(rows), height):
            own = slice(at, at + height)
            yield Tile(rows[own], on_device(values[own]), None if part is None else part[own])


def _assembled(
    table: ShardedTable, spans: dict[int, list[Span]], height: int, gradient: torch.Tensor | None
) -> Iterator[Tile]:
    """In each round, every rank that has rows left gets all columns of some, as one large tile."""
    group, like = table.group, table.local
    step = height * max(1, _VALUES_PER_ROUND // (height * table.dim))
    held = dict(zip(table.rectangles, table.views(), strict=True))
    targets = {} if gradient is None else dict(zip(held, table.views(gradient), strict=True))
    queues = [_in_steps(spans.get(rank, []), step) for rank in range(group.size)]
    for slabs in itertools.zip_longest(*queues, fillvalue=Span(range(0), [])):
        rows, cells = slabs[group.rank]
        send = [list(map(on_device, _parts_of(slab, held))) for slab in slabs]
        shapes: list[list[tuple[int, int]]] = [[] for _ in slabs]
        columns: list[list[slice]] = [[] for _ in slabs]
        for cell in cells:
            shapes[cell.owner].append((len(rows), len(cell.rectangle.columns)))
            columns[cell.owner].append(cell.rectangle.slices()[1])
        received = exchange_tensors(group, send, shapes, like.dtype, like.device)
        values = like.new_empty((len(rows), table.dim))
        for own, part in zip(itertools.chain(*columns), itertools.chain(*received), strict=True):
            values[:, own] = part
        if gradient is None:
            yield Tile(rows, values, None)
            continue
        whole = torch.empty_like(values, dtype=gradient.dtype)
        yield Tile(rows, values, whole)
        send = [[whole[:, own] for own in theirs] for theirs in columns]
        places = [_parts_of(slab, targets) for slab in slabs]
        sizes = [[place.shape for place in theirs] for theirs in places]
        received = exchange_tensors(group, send, sizes, whole.dtype, whole.device)
        for place, part in zip(itertools.chain(*places), itertools.chain(*received), strict=True):
            place.copy_(part)


def _in_steps(spans: list[Span], step: int) -> Iterator[Span]:
    for rows, cells in spans:
        for at in range(0, len(rows), step):
            yield Span(rows[at : at + step], cells)


def _parts_of(span: Span, held: dict[Rectangle, torch.Tensor]) -> list[torch.Tensor]:
    """What this rank holds of a span, cell by cell."""
    own = [cell.rectangle for cell in span.cells if cell.rectangle in held]
    return [held[r][Rectangle(span.rows, r.columns).slices(r)] for r in own]
