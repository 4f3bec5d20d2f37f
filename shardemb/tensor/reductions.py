"""Reductions of a sharded tensor, which never gather it.

Each rank reduces its own blocks. Those results form a small sharded tensor on the same grid, with
one row or column for each block. That is gathered and reduced again, as a sum of sums or a norm of
norms.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from shardemb.layout import grid as grids
from shardemb.layout.grid import Grid
from shardemb.runtime.group import Group
from shardemb.tensor import reading
from shardemb.tensor.place import Kind, Place
from shardemb.tensor.sharded import (
    Sharded,
    ShardedTensor,
    ShardedView,
    keep_for_this_stream,
    refusal,
)
from shardemb.tensor.window import Window

Dims = tuple[int, ...]
Reduce = Callable[[torch.Tensor, Dims], torch.Tensor]  # it keeps the dimensions

_SUMMED_AT_ONCE = 4096
_OF_LISTS = {Kind.ENTRIES: ("sum", "any", "all", "count_nonzero"), Kind.FLAGS: ("any", "all")}


class _Unusual(Exception):
    """The arguments are for torch's own function to take, or to refuse."""


def reduce(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Collective. Torch's function of this name, or None if it must be given a gathered copy."""
    function = REDUCTIONS[name]
    if not args or not isinstance(tensor := args[0], Sharded):
        return None
    try:
        given = _signature(function).bind(*args, **kwargs).arguments
    except TypeError:
        return None
    if given.pop("out", None) is not None:
        return None
    if isinstance(tensor, ShardedView):
        # A view such as `flatten()` or `.T` has the same sum as the whole.
        whole = tensor._whole if tensor._source is None else tensor._source
        is_opaque = tensor.requires_grad and torch.is_grad_enabled() and tensor._source is None
        is_same = not tensor._is_sliced and tensor.dtype == whole.dtype and not is_opaque
        is_total = given.get("dim") is None and not given.get("keepdim")
        if not (is_same and is_total and Window.of(tensor).covers_matrix()):
            return None
        given["x"] = tensor = whole
    assert isinstance(tensor, ShardedTensor)
    place = tensor._place
    if tensor.is_meta or place.kind is Kind.ROWS or not (place.is_list or tensor.numel()):
        return None
    try:
        return function(**given)
    except _Unusual:
        return None


_signature = functools.cache(inspect.signature)


def _dims(dim: Any) -> Dims:
    listed = () if dim is None else tuple(dim) if isinstance(dim, (list, tuple)) else (dim,)
    if not all(type(d) is int and -2 <= d < 2 for d in listed):
        raise _Unusual
    dims = tuple(sorted({d % 2 for d in listed}))
    if len(dims) < len(listed):
        raise _Unusual
    return dims or (0, 1)


def _finished(result: torch.Tensor, dims: Dims, keepdim: bool) -> torch.Tensor:
    return result if keepdim else result.squeeze(dims)


def _of_blocks(name: str, x: Any, dims: Dims, first: Reduce) -> torch.Tensor:
    """Collective. Each block's result, as a matrix whose `dims` run over the blocks."""
    place = x._place
    if place.is_list:
        if name not in _OF_LISTS.get(place.kind, ()) or dims != (0, 1):
            raise refusal(name, x)
        # Each rank's list counts as one block.
        ranks = range(place.group.size)
        grid = grids.by_row(len(ranks), 1, ranks) if place.is_cut else grids.replicated(1, 1)
        blocks = ShardedTensor(first(x._local.view(1, -1), dims), Place(grid, place.group))
    else:
        blocks = _ReduceBlocks.apply(x, dims, first, name == "sum")
    reading.begin(f"{name} over the dimensions {list(dims)}", x)
    return reading.gathered(blocks)


class _ReduceBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, dims: Dims, first: Reduce, is_linear: bool) -> Any:
        place = x._place
        if table := x._table():
            table.settle()
        sizes = [
            [min(size, 1) for size in blocks] if dim in dims else blocks
            for dim, blocks in enumerate((place.grid.rows, place.grid.columns))
        ]
        reduced = place.replace(grid=Grid(sizes[0], sizes[1], place.grid.owners))

        def run(local: torch.Tensor) -> torch.Tensor:
            parts = [first(part, dims) for part in place.parts(local)]
            return reduced.join(parts, parts[0] if parts else first(local.new_zeros(1, 1), dims))

        ctx.run, ctx.place, ctx.local = run, place, x._local
        # So that autograd raises if `x` changes before backward, unless that wouldn't matter.
        ctx.save_for_backward(*(() if is_linear else (x,)))
        return ShardedTensor(run(ctx.local.to_dense()).contiguous(), reduced)

    @staticmethod
    def backward(ctx: Any, gradient: ShardedTensor) -> tuple[Any, ...]:
        reading.refuse_double_backward()
        keep_for_this_stream([gradient])
        _ = ctx.saved_tensors
        local = ctx.local.detach().requires_grad_()
        found = torch.zeros_like(local) if not local.numel() else None
        if found is None:
            with torch.enable_grad():
                results = ctx.run(local)
                (found,) = torch.autograd.grad(
                    results, local, gradient._local, materialize_grads=True
                )
        return ShardedTensor(found.contiguous(), ctx.place), None, None, None


