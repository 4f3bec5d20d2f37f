"""Tensors of known shapes through one all-to-all, outside autograd.

Each `start_` function packs its inputs and sends them. It returns a function that waits, once, and
gives the results.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from shardemb.runtime import memory
from shardemb.runtime.group import Group
from shardemb.uneven import pack_ops
from shardemb.uneven.pack_layout import PackLayout, Shape, encode, encoded, flat_layout, layout_of

T = TypeVar("T")
Finish = Callable[[], list[torch.Tensor]]

# Torch has no sum for these, but a signed integer of the same size wraps around to the same bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def exchange_tensors(
    group: Group,
    send: Sequence[Sequence[torch.Tensor]],
    shapes: Sequence[Sequence[Shape]],
    dtype: torch.dtype,
    device: torch.device,
) -> list[list[torch.Tensor]]:
    """`send[r]` goes to rank r and tensors of `shapes[r]` come from it.

    The results are of `dtype`, on `device`, and share their memory.
    """
    with torch.no_grad():
        send = [[tensor.to(device, dtype) for tensor in tensors] for tensors in send]
        outgoing = pack_messages(group.rank, send, False, dtype, device)
        incoming = [PackLayout(theirs) for theirs in shapes]
        return by_rank(start_all_to_all(group, outgoing, incoming)(), list(map(len, shapes)))


def by_rank(items: Sequence[T], counts: Sequence[int]) -> list[list[T]]:
    lists, at = [], 0
    for count in counts:
        lists.append(list(items[at : at + count]))
        at += count
    return lists


class Messages(NamedTuple):
    """A rank's message to itself is packed apart: it needn't travel, which spares a copy."""

    others: torch.Tensor  # in rank order
    own: torch.Tensor
    layouts: list[PackLayout]  # by rank


def pack_messages(
    rank: int,
    send: Sequence[Sequence[torch.Tensor]],
    pad: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Messages:
    others, layouts = _pack([*send[:rank], *send[rank + 1 :]], pad, dtype, device)
    own, (layout,) = _pack([send[rank]], pad, dtype, device)
    return Messages(others, own, [*layouts[:rank], layout, *layouts[rank:]])


def _pack(
    send: Sequence[Sequence[torch.Tensor]], pad: bool, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, list[PackLayout]]:
    if pad:
        layouts = [layout_of(tensors, "max") for tensors in send]
        buffer = memory.empty((sum(_lengths(layouts)),), dtype, device)
        for tensors, message in zip(send, _messages(buffer, layouts), strict=True):
            pack_ops.pack_into(tensors, message, True)
        return buffer, layouts
    lengths = list(map(pack_ops.count_elements, send))
    buffer = memory.empty((sum(lengths),), dtype, device)
    all_ndims, all_sizes = pack_ops.pack_and_measure(list(itertools.chain(*send)), buffer)
    ndims = by_rank(all_ndims, list(map(len, send)))
    return buffer, list(map(flat_layout, ndims, by_rank(all_sizes, list(map(sum, ndims))), lengths))


def start_all_to_all(
    group: Group, messages: Messages, incoming: Sequence[PackLayout], separate: bool = False
) -> Finish:
    """All the tensors received, in rank order; if `separate`, each in a storage of its own."""
    rank, sent, received = group.rank, _lengths(messages.layouts), _lengths(incoming)
    sent[rank] = received[rank] = 0
    group.enter_quietly(f"all_to_all of {messages.own.dtype}")
    transfer = group.start_exchange(messages.others, sent, received)
    own = _unpack(messages.own, incoming[rank : rank + 1], separate)

    def finish() -> list[torch.Tensor]:
        others = _unpack(transfer.wait(), [*incoming[:rank], *incoming[rank + 1 :]], separate)
        before = sum(map(len, incoming[:rank]))
        return [*others[:before], *own, *others[before:]]

    return finish


def _unpack(
    buffer: torch.Tensor, layouts: Sequence[PackLayout], separate: bool
) -> list[torch.Tensor]:
    padded = any(layout.pad_to is not None for layout in layouts)
    if separate:
        shapes = [shape for layout in layouts for shape in layout.shapes]
        tensors = [memory.empty(shape, buffer.dtype, buffer.device) for shape in shapes]
    elif padded:
        tensors = pack_ops.allocate(layouts, buffer.dtype, buffer.device)
    else:
        return pack_ops.carve(buffer, *encoded(*layouts))
    lists = by_rank(tensors, list(map(len, layouts)))
    for message, theirs in zip(_messages(buffer, layouts), lists, strict=True):
        pack_ops.unpack_into(message, theirs, padded)
    return tensors


def pack_parts(
    group: Group, tensor: torch.Tensor, sizes: Sequence[int] | None = None, dim: int = 0
) -> torch.Tensor:
    """For each rank, the whole tensor; or with `sizes`, its part along `dim`."""
    parts = [tensor] * group.size if sizes is None else tensor.detach().split(list(sizes), dim)
    return pack_ops.new_buffer(parts, (pack_ops.count_elements(parts),), False, tensor.dtype)


def start_gather(
    group: Group,
    part: torch.Tensor,
    sizes: Sequence[int],
    dim: int,
    packed: torch.Tensor | None = None,
) -> Finish:
    """Every rank's part, joined along `dim`, on which rank r's has `sizes[r]`."""
    packed = pack_parts(group, part) if packed is None else packed
    shape = resized(part.shape, dim, sum(sizes))
    group.enter_quietly(f"all_gather to {part.dtype} {shape}, of sizes {sizes} along dim {dim}")
    lengths = _part_lengths(shape, sizes, dim)
    transfer = group.start_exchange(packed, [part.numel()] * group.size, lengths)

    def finish() -> list[torch.Tensor]:
        received = transfer.wait()
        if math.prod(shape[:dim]) == 1:
            return pack_ops.carve(received, *encode([shape]))
        whole = memory.empty(shape, received.dtype, received.device)
        pack_ops.unpack_into(received, whole.split(list(sizes), dim), False)
        return [whole]

    return finish


def start_scatter(
    group: Group,
    whole: torch.Tensor,
    sizes: Sequence[int],
    dim: int,
    packed: torch.Tensor | None = None,
) -> Finish:
    """The adjoint of `start_gather`: the sum over ranks of this rank's part of `whole`."""
    packed = pack_parts(group, whole, sizes, dim) if packed is None else packed
    shape, lengths = tuple(whole.shape), _part_lengths(whole.shape, sizes, dim)
    group.enter_quietly(
        f"reduce_scatter of {whole.dtype} {shape}, to sizes {sizes} along dim {dim}"
    )
    transfer = group.start_exchange(packed, lengths, [lengths[group.rank]] * group.size)
    shape = resized(shape, dim, sizes[group.rank])
    return lambda: [_sum(transfer.wait().view(group.size, *shape))]


def resized(shape: Shape, dim: int, size: int) -> tuple[int, ...]:
    return *shape[:dim], size, *shape[dim + 1 :]


def _part_lengths(shape: Shape, sizes: Sequence[int], dim: int) -> list[int]:
    unit = math.prod(resized(shape, dim, 1))
    return [unit * size for size in sizes]


def _sum(terms: torch.Tensor) -> torch.Tensor:
    dtype = terms.dtype
    if dtype in _SIGNED:
        return _sum(terms.view(_SIGNED[dtype])).view(dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _sum(terms.float()).to(dtype)
    return torch.sum(terms, 0, out=memory.empty(terms.shape[1:], dtype, terms.device))


def _lengths(layouts: Sequence[PackLayout]) -> list[int]:
    return [math.prod(layout.buffer_shape) for layout in layouts]


def _messages(buffer: torch.Tensor, layouts: Sequence[PackLayout]) -> list[torch.Tensor]:
    return pack_ops.carve(buffer, *encode([layout.buffer_shape for layout in layouts]))
