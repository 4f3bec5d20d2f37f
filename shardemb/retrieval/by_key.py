"""A keyed table as `topk` and `rank` see it: a matrix with each block's keys in rising order.

The kernels then break ties by key within a block, as they do by id. Keys become such rows on their
owners, and rows become keys again before the owners' answers are merged.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardemb.layout import grid as grids
from shardemb.layout.grid import Grid


class _Rows:
    """Slices of it are copies of the stored rows."""

    def __init__(self, values: torch.Tensor, slots: torch.Tensor) -> None:
        self._values, self._slots = values, slots

    def __getitem__(self, where: Any) -> torch.Tensor:
        rows, columns = where if isinstance(where, tuple) else (where, slice(None))
        return self._values.index_select(0, self._slots[rows])[:, columns]


class ByKey:
    """Making it is collective. It has those members of a table that tiles.py uses."""

    def __init__(self, table: Any) -> None:
        self.group, self.dim, self.local = table.group, table.dim, table.local
        self.keys, self._slots = table.sorted_ids()
        self._values, counts = table.values(), table.group.gather_objects(len(self.keys))
        heights = [0] * len(table.grid.rows)
        for cell in grids.cells(table.grid, table.group.size):
            heights[cell.row_block] = counts[cell.owner]
        self.grid, self.rows = Grid(heights, table.grid.columns, table.grid.owners), sum(heights)
        self.rectangles = grids.rectangles_of(self.grid, table.group.rank)
        self._first = self.rectangles[0].rows.start if self.rectangles else 0

    def views(self) -> list[Any]:
        return [_Rows(self._values, self._slots)] * len(self.rectangles)

    def rows_of(self, keys: torch.Tensor) -> torch.Tensor:
        """Each key's row. For one that this rank lacks, `~row` of the next that it has."""
        places = torch.searchsorted(self.keys, keys.contiguous())
        rows = places + self._first
        if not len(self.keys):
            return ~rows
        return rows.where(self.keys[places.clamp(max=len(self.keys) - 1)] == keys, ~rows)

    def keys_of(self, rows: torch.Tensor) -> torch.Tensor:
        """Of this rank's rows. -1 stays as it is."""
        if not len(self.keys):
            return rows
        return self.keys[(rows - self._first).clamp(min=0)].where(rows >= 0, -1)

    def excluded_rows(self, keys: torch.Tensor, bounds: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each query's keys and their bounds, without the keys that this rank lacks."""
        rows = self.rows_of(keys)
        return rows[rows >= 0], F.pad((rows >= 0).cumsum(0), (1, 0))[bounds]
