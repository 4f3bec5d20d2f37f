"""The ops behind `pack` and `unpack`: the kernels, and forms that the compiler can trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardemb.ops import memory
from shardemb.ops.pack_layout import Shape, decode, encode

pack_into = torch.ops.shardemb.pack.default
unpack_into = torch.ops.shardemb.unpack.default


def _check_devices(shards: list[torch.Tensor], buffer: torch.Tensor, padded: bool) -> None:
    # One meta tensor among real ones brings a call here, where nothing is copied.
    for number, shard in enumerate(shards):
        if shard.device != buffer.device:
            raise ValueError(f"shard {number} is on {shard.device}, the buffer on {buffer.device}")


torch.library.register_fake("shardemb::pack", _check_devices)
torch.library.register_fake(
    "shardemb::unpack", lambda buffer, shards, padded: _check_devices(shards, buffer, padded)
)


def carve(buffer: torch.Tensor, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    """Tensors that share out the memory of a contiguous buffer, outside autograd."""
    return torch.ops.shardemb.carve.default(buffer, *encode(shapes))


@torch.library.register_fake("shardemb::carve")
def _(buffer: torch.Tensor, ndims: list[int], sizes: list[int]) -> list[torch.Tensor]:
    shapes = decode(ndims, sizes)
    parts = buffer.view(-1).split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def allocate(
    shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """Uninitialised tensors from one allocation, which is several times faster than one each."""
    return carve(memory.empty((sum(map(math.prod, shapes)),), dtype, device), shapes)


@torch.library.custom_op("shardemb::packed", mutates_args=())
def packed(
    shards: list[torch.Tensor], shape: list[int], padded: bool, dtype: torch.dtype
) -> torch.Tensor:
    buffer = memory.empty(shape, dtype, shards[0].device)
    pack_into(shards, buffer, padded)
    return buffer


@torch.library.custom_op("shardemb::unpacked", mutates_args=())
def unpacked(
    buffer: torch.Tensor, ndims: list[int], sizes: list[int], padded: bool, dtype: torch.dtype
) -> list[torch.Tensor]:
    # The compiler takes the results of an op to have storages of their own.
    shards = [memory.empty(shape, dtype, buffer.device) for shape in decode(ndims, sizes)]
    unpack_into(buffer, shards, padded)
    return shards


@packed.register_fake
def _(
    shards: list[torch.Tensor], shape: list[int], padded: bool, dtype: torch.dtype
) -> torch.Tensor:
    return shards[0].new_empty(shape, dtype=dtype)


@unpacked.register_fake
def _(
    buffer: torch.Tensor, ndims: list[int], sizes: list[int], padded: bool, dtype: torch.dtype
) -> list[torch.Tensor]:
    return [buffer.new_empty(shape, dtype=dtype) for shape in decode(ndims, sizes)]


def _remember_shards(ctx: Any, inputs: Any, output: Any) -> None:
    shards, _, padded, _ = inputs
    ctx.back = *encode([shard.shape for shard in shards]), padded, shards[0].dtype


def _remember_buffer(ctx: Any, inputs: Any, output: Any) -> None:
    buffer, _, _, padded, _ = inputs
    ctx.back = list(buffer.shape), padded, buffer.dtype


def gradients_for(ctx: Any, first: Any) -> tuple[Any, ...]:
    """What backward returns for an op of which only the first argument has a gradient."""
    return first, *[[] if needs == [] else None for needs in ctx.needs_input_grad[1:]]


packed.register_autograd(
    lambda ctx, gradient: gradients_for(ctx, unpacked(gradient, *ctx.back)),
    setup_context=_remember_shards,
)
unpacked.register_autograd(
    lambda ctx, gradients: gradients_for(ctx, packed(gradients, *ctx.back)),
    setup_context=_remember_buffer,
)
