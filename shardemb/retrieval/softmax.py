"""The cross-entropy of a softmax over all rows. Backward computes each block of scores again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shardemb.gradient.unsummed import DenseGradient, TableGradient
from shardemb.layout.table import sum_dtype
from shardemb.lookup.calls import Gradients, Signature
from shardemb.lookup.engine import Engine
from shardemb.retrieval.blocks import LEAST_NORM, ScoringCall
from shardemb.retrieval.queries import Arguments
from shardemb.runtime import memory, ops
from shardemb.runtime.profiling import phase
from shardemb.table.storage import Form
from shardemb.uneven.tensors import exchange_tensors


class CrossEntropyCall(ScoringCall, method="cross_entropy"):
    def __init__(
        self, engine: Engine, number: int, autocast: torch.dtype | None, **arguments: Any
    ) -> None:
        super().__init__(engine, number, autocast, **arguments)
        given = Arguments(self.method, **arguments)
        self._inputs = [given.query] if given.bias is None else [given.query, given.bias]
        self._input_dtypes, self._shape = [t.dtype for t in self._inputs], self.own.shape
        self._smoothing, self._reduction = float(given.label_smoothing), given.reduction
        self._cap = float(given.softcap or 0)
        self._loss_dtype = torch.float32 if autocast else self.dtype
        self._trains_table = self.table.parameter.requires_grad

    @staticmethod
    def signature(table: Form, autocast: torch.dtype | None, **arguments: Any) -> Signature:
        query, bias = arguments["query"], arguments["bias"]
        shape = query.shape[:-1] if arguments["reduction"] == "none" else ()
        loss = Form(table.dtype if autocast is None else torch.float32, shape)
        return [loss], [query] if bias is None else [query, bias]

    def inputs(self) -> list[torch.Tensor]:
        return self._inputs

    def is_differentiable(self) -> bool:
        return self._trains_table or any(h.trains_query or h.trains_bias for h in self.everyone)

    def compute(self) -> tuple[list[torch.Tensor], Gradients]:
        own, self._inputs = self.own, []
        del self.own
        assert own.ignored is not None
        with phase("shardemb.cross_entropy"), torch.autocast(self.device.type, enabled=False):
            # Queries with an ignored target, such as those of padding, cost nothing from here on.
            kept = own.ignored.byte().argsort(stable=True)[: self.header.queries]
            queries = self.spread(own.query[kept].to(self.dtype))
            targets, biases = self.spread(own.target[kept]), self.spread_bias(own.bias)
            sums = queries.new_zeros((len(queries), 4), dtype=torch.float64)  # SoftmaxSums
            sums[:, 0].fill_(-torch.inf)
            for tile, blocks in self.blocks(queries, biases):
                for scores, some, *_ in blocks:
                    ops.sum_softmax(
                        scores,
                        tile.rows.start,
                        len(tile.rows),
                        targets[some],
                        sums[some],
                        self._cap,
                    )
            losses, largest, exponentials = self._losses(self.collect(sums))
            if self._reduction == "none":
                loss = losses.new_zeros(self._shape)
                loss.view(-1).index_copy_(0, kept, losses)
            else:
                loss = losses.mean() if self._reduction == "mean" else losses.sum()
        saved = self.table.parameter, queries, targets, kept, largest, exponentials, *biases
        return [loss.to(self._loss_dtype)], saved

    def _losses(self, sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """From each owner's sums: each query's loss, largest score, and sum of exponentials."""
        of_owners, exponentials, scores, target = sums.unbind(2)
        largest = of_owners.amax(0)
        exponentials = (exponentials * (of_owners - largest).exp()).sum(0)
        losses = largest - target.sum(0) + exponentials.log()
        if self._smoothing:
            uniform = largest - scores.sum(0) / self.table.rows + exponentials.log()
            losses = (1 - self._smoothing) * losses + self._smoothing * uniform
        return losses, largest, exponentials

    def differentiate(
        self, saved: Sequence[Any], gradients: Gradients
    ) -> tuple[Gradients, list[TableGradient]]:
        (gradient,), table, count = gradients, self.table, self.header.queries
        if gradient is None or not self.is_differentiable():
            return [None] * len(self._input_dtypes), []
        _, queries, targets, kept, largest, exponentials, *biases = saved
        table.group.enter_quietly(f"the backward of {self.name}")
        with phase("shardemb.cross_entropy"), torch.autocast(self.device.type, enabled=False):
            each = gradient.double()
            each = each.flatten()[kept] if self._reduction == "none" else each.expand(count)
            each = each / count if self._reduction == "mean" else each
            shares = each * (self._smoothing / table.rows), each * (1 - self._smoothing)
            terms = torch.stack([largest, each / exponentials, *shares], 1)  # SoftmaxTerms
            of_table = self._new_table_gradient() if self._trains_table else None
            of_queries, of_biases = self._sweep(
                queries, targets, biases, self.spread(terms), of_table
            )
            of_query = None
            if of_queries is not None:
                of_kept = self.collect(of_queries).sum(0).to(self._input_dtypes[0])
                of_query = of_kept.new_zeros((*self._shape, table.dim))
                of_query.view(-1, table.dim).index_copy_(0, kept, of_kept)
            of_inputs = [of_query, self._collect_bias(of_biases)][: len(self._input_dtypes)]
            if of_table is None:
                return of_inputs, []
            if self.is_alone:
                table.group.all_reduce(of_table)
        return of_inputs, [DenseGradient(table.number, of_table)]

    def _new_table_gradient(self) -> torch.Tensor:
        """Each element is written once, so it needs no wider dtype, unless replicas add it up."""
        like = self.table.local
        is_summed = self.is_alone and self.table.group.size > 1
        return memory.empty(
            like.shape, sum_dtype(like.dtype) if is_summed else like.dtype, like.device
        )

    def _sweep(
        self,
        queries: torch.Tensor,
        targets: torch.Tensor,
        biases: Sequence[torch.Tensor | None],
        terms: torch.Tensor,
        of_table: torch.Tensor | None,
    ) -> tuple[torch.Tensor | None, list[torch.Tensor | None]]:
        """Collective. Fill `of_table`, and return the gradients of `queries` and `biases`."""
        wide = sum_dtype(self.dtype)
        trains_queries = any(header.trains_query for header in self.requesters)
        of_queries = torch.zeros_like(queries, dtype=wide) if trains_queries else None
        of_biases = [
            torch.zeros_like(bias, dtype=wide) if bias is not None and header.trains_bias else None
            for bias, header in zip(biases, self.requesters, strict=False)
        ]
        for (rows, values, of_tile, normalized), blocks in self.blocks(queries, biases, of_table):
            of_rows = None if of_tile is None else of_tile.zero_().to(wide)
            for scores, some, requester, place in blocks:
                ops.softmax_gradient(
                    scores, rows.start, len(rows), targets[some], terms[some], self._cap
                )
                of_scores = scores[:, : len(rows)]
                if of_queries is not None:
                    _add_product(of_queries[some], of_scores, values)
                if of_rows is not None:
                    _add_product(of_rows, of_scores.T, queries[some])
                if (of_bias := of_biases[requester]) is not None:
                    of_bias[place] += of_scores.sum(0, dtype=wide)
            if of_rows is not None and normalized is not None:
                _through_normalizing(of_rows, *normalized)
            if of_tile is not None and of_rows is not None and of_rows is not of_tile:
                of_tile.copy_(of_rows)
        return of_queries, of_biases

    def _collect_bias(self, of_biases: list[torch.Tensor | None]) -> torch.Tensor | None:
        """Collective. The adjoint of `spread_bias`."""
        group, dtype, wanted = self.table.group, self._input_dtypes[-1], self.header.trains_bias
        if self.is_alone or not any(header.trains_bias for header in self.everyone):
            return None if of_biases[0] is None else of_biases[0].to(dtype)
        sizes = [len(span.rows) for span in self.spans.get(group.rank, [])]
        send = [() if part is None else part.split(sizes) for part in of_biases]
        whole = torch.empty(self.table.rows * wanted, dtype=dtype, device=self.device)
        places = [self.parts_for(rank, whole) * wanted for rank in range(group.size)]
        shapes = [[place.shape for place in theirs] for theirs in places]
        received = exchange_tensors(group, send, shapes, sum_dtype(self.dtype), self.device)
        for place, part in zip(itertools.chain(*places), itertools.chain(*received), strict=True):
            place.copy_(part)
        return whole if wanted else None


def _through_normalizing(gradient: torch.Tensor, units: torch.Tensor, norms: torch.Tensor) -> None:
    """In place, from the unit rows' gradient to the rows'. A row's length has no effect on it."""
    along = torch.linalg.vecdot(gradient, units.to(gradient.dtype))[:, None] * (norms >= LEAST_NORM)
    gradient.addcmul_(units, along, value=-1).div_(norms.clamp(min=LEAST_NORM))


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Products of 16 bits are added up in float32."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
