"""A tensor that says it is on a device, but whose values are in host memory or on a disk.

It is what a rank has of an offloaded table, so code that reads or writes such values needs no case
of its own. An op gets a copy on the device of just the part that it is given, and so computes the
same bits as without offloading. Lookups and updates don't come here: they go through a cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from shardemb import _C
from shardemb.layout.table import Offload
from shardemb.runtime import memory, ops, private
from shardemb.runtime.scratch import Scratch

BAND_BYTES = 32 << 20
# A larger operand of a reduction stays on the host, since the GPU may well lack the room for it.
_MOST_REDUCED_BYTES = 1 << 30
_FILLS = "copy_", "fill_", "zero_", "masked_fill_", "lerp_"  # which lack the tag `pointwise`
_BY_ROW = "index", "index_select", "index_put_", "_index_put_impl_", "index_copy_", "index_fill_"


class OffloadedTensor(Tensor):
    _host: Tensor  # it may lag behind a cache
    _scratch: Scratch

    __torch_function__ = private.no_torch_function

    @staticmethod
    def __new__(cls, host: Tensor, scratch: Scratch) -> OffloadedTensor:
        geometry = host.stride(), host.storage_offset()
        return private.wrapper(cls, host.shape, host.dtype, scratch.device, *geometry)

    def __init__(self, host: Tensor, scratch: Scratch) -> None:
        self._host, self._scratch = host, scratch

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs, x = op.overloadpacket.__name__, kwargs or {}, args[0]
        if private.is_composite(op):  # autograd decomposes these, except in inference mode
            return private.decompose(op, *args, **kwargs)
        if is_offloaded(x):
            if op.is_view or name == "_unsafe_view":
                return _view(op, x, args[1:], kwargs)
            if name.startswith("new_") or name.endswith("_like") or name == "is_pinned":
                model = torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)
                return op(model, *args[1:], **kwargs)
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"{name} can't change the shape of offloaded values: use a view")
            if name == "record_stream":
                return None
            if name in ("clone", "_to_copy"):
                return op(x.new_empty(0), **kwargs).new_empty(x.shape).copy_(x)
            if name in ("add_", "sparse_mask") and _has_sparse_rows(args[1]):
                return _with_sparse(op, x, args[1], args[2:], kwargs)
            if name in _BY_ROW or (
                torch.Tag.reduction in op.tags and x.nbytes > _MOST_REDUCED_BYTES
            ):
                return _run(op, args, kwargs, on_host=True)
        if name in _FILLS or (name.endswith("_") and torch.Tag.pointwise in op.tags):
            for some in _bands_of(x, args):
                _run(op, some, kwargs, on_host=False)
            return x
        has_scalars_apart = any(isinstance(value, Tensor) and value.dim() for value in args)
        if name.startswith("_foreach_") and name.endswith("_") and not has_scalars_apart:
            for at, first in enumerate(x):
                own = [value[at : at + 1] if isinstance(value, list) else value for value in args]
                for some in _bands_of(first, own):
                    _run(op, some, kwargs, on_host=False)
            return None
        return _run(op, args, kwargs, on_host=False)

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_cuda and not force:
            raise TypeError(f"can't convert a tensor on {self.device} to numpy: call cpu() first")
        return self.cpu().numpy() if self.is_cuda else self._host.numpy()

    def data_ptr(self) -> int:
        return self._on_cpu("data_ptr").data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_cpu("DLPack").__dlpack__(*args, **kwargs)

    def _on_cpu(self, use: str) -> Tensor:
        if not self.is_cpu:
            raise RuntimeError(f"{use} needs memory on the GPU, but these values are offloaded")
        return self._host

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Any:
        raise RuntimeError("an offloaded table can't be moved to shared memory")

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), spec)

    def tolist(self) -> Any:
        return _current(self, writes=False).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        where = self._scratch.offload.folder or "cpu"
        return (
            f"OffloadedTensor({list(self.shape)}, {self.dtype}, {self.device}, offload={where!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            memo[id(self)] = copy(self)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def is_offloaded(value: Any) -> TypeGuard[OffloadedTensor]:
    return type(value) is OffloadedTensor


def offload_of(tensor: Tensor) -> Offload | None:
    return tensor._scratch.offload if is_offloaded(tensor) else None


def in_effect(offload: Offload | None, device: torch.device) -> Offload | None:
    """The meta device has no values, and those of the CPU are on the host already."""
    if offload is None or device.type == "meta":
        return None
    return offload if offload.folder is not None or device.type != "cpu" else None


def zeros(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offload: Offload | None,
    grows: bool = False,
) -> Tensor:
    """As `memory.zeros`, but offloaded if `offload` has an effect on this device."""
    if (offload := in_effect(offload, device)) is None:
        return memory.zeros(shape, dtype, device)
    device = torch.empty(0, device=device).device  # with its index
    with torch.inference_mode(False):
        scratch = Scratch(offload, math.prod(shape) * dtype.itemsize, device, grows)
        return _shaped(scratch, shape, dtype)


def copy(tensor: Tensor) -> Tensor:
    """As `clone`, but an offloaded tensor's copy is offloaded too."""
    if not is_offloaded(tensor):
        return tensor.clone()
    scratch = tensor._scratch
    return zeros(tensor.shape, tensor.dtype, tensor.device, scratch.offload, scratch.grows).copy_(
        tensor
    )


