"""Tensors that gain rows in place, and are never held twice while they do."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import torch

from shardemb import _C
from shardemb.layout.table import Offload
from shardemb.runtime import memory, offloaded, private
from shardemb.runtime.errors import OutOfMemoryError
from shardemb.runtime.signals import signals_deferred

_COPIED_TWICE = 8 << 20  # the most of a growing tensor that is in memory twice


class _GpuMemory:
    """Memory from CUDA's driver, which a longer range of addresses can share."""

    def __init__(self, size: int, device: torch.device, smaller: _GpuMemory | None) -> None:
        given = device.index, size, smaller.native if smaller else None
        with torch.cuda.device(device):
            try:
                self.native: _C.DeviceMemory = _C.map_device_memory(*given)
            except MemoryError:
                torch.cuda.empty_cache()  # torch's allocator may hold memory that it doesn't use
                self.native = _C.map_device_memory(*given)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.native.address, False),
            "version": 2,
        }
        weakref.finalize(self, _release, self.native, device).atexit = False
        _by_address[self.native.address] = self


_by_address: weakref.WeakValueDictionary[int, _GpuMemory] = weakref.WeakValueDictionary()


def zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, offload: Offload | None = None
) -> torch.Tensor:
    """As `torch.zeros`. A large GPU tensor from elsewhere is copied when it first grows.

    `offload` is for rows and their state. Keys and counts, which are integers, stay on the device.
    """
    if _offload_for(dtype, device, offload):
        return offloaded.zeros(shape, dtype, device, offload, grows=True)
    if device.type != "cuda" or math.prod(shape) * dtype.itemsize <= _COPIED_TWICE:
        return memory.zeros(shape, dtype, device)
    return _on_gpu(shape, dtype, device, None).zero_()


def is_like(
    tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, offload: Offload | None
) -> bool:
    """Whether `zeros` would give such a tensor."""
    found = tensor.dtype, tensor.device, offloaded.offload_of(tensor)
    return found == (dtype, device, _offload_for(dtype, device, offload))


def converted(
    tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, offload: Offload | None
) -> torch.Tensor:
    """As `tensor.to`."""
    if is_like(tensor, dtype, device, offload):
        return tensor
    return zeros(tensor.shape, dtype, device, offload).copy_(tensor)


def _offload_for(
    dtype: torch.dtype, device: torch.device, offload: Offload | None
) -> Offload | None:
    return offloaded.in_effect(offload, device) if offload and dtype.is_floating_point else None


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether those of its rows that are never written cost nothing, as in the CPU's memory."""
    return tensor.is_cpu and not offloaded.is_offloaded(tensor)


def room_for(rows: int, tensor: torch.Tensor) -> int:
    """How far it should grow, for so many rows."""
    return 2 * rows if is_lazy(tensor) else rows + rows // 5


def grow(tensor: torch.Tensor, rows: int, used: int) -> None:
    """Give it at least so many rows, of which all but the `used` first are zeros.

    If memory runs out, it keeps its values.
    """
    if rows <= len(tensor):
        return
    shape, used = (rows, *tensor.shape[1:]), min(used, len(tensor))
    if is_lazy(tensor) and tensor[:used].nbytes > _COPIED_TWICE:
        with signals_deferred():
            _move_by_pages(tensor, shape, used)
    elif (
        type(tensor) is torch.Tensor
        and tensor.is_cuda
        and (held := _by_address.get(tensor.data_ptr()))
    ):
        larger = _on_gpu(shape, tensor.dtype, tensor.device, held)
        larger[used:].zero_()
        tensor.set_(larger)  # type: ignore[call-overload]
    else:
        _move(tensor, shape, used)


def shrink(tensor: torch.Tensor, rows: int, used: int) -> None:
    """Give back all but so many rows, of which all but the `used` first are zeros."""
    if rows < len(tensor):
        _move(tensor, (rows, *tensor.shape[1:]), used)


def _move(tensor: torch.Tensor, shape: Sequence[int], used: int) -> None:
    if offloaded.is_offloaded(tensor):
        return offloaded.resize(tensor, shape[0], used)
    other = zeros(shape, tensor.dtype, tensor.device)
    other[:used] = tensor[:used]
    tensor.set_(other)  # type: ignore[call-overload]


def _move_by_pages(tensor: torch.Tensor, shape: Sequence[int], used: int) -> None:
    """The old pages go back to the system as they are copied, unless another tensor has them."""
    larger = memory.zeros(shape, tensor.dtype, tensor.device)
    is_alone, row_bytes = not private.is_held_natively(tensor), tensor[:1].nbytes
    step, start = max(1, _COPIED_TWICE // row_bytes), tensor.data_ptr()
    for first in range(0, used, step):
        end = min(first + step, used)
        larger[first:end] = tensor[first:end]
        if is_alone:
            _C.discard_pages(start, start + end * row_bytes)
    tensor.set_(larger)  # type: ignore[call-overload]


def _on_gpu(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, smaller: _GpuMemory | None
) -> torch.Tensor:
    """It starts with the very memory of `smaller`, and is otherwise not initialised."""
    size = math.prod(shape) * dtype.itemsize
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    try:
        held = _GpuMemory(size, device, smaller)
    except MemoryError:
        message = f"CUDA out of memory. {device} has no room for a tensor of {size:,} bytes."
        raise OutOfMemoryError(message) from None
    return torch.as_tensor(held, device=device).view(dtype).view(shape)


def _release(native: _C.DeviceMemory, device: torch.device) -> None:
    """This holds the last reference to `native`, which kernels may still be using."""
    torch.cuda.synchronize(device)
