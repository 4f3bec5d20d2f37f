"""Brings the operands of an element-wise operation into one layout."""

from __future__ import annotations

import zlib
from typing import Any, TypeGuard

import torch

from shardemb.runtime import memory
from shardemb.tensor import reading, whole
from shardemb.tensor.place import Place
from shardemb.tensor.sharded import Sharded, ShardedTensor, refusal


def lies_in(value: Any, place: Place) -> TypeGuard[ShardedTensor]:
    return isinstance(value, ShardedTensor) and value._place == place


def local_part(
    operand: torch.Tensor, like: ShardedTensor, operation: str, writes: bool
) -> torch.Tensor | None:
    """Collective. The values of `operand` for the elements that this rank has of `like`.

    None if the result would not be one tensor of that shape for all ranks: the operand broadcasts
    to more, or it differs between ranks. In the second case a write takes rank 0's.
    """
    place = like._place
    for tensor in (like, operand):
        if isinstance(tensor, ShardedTensor) and tensor._place.is_list:
            raise refusal(operation, tensor)
    if isinstance(operand, ShardedTensor):
        theirs = operand._place
        if (theirs.shape, theirs.group) == (place.shape, place.group) and not operand.is_meta:
            reading.begin(f"{operation} with {like._label()}", operand, always=True)
            return whole.moved(operand._local.to_dense(), theirs, place)
    if isinstance(operand, Sharded):
        operand = reading.read(operand, operation)
    fits = _broadcasts(operand, place)
    if place.group.size == 1 or like.is_meta or operand.is_meta:
        return place.cut(operand) if fits else None
    if place.group.is_capturing():
        return None
    # Ranks that have equal checksums can each cut out their own part. A checksum of a whole table
    # would take as long as sending it, so a write skips that, and gives the mark 0.
    is_sent = writes and operand.shape == place.shape
    mark = checksum(operand) + 1 if fits and not is_sent else 0
    like._settle()
    call = f"{operation} of {like._label()} with a plain tensor"
    everyone = place.group.enter(call, [(mark, fits)] * place.group.size)
    if all(theirs == mark > 0 for theirs, _ in everyone):
        return place.cut(operand)
    if not writes or not all(theirs for _, theirs in everyone):
        return None
    local = memory.zeros(place.local_shape, operand.dtype, like.device)
    whole.scatter(local, place, operand.to_dense().expand(place.shape))
    return local


def in_layout_of(like: ShardedTensor, values: torch.Tensor, operation: str) -> torch.Tensor:
    """This rank's part of a tensor of `like`'s shape. Collective if the layouts differ."""
    if lies_in(values, like._place):
        return values._local
    local = local_part(values.detach(), like, operation, writes=True)
    if local is None:
        raise RuntimeError(f"{operation} of {like._label()} needs a sharded tensor in a CUDA graph")
    return local.to(values.device).contiguous()


def own_part(values: torch.Tensor, place: Place, device: torch.device) -> ShardedTensor:
    """Local. A copy of this rank's part of a whole tensor that every rank has."""
    local = place.zeros(values.dtype, device)
    return ShardedTensor(local.copy_(place.cut(values.detach())), place)


def checksum(tensor: torch.Tensor) -> int:
    total = zlib.crc32(str(tensor.shape).encode())
    for band in tensor.detach().to_dense().reshape(-1).split(1 << 22):  # it may be a large layer
        values = torch.empty(len(band), dtype=band.dtype, device="cpu").copy_(band)
        total = zlib.crc32(values.view(torch.uint8).numpy().data, total)
    return total


def _broadcasts(operand: Any, place: Place) -> bool:
    if operand.is_nested or operand.dim() > len(place.shape):
        return False
    pairs = zip(reversed(operand.shape), reversed(place.shape), strict=False)
    return all(size in (1, wanted) for size, wanted in pairs)
