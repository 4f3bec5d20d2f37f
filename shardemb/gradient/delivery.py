"""The end of a backward pass: its gradients become each table's dense, COO or compact `.grad`.

Dense and COO gradients go through autograd, so hooks and `autograd.grad` work. Those of a table
that one of shardemb's optimizers holds stay compact, and wait among the pending gradients. If such
a table has a hook, its gradient is COO until the step, so the same rows count as touched.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from shardemb.gradient.pending import PendingGradients
from shardemb.gradient.sums import GradientSum
from shardemb.gradient.unsummed import DenseGradient, SparseGradient, TableGradient, as_sparse
from shardemb.runtime import memory, private
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.shards import Shards
from shardemb.tensor.reading import is_averaging
from shardemb.tensor.sharded import ShardedTensor

# By table: whether this pass adds to its `.grad`, or None if `autograd.grad` asks for it.
Accumulates = Mapping[int, bool | None]


def keep_compact(
    shards: Shards, pending: PendingGradients, gradients: Sequence[TableGradient]
) -> None:
    sparse = [as_sparse(shards, *g) if isinstance(g, DenseGradient) else g for g in gradients]
    if sparse:
        pending.add(sparse, _tables_of(shards, sparse))


def deliver(
    shards: Shards,
    pending: PendingGradients,
    gradients: Sequence[TableGradient],
    accumulates: Accumulates | None,
) -> Mapping[int, torch.Tensor]:
    """What autograd gets, by table. `accumulates` is given if the pass is for some leaves only."""
    compact: set[int] = set()
    hooked: set[int] = set()
    ordinary: set[int] = set()
    for table in _tables_of(shards, gradients):
        if shards.parameters[table].requires_grad:
            accumulated = True if accumulates is None else accumulates[table]
            held = shards.tables[table]
            if accumulated and held.optimizers:
                (hooked if _has_hooks(held) else compact).add(table)
            elif accumulated is not False:
                held.allow("torch's gradient" if accumulated else "autograd.grad")
                ordinary.add(table)
    if compact:
        keep_compact(shards, pending, _limited(gradients, compact))
    ordinary |= hooked
    return _for_torch(shards, _limited(gradients, ordinary), ordinary, hooked) if ordinary else {}


def _has_hooks(table: ShardedTable) -> bool:
    found = not all(map(is_averaging, private.gradient_hooks(table.parameter)))
    if found:
        table.allow("hook")
    return found


def _tables_of(shards: Shards, gradients: Sequence[TableGradient]) -> Sequence[int]:
    tables: set[int] = set()
    for gradient in gradients:
        own = {gradient.table} if isinstance(gradient, DenseGradient) else gradient.tables
        if own is None:
            return range(len(shards.tables))
        tables |= own
    return sorted(tables)


def _limited(gradients: Sequence[TableGradient], tables: set[int]) -> list[TableGradient]:
    dense = [g for g in gradients if isinstance(g, DenseGradient) and g.table in tables]
    sparse = [g.limited_to(tables) for g in gradients if isinstance(g, SparseGradient)]
    return [*(gradient for gradient in sparse if gradient.tables), *dense]


def _for_torch(
    shards: Shards, gradients: Sequence[TableGradient], tables: set[int], stepped: set[int]
) -> Mapping[int, torch.Tensor]:
    """A table's gradient is COO only if all its parts are sparse, as in torch.

    For the tables that are `stepped` by shardemb's optimizers, every lookup counts as sparse.
    """
    dense: dict[int, torch.Tensor] = {}
    sparse = [gradient for gradient in gradients if isinstance(gradient, SparseGradient)]
    for table, values in (g for g in gradients if isinstance(g, DenseGradient)):
        # In place, since it is as large as the shard, and nothing else holds it.
        share = values if shards.scale == 1 else values.mul_(shards.scale)
        share = share.to(shards.dtypes[table]).contiguous()
        dense[table] = dense[table].add_(share) if table in dense else share
    for gradient in sparse:
        for table in set(gradient.dense_tables).intersection(gradient.tables or ()) - dense.keys():
            if table not in stepped:
                _refuse_if_offloaded(shards.tables[table])
                like = shards.locals[table]
                dense[table] = memory.empty(like.shape, like.dtype, like.device).zero_()
    total, others = GradientSum(shards, sparse), sorted(tables - dense.keys())
    coo = dict(zip(others, total.as_coo(others), strict=True)) if others else {}
    if dense and sparse:
        total.add_to(sorted(dense), [dense[table] for table in sorted(dense)])
    found = {t: ShardedTensor(local, shards.tables[t].place) for t, local in (coo | dense).items()}
    for table in stepped & coo.keys():
        found[table]._stands_for_dense = any(table in gradient.dense_tables for gradient in sparse)
    return found


def _refuse_if_offloaded(table: ShardedTable) -> None:
    if table.is_offloaded():
        raise RuntimeError(
            f"table {table.name!r} is offloaded, and its dense gradient would be as large as the "
            "table. Use backward(), once an optimizer from shardemb.optim holds the table; or "
            "build it with sparse=True, or freeze it."
        )