def on_device(tensor: Tensor) -> Tensor:
    """A plain tensor with its values, for several ops to read."""
    return tensor.clone() if is_offloaded(tensor) else tensor


def resize(tensor: OffloadedTensor, rows: int, used: int) -> None:
    """In place. It keeps its first `used` rows, and any that it gains are zeros."""
    shape, scratch = (rows, *tensor.shape[1:]), tensor._scratch
    other: Any
    if rows > len(tensor) and scratch.grows and tensor.nbytes == len(scratch.bytes):
        scratch.grow(math.prod(shape) * tensor.itemsize)
        other = _shaped(scratch, shape, tensor.dtype)
    else:
        other = zeros(shape, tensor.dtype, tensor.device, scratch.offload, grows=True)
        other[:used] = tensor[:used]
    private.take_form(tensor, other)
    vars(tensor).update(vars(other))


def bands(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Views that fit on the device, each with its first row. A plain tensor is one."""
    if not is_offloaded(tensor) or tensor.nbytes <= BAND_BYTES:
        return iter([(0, tensor)])
    height = _band_height(tensor)
    return ((first, tensor[first : first + height]) for first in range(0, len(tensor), height))


def uncached(rows: Tensor) -> Tensor:
    """To write to rows that no lookup can have reached, without emptying the cache."""
    if not is_offloaded(rows):
        return rows
    if rows.is_cuda:
        torch.cuda.current_stream(rows.device).synchronize()
    _read_ahead(rows)
    return rows._host


def _shaped(scratch: Scratch, shape: Sequence[int], dtype: torch.dtype) -> OffloadedTensor:
    if not math.prod(shape):
        return OffloadedTensor(torch.empty(shape, dtype=dtype, device="cpu"), scratch)
    return OffloadedTensor(scratch.bytes.view(dtype).view(shape), scratch)


def _view(op: Any, x: OffloadedTensor, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # A view shares its base's version counter, which a tensor made in inference mode can't.
    with torch.inference_mode(False), torch.no_grad():
        views = op(x._host, *rest, **kwargs)
        return private.tree_map_only(Tensor, lambda host: OffloadedTensor(host, x._scratch), views)


def _band_height(tensor: Tensor) -> int:
    return max(1, BAND_BYTES * len(tensor) // tensor.nbytes)


def _bands_of(x: Tensor, args: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """The operands of an element-wise write to `x`, some rows at a time."""
    is_sparse = (getattr(value, "is_sparse", False) for value in private.tree_leaves(args))
    if x.nbytes <= BAND_BYTES or any(is_sparse):
        yield args
        return

    def cut(rows: slice, value: Tensor) -> Tensor:
        return value.expand(x.shape)[rows] if value.dim() else value

    height = _band_height(x)
    for first in range(0, len(x), height):
        yield private.tree_map_only(
            Tensor, functools.partial(cut, slice(first, first + height)), args
        )


def _has_sparse_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_sparse and value.sparse_dim() == 1


def _with_sparse(op: Any, x: Tensor, other: Tensor, rest: Sequence[Any], kwargs: Any) -> Tensor:
    """What torch's optimizers do with a sparse gradient, on a copy of just its rows."""
    indices, values = private.dense_parts(other)
    options: Any = {"is_coalesced": other.is_coalesced(), "check_invariants": False}
    if op.overloadpacket.__name__ == "sparse_mask":
        rows = x.index_select(0, indices[0])
        return torch.sparse_coo_tensor(indices.clone(), rows, x.shape, **options)
    ids, places = indices[0].unique(return_inverse=True)
    rows = x.index_select(0, ids)
    op(rows, torch.sparse_coo_tensor(places[None], values, rows.shape, **options), *rest, **kwargs)
    return x.index_copy_(0, ids, rows)


def _current(tensor: OffloadedTensor, writes: bool) -> Tensor:
    """Its latest values, on the host."""
    if (cache := tensor._scratch.cache) is not None:
        cache.write_back(forget=writes)
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph can capture an offloaded table's lookups and updates, but no other use "
            "of its values"
        )
    return tensor._host


