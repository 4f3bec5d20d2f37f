"""The rules below autograd: what each of torch's ops does with a sharded tensor or its view."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from shardemb.runtime import private
from shardemb.tensor import operands, reductions
from shardemb.tensor.place import Kind
from shardemb.tensor.sharded import (
    OPS,
    Args,
    Kwargs,
    Rule,
    Sharded,
    ShardedTensor,
    ShardedView,
    refusal,
    whole_behind,
)
from shardemb.tensor.window import on_meta
from shardemb.tensor.writing import (
    RESIZED,
    draw,
    name_of,
    on_copies,
    ours_in,
    write_to_view,
    written_by,
)

ONLY_A_PART = (
    "{} needs all of table {!r} on each rank, but each holds only its part, which is never out of "
    "step with the others. Use shardemb.data_parallel(model) in place of DistributedDataParallel, "
    "give FSDP2 ignored_params=set(shardemb.table_parameters(model)), give a collective or an "
    "averager shardemb.dense_parameters(model), and take a trainer from shardemb.integrations."
)
# They leave a keyed table's Parameter what it is, so a module can be moved, cast and copied.
_COPIES = "clone", "_to_copy", "empty_like", "_pin_memory"
# Torch has a tag for element-wise ops, which these lack.
_UNTAGGED = (
    *(*_COPIES, "zeros_like", "ones_like", "full_like", "copy", "fill", "zero", "masked_fill"),
    *("where", "lerp", "nan_to_num", "floor_divide", "rsub", "square", "softplus", "softshrink"),
    *("hardtanh", "hardshrink", "leaky_relu", "elu", "gelu", "silu", "mish", "threshold"),
)
_SLICES = "slice", "select", "split", "split_with_sizes", "unbind", "diagonal", "as_strided"
_ALIASES = "detach", "alias", "view", "_unsafe_view", "expand"
_REBINDS = "set_", "shallow_copy_data_"  # which the compiler makes of `weight.data = ...`
_FACTORS = {"alpha", "value"}
_local, _writable = operator.attrgetter("_local"), ShardedTensor._writable


@functools.cache
def is_elementwise(name: str) -> bool:
    """By the name of an op, which may be in place or the backward of another."""
    name = name.removesuffix("_").removesuffix("_backward")
    ops: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(ops, one) for one in ops.overloads()] if hasattr(ops, "overloads") else []
    is_tagged = any(torch.Tag.pointwise in op.tags for op in overloads)
    return name in _UNTAGGED or (is_tagged and name != "equal")


def is_over_lists(name: str) -> bool:
    """Whether the op is an element-wise one for each position in its lists of tensors."""
    if name.startswith("_foreach_"):
        return name != "_foreach_max" and is_elementwise(name.removeprefix("_foreach_"))
    return name.removesuffix("_") in ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")


def _by_sort(op: Any) -> Rule:
    name, is_random = name_of(op), torch.Tag.nondeterministic_seeded in op.tags
    if "c10d" in op.namespace:
        return _refuse_collective
    if private.is_composite(op):  # only inference mode leaves these whole
        return lambda op, args, kwargs: private.decompose(op, *args, **kwargs)
    if torch.Tag.inplace_view in op.tags or name in (*_REBINDS, "resize_", "resize_as_"):
        return _refuse_resize
    if op.is_view or name == "_unsafe_view":
        return _view
    if is_random and name.endswith("_"):
        return draw
    if name.startswith("new_") or (is_random and name.endswith("_like")):
        return _new
    if is_over_lists(name):
        return _foreach
    if name in reductions.REDUCTIONS and torch.Tag.pointwise not in op.tags:
        return _reduce
    return elementwise if is_elementwise(name) and not is_random else on_copies


OPS.name_of, OPS.by_sort = name_of, _by_sort


def _refuse_collective(op: Any, args: Args, kwargs: Kwargs) -> None:
    name = whole_behind(ours_in(args)[0])._place.name
    raise RuntimeError(ONLY_A_PART.format("a collective of torch.distributed", name))


def _refuse_resize(op: Any, args: Args, kwargs: Kwargs) -> Any:
    # An op with `out=` first resizes that, usually to the shape that it has.
    if name_of(op) == "resize_" and tuple(args[1]) == args[0].shape:
        return args[0]
    if name_of(op) in _REBINDS:
        raise RuntimeError(
            "set_ can't give a table of shardemb's other memory. Assign to weight.data, outside "
            "compiled code or in a function under torch.compiler.disable. For a parametrization, "
            "give the module to parallelize's `ignore`."
        )
    raise RuntimeError(RESIZED)


@OPS.implements("cat")
def _cat(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Python's `cat` never gets here. C++ joins flat Parameters like this to broadcast them."""
    for view in args[0]:
        if isinstance(view, ShardedView) and view.dim() == 1 and view._whole._table():
            raise RuntimeError(ONLY_A_PART.format("broadcasting a model", view._whole._place.name))
    return on_copies(op, args, kwargs)


