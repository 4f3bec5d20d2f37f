"""The lookups of `F.embedding` and `F.embedding_bag`, in one sharded table."""

from __future__ import annotations

from typing import Any

import torch

from shardemb.layout.table import Table
from shardemb.lookup import calls, fused_call
from shardemb.lookup.forward import Lookup
from shardemb.lookup.fusion import Fusion
from shardemb.lookup.request import Request
from shardemb.lookup.route import Selection
from shardemb.lookup.sources import FIXED, PREFIX, STARTS, WEIGHTED, Sources
from shardemb.nn import pooling
from shardemb.nn.batch import add_source, is_jagged, nested_like
from shardemb.nn.holder import TableHolder
from shardemb.nn.module import ShardedModule
from shardemb.runtime import guards
from shardemb.table.sharded_table import ShardedTable


def describe(
    name: str,
    rows: int,
    dim: int,
    dtype: torch.dtype | None,
    mode: str | None,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Table:
    """The table of a module with torch's options. `mode` is None for an Embedding."""
    if scale_grad_by_freq and (sparse or mode == "max"):
        raise ValueError(
            f'table {name!r}: as in torch, scale_grad_by_freq takes neither sparse nor mode="max"'
        )
    if mode not in (None, "sum", "mean", "max"):
        raise ValueError(f'table {name!r}: mode must be "sum", "mean" or "max", not {mode!r}')
    return Table(
        name,
        rows,
        dim,
        pooling=None if mode == "max" or scale_grad_by_freq else mode,
        dtype=dtype or torch.get_default_dtype(),
        padding_idx=padding_idx,
        max_norm=max_norm,
        norm_type=norm_type,
        sparse=sparse,
    )


class OneTable(ShardedModule, TableHolder):
    """Its table may be one of many in an engine: that of a collection, or of fused modules."""

    scale_grad_by_freq = False
    include_last_offset = False
    _mode: str | None = None  # if the spec doesn't tell

    def _hold(
        self, spec: Table, table: ShardedTable, fusion: Fusion | None = None, static: bool = False
    ) -> None:
        self._fusion = fusion
        self._keep(table)
        self._adopt([spec], [table], static=static)

    def _holders(self) -> dict[str, torch.nn.Module]:
        return {"weight": self}

    def local_loads(self) -> tuple[int, dict[ShardedTable, list[int]]]:
        if self._fusion is None:
            return super().local_loads()
        self._routes()
        return self._fusion.samples[self._table], super().local_loads()[1]

    def reset_statistics(self) -> None:
        super().reset_statistics()
        if self._fusion is not None:
            self._fusion.reset_counts()

    def _embed(self, ids: Any) -> torch.Tensor:
        if is_jagged(ids):
            ids = ids.contiguous()
            return nested_like(ids, self._embed(ids.values()))
        rows = self._look_up(self._sources, ids)
        return pooling.scaled_by_frequency(rows, ids) if self.scale_grad_by_freq else rows

    def _pool(self, ids: Any, offsets: Any, weights: Any) -> torch.Tensor:
        spec = self._specs[0]
        if spec.pooling:
            return self._look_up(self._bags, ids, offsets, weights)
        is_scaled = self.scale_grad_by_freq
        keeps_weights = is_scaled and self._mode == "sum"
        rows = self._look_up(self._bags, ids, offsets, None if keeps_weights else weights)
        (source,) = self._bags(None, (ids, offsets, weights)).each()
        if is_scaled:
            rows = pooling.scaled_by_frequency(rows, source.ids)
        return pooling.pooled(rows, source, self._mode or "max", spec.padding_idx)

    def _look_up(self, parse: Any, *batch: Any) -> torch.Tensor:
        fusion = self._fusion
        if fusion is not None and fused_call.learns_weights(batch[-1]):
            fusion = None
        if torch.compiler.is_compiling():
            if fusion is not None:
                return self._traced.look_up_fused(parse(None, batch))
            return self._traced.look_up(None, parse, batch, [self._specs[0].name])[1].wait()[0]
        if fusion is not None:
            guards.refuse_transforms()
            self._check_parameters()
            return fused_call.look_up(fusion, self._table, self._specs[0], parse, batch)
        lookup = Lookup(self._engine, Request(self._routes(), None, parse, batch))
        (output,) = calls.run(lookup)
        lookup.wait()
        return output

    def _sources(self, _: Selection | None, batch: tuple[Any, ...]) -> Sources:
        sources = Sources([], [])
        add_source(sources, self._specs[0].name, *batch)
        return sources

    def _bags(self, _: Selection | None, batch: tuple[Any, ...]) -> Sources:
        sources = self._sources(None, batch)
        form, ids = sources.forms[0] % WEIGHTED, sources.tensors[0]
        if form == FIXED and isinstance(ids, torch.Tensor) and ids.dim() != 2:
            raise ValueError(
                f"table {self._specs[0].name!r}: without offsets, ids must be 2-D, not of shape "
                f"{tuple(ids.shape)}"
            )
        if form == STARTS and self.include_last_offset:
            sources.forms[0] += PREFIX - STARTS
        return sources
