"""Writes to a part of a sharded tensor, and the ops that need a copy of the whole."""

from __future__ import annotations

from typing import Any

import torch

from shardemb.runtime import private
from shardemb.tensor import operands, reading, whole
from shardemb.tensor.place import Kind
from shardemb.tensor.sharded import (
    Args,
    Kwargs,
    Sharded,
    refusal,
    whole_behind,
)
from shardemb.tensor.window import Window

RESIZED = (
    "a sharded table can't change its shape: resize first, and then call "
    "shardemb.parallelize, or give the module to its `ignore`. shardemb.unshard gives a plain "
    "model back."
)


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


def ours_in(values: Any) -> list[Any]:
    return [leaf for leaf in private.tree_leaves(values) if isinstance(leaf, Sharded)]


def written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that it changes: tensors, or lists of them."""
    return [args[at] if at < len(args) else kwargs.get(n) for at, n in private.mutable_of(op)]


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


def write_to_view(op: Any, args: Args, kwargs: Kwargs) -> Any:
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


def draw(op: Any, args: Args, kwargs: Kwargs) -> Any:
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
    name, ours = name_of(op), {id(tensor): tensor for tensor in ours_in((args, kwargs))}
    written = ours_in(written_by(op, args, kwargs))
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
