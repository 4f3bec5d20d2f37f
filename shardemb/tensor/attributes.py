"""The rules for a sharded tensor's `.grad`, `.data`, hooks and memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardemb.runtime import private
from shardemb.runtime.offloaded import is_offloaded
from shardemb.tensor import operands, reading
from shardemb.tensor.place import Place
from shardemb.tensor.rules import FUNCTIONS, Args, Kwargs, name_of
from shardemb.tensor.sharded import Sharded, ShardedTensor, ShardedView, refusal, whole_behind
from shardemb.tensor.writing import RESIZED


@FUNCTIONS.implements("register_hook", "retain_grad")
def _watch_gradient(function: Any, args: Args, kwargs: Kwargs) -> Any:
    with private.no_overrides():
        if isinstance(args[0], ShardedView):
            args[0]._source = None  # or else a read would send its gradient past the view
        reading.expect_plain_gradient(args[0])
        if isinstance(args[0], ShardedTensor) and name_of(function) == "register_hook":
            args = args[0], _returning_sharded(args[1])
        return function(*args, **kwargs)


def _returning_sharded(hook: Callable[[Tensor], Any]) -> Callable[[Any], Tensor | None]:
    """What a hook returns is like an assignment to `.grad`, and is not averaged again."""

    @functools.wraps(hook)
    def run(gradient: ShardedTensor | None) -> Tensor | None:
        # Autograd passes None if a module's call holds the table, but didn't use it.
        if gradient is None:
            return None
        place, local = gradient._place, gradient._local
        shown = ShardedTensor(local.to_dense(), place) if gradient._stands_for_dense else gradient
        shown._is_gradient = True
        result = hook(shown)
        with private.no_overrides():
            values = operands.in_layout_of(shown, shown if result is None else result, "a hook")
            if shown is gradient:
                return ShardedTensor(values, place)
            # The gradient becomes sparse again, so that the step leaves the other rows alone. It
            # stays dense if the hook has written to any of those, on any rank.
            kept = values.to_dense().sparse_mask(local.coalesce())
            others = (values.to_dense() != 0).sum() - (kept.values() != 0).sum()
            is_same = not place.group.all_reduce(others, largest=True)
            returned = ShardedTensor(kept if is_same else values, place)
            returned._stands_for_dense = is_same
            return returned

    return run


@FUNCTIONS.implements("grad")
def _get_grad(function: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    with private.no_overrides():
        gradient = function(*args)
    if gradient is not None and isinstance(args[0], ShardedTensor):
        checked_gradient(gradient, args[0]._place)._lend()
    return gradient


def checked_gradient(gradient: Tensor, place: Place) -> ShardedTensor:
    if not isinstance(gradient, ShardedTensor):
        raise RuntimeError(
            f"a custom Function gave table {place.name!r} a gradient without reading it, so "
            "shardemb could not average that over the ranks. Give the Function full_weight()."
        )
    return gradient


@FUNCTIONS.implements("grad =", "_grad =")
def _set_grad(function: Any, args: Args, kwargs: Kwargs) -> None:
    x: Any = args[0]
    gradient: Any = args[1] if len(args) > 1 else None  # `del` gives none
    with private.no_overrides():
        fits = isinstance(gradient, Tensor) and gradient.shape == x.shape  # or else torch raises
        if fits and isinstance(x, ShardedTensor) and not operands.lies_in(gradient, x._place):
            gradient = ShardedTensor(operands.in_layout_of(x, gradient, "grad ="), x._place)
        x.grad = gradient


@FUNCTIONS.implements("data =")
def _set_data(function: Any, args: Args, kwargs: Kwargs) -> None:
    x, values = args
    with private.no_overrides():
        if not isinstance(values, Tensor):
            raise TypeError(f"a tensor's data must be a tensor, not {type(values).__name__}")
        if not isinstance(x, ShardedTensor) or values.shape != x.shape:
            raise RuntimeError(RESIZED)
        if x.requires_grad and not values.is_floating_point():
            raise RuntimeError(
                "the data of a tensor that requires gradients must be floating point"
            )
        if x._place.is_keyed and getattr(values, "_place", None) is not x._place:
            raise refusal("data =", x)
        x._set_data(values, lambda: operands.in_layout_of(x, values, "data ="))


@FUNCTIONS.implements(
    *("numpy", "__array__", "data_ptr", "const_data_ptr", "__dlpack__"),
    *("storage", "apply_", "map_", "map2_"),
)
def _refuse_memory(function: Any, args: Args, kwargs: Kwargs) -> None:
    ours = next(value for value in args if isinstance(value, Sharded))
    raise RuntimeError(
        f"{name_of(function)} needs the memory of table {whole_behind(ours)._place.name!r}, which "
        "shardemb has spread over the ranks. Use the module's full_weight() for a copy of the "
        "whole, or its local_shards() for this rank's part. To store a model, use shardemb.save, "
        "async_save or unshard."
    )


@FUNCTIONS.implements("share_memory_", "is_shared")
def _share_memory(function: Any, args: Args, kwargs: Kwargs) -> Any:
    x, local = args[0], vars(whole_behind(args[0])).get("_local")  # a compact gradient has none
    has_memory = local is not None and not local.is_sparse
    if is_offloaded(local):
        return getattr(local, name_of(function))()
    if name_of(function) == "is_shared":
        return has_memory and function(local)
    if has_memory:
        whole_behind(x)._settle()
        function(local)
    return x
