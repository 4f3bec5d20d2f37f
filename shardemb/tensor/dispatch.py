"""The rules below autograd: what each of torch's ops does with a sharded tensor or its view."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardemb.runtime import private
from shardemb.tensor import operands, reading, reductions, whole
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
from shardemb.tensor.window import Window, on_meta

ONLY_A_PART = (
    "{} needs all of table {!r} on each rank, but each holds only its part, which is never out of "
    "step with the others. Use shardemb.data_parallel(model) in place of DistributedDataParallel, "
    "give FSDP2 ignored_params=set(shardemb.table_parameters(model)), give a collective or an "
    "averager shardemb.dense_parameters(model), and take a trainer from shardemb.integrations."
)
RESIZED = (
    "a sharded table can't change its shape: resize first, and then call "
    "shardemb.parallelize, or give the module to its `ignore`. shardemb.unshard gives a plain "
    "model back."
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


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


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
    if torch.Tag.inplace_view in op.tags or name in ("set_", "resize_", "resize_as_"):
        return _refuse_resize
    if op.is_view or name == "_unsafe_view":
        return _view
    if is_random and name.endswith("_"):
        return _draw
    if name.startswith("new_") or (is_random and name.endswith("_like")):
        return _new
    if is_over_lists(name):
        return _foreach
    if name in reductions.REDUCTIONS and torch.Tag.pointwise not in op.tags:
        return _reduce
    return elementwise if is_elementwise(name) and not is_random else on_copies


OPS.name_of, OPS.by_sort = name_of, _by_sort


def _ours(values: Any) -> list[Any]:
    return [leaf for leaf in private.tree_leaves(values) if isinstance(leaf, Sharded)]


def written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that it changes: tensors, or lists of them."""
    return [args[at] if at < len(args) else kwargs.get(n) for at, n in private.mutable_of(op)]


def _refuse_collective(op: Any, args: Args, kwargs: Kwargs) -> None:
    name = whole_behind(_ours(args)[0])._place.name
    raise RuntimeError(ONLY_A_PART.format("a collective of torch.distributed", name))


def _refuse_resize(op: Any, args: Args, kwargs: Kwargs) -> Any:
    # An op with `out=` first resizes that, usually to the shape that it has.
    if name_of(op) == "resize_" and tuple(args[1]) == args[0].shape:
        return args[0]
    if name_of(op) == "set_":  # which is also what the compiler makes of `weight.data = ...`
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
    ours = _ours(gradients)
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
    written, name = written_by(op, args, kwargs), name_of(op)
    values = [*args, *kwargs.values()]
    if written and isinstance(written[0], ShardedView):
        return _write_to_view(op, args, kwargs)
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
    lists = [at for at, v in enumerate(values) if type(v) is list and v and torch.is_tensor(v[0])]
    targets = [target for target in targets if target]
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
    if any(isinstance(value, Sharded) for value in values):
        return on_copies(op, args, kwargs)
    results = op(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    for target, local, like in moved:
        target.copy_(_like(local, like))
    if results is None:
        return None
    return [r if like is None else _like(r, like) for r, like in zip(results, likes, strict=True)]


def _begin_write(op: Any, target: Sharded, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Collective. The local values, once all ranks are known to be making this write."""

    def summary(value: Any) -> Any:
        # Values may differ between ranks. Indices may not, since only rank 0's would be written.
        if not isinstance(value, torch.Tensor):
            return "a generator" if isinstance(value, torch.Generator) else value
        is_index = not (value.is_floating_point() or isinstance(value, Sharded) or value.is_meta)
        return f"indices {operands.checksum(value):x}" if is_index else "values"

    base = whole_behind(target)
    if base._place.is_list:
        raise refusal(name_of(op), base)
    local = base._writable()
    if local.is_sparse:
        raise RuntimeError(
            f"{name_of(op)} can't write to a part of the sparse gradient of table "
            f"{base._place.name!r}. Build it without sparse=True, or use shardemb.optim."
        )
    given = private.tree_map(summary, [*args, *kwargs.values()])
    reading.begin(f"the write {name_of(op)}{given} to {Window.of(target)[1:]}", base, always=True)
    return local


def _whole_rows(target: Any) -> range | None:
    """Those of which a view has every element, if it has no others."""
    base = whole_behind(target) if isinstance(target, Sharded) else None
    if base is None or base._place.kind is not Kind.TABLE or target.dtype != base.dtype:
        return None
    window = Window.of(target)
    return window.rows() if window.covers_rows() else None


def _write_to_view(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """An element-wise write. To whole rows, it needs no copy of what they hold."""
    view, rest = args[0], [*args[1:], *kwargs.values()]
    if "out" in kwargs or (rows := _whole_rows(view)) is None:
        return on_copies(op, args, kwargs)
    place = view._whole._place
    if not any(isinstance(v, Sharded) or (torch.is_tensor(v) and v.dim()) for v in rest):
        for part, _ in whole.own_parts(_begin_write(op, view, args, kwargs), place, rows):
            op(part, *args[1:], **kwargs)
        return view
    if name_of(op) != "copy_" or not view.is_contiguous():
        return on_copies(op, args, kwargs)
    source = reading.read(args[1], "copy_") if isinstance(args[1], Sharded) else args[1]
    local, band = _begin_write(op, view, args, kwargs), []
    shape = len(rows), place.shape[1]
    place.group.together(lambda: band.append(source.to_dense().expand(view.shape).reshape(shape)))
    whole.scatter(local, place, band[0], rows)
    return view


def _draw(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Random values, such as those of `normal_`."""
    target, rows = args[0], _whole_rows(args[0])
    if rows is None or not target.is_contiguous() or any(map(torch.is_tensor, args[1:])):
        return on_copies(op, args, kwargs)
    options = {name: value for name, value in kwargs.items() if name != "generator"}

    def fill(band: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
        return op(band, *args[1:], **options, generator=generator)

    local = _begin_write(op, target, args, kwargs)
    whole.draw(local, whole_behind(target)._place, rows, fill, kwargs.get("generator"))
    return target


def on_copies(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Any other op runs on gathered copies. If it changes one, rank 0's goes back to the shards."""
    name, ours = name_of(op), {id(tensor): tensor for tensor in _ours((args, kwargs))}
    written = _ours(written_by(op, args, kwargs))
    for tensor in ours.values():
        reading.expect_plain_gradient(tensor)
    targets = [_begin_write(op, tensor, args, kwargs) for tensor in written]
    bands: dict[int, tuple[range, torch.Tensor]] = {}
    shared: dict[int, tuple[range, torch.Tensor]] = {}
    with torch.no_grad():
        for key, tensor in ours.items():
            if len(written) < 2:
                bands[key] = reading.fetch(tensor, name)
                continue
            # Several writes to one tensor must all land on one copy of it.
            base = whole_behind(tensor)
            if id(local := base._local) not in shared:
                shared[id(local)] = reading.fetch(base, name)
            bands[key] = shared[id(local)]
        copies = {key: reading.within(tensor, *bands[key]) for key, tensor in ours.items()}
    given, named = private.tree_map_only(Sharded, lambda t: copies[id(t)], (args, kwargs))
    result = op(*given, **named)
    for tensor, local in zip(written, targets, strict=True):
        if copies[id(tensor)].shape != tensor.shape:
            raise RuntimeError(RESIZED)
        rows, band = bands[id(tensor)]
        whole.scatter(local, whole_behind(tensor)._place, band, rows)
    originals = {id(copies[id(tensor)]): tensor for tensor in written}
    return private.tree_map(lambda value: originals.get(id(value), value), result)
