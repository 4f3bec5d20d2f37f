"""The methods that score every row of a table without a `[queries, rows]` matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardemb.nn.batch import is_jagged, nested_like
from shardemb.nn.module import ShardedModule
from shardemb.nn.table_view import values_behind

Exclude = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None


class _Retrieval(ShardedModule):
    def _retrieve(
        self, method: str, number: int, query: Any, **rest: Any
    ) -> Sequence[torch.Tensor]:
        """The call gets plain tensors, and checks them. Nested queries give nested results."""
        nested = query.contiguous() if is_jagged(query) else None
        target, exclude = rest.get("target"), rest.get("exclude")
        if nested is not None and is_jagged(target):
            target = target.contiguous()
            rest["target"] = target.values()
            rest["nestings"] = torch.cat([nested.offsets(), target.offsets().to(nested.device)])
        if is_jagged(exclude):
            exclude = exclude.contiguous()
            if nested is None or exclude.shape[0] != nested.shape[0]:
                exclude = exclude.values(), exclude.offsets()
            else:
                exclude = (
                    exclude.values() if exclude.dim() > 2 else _for_each_query(exclude, nested)
                )
        if isinstance(exclude, (tuple, list)) and len(exclude) == 2:
            rest["exclude"], rest["offsets"] = exclude
        elif exclude is not None:
            rest["exclude"] = exclude
        if "bias" in rest:
            rest["bias"] = values_behind(rest["bias"])
        query = values_behind(query) if nested is None else nested.values()
        results = self._call(method, number, query=query, **rest)
        if nested is None:
            return results
        return [nested_like(nested, own) if own.dim() else own for own in results]


def _for_each_query(exclude: Any, queries: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and offsets by query, where all queries of a sequence pass over the same ids."""
    ids, bounds, count = exclude.values(), exclude.offsets(), queries.values().shape[0]
    sequences = torch.repeat_interleave(queries.offsets().diff(), output_size=count).to(ids.device)
    lengths = bounds.diff()[sequences]
    starts = lengths.cumsum(0) - lengths
    shifts = (bounds[sequences] - starts).repeat_interleave(lengths)
    return ids[torch.arange(shifts.shape[0], device=ids.device) + shifts], starts


