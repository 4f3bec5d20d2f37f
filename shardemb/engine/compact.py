"""The `.grad` of a table that one of shardemb's optimizers holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardemb.engine import records
from shardemb.engine.records import Term
from shardemb.engine.table import ShardedTable, ShardSet

# Counted in terms, not bytes, so that all ranks compact in the same step.
_MOST_TERMS = 8

aten = torch.ops.aten


class CompactGradient(torch.Tensor):
    """Stands for a gradient that is kept as records. Clearing or zeroing it discards them."""

    table_name: str
    terms: list[Term]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is aten.zero_.default:
            args[0].terms = []
            return args[0]
        if func is aten._foreach_zero_.default:
            for gradient in args[0]:
                gradient.zero_()
            return None
        tensors = torch.utils._pytree.tree_leaves((args, kwargs))
        name = next(tensor.table_name for tensor in tensors if isinstance(tensor, cls))
        raise RuntimeError(
            f"{func} can't use the gradient of table {name!r}: a shardemb.optim optimizer holds "
            "the table, so the gradient is compact. Use shardemb.clip_grad_norm_ and "
            "shardemb.GradScaler, and give stock optimizers shardemb.dense_parameters(model). For "
            "an L2 penalty, use the optimizer's weight_decay."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactGradient(table={self.table_name!r}, terms={len(self.terms)})"


def terms_of(table: ShardedTable) -> list[Term]:
    """The list that holds the table's gradient. An ordinary `.grad` becomes its first term."""
    parameter = table.parameter
    ordinary = parameter.grad
    if type(ordinary) is CompactGradient:
        return ordinary.terms
    gradient = torch.Tensor._make_wrapper_subclass(
        CompactGradient, parameter.shape, dtype=parameter.dtype, device=parameter.device
    )
    assert isinstance(gradient, CompactGradient)
    gradient.table_name, gradient.terms = table.name, []
    if ordinary is not None:
        undo_mean = torch.full((1,), 1 / table.scale, dtype=torch.float64, device=ordinary.device)
        gradient.terms.append(Term(records.dense_record(table, ordinary), undo_mean))
    parameter.grad = gradient
    return gradient.terms


def bound_memory(tables: Sequence[ShardedTable]) -> None:
    """Sum the terms of tables that have many, so that accumulation holds only touched rows."""
    crowded = [table for table in tables if len(terms_of(table)) >= _MOST_TERMS]
    for device in dict.fromkeys(table.parameter.device for table in crowded):
        shards = ShardSet([table for table in crowded if table.parameter.device == device])
        merged = records.merge(shards, [terms_of(table) for table in shards.tables])
        ids, sums = records.coalesce(merged, 1.0, trim=merged.veto is None)
        term = Term(records.row_record(shards, ids, sums, merged.veto))
        for table in shards.tables:
            terms_of(table)[:] = [term]


def multiply(table: ShardedTable, factor: torch.Tensor) -> None:
    """Scale what has been accumulated so far."""
    terms = terms_of(table)
    terms[:] = [Term(record, factor if own is None else own * factor) for record, own in terms]
