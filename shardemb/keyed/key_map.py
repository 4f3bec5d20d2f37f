"""Keys in consecutive slots, with values for each. csrc/common/keys.h describes the hash map."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from shardemb.runtime import growing, memory, ops
from shardemb.runtime.errors import is_out_of_memory
from shardemb.runtime.signals import signals_deferred
from shardemb.table.storage import MAX_SLOTS, Named

_MOVED_BYTES = 1 << 20


class KeyMap:
    """The first `size` slots of each column are in use, and one column has the keys.

    Slots follow from the order of the calls alone, so the holders of a row's columns agree on them.
    A column stays the same object when it grows.
    """

    def __init__(self, columns: Mapping[str, torch.Tensor]) -> None:
        """It takes the tensors over. The keys must be distinct."""
        self.columns, self.size = dict(columns), len(columns["keys"])
        self._written = self.size  # the most slots that have been used
        self.entries = columns["keys"].new_zeros((0, 2))
        self._make_room_in_map(self.size)

    def used(self) -> Named:
        return {name: column[: self.size] for name, column in self.columns.items()}

    def nbytes(self, beside: Iterable[torch.Tensor] = ()) -> int:
        """With other tensors by slot, wherever they lie."""
        every = *self.columns.values(), *beside
        columns = (own[: self._written] if growing.is_lazy(own) else own for own in every)
        return sum(tensor.nbytes for tensor in (self.entries, *columns))

    def find(self, keys: torch.Tensor) -> torch.Tensor:
        """Their slots, or -1."""
        slots = torch.empty_like(keys)
        ops.find_in_map(self.entries, keys, slots)
        return slots

    def reserve(self, count: int) -> None:
        """Make room for so many more keys. After a MemoryError, all is as it was."""
        needed = self.size + count
        if needed > MAX_SLOTS:
            raise MemoryError(f"a rank can hold at most {MAX_SLOTS:,} of a table's keys")
        *others, last = self.columns.values()
        if needed > len(last):
            # The last column's length is the capacity, so it grows only after the others have.
            capacity = min(growing.room_for(needed, last), MAX_SLOTS)
            for column in (*others, last):
                growing.grow(column, capacity, self.size)
        self._make_room_in_map(needed)
        self._written = max(self._written, needed)

    def add(self, count: int) -> None:
        """Take in the next slots, which the caller has reserved and filled."""
        ops.insert_keys(self.entries, self.columns["keys"][self.size :][:count], self.size)
        self.size += count

    @contextlib.contextmanager
    def removing(self, beside: Iterable[torch.Tensor] = ()) -> Iterator[Sequence[torch.Tensor]]:
        """Gives two masks of the slots in use: one to mark those that go, and a spare one.

        The last slots then fill the holes, in tensors `beside` too. This is the remedy for a full
        memory, so it works in that of the hash map, which must be built again anyway.
        """
        before, columns = self.size, [*self.columns.values(), *beside]
        padded, widest = -(-before // 16) * 16, max(8, *(column[:1].nbytes for column in columns))
        memory_of_map = self.entries.view(-1).view(torch.uint8)
        masks, places = memory_of_map[: 2 * padded], memory_of_map[2 * padded : 10 * padded]
        buffer = memory_of_map[10 * padded :][: max(widest, _MOVED_BYTES)]
        buffer = buffer if len(buffer) >= widest else buffer.new_empty(widest)
        with signals_deferred():
            try:
                unwanted, spare = masks.zero_().view(torch.bool).view(2, padded)[:, :before]
                yield unwanted, spare
                size = before - int(unwanted.count_nonzero())
                count = int(unwanted[:size].count_nonzero())
                holes, movers = places.view(torch.int64)[: 2 * count].view(2, count)
                torch.nonzero(unwanted[:size], out=holes[:, None])
                torch.nonzero(unwanted[size:].logical_not_(), out=movers[:, None])
                movers += size
                for column in columns:
                    _move_rows(column, movers, holes, buffer)
                    column[size:before].zero_()
                self.size = size
            finally:
                ops.insert_keys(self.entries.zero_(), self.columns["keys"][: self.size], 0)

    def release_room(self, beside: Iterable[torch.Tensor] = ()) -> None:
        """If most slots are free, move to smaller tensors, as far as there is memory for those."""
        *others, last = self.columns.values()
        capacity = growing.room_for(self.size, last)
        if 2 * capacity >= len(last):
            return
        try:
            for column in (last, *others, *beside):  # the capacity falls first
                growing.shrink(column, capacity, self.size)
            self._written = self.size
            self._build_map(self.size)
        except OSError:  # the disk has no room for the smaller files either
            pass
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise

    def _make_room_in_map(self, keys: int) -> None:
        """It is from two fifths to two thirds full, which takes 24 to 40 bytes per key."""
        if 3 * keys > 2 * len(self.entries):
            self._build_map(keys)

    def _build_map(self, keys: int) -> None:
        size = min(max(64, keys * 5 // 2), 2**32 - 1) // 4 * 4
        with signals_deferred():
            # Fresh pages take no memory until they are written, by when the old ones are gone.
            self.entries = memory.zeros((size, 2), torch.int64, self.entries.device)
            ops.insert_keys(self.entries, self.columns["keys"][: self.size], 0)


def _move_rows(
    column: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, buffer: torch.Tensor
) -> None:
    """Through `buffer`, which has room for at least one row."""
    step = len(buffer) // max(1, column[:1].nbytes)
    for first in range(0, len(sources), step):
        like = column[: min(step, len(sources) - first)]
        rows = buffer[: like.nbytes].view(column.dtype).view(like.shape)
        torch.index_select(column, 0, sources[first : first + step], out=rows)
        column.index_copy_(0, targets[first : first + step], rows)


def positions_of(keys: torch.Tensor) -> torch.Tensor:
    """The hash by which a key finds its block of rows."""
    positions = torch.empty_like(keys, memory_format=torch.contiguous_format)
    ops.place_keys(keys, positions)
    return positions