class TableRetrieval(_Retrieval):
    """For a module with one table."""

    def cross_entropy(
        self,
        query: torch.Tensor,
        target: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        normalize: bool = False,
    ) -> torch.Tensor:
        """Collective and differentiable: `F.cross_entropy(F.linear(query, weight, bias), target)`.

        Args:
            query: This rank's own, `[..., dim]`. It may be empty, or a jagged nested tensor.
            target: `[...]`, the right row for each query.
            bias: A whole `[rows]` tensor, which is added to the scores.
            ignore_index: Queries with this target count for nothing, and are not scored.
            label_smoothing: The share of each target that is spread over all rows, from 0 to 1.
            reduction: "mean" or "sum" over this rank's queries, or "none" for a loss of `[...]`.
            softcap: c. Each score, with its bias, becomes `c * tanh(score / c)`.
            normalize: Score against `F.normalize(weight, dim=1)`. The query is taken as it is.

        Raises:
            IndexError, TypeError, ValueError: On every rank, if any rank has a target outside the
                table, or a bad dtype, shape or option. Nothing has changed then.

        Example:
            table.cross_entropy(hidden, next_items, ignore_index=0).backward()
        """
        return self._retrieve(
            "cross_entropy", self._tables[0].number, query, bias=bias, target=target,
            ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction,
            softcap=softcap, normalize=normalize,
        )[0]  # fmt: skip

    def topk(
        self,
        query: torch.Tensor,
        k: int,
        *,
        bias: torch.Tensor | None = None,
        exclude: Exclude = None,
        normalize: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective. The scores and ids of each query's `k` best rows, both `[..., k]`.

        The best comes first, and of equal scores the lower id. Where fewer than `k` rows remain,
        the rest has id -1 and score -inf. The scores have no gradient.

        Args:
            query: This rank's own, `[..., dim]`. It may be empty, or a jagged nested tensor.
            k: At least 1.
            bias: A whole `[rows]` tensor, which is added to the scores.
            exclude: Each query's ids to pass over, in any order: `[..., L]` padded with -1, or
                `(ids, offsets)`, with the offset at which each query's ids start; or nested.
            normalize: As for `cross_entropy`.

        Raises:
            IndexError, TypeError, ValueError: On every rank, if any rank excludes an id outside
                the table, or has a bad dtype, shape, offset or `k`.

        Example:
            scores, ids = table.topk(hidden, 10, exclude=seen)
        """
        scores, ids = self._retrieve(
            "topk",
            self._tables[0].number,
            query,
            bias=bias,
            exclude=exclude,
            normalize=normalize,
            k=k,
        )
        return scores, ids

    def rank(
        self,
        query: torch.Tensor,
        target: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        exclude: Exclude = None,
        normalize: bool = False,
    ) -> torch.Tensor:
        """Collective. Each target's place in the order of `topk`, from 1, as int64 `[...]`.

        Args:
            query: This rank's own, `[..., dim]`. It may be empty, or a jagged nested tensor.
            target: `[...]`, a row for each query.
            bias: A whole `[rows]` tensor, which is added to the scores.
            exclude: As for `topk`, but a query's target is never passed over.
            normalize: As for `cross_entropy`.

        Raises:
            IndexError, TypeError, ValueError: On every rank, if any rank has a target or an
                excluded id outside the table, or a bad dtype, shape or offset.

        Example:
            hit_rate = (table.rank(hidden, held_out, exclude=seen) <= 10).float().mean()
        """
        number = self._tables[0].number
        return self._retrieve(
            "rank", number, query, bias=bias, exclude=exclude, normalize=normalize, target=target
        )[0]


class CollectionRetrieval(_Retrieval):
    """For a module with named tables."""

    def _number(self, name: str) -> int:
        for number, spec in enumerate(self._specs):
            if spec.name == name:
                return number
        raise KeyError(f"the collection has no table {name!r}")

    def _matrix(self, name: str) -> int:
        """The number of a table that can be read whole."""
        self._tables[self._number(name)].allow("matrix")
        return self._number(name)

    def cross_entropy(
        self,
        table: str,
        query: torch.Tensor,
        target: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        normalize: bool = False,
    ) -> torch.Tensor:
        """Collective and differentiable: `Embedding.cross_entropy`, for the table of that name.

        Example:
            tables.cross_entropy("item", hidden, next_items).backward()
        """
        return self._retrieve(
            "cross_entropy", self._matrix(table), query, bias=bias, target=target,
            ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction,
            softcap=softcap, normalize=normalize,
        )[0]  # fmt: skip

    def topk(
        self,
        table: str,
        query: torch.Tensor,
        k: int,
        *,
        bias: torch.Tensor | None = None,
        exclude: Exclude = None,
        normalize: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective. `Embedding.topk`, for the table of that name.

        A `KeyedTable`'s stored keys take the place of ids. It takes no `bias`, and `exclude` only
        as `(keys, offsets)`.

        Example:
            scores, ids = tables.topk("item", hidden, 10, exclude=seen)
        """
        scores, ids = self._retrieve(
            "topk", self._number(table), query, bias=bias, exclude=exclude, normalize=normalize, k=k
        )
        return scores, ids

    def rank(
        self,
        table: str,
        query: torch.Tensor,
        target: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        exclude: Exclude = None,
        normalize: bool = False,
    ) -> torch.Tensor:
        """Collective. `Embedding.rank`, for the table of that name.

        For a `KeyedTable` it is as `topk`, and a target that is not stored comes after all keys.

        Example:
            places = tables.rank("item", hidden, held_out, exclude=seen)
        """
        return self._retrieve(
            "rank",
            self._number(table),
            query,
            bias=bias,
            exclude=exclude,
            normalize=normalize,
            target=target,
        )[0]
