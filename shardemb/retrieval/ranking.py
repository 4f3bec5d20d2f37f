"""Each query's best rows, and its target's place among all rows. Neither has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from shardemb.layout.table import sum_dtype
from shardemb.lookup.calls import Gradients, Signature
from shardemb.retrieval.blocks import ScoringCall
from shardemb.runtime import ops
from shardemb.runtime.profiling import phase
from shardemb.table.storage import Form

_INT64 = torch.iinfo(torch.int64)


class _RankingCall(ScoringCall):
    def is_differentiable(self) -> bool:
        return False

    def _spread_exclusions(self) -> Callable[[slice], tuple[torch.Tensor | None, ...]]:
        """Collective. Gives, for some served queries, the kernels' `excluded` and `bounds`."""
        counts = [header.excluded for header in self.requesters]
        if not any(counts):
            return lambda _: (None, None)
        ids, lengths = self.own.sorted_exclusions()
        ids, bounds = self.spread(ids, counts), F.pad(self.spread(lengths).cumsum(0), (1, 0))
        if self.by_key is not None:
            ids, bounds = self.by_key.excluded_rows(ids, bounds)
        return lambda some: (ids, bounds[some.start : some.stop + 1])


class TopKCall(_RankingCall, method="topk"):
    @staticmethod
    def signature(table: Form, autocast: torch.dtype | None, **arguments: Any) -> Signature:
        # The running graph refuses a bad k, on all ranks.
        shape = (*arguments["query"].shape[:-1], max(arguments["k"], 1))
        return [Form(autocast or table.dtype, shape), Form(torch.int64, shape)], None

    def compute(self) -> tuple[list[torch.Tensor], Gradients]:
        own, k = self.own, self.header.k
        most = min(max(header.k for header in self.requesters), self.matrix.rows)
        if not most:  # a keyed table without keys
            ids = torch.full((*own.shape, k), -1, device=self.device)
            return [torch.full_like(ids, -torch.inf, dtype=self.dtype), ids], ()
        with phase("shardemb.topk"), torch.autocast(self.device.type, enabled=False):
            queries, biases = self.spread(own.query.to(self.dtype)), self.spread_bias(own.bias)
            exclusions = self._spread_exclusions()
            # Each pair is a Ranked, of csrc/common/scores.h: a score's key, and its row.
            best = queries.new_full((len(queries), most, 2), -1, dtype=torch.int64)
            best[..., 0].fill_(_INT64.min)
            for tile, blocks in self.blocks(queries, biases):
                for scores, some, *_ in blocks:
                    where = tile.rows.start, len(tile.rows)
                    ops.select_best(scores, *where, *exclusions(some), best[some])
            if self.by_key is not None:
                best[..., 1] = self.by_key.keys_of(best[..., 1])
            keys, ids = _merged(self.collect(best), k).unbind(2)
            scores = torch.where(keys < 0, keys ^ _INT64.max, keys).view(torch.float64)
            scores = scores.masked_fill_(keys == _INT64.min, -torch.inf).to(self.dtype)
            if missing := k - ids.shape[1]:
                scores = F.pad(scores, (0, missing), value=-torch.inf)
                ids = F.pad(ids, (0, missing), value=-1)
            ids = ids.clone(memory_format=torch.contiguous_format)
            return [scores.view(*own.shape, k), ids.view(*own.shape, k)], ()


def _merged(lists: torch.Tensor, k: int) -> torch.Tensor:
    """`[queries, k, 2]`, from each owner's best pairs of a key and an id, which are in order."""
    if lists.shape[0] == 1:
        return lists[0, :, :k]
    pairs = lists.transpose(0, 1).flatten(1, 2)
    by_id = pairs[..., 1].argsort()
    by_key = pairs[..., 0].gather(1, by_id).argsort(descending=True, stable=True)
    return pairs.take_along_dim(by_id.gather(1, by_key[:, :k])[..., None], 1)


class RankCall(_RankingCall, method="rank"):
    @staticmethod
    def signature(table: Form, autocast: torch.dtype | None, **arguments: Any) -> Signature:
        return [Form(torch.int64, arguments["query"].shape[:-1])], None

    def compute(self) -> tuple[list[torch.Tensor], Gradients]:
        own = self.own
        if not self.matrix.rows:
            return [torch.ones(own.shape, dtype=torch.int64, device=self.device)], ()
        with phase("shardemb.rank"), torch.autocast(self.device.type, enabled=False):
            queries, biases = self.spread(own.query.to(self.dtype)), self.spread_bias(own.bias)
            targets, exclusions = self.spread(own.target), self._spread_exclusions()
            if self.by_key is not None:
                targets = self.by_key.rows_of(targets)
            limits, counts = self._target_scores(queries, targets), torch.zeros_like(targets)
            for tile, blocks in self.blocks(queries, biases):
                for scores, some, *_ in blocks:
                    where = tile.rows.start, len(tile.rows), *exclusions(some)
                    ops.count_better(scores, *where, targets[some], limits[some], counts[some])
            better = self.collect(counts).sum(0)
            if self.by_key is not None:
                is_stored = self.collect((targets >= 0).long()).any(0)
                better = better.where(is_stored, self.by_key.rows)
            return [(1 + better).view(own.shape)], ()

    def _target_scores(self, queries: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Collective. They come from products of the blocks' shape, so they round as blocks do.

        A dot product per query would be cheaper, but could put a target above or below its equals.
        """
        own, rows, biases = self.own, self._target_rows(targets), None
        rows = self.normalized(rows)[0] if self.normalizes else rows
        if self.has_bias:
            bias = own.query.new_zeros(own.count) if own.bias is None else own.bias[own.target]
            biases = self.spread(bias.to(self.dtype))
        block, found = self.new_block(), torch.empty_like(targets, dtype=torch.float64)
        for some, requester in self.query_tiles:
            for at in range(some.start, some.stop, self.height):
                part = slice(at, min(at + self.height, some.stop))
                is_biased = biases is not None and self.requesters[requester].has_bias
                added = biases[part] if biases is not None and is_biased else None
                scores = self.product(block, queries[some], self.padded(rows[part]), added)
                found[part] = scores.diagonal(some.start - at)
        return found

    def _target_rows(self, targets: torch.Tensor) -> torch.Tensor:
        """Collective. One rank has each of their values, and the others add zeros."""
        table, like = self.table, self.table.local
        count = sum(header.queries for header in self.requesters)
        found = like.new_zeros((count, table.dim), dtype=sum_dtype(like.dtype))
        for (rows, columns), values in zip(
            self.matrix.rectangles, self.matrix.views(), strict=True
        ):
            inside = targets.clamp(rows.start, rows.stop - 1)
            held = values[inside - rows.start].where((inside == targets)[:, None], 0)
            found[:, columns.start : columns.stop] += held
        return found if self.is_alone else table.group.all_reduce(found)
