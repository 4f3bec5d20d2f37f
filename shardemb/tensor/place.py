"""Where the values of a sharded tensor lie."""

from __future__ import annotations

import dataclasses
import enum
from functools import cached_property
from typing import Any

import torch

from shardemb.layout import grid as grids
from shardemb.layout.grid import Grid, Rectangle
from shardemb.layout.table import Offload
from shardemb.runtime import offloaded
from shardemb.runtime.group import Group


class Kind(enum.Enum):
    TABLE = "a value for each element of a table"
    ROWS = "a value for each row of a table"
    # The others are lists that each rank keeps for itself, so they can't be gathered.
    ENTRIES = "this rank's entries of a sparse gradient"
    FLAGS = "flags for the rows of a compact gradient"
    KEYED = "part of a keyed table, which has no fixed shape"


@dataclasses.dataclass(frozen=True)
class Place:
    """A grid, as one rank sees it. Tensors of equal places have the same elements on each rank.

    A rank's values are one contiguous tensor, called `local`. It is a matrix if the rank has one
    rectangle, and otherwise has all of them one after another, flat.
    """

    grid: Grid
    group: Group
    kind: Kind = Kind.TABLE
    name: str = dataclasses.field(default="", compare=False)  # of the table, for messages
    mean: bool = dataclasses.field(default=True, compare=False)  # gradients are averaged, not added
    # Of the table and its optimizer state, but not of what is computed from them.
    offload: Offload | None = dataclasses.field(default=None, compare=False)

    @cached_property
    def rectangles(self) -> list[Rectangle]:
        return grids.rectangles_of(self.grid, self.group.rank)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        rows, dim = grids.whole(self.grid).shape
        return (rows if dim else 0,) if self.kind is Kind.ROWS else (rows, dim)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        shapes = self._part_shapes
        if self.kind is Kind.TABLE and len(shapes) == 1:
            return shapes[0]
        return (sum(rows * columns for rows, columns in shapes),)

    @cached_property
    def _part_shapes(self) -> list[tuple[int, int]]:
        """With a value for each row, every block of a row has a copy, as one column."""
        return [(len(r.rows), 1) if self.kind is Kind.ROWS else r.shape for r in self.rectangles]

    @cached_property
    def is_cut(self) -> bool:
        """Whether the ranks hold different parts."""
        return self.group.size > 1 and not grids.is_replicated(self.grid)

    @cached_property
    def is_list(self) -> bool:
        """Whether each rank keeps a list of its own, so that there is no whole to gather."""
        return self.kind not in (Kind.TABLE, Kind.ROWS)

    @cached_property
    def is_keyed(self) -> bool:
        return self.kind is Kind.KEYED

    @cached_property
    def has_table_shape(self) -> bool:
        """Whether a tensor here shows `shape`. Otherwise it shows that of its local values."""
        return self.kind not in (Kind.ENTRIES, Kind.KEYED)

    @property
    def counts(self) -> bool:
        """Whether this rank's values count in a sum over the ranks. Of replicas, only one does."""
        return self.group.rank == 0 or not grids.is_replicated(self.grid)

    @property
    def scale(self) -> float:
        """The factor of each rank's share in a gradient."""
        return 1 / self.group.size if self.mean else 1.0

    def replace(self, **fields: Any) -> Place:
        return dataclasses.replace(self, **fields)

    def reduced(self, dims: tuple[int, ...]) -> Place:
        """That of the blocks' own reductions, which have one row or column each along `dims`."""
        if dims not in self._reduced:
            rows, columns = (
                [min(size, 1) for size in blocks] if dim in dims else blocks
                for dim, blocks in enumerate((self.grid.rows, self.grid.columns))
            )
            self._reduced[dims] = self.replace(
                grid=Grid(rows, columns, self.grid.owners), offload=None
            )
        return self._reduced[dims]

    @cached_property
    def _reduced(self) -> dict[tuple[int, ...], Place]:
        return {}

    def zeros(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """This rank's values for the table or its state."""
        return offloaded.zeros(self.local_shape, dtype, device, self.offload)

    def kept(self, local: torch.Tensor) -> torch.Tensor:
        """Such values where they belong: the same tensor, or a copy that is or isn't offloaded."""
        if offloaded.offload_of(local) == offloaded.in_effect(self.offload, local.device):
            return local
        return offloaded.zeros(local.shape, local.dtype, local.device, self.offload).copy_(local)

    def parts(self, local: torch.Tensor) -> list[torch.Tensor]:
        """A view of `local` for each rectangle, as a matrix."""
        shapes = self._part_shapes
        if len(shapes) <= 1:
            return [local.view(*shape) for shape in shapes]
        flat = local.split([rows * columns for rows, columns in shapes])
        return [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]

    def join(self, parts: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        """The reverse of `parts`. Without any, the result has the dtype and device of `like`."""
        if len(parts) == 1:
            return parts[0].reshape(*self.local_shape)
        return torch.cat([part.reshape(-1) for part in parts]) if parts else like.new_empty(0)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor that broadcasts to `shape`. It may be a strided view."""
        whole = whole.to_dense().expand(self.shape)
        dims = whole.dim()
        return self.join([whole[r.slices()[:dims]] for r in self.rectangles], whole)

    def by_rank(self) -> list[list[Rectangle]]:
        held: list[list[Rectangle]] = [[] for _ in range(self.group.size)]
        for cell in grids.cells(self.grid, self.group.size):
            held[cell.owner].append(cell.rectangle)
        return held

    def __deepcopy__(self, memo: dict[int, Any]) -> Place:
        return self

    def __str__(self) -> str:
        """The layout, in the words of `sharding=`."""
        rows, columns = grids.block_counts(self.grid)
        if grids.is_replicated(self.grid):
            return "replicate"
        if rows * columns == 1:
            return f"table, on rank {grids.cells(self.grid, self.group.size)[0].owner}"
        if rows == 1 or columns == 1:
            return f"{'column' if rows == 1 else 'row'}, in {rows * columns} blocks"
        return f"a grid of {rows} x {columns} blocks"
