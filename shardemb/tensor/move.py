"""Copying values from one grid to another: the one way in which a table moves.

Resharding is such a move. So is gathering a table, whose new grid is a replica on every rank, and
scattering one, whose old grid is a single block on rank 0.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardemb.layout.grid import Cell, Grid, Rectangle, cells, is_replicated, rectangles_of
from shardemb.runtime.group import Group
from shardemb.runtime.offloaded import is_offloaded
from shardemb.uneven import pack_ops

# A table may not fit on a device whole, so by default no more than this passes through at once.
BUFFER_BYTES = 256 << 20
_ALIGNMENT = 16  # the widest access of the kernels


class _Part(NamedTuple):
    """A matrix that travels as the bytes of `dtype`."""

    values: torch.Tensor
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.values.numel() * self.dtype.itemsize


class Move:
    """Moves any number of tensors together, in rounds of one all-to-all each.

    All that one rank has for another is a segment of bytes. A round carries an equal share of every
    segment, so both ends can cut it without asking each other. Sources are only read.
    """

    def __init__(self, group: Group, *devices: torch.device) -> None:
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self._group, self._device = group, group.device_for(device)
        self._sent: list[list[_Part]] = [[] for _ in range(group.size)]
        self._received: list[list[_Part]] = [[] for _ in range(group.size)]
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._alignment = _ALIGNMENT

    def add(
        self,
        sources: Sequence[torch.Tensor],
        old: Grid,
        targets: Sequence[torch.Tensor],
        new: Grid,
        dtype: torch.dtype,
        rowwise: bool = False,
    ) -> None:
        """Plan to fill `targets` from `sources`: a matrix for each of this rank's rectangles.

        Sources may have any dtype, device, strides and address; targets have `dtype` and dense
        rows. If `rowwise`, each matrix is one column, which all blocks of a row have in common.
        """
        rank = self._group.rank
        before = dict(zip(rectangles_of(old, rank), sources, strict=True))
        after = dict(zip(rectangles_of(new, rank), targets, strict=True))

        def view(held: dict[Rectangle, torch.Tensor], cell: Cell, part: Rectangle) -> torch.Tensor:
            rows, columns = part.slices(cell.rectangle)
            return held[cell.rectangle][rows, slice(None) if rowwise else columns]

        for part, source, target in _overlaps(old, new, self._group, rowwise):
            if source.owner == rank != target.owner:
                self._sent[target.owner].append(_Part(view(before, source, part), dtype))
            elif target.owner == rank != source.owner:
                self._received[source.owner].append(_Part(view(after, target, part), dtype))
            elif target.owner == rank and targets is not sources:
                self._kept.append((view(after, target, part), view(before, source, part)))

    def run(self, max_bytes: int = BUFFER_BYTES) -> None:
        """Collective. Fill the targets, with at most `max_bytes` in any rank's two buffers.

        An error on one rank is raised on all.
        """
        if max_bytes < 4096 * self._group.size:
            self._alignment = 1  # whole words would waste too much of so small a buffer
        rounds = max(self._group.together(lambda: self._fewest_rounds(max_bytes)))
        self._run(rounds, self._group.together)

    def run_unchecked(self, rounds: int) -> None:
        """Collective. For use within a step: ranks share no status, so no host waits for a GPU."""
        self._run(rounds, lambda work: work())

    def _run(self, rounds: int, attempt: Callable[[Callable[[], None]], object]) -> None:
        for number in range(rounds):
            self._round(number, rounds, attempt)
        attempt(self._copy_kept)

    def _round(
        self, number: int, rounds: int, attempt: Callable[[Callable[[], None]], object]
    ) -> None:
        sent, received = (self._spans(way, number, rounds) for way in (self._sent, self._received))
        buffers: list[torch.Tensor] = []

        def pack() -> None:
            send, receive = (sum(map(len, spans)) for spans in (sent, received))
            buffers.extend(self._group.transport.buffers(send, receive, 0, self._device, False))
            _copy(_byte_views(self._sent, sent), buffers[0], packing=True)

        attempt(pack)
        sizes = list(map(len, sent)), list(map(len, received))
        buffer = self._group.start_exchange(buffers.pop(0), *sizes, into=buffers.pop()).wait()
        attempt(lambda: _copy(_byte_views(self._received, received), buffer, packing=False))

    def _copy_kept(self) -> None:
        for target, source in self._kept:
            # In bands, because a copy between devices may pass through a temporary tensor.
            rows = max(1, BUFFER_BYTES * len(target) // target.nbytes)
            for first in range(0, len(target), rows):
                target[first : first + rows].copy_(source[first : first + rows])

    def _share(self, size: int, rounds: int) -> int:
        return -(-size // (rounds * self._alignment)) * self._alignment

    def _spans(self, segments: Sequence[Sequence[_Part]], number: int, rounds: int) -> list[range]:
        """The bytes of each segment that travel in one round."""
        shares = [(size, self._share(size, rounds)) for size in _sizes(segments)]
        return [range(size)[number * share : (number + 1) * share] for size, share in shares]

    def _fewest_rounds(self, max_bytes: int) -> int:
        sizes = [size for size in _sizes([*self._sent, *self._received]) if size]

        def fits(rounds: int) -> bool:
            return sum(self._share(size, rounds) for size in sizes) <= max_bytes

        return 1 + bisect_left(range(1, max(sizes)), True, key=fits) if sizes else 0


def _overlaps(
    old: Grid, new: Grid, group: Group, rowwise: bool
) -> Iterator[tuple[Rectangle, Cell, Cell]]:
    """What this rank gives or takes, with the old and the new cell, in the same order on all."""
    before = cells(old, group.size)
    mine = [cell for cell in before if cell.owner == group.rank]
    by_row_block = {(cell.row_block, cell.owner): cell for cell in before} if rowwise else {}
    for target in cells(new, group.size):
        if is_replicated(old):
            sources: Sequence[Cell] = mine if target.owner == group.rank else ()
        else:
            sources = before if target.owner == group.rank else mine
        for source in sources:
            part = source.rectangle.intersect(target.rectangle)
            if part.size and not rowwise:
                yield part, source, target
            elif part.size and part.columns.start == target.rectangle.columns.start:
                # Any block of the row will do, and one that the new owner holds needn't travel.
                yield part, by_row_block.get((source.row_block, target.owner), source), target


def _sizes(segments: Sequence[Sequence[_Part]]) -> list[int]:
    return [sum(part.nbytes for part in parts) for parts in segments]


def _byte_views(segments: Sequence[Sequence[_Part]], spans: Sequence[range]) -> list[torch.Tensor]:
    """The spans as matrices of bytes: of each part, the end of a row, rows, and a row's start."""
    views = []
    for parts, span in zip(segments, spans, strict=True):
        start = 0
        for part in parts:
            begin, end = max(0, span.start - start), min(part.nbytes, span.stop - start)
            start, row_bytes = start + part.nbytes, part.nbytes // len(part.values)
            while begin < end:
                row, column = divmod(begin, row_bytes)
                width = min(row_bytes - column, end - begin)
                count = (end - begin) // width if width == row_bytes else 1
                rows = part.values[row : row + count]
                if rows.dtype != part.dtype or rows.stride(1) != 1:
                    rows = rows.new_empty(rows.shape, dtype=part.dtype).copy_(rows)
                views.append(rows.view(torch.uint8)[:, column : column + width])
                begin += count * width
    return views


def _copy(views: Sequence[torch.Tensor], buffer: torch.Tensor, packing: bool) -> None:
    # Such as a CPU table under NCCL.
    if any(view.device != buffer.device or is_offloaded(view) for view in views):
        for view, flat in zip(views, buffer.split([view.numel() for view in views]), strict=True):
            place = flat.view(view.shape)
            target, source = (place, view) if packing else (view, place)
            target.copy_(source)
    elif views and packing:
        pack_ops.pack_into(views, buffer, False)
    elif views:
        pack_ops.unpack_into(buffer, views, False)