def _read_ahead(tensor: OffloadedTensor) -> None:
    """Unless it is so large that its first pages might be gone again before they are used."""
    host = tensor._host
    if tensor._scratch.offload.folder is not None and host.numel():
        last = sum((size - 1) * step for size, step in zip(host.shape, host.stride(), strict=True))
        if (span := (last + 1) * host.itemsize) <= 8 * BAND_BYTES:
            _C.read_ahead(host.data_ptr(), span)


def _run(op: Any, args: Sequence[Any], kwargs: dict[str, Any], on_host: bool) -> Any:
    """On the operands' device, or `on_host`. Either way, what it writes to gets the result."""
    name = op.overloadpacket.__name__
    mutable = (args[at] if at < len(args) else kwargs.get(n) for at, n in private.mutable_of(op))
    written = {id(tensor) for tensor in private.tree_leaves(list(mutable))}
    far = next(filter(is_offloaded, private.tree_leaves((args, kwargs))), None)
    if far is None:  # one of the other tensors in a list
        return op(*args, **kwargs)
    device = far.device
    pairs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # the operand, its values, and their copy

    def operand(tensor: Tensor) -> Tensor:
        if id(tensor) not in pairs:
            values = used = tensor
            if is_offloaded(tensor):
                values = used = _current(tensor, id(tensor) in written)
                if name not in _BY_ROW or tensor is not args[0]:
                    _read_ahead(tensor)
            if on_host:
                used = values.cpu()
            elif is_offloaded(tensor) and name != "copy_":
                used = values.to(device)
            pairs[id(tensor)] = tensor, values, used
        return pairs[id(tensor)][2]

    # No copy may be left running, since the host's memory can change at any moment.
    given, named = private.tree_map_only(
        Tensor, operand, (args[:2] if name == "copy_" else args, kwargs)
    )
    if on_host and name in _BY_ROW and args[0]._scratch.offload.folder is not None:
        ids = given[1][0] if isinstance(given[1], Sequence) else given[2] if given[1] == 0 else None
        if ids is not None and ids.dtype == torch.int64 and given[0].dim():
            ops.ask_for_rows(given[0], ids.contiguous())
    result, originals = op(*given, **named), {}
    for key, (tensor, values, used) in pairs.items():
        if key in written:
            originals[id(used)] = tensor
            if used is not values:
                values.copy_(used)

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        return tensor.to(device) if on_host else tensor

    return private.tree_map_only(Tensor, returned, result)