def _wide(dtype: torch.dtype | None) -> torch.dtype | None:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _total(x: Any, dims: Dims, dtype: torch.dtype | None) -> torch.Tensor:
    wide = _wide(dtype or (x.dtype if x.is_floating_point() else None))
    blocks = _of_blocks("sum", x, dims, lambda part, d: part.sum(d, True, dtype=wide))
    return blocks.sum(dims, True, dtype=wide)


def _sum(x: ShardedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    total = _total(x, dims := _dims(dim), dtype)
    dtype = dtype or (x.dtype if x.is_floating_point() else total.dtype)
    return _finished(total.to(dtype), dims, keepdim)


def _mean(x: ShardedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if x._place.is_list or not (dtype or x.dtype).is_floating_point:
        raise _Unusual
    dims = _dims(dim)
    mean = _total(x, dims, dtype) / math.prod(x.shape[d] for d in dims)
    return _finished(mean.to(dtype or x.dtype), dims, keepdim)


def _count_nonzero(x: ShardedTensor, dim: Any = None) -> torch.Tensor:
    dims = _dims(dim)
    return _of_blocks("count_nonzero", x, dims, lambda part, d: (part != 0).sum(d, True)).sum(dims)


def _logical(name: str) -> Callable[..., torch.Tensor]:
    def reduce_flags(x: ShardedTensor, dim: Any = None, keepdim: bool = False) -> torch.Tensor:
        if dim in ((), []):  # here that means no dimension, and not all
            raise _Unusual
        dims, function = _dims(dim), getattr(torch, name)
        blocks = _of_blocks(name, x.detach(), dims, lambda part, d: function(part, d, True))
        return function(blocks, dims, keepdim)

    return reduce_flags


def _extreme(name: str) -> Callable[..., torch.Tensor]:
    def reduce_values(x: ShardedTensor, dim: Any = None, keepdim: bool = False) -> torch.Tensor:
        dims, function = _dims(dim), getattr(torch, name)
        blocks = _of_blocks(name, x.detach(), dims, lambda part, d: function(part, d, True))
        best = function(blocks, dims, True)
        if x.requires_grad and torch.is_grad_enabled():
            # As in torch, the elements that tie share the gradient evenly, wherever they lie.
            ties = ShardedTensor((x._local == x._place.cut(best)).contiguous(), x._place)
            mean = _total(x * ties, dims, None) / _total(ties, dims, None)
            best = _GradientTo.apply(best, mean.to(best.dtype))
        return _finished(best, dims, keepdim)

    return reduce_values


class _GradientTo(torch.autograd.Function):
    """The values of the first tensor, whose gradient goes to the second."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def _with_indices(name: str) -> Callable[..., Any]:
    def reduce_values(x: ShardedTensor, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return REDUCTIONS[f"a{name}"](x)
        if type(dim) is not int or x._place.is_list:
            raise _Unusual
        (dim,), function, grid = _dims(dim), getattr(torch, name), x._place.grid
        values = _of_blocks(name, x, (dim,), lambda part, _: function(part, dim, True)[0])
        places = _of_blocks(name, x.detach(), (dim,), lambda part, _: function(part, dim, True)[1])
        best, block = function(values, dim, True)
        sizes = [size for size in (grid.rows, grid.columns)[dim] if size]
        starts = torch.tensor([0, *itertools.accumulate(sizes)], device=x.device)
        results = best, places.gather(dim, block) + starts[block]
        return getattr(torch.return_types, name)([_finished(r, (dim,), keepdim) for r in results])

    return reduce_values


def _vector_norm(
    x: ShardedTensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> torch.Tensor:
    result, dims = dtype or x.dtype, _dims(dim)
    is_cast = x.is_floating_point() and torch.promote_types(x.dtype, result) == result
    if not isinstance(ord, (int, float)) or not is_cast:
        raise _Unusual
    if dims == (0, 1) and ord > 0 and not (x.requires_grad and torch.is_grad_enabled()):
        return norms([x], ord, dtype)[0].view([1, 1] * keepdim)
    if abs(ord) == math.inf:
        return REDUCTIONS["amax" if ord > 0 else "amin"](x.abs(), dims, keepdim).to(result)

    def norm(values: torch.Tensor, dims: Dims) -> torch.Tensor:
        return torch.linalg.vector_norm(values, ord, dims, True, dtype=_wide(result))

    blocks = _of_blocks(f"norm {ord}", x, dims, norm)
    total = blocks.sum(dims, True) if ord == 0 else norm(blocks, dims)
    return _finished(total.to(result), dims, keepdim)


def _norm(
    x: ShardedTensor,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    out: Any = None,
    dtype: Any = None,
) -> torch.Tensor:
    return _vector_norm(x, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype)


def _linalg_norm(
    x: ShardedTensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> torch.Tensor:
    if ord not in (None, "fro") if _dims(dim) == (0, 1) else isinstance(ord, str):
        raise _Unusual  # a norm of matrices
    return _norm(x, ord, dim, keepdim, dtype=dtype)


# By the name that torch's function and its op have in common.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "count_nonzero": _count_nonzero,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    **{name: _logical(name) for name in ("any", "all")},
    **{name: _extreme(name) for name in ("amax", "amin")},
    **{name: _with_indices(name) for name in ("max", "min")},
}


def norms(tensors: Sequence[ShardedTensor], power: float, dtype: Any = None) -> list[torch.Tensor]:
    """Collective, with one all-reduce for all tensors of a group. `power` is above 0."""
    by_group: dict[Group, list[int]] = {}
    for at, tensor in enumerate(tensors):
        by_group.setdefault(tensor._place.group, []).append(at)
    found: dict[int, torch.Tensor] = {}
    for group, places in by_group.items():
        own = [tensors[at] for at in places]
        for table in filter(None, (tensor._table() for tensor in own)):
            table.settle()
        call = f"the norm {power} of {', '.join(tensor._label() for tensor in own)}"
        is_cut = any(tensor._place.is_cut for tensor in own)
        # Clipping must not wait for the host, as reading a header does.
        if is_cut:
            (group.enter_quietly if all(t._is_gradient for t in own) else group.enter)(call)
        device = own[0].device
        totals = torch.stack([total_of(t._powers(power), power, device) for t in own])
        if is_cut:
            for at in (at for at, tensor in enumerate(own) if not tensor._place.counts):
                totals[at].zero_()
            totals = over_ranks(group, totals, power)
        for at, norm in zip(places, totals ** (1 if power == math.inf else 1 / power), strict=True):
            found[at] = norm.to(tensors[at].device, dtype or tensors[at].dtype)
    return [found[at] for at in range(len(tensors))]


def over_ranks(group: Group, local: torch.Tensor, power: float) -> torch.Tensor:
    """Collective. The sums of all ranks' numbers, or for an infinite power the largest."""
    # A NaN need not survive a reduction by maximum, so it travels as a flag.
    both = group.all_reduce(torch.stack([local, local.isnan()]), largest=power == math.inf)
    return torch.where(both[1] > 0, math.nan, both[0])


def total_of(parts: Sequence[torch.Tensor], power: float, device: torch.device) -> torch.Tensor:
    """The sum of all their elements in float64, or for an infinite power the largest."""
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    values = torch.cat([zero, *(part.reshape(-1).to(device) for part in parts)])
    if power == math.inf:
        return values.amax()
    # Torch shares one long sum out among its threads, and rounds differently for each number of
    # them. It gives each row of a matrix to a single thread.
    while len(values) > _SUMMED_AT_ONCE:
        padded = F.pad(values, (0, -len(values) % _SUMMED_AT_ONCE))
        values = padded.view(-1, _SUMMED_AT_ONCE).sum(1)
    return values.sum()
