"""Which bytes of a table go where when its grid changes, and in which round.

Everything is counted in bytes, so one plan serves all dtypes and no value is ever converted.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardemb.layout.grid import Cell, Grid, Rectangle, cells, is_replicated, rectangles_of

ALIGNMENT = 16  # the widest access of the kernels


class Patch(NamedTuple):
    """`rows` runs of `width` bytes in one of this rank's tensors."""

    tensor: int
    at: int
    stride: int
    rows: int
    width: int

    @property
    def size(self) -> int:
        return self.rows * self.width


class Overlap(NamedTuple):
    part: Rectangle
    source: Cell
    target: Cell


def overlaps(old: Grid, new: Grid, rank: int, world_size: int) -> list[Overlap]:
    """Those that this rank gives or takes, in an order on which both ends agree."""
    before, after = cells(old, world_size), cells(new, world_size)
    mine = [cell for cell in before if cell.owner == rank]
    found = []
    for target in after:
        if is_replicated(old):
            sources: Sequence[Cell] = mine if target.owner == rank else ()
        else:
            sources = before if target.owner == rank else mine
        for source in sources:
            part = source.rectangle.intersect(target.rectangle)
            if part.size:
                found.append(Overlap(part, source, target))
    return found


def rowwise(found: Sequence[Overlap], old: Grid, world_size: int) -> list[Overlap]:
    """For state with one value a row. Column peers hold the same, so one of them is enough."""
    peers = {(cell.row_block, cell.owner): cell for cell in cells(old, world_size)}
    return [
        Overlap(part, peers.get((source.row_block, target.owner), source), target)
        for part, source, target in found
        if part.columns.start == target.rectangle.columns.start
    ]


class Local:
    """Where a rank's rectangles lie in a tensor with one value for each element, or each row."""

    def __init__(self, tensor: int, grid: Grid, rank: int, itemsize: int, by_row: bool) -> None:
        self._tensor, self._itemsize, self._by_row = tensor, itemsize, by_row
        self._starts, at = {}, 0
        for rectangle in rectangles_of(grid, rank):
            self._starts[rectangle] = at
            at += len(rectangle.rows) * self._width(rectangle)

    def patch(self, part: Rectangle, held: Rectangle) -> Patch:
        stride = self._width(held)
        left = 0 if self._by_row else (part.columns.start - held.columns.start) * self._itemsize
        at = self._starts[held] + (part.rows.start - held.rows.start) * stride + left
        return Patch(self._tensor, at, stride, len(part.rows), self._width(part))

    def _width(self, rectangle: Rectangle) -> int:
        return self._itemsize * (1 if self._by_row else len(rectangle.columns))


class Streams:
    """For each other rank, the patches that go to it, or come from it, end to end.

    A round carries an equal share of every stream, so each end can cut it without asking.
    """

    def __init__(self, world_size: int, alignment: int) -> None:
        self._alignment = alignment
        self._patches: list[list[tuple[int, Patch]]] = [[] for _ in range(world_size)]
        self._sizes = [0] * world_size

    def add(self, rank: int, patch: Patch) -> None:
        self._patches[rank].append((self._sizes[rank], patch))
        self._sizes[rank] += patch.size + -patch.size % self._alignment

    def shares(self, rounds: int) -> list[int]:
        return [-(-size // (rounds * self._alignment)) * self._alignment for size in self._sizes]

    def round(self, number: int, rounds: int) -> tuple[list[int], list[tuple[Patch, Patch]]]:
        """The bytes for each rank, and each patch beside its place in the round's buffer."""
        sizes, pairs, at = [], [], 0
        for share, size, patches in zip(
            self.shares(rounds), self._sizes, self._patches, strict=True
        ):
            begin, end = min(size, number * share), min(size, (number + 1) * share)
            for start, patch in patches:
                for skipped, piece in _cut(
                    patch, max(0, begin - start), min(patch.size, end - start)
                ):
                    place = at + start + skipped - begin
                    pairs.append((piece, Patch(0, place, piece.width, piece.rows, piece.width)))
            sizes.append(end - begin)
            at += end - begin
        return sizes, pairs


def fewest_rounds(sent: Streams, received: Streams, max_bytes: int) -> int:
    """So that this rank's two buffers together never pass `max_bytes`."""

    def staged(rounds: int) -> int:
        return sum(sent.shares(rounds)) + sum(received.shares(rounds))

    most = staged(1)
    return most and 1 + bisect_left(range(1, most), True, key=lambda n: staged(n) <= max_bytes)


def _cut(patch: Patch, begin: int, end: int) -> Iterator[tuple[int, Patch]]:
    """Bytes `begin` to `end` of a patch: the end of a row, whole rows, and the start of a row."""
    while begin < end:
        row, column = divmod(begin, patch.width)
        width = min(patch.width - column, end - begin)
        rows = (end - begin) // width if width == patch.width else 1
        yield (
            begin,
            patch._replace(at=patch.at + row * patch.stride + column, rows=rows, width=width),
        )
        begin += rows * width
