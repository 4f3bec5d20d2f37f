"""What kernels reach an offloaded table through: on a GPU, a cache of its recent rows.

csrc/cuda/cache.cu fills the cache and writes changed rows back, without the host. This side makes
it, orders the streams that use it, and empties it when other code needs the table's values. On the
CPU it has no lines, and only tells the kernels which memory is a file's.
"""

from __future__ import annotations

import array
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardemb.runtime import offloaded, ops, streams
from shardemb.runtime.errors import memory_error
from shardemb.runtime.offloaded import OffloadedTensor

# As in csrc/common/offload.h.
MOST_ARRAYS, _MOST_WAYS, _CHANGED = 3, 16, 1


class Counts:
    """A table's `CacheCounts`, for each of its shards. They outlast its caches."""

    def __init__(self, shards: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.values = torch.zeros((shards, 4), dtype=torch.int64, device=device)
        self.stream = streams.current(device)  # the last to use them, and so the cache

    def read(self) -> tuple[int, int]:
        """The misses, and the rows that have crossed the bus."""
        self.take_over()
        misses, crossings, *_ = self.values.sum(0).tolist()
        return misses, crossings

    def reset(self) -> None:
        self.take_over()
        self.values[:, :2].zero_()

    def take_over(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        if self.stream is not None:
            streams.take_over(self.stream, (self.values, *tensors))
            self.stream = streams.current(self.stream.device)


class _Shard(NamedTuple):
    sets: torch.Tensor  # [sets, 2, 16]: the lines' tags, and their stamps
    arrays: list[tuple[torch.Tensor, torch.Tensor]]  # each on the host, and in the cache
    pinned: list[int]


class RowCache:
    """For a table's values and one optimizer's state, which share their lines."""

    def __init__(
        self,
        name: str,
        tensors: Sequence[OffloadedTensor],
        shapes: Sequence[tuple[int, int]],
        counts: Counts,
    ) -> None:
        """`shapes` are those of the table's shards, which lie one after another in each tensor."""
        self.name, self.counts, self.device = name, counts, tensors[0].device
        self.is_on_disk = tensors[0]._scratch.offload.folder is not None
        self.is_released = self.is_captured = False
        self._is_filled = self._is_changed = False
        # Not the tensors, which hold this.
        self._memory = [(tensor._scratch.bytes, tensor._scratch.pinned) for tensor in tensors]
        try:
            with torch.inference_mode(False):
                self._shards = _shards_of(tensors, shapes)
        except torch.OutOfMemoryError as error:
            raise memory_error(f"the cache of table {name!r} doesn't fit", error) from None
        counts.take_over()  # so that other streams wait for the new, empty sets
        self._on_device = [
            tensor
            for shard in self._shards
            for tensor in (shard.sets, *(lines for _, lines in shard.arrays))
        ]
        absent = [0] * (MOST_ARRAYS - len(tensors))
        self.numbers = [[len(tensors), *shard.pinned, *absent] for shard in self._shards]
        self.tensors = [
            tensor
            for own, shard in zip(counts.values, self._shards, strict=True)
            for tensor in (own, shard.sets, *(part for pair in shard.arrays for part in pair))
        ]
        for tensor in tensors:
            tensor._scratch.cache = self

    def holds(self, state: Sequence[OffloadedTensor]) -> bool:
        own = zip(state, self._memory[1:], strict=False)
        is_own = all(tensor._scratch.bytes is memory for tensor, (memory, _) in own)
        return is_own and len(state) < len(self._memory) and not self.is_released

    def use(self, changes: bool) -> None:
        """Before an op gets it. Even a lookup writes to it, so streams must take turns."""
        if self.counts.stream is None:
            return
        if streams.is_capturing(self.device):
            if self.is_on_disk:
                raise RuntimeError(
                    f"table {self.name!r} is on a disk, so its lookups wait for the host, which a "
                    'CUDA graph can\'t capture: use offload="cpu"'
                )
            self.is_captured = True
        self.counts.take_over(self._on_device)
        self._is_filled, self._is_changed = True, self._is_changed or changes

    def write_back(self, forget: bool) -> None:
        # A graph's replays use it unseen.
        is_due = self.is_captured or self._is_changed or (forget and self._is_filled)
        if not is_due or self.is_released or streams.is_capturing(self.device):
            return
        self.counts.take_over(self._on_device)
        torch.cuda.current_stream(self.device).synchronize()
        for shard in self._shards:
            if len(shard.sets):
                _write_changed(shard, self.is_on_disk)
                shard.sets.zero_() if forget else shard.sets[:, 1].bitwise_and_(~_CHANGED)
        self._is_changed, self._is_filled = False, self._is_filled and not forget

    def release(self) -> None:
        self.write_back(forget=True)
        self.is_released = True
        self._shards, self._memory, self._on_device, self.tensors = [], [], [], []


def cache_for(
    name: str,
    values: OffloadedTensor,
    state: Sequence[OffloadedTensor],
    shapes: Sequence[tuple[int, int]],
    counts: Counts,
) -> RowCache:
    """A new one, in the place of any that these tensors have."""
    tensors = values, *state
    earlier: list[Any] = [tensor._scratch.cache for tensor in tensors]
    if streams.is_capturing(values.device):
        raise RuntimeError(
            f"the cache of table {name!r} can't be made in a CUDA graph's capture: take a whole "
            "step before it"
        )
    if earlier[0] and earlier[0].is_captured and not earlier[0].is_released:
        raise RuntimeError(
            f"a CUDA graph has captured the cache of table {name!r}, so that can't take in other "
            "optimizer state: build the optimizer before the capture, and keep it"
        )
    for cache in filter(None, earlier):
        cache.release()
    return RowCache(name, tensors, shapes, counts)


def listed(caches: Mapping[int, RowCache]) -> list[torch.Tensor]:
    """As an op's `offloaded`, from each table's cache by the number of its first shard.

    csrc/bindings/offload.h reads it.
    """
    words, tensors = array.array("q"), []
    for first, cache in caches.items():
        tensors += cache.tensors
        for at, own in enumerate(cache.numbers):
            words.extend((first + at, *own))
    return [torch.frombuffer(words, dtype=torch.int64), *tensors] if words else []


def _shards_of(
    tensors: Sequence[OffloadedTensor], shapes: Sequence[tuple[int, int]]
) -> list[_Shard]:
    device, offload = tensors[0].device, tensors[0]._scratch.offload
    elements, rows = sum(map(math.prod, shapes)), sum(height for height, _ in shapes)
    share = offload.cached_share(rows, sum(tensor.nbytes for tensor in tensors))
    parts = []
    for tensor in tensors:
        # Row-wise state is flat, and so is anything of several shards.
        is_rowwise = tensor.dim() == 1 and (tensors[0].dim() == 2 or len(tensor) != elements)
        own = [(height, 1 if is_rowwise else width) for height, width in shapes]
        flat = tensor._host.view(-1)[: sum(map(math.prod, own))].split([h * w for h, w in own])
        parts.append([part.view(shape) for part, shape in zip(flat, own, strict=True)])
    shards = []
    for hosts in zip(*parts, strict=True):
        lines = int(share * len(hosts[0])) if device.type == "cuda" else 0
        sets = lines // _MOST_WAYS or min(lines, 1)
        lines = min(lines, sets * _MOST_WAYS)
        arrays = [
            (host, torch.empty((lines, host.shape[1]), dtype=host.dtype, device=device))
            for host in hosts
        ]
        pinned = [
            _pinned_address(tensor, host) for tensor, host in zip(tensors, hosts, strict=True)
        ]
        tags = torch.zeros((sets, 2, _MOST_WAYS), dtype=torch.int32, device=device)
        shards.append(_Shard(tags, arrays, pinned))
    return shards


def _pinned_address(tensor: OffloadedTensor, part: torch.Tensor) -> int:
    mapping = tensor._scratch.pinned
    return mapping.address + int(part.storage_offset()) * part.itemsize if mapping else 0


def _write_changed(shard: _Shard, is_on_disk: bool) -> None:
    ways = len(shard.arrays[0][1]) // len(shard.sets)
    tags, stamps = shard.sets[:, :, :ways].unbind(1)
    changed = (stamps & _CHANGED).view(-1).nonzero()[:, 0]
    row_bytes = max(lines[:1].nbytes for _, lines in shard.arrays)
    for some in changed.split(max(1, offloaded.BAND_BYTES // row_bytes)):
        rows = (tags[some // ways, some % ways].cpu().long() - 1) & 0xFFFFFFFF
        for host, lines in shard.arrays:
            if is_on_disk:
                ops.ask_for_rows(host, rows)
            host.index_copy_(0, rows, lines[some].cpu())
