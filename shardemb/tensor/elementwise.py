"""Element-wise ops, and their `foreach` and `fused` forms, which each rank runs on its own part.

One operand, called `like`, decides the layout of the computation: the tensor that is written to,
or else the largest sharded one. An optimizer's step makes several of these ops for each table, so
whatever depends on the op alone is decided once, in `rule_for`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from shardemb.runtime import offloaded, private
from shardemb.tensor import operands
from shardemb.tensor.place import Place
from shardemb.tensor.rules import COPIES, Args, Kwargs, Rule, is_elementwise_over_lists, name_of
from shardemb.tensor.sharded import Sharded, ShardedTensor, ShardedView, refusal
from shardemb.tensor.writing import run_gathered, write_to_view

_STAY_OFFLOADED = "clone", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like"


@functools.cache
def rule_for(op: Any) -> Rule:
    written = private.mutable_of(op)
    if is_elementwise_over_lists(name_of(op)):
        return run_gathered if any(name == "out" for _, name in written) else _over_lists
    if len(written) != 1:
        return run_gathered if written else _out_of_place
    ((at, name),) = written
    return _in_place if at == 0 else _into_out if name == "out" else run_gathered


def _out_of_place(op: Any, args: Args, kwargs: Kwargs) -> Any:
    like = _largest(args)
    if like is None or (local := _locals(op, args, repeat(like), writes=False)) is None:
        return run_gathered(op, args, kwargs)
    if kwargs:  # these two would describe the wrapper, whose local values may be sparse
        kwargs = {
            k: v for k, v in kwargs.items() if k != "memory_format" and v is not torch.strided
        }
    if like._place.offload is not None and name_of(op) in _STAY_OFFLOADED:
        return _wrapped(_offloaded_like(op, local, kwargs, like._place), like)
    return _wrapped(op(*local, **kwargs), like)


def _offloaded_like(op: Any, args: Args, kwargs: Kwargs, place: Place) -> Tensor:
    """A copy, a cast or an optimizer's new state must not take the device's memory either."""
    x, name = args[0], name_of(op)
    is_temporary = offloaded.in_effect(place.offload, x.device) and not offloaded.is_offloaded(x)
    if is_temporary or x.is_sparse:
        return op(*args, **kwargs)
    sample = op(x.new_empty(1), *args[1:], **kwargs)
    if not offloaded.in_effect(place.offload, sample.device):
        return op(*args, **kwargs)
    result = offloaded.zeros(x.shape, sample.dtype, sample.device, place.offload)
    if name in ("empty_like", "zeros_like"):
        return result
    return result.copy_(sample if name.endswith("_like") else x)


def _in_place(op: Any, args: Args, kwargs: Kwargs) -> Any:
    like = args[0]
    if not isinstance(like, ShardedTensor):
        return (write_to_view if isinstance(like, ShardedView) else run_gathered)(op, args, kwargs)
    if (local := _locals(op, args, repeat(like), writes=True)) is None:
        return run_gathered(op, args, kwargs)
    local[0] = like._writable()
    op(*local, **kwargs)
    return like


def _into_out(op: Any, args: Args, kwargs: Kwargs) -> Any:
    like, shapes = kwargs["out"], [value.shape for value in args if isinstance(value, Tensor)]
    fits = isinstance(like, ShardedTensor) and torch.broadcast_shapes(*shapes) == like.shape
    if not fits or (local := _locals(op, args, repeat(like), writes=True)) is None:
        return run_gathered(op, args, kwargs)
    op(*local, **kwargs | {"out": like._writable()})
    return like


def _over_lists(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """The tensors at one position of all its lists are the operands of one element-wise op."""
    if any(isinstance(value, Sharded) for value in (*args, *kwargs.values())):
        return run_gathered(op, args, kwargs)
    lists = {at: v for at, v in enumerate(args) if type(v) is list and v and torch.is_tensor(v[0])}
    if len(set(map(len, lists.values()))) > 1:
        raise RuntimeError(f"{name_of(op)} needs the same number of tensors in each list")
    written = [at for at, _ in private.mutable_of(op) if at in lists]
    if written:
        likes = [tensor if isinstance(tensor, ShardedTensor) else None for tensor in args[0]]
    else:
        likes = list(map(_largest, zip(*lists.values(), strict=True)))
    local = list(args)
    for at, tensors in lists.items():
        local[at] = _locals(op, tensors, likes, writes=bool(written))
        if local[at] is None:
            return run_gathered(op, args, kwargs)
    # An optimizer's state may be whole, or still in an earlier layout. The op then writes to a
    # copy in the Parameter's layout, which has to be sent back.
    copies = [
        (target, part, like)
        for at in written
        for target, part, like in zip(args[at], local[at], likes, strict=True)
        if part is not (target._writable() if isinstance(target, ShardedTensor) else target)
    ]
    results = op(*local, **kwargs)
    for target, part, like in copies:
        target.copy_(_wrapped(part, like))
    return results and list(map(_wrapped, results, likes))


def _largest(values: Args) -> ShardedTensor | None:
    found = None
    for value in values:
        if isinstance(value, ShardedTensor) and (found is None or value.numel() > found.numel()):
            found = value
    return found


def _locals(
    op: Any, values: Args, likes: Iterable[ShardedTensor | None], writes: bool
) -> list[Any] | None:
    """Collective if any value moves. This rank's part of each, in the layout of its `like`.

    Scalars stay as they are, and so do plain tensors whose `like` is None. The result is None if
    the op needs the whole of some value.
    """
    found = []
    for value, like in zip(values, likes):  # noqa: B905  (a keyword makes `zip` slower)
        if like is None:
            if isinstance(value, Sharded):
                return None
        elif (place := like._place).is_keyed and name_of(op) not in COPIES:
            raise refusal(name_of(op), like)
        elif isinstance(value, ShardedTensor) and (value._place is place or value._place == place):
            value = value._local
        elif isinstance(value, Tensor) and (isinstance(value, Sharded) or value.dim()):
            value = operands.local_part(value, like, name_of(op), writes)
            if value is None:
                return None
        found.append(value)
    return found


def _wrapped(result: Any, like: ShardedTensor | None) -> Any:
    if like is None:
        return result
    if type(result) is tuple:
        return tuple(_wrapped(part, like) for part in result)
    return ShardedTensor(result if result.is_sparse else result.contiguous(), like._place)
