"""A fused module's lookup, which returns before its rows have come. See lookup/fusion.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardemb.gradient.unsummed import TableGradient
from shardemb.layout.table import Table
from shardemb.lookup.calls import Call, Gradients, Keep
from shardemb.lookup.fusion import FusedLookup, Fusion, Waiting
from shardemb.lookup.sources import BOTH, FIXED, PREFIX, WEIGHTED, Sources
from shardemb.runtime import private, tracing
from shardemb.runtime.deferred import Promise, deferred, values_of
from shardemb.table.sharded_table import ShardedTable
from shardemb.tensor.reading import refuse_double_backward


def fusions_for(tables: Sequence[ShardedTable], static: bool) -> dict[ShardedTable, Fusion]:
    """One for each device."""
    by_device: dict[torch.device, Fusion] = {}
    for table in tables:
        if table.local.device not in by_device:
            by_device[table.local.device] = Fusion(static)
        by_device[table.local.device].add(table)
    return {table: by_device[table.local.device] for table in tables}


def learns_weights(weights: Any) -> bool:
    """Such a call can't wait: autograd wants the weights' gradient before the others'."""
    return isinstance(weights, torch.Tensor) and weights.requires_grad and torch.is_grad_enabled()


def look_up(
    fusion: Fusion,
    table: ShardedTable,
    spec: Table,
    parse: Callable[[None, Any], Sources],
    batch: Any,
) -> torch.Tensor:
    sources: Sources | Exception
    try:
        sources = parse(None, batch)
    except Exception as error:
        sources = error
    with private.no_overrides():
        parameter = table.parameter
        trained = parameter.requires_grad and torch.is_grad_enabled()
        lookup, place, promise, shape = _start(fusion, table, spec, sources, trained)
        like = promise, shape, table.output_dtype or parameter.dtype, parameter.device
        return _defer(fusion.anchor(None), lookup, place, like) if trained else deferred(*like)


class CompiledCall(Call):
    """The same, inside the ops of a compiled graph."""

    reach = trained = None

    def __init__(
        self, fusion: Fusion, table: ShardedTable, spec: Table, sources: Sources, grad_enabled: bool
    ) -> None:
        self.engine = self._fusion = fusion
        parameter = table.parameter
        self._is_trained = grad_enabled and parameter.requires_grad
        started = _start(fusion, table, spec, sources, self._is_trained)
        self._lookup, self._place, promise, shape = started
        self._promise: Promise | None = promise
        self._outputs = [table.local.new_empty((), dtype=table.rows_dtype()).expand(shape)]

    def is_differentiable(self) -> bool:
        return self._is_trained

    def forward(self) -> tuple[list[torch.Tensor], Gradients]:
        """The list has only the shape of the rows, until `wait` puts them there."""
        return self._outputs, ()

    def wait(self) -> None:
        if self._promise is not None:
            self._outputs[0], self._outputs, self._promise = self._promise.get(), [], None

    def backward(
        self, saved: Gradients, gradients: Gradients, keep: Keep
    ) -> tuple[Gradients, list[TableGradient]]:
        (gradient,) = gradients
        if self._is_trained:
            assert keep is not None and gradient is not None
            self._fusion.returned.current().append((self._lookup, self._place, keep(gradient)))
        return (), []


def _start(
    fusion: Fusion, table: ShardedTable, spec: Table, sources: Sources | Exception, trained: bool
) -> tuple[FusedLookup, int, Promise, Sequence[int]]:
    shape = None
    if isinstance(sources, Sources) and (shape := _shape_of(sources, spec)) is not None:
        sources.tensors[:] = [values_of(tensor).clone() for tensor in sources.tensors]
    call = Waiting(table, spec, sources, trained, tracing.version_of(table.parameter))
    lookup, place, promise = fusion.start(call)
    # Without a shape there is nothing to return, so the lookup is made now. For a bad batch it
    # raises, and the other ranks do when they get there.
    return lookup, place, promise, promise.get().shape if shape is None else shape


def _shape_of(sources: Sources, spec: Table) -> tuple[int, ...] | None:
    """That of the rows, or None if it depends on the ids' values or the batch is malformed."""
    for tensor in sources.tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.is_sparse:
            return None
    form, ids = sources.forms[0] % WEIGHTED, sources.tensors[0]
    if not spec.pooling:
        return None if form == PREFIX else (*ids.shape, spec.dim)
    bags = ids if form == FIXED else sources.tensors[1]
    count = bags.shape[0] - (form >= BOTH) if bags.dim() else -1
    return None if count < 0 else (count, spec.dim)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, lookup: FusedLookup, place: int, like: Any) -> Any:
        ctx.lookup, ctx.place = lookup, place
        ctx.set_materialize_grads(False)
        return deferred(*like)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        refuse_double_backward()
        lookup = ctx.lookup
        lookup.fusion.returned.current().append((lookup, ctx.place, values_of(gradient)))
        return None, None, None, None


_defer = private.direct_apply(_Defer)