@OPS.implements("is_pinned", "record_stream")
def _about_memory(op: Any, args: Args, kwargs: Kwargs) -> Any:
    return op(whole_behind(args[0])._local, *args[1:], **kwargs)


@OPS.implements("_is_any_true")
def _is_any_true(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Anomaly mode's check for NaN. It is each rank's own, as for the dense gradients."""
    return op(whole_behind(args[0])._local.to_dense())


@OPS.implements("is_same_size")
def _is_same_size(op: Any, args: Args, kwargs: Kwargs) -> bool:
    return bool(args[0].shape == args[1].shape)


@OPS.implements("equal")
def _equal(op: Any, args: Args, kwargs: Kwargs) -> bool:
    if args[0].shape != args[1].shape:
        return False
    same = elementwise(torch.ops.aten.eq.Tensor, args, {})
    return bool(same.all())


def _new(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """A plain tensor, which takes only its shape, dtype or device from the first argument."""
    x = args[0]
    is_strided = name_of(op) == "new_empty_strided" and type(x) is ShardedTensor
    if is_strided and (tuple(args[1]), tuple(args[2])) == (x.shape, x.stride()):
        # This is how autograd copies a gradient.
        return ShardedTensor(torch.empty_like(x._local, dtype=kwargs.get("dtype")), x._place)
    return op(torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape), *args[1:], **kwargs)


def _view(op: Any, args: Args, kwargs: Kwargs) -> Any:
    x, name = args[0], name_of(op)
    if not isinstance(x, Sharded):
        return on_copies(op, args, kwargs)
    # A view shares its base's version counter, which a tensor made in inference mode can't.
    if torch.is_inference_mode_enabled() and not x.is_inference():
        with torch.inference_mode(False), torch.no_grad():
            return _view(op, args, kwargs)
    base, is_view = whole_behind(x)._alias(), isinstance(x, ShardedView)
    if not is_view and name in _ALIASES and (len(args) == 1 or args[1] == list(x.shape)):
        return base
    if base._place.is_list:
        raise refusal(name, base)
    is_sliced = name in _SLICES or (isinstance(x, ShardedView) and x._is_sliced)

    def view_like(model: torch.Tensor) -> torch.Tensor:
        if model.is_conj() or model.is_neg():
            raise RuntimeError(f"{name} can't view a table of shardemb's: clone() the view first")
        is_same = (model.shape, model.stride(), model.dtype) == (
            base.shape,
            base.stride(),
            base.dtype,
        )
        return base if is_same and not is_sliced else ShardedView(base, model, is_sliced)

    models = op(on_meta(x), *args[1:], **kwargs)
    return view_like(models) if isinstance(models, torch.Tensor) else list(map(view_like, models))


def _reduce(op: Any, args: Args, kwargs: Kwargs) -> Any:
    with torch.no_grad():
        result = reductions.reduce(name_of(op), args, kwargs)
    return on_copies(op, args, kwargs) if result is None else result


@OPS.implements("_foreach_norm")
def _foreach_norm(op: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("tensors", "ord", "dtype"), args, strict=False)) | kwargs
    tensors, power, dtype = given["tensors"], given.get("ord", 2), given.get("dtype")
    ours = [t for t in tensors if isinstance(t, ShardedTensor) and power > 0]
    found = dict(zip(map(id, ours), reductions.norms(ours, power, dtype), strict=True))
    rest = [tensor for tensor in tensors if id(tensor) not in found]
    if rest:
        norms = on_copies(op, (rest, power, dtype), {})
        found.update(zip(map(id, rest), norms, strict=True))
    return [found[id(tensor)] for tensor in tensors]


@OPS.implements("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(op: Any, args: Args, kwargs: Kwargs) -> None:
    """A step must be skipped on all ranks, whichever of them holds the overflow."""
    gradients, overflow, factor = args
    ours = ours_in(gradients)
    if plain := [gradient for gradient in gradients if not isinstance(gradient, Sharded)]:
        op(plain, overflow, factor)
    for kind in dict.fromkeys(type(gradient) for gradient in ours):
        kind._unscale([gradient for gradient in ours if type(gradient) is kind], overflow, factor)
    for group in dict.fromkeys(gradient._place.group for gradient in ours):
        group.enter_quietly("a GradScaler's unscale_ or step")
        group.all_reduce(overflow, largest=True)


def _like_of(op: Any, values: Args, written: Args) -> ShardedTensor | None:
    """Among the tensors of one element-wise computation, that whose layout the others take."""
    if written:
        return written[0] if isinstance(written[0], ShardedTensor) else None
    ours = [value for value in values if isinstance(value, ShardedTensor)]
    return max(ours, key=ShardedTensor.numel) if len(ours) > 1 else ours[0] if ours else None


def _locals(op: Any, values: Args, like: ShardedTensor, written: Args) -> list[Any] | None:
    """The arguments for the same op on this rank's part of `like`, if there can be any."""
    place, found = like._place, list(values)
    if place.kind is Kind.KEYED and name_of(op) not in _COPIES:
        raise refusal(name_of(op), like)
    for at, value in enumerate(values):
        if not isinstance(value, torch.Tensor):
            continue
        if isinstance(value, ShardedTensor) and (value._place is place or value._place == place):
            is_written = any(value is target for target in written)
            found[at] = value._writable() if is_written else value._local
        elif isinstance(value, Sharded) or value.dim():
            found[at] = operands.local_part(value, like, name_of(op), bool(written))
            if found[at] is None:
                return None
    return found


def _like(result: Any, like: ShardedTensor) -> Any:
    if not isinstance(result, torch.Tensor):
        return tuple(_like(part, like) for part in result)
    return ShardedTensor(result if result.is_sparse else result.contiguous(), like._place)


def elementwise(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if (result := _in_step(op, args, kwargs)) is not None:
        return result
    written, name = written_by(op, args, kwargs), name_of(op)
    values = [*args, *kwargs.values()]
    if written and isinstance(written[0], ShardedView):
        return write_to_view(op, args, kwargs)
    if name.endswith("_like") and isinstance(args[0], ShardedView):
        return _new(op, args, kwargs)
    like = _like_of(op, values, written)
    if like is None or len(written) > 1 or ("out" in kwargs and not _fills(like, args)):
        return on_copies(op, args, kwargs)
    if (found := _locals(op, values, like, written)) is None:
        return on_copies(op, args, kwargs)
    own, named = found[: len(args)], dict(zip(kwargs, found[len(args) :], strict=True))
    # They describe the tensor as it looks, and its local values may be sparse.
    named.pop("memory_format", None)
    if named.get("layout") is torch.strided:
        del named["layout"]
    if any(isinstance(value, torch.Tensor) and value.is_sparse for value in own):
        own = _beside_sparse(name, args, own)
    result = op(*own, **named)
    return written[0] if written else _like(result, like)


def _in_step(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """A short way for the ops of an optimizer's step: dense operands in one place, and scalars."""
    x = args[0]
    if type(x) is not ShardedTensor or x._place.kind is not Kind.TABLE or kwargs.keys() - _FACTORS:
        return None
    own = list(args)
    for at, value in enumerate(args):
        if type(value) is ShardedTensor and value._place is x._place:
            own[at] = value._local
            if value._local.is_sparse:
                return None
        elif isinstance(value, torch.Tensor):
            return None
    if not private.mutable_of(op):
        return _like(op(*own, **kwargs), x)
    op(x._writable(), *own[1:], **kwargs)
    return x


def _fills(out: ShardedTensor, args: Args) -> bool:
    shapes = [value.shape for value in args if isinstance(value, torch.Tensor)]
    return bool(torch.broadcast_shapes(*shapes) == out.shape)


def _beside_sparse(name: str, args: Args, own: list[Any]) -> list[Any]:
    """Autograd takes every sharded gradient for dense, so it adds and copies them in any order."""
    if name not in ("add", "add_", "copy_") or not isinstance(own[1], torch.Tensor):
        return own
    if name == "copy_" and not own[0].is_sparse:
        return [own[0], own[1].to_dense(), *own[2:]]
    if own[0].is_sparse and not own[1].is_sparse:
        own[0] = own[0].to_dense()
        if name != "add":
            args[0]._local = own[0]
    return own


def _foreach(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Lists of tensors, of which those in one position belong to one element-wise computation."""
    values, targets = [*args, *kwargs.values()], written_by(op, args, kwargs)
    if any(isinstance(value, Sharded) for value in values):
        return on_copies(op, args, kwargs)
    lists = [at for at, v in enumerate(values) if type(v) is list and v and torch.is_tensor(v[0])]
    targets = [target for target in targets if target]
    if (likes := _aligned([values[at] for at in lists])) is not None:
        for at in lists:
            part_of = _writable if any(values[at] is t for t in targets) else _local
            values[at] = [part_of(t) if type(t) is ShardedTensor else t for t in values[at]]
        return _run_on_lists(op, args, kwargs, values, likes)
    likes, rows, moved = [], [], []
    for row, written in zip(
        zip(*(values[at] for at in lists), strict=True),
        zip(*targets, strict=True) if targets else [()] * len(values[lists[0]]),
        strict=True,
    ):
        like, found = None, row
        if any(isinstance(value, Sharded) for value in row):
            like = _like_of(op, row, written)
            found = None if like is None else _locals(op, row, like, written)  # type: ignore[assignment]
            if like is None or found is None:
                return on_copies(op, args, kwargs)
            # Such as an optimizer's state that is whole, or still in an earlier layout.
            moved += [
                (value, local, like)
                for value, local in zip(row, found, strict=True)
                if local is not value and getattr(value, "_place", None) != like._place
                if any(value is target for target in written)
            ]
        likes.append(like)
        rows.append(found)
    for at, column in zip(lists, zip(*rows, strict=True), strict=True):
        values[at] = list(column)
    results = _run_on_lists(op, args, kwargs, values, likes)
    for target, local, like in moved:
        target.copy_(_like(local, like))
    return results


def _aligned(columns: list[list[Any]]) -> list[Any] | None:
    """The `like` of each position, if nothing has to move. Most optimizers' steps are such."""
    likes = [t if type(t) is ShardedTensor else None for t in columns[0]]
    if any(like is not None and like._place.kind is not Kind.TABLE for like in likes):
        return None
    for column in columns:
        for tensor, like in zip(column, likes, strict=True):
            if type(tensor) is ShardedTensor:
                if like is None or tensor._place is not like._place:
                    return None
            elif isinstance(tensor, Sharded) or (like is not None and tensor.dim()):
                return None
    return likes


def _run_on_lists(op: Any, args: Args, kwargs: Kwargs, values: Args, likes: Args) -> Any:
    """`values` stand for `args` and `kwargs`, and have this rank's parts in their lists."""
    results = op(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if results is None:
        return None
    return [r if like is None else _like(r, like) for r, like in zip(results, likes, strict=True)]
