"""`nn.Embedding` and `nn.EmbeddingBag`, sharded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from shardemb.layout.sharding import Sharding
from shardemb.layout.table import CacheSize, OffloadTo, Table
from shardemb.nn.construct import Config, Device, build_tables
from shardemb.nn.one_table import OneTable, describe
from shardemb.nn.retrieval import TableRetrieval
from shardemb.nn.table_view import readers_of, values_behind
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import LocalShard
from shardemb.tensor.whole import scatter

Self = TypeVar("Self", bound="SingleTable")


def _option(field: str) -> Any:
    """Read-only, since the ranks agreed on it when they built the module."""

    def refuse(module: Any, value: Any) -> None:
        raise AttributeError(
            f"shardemb can't change a sharded table's {field}: set it before parallelize, or give "
            "it to the constructor"
        )

    return property(lambda module: getattr(module._specs[0], field), refuse)


class SingleTable(OneTable, TableRetrieval):
    num_embeddings: int = _option("rows")
    embedding_dim: int = _option("dim")
    padding_idx: int | None = _option("padding_idx")
    max_norm: float | None = _option("max_norm")
    norm_type: float = _option("norm_type")
    sparse: bool = _option("sparse")
    _had_values = False  # when `parallelize` converted it, so no seed of ours has made them

    def reset_parameters(self) -> None:
        """Draw the initial values again. A converted module draws as torch's does: collectively."""
        if not self._had_values:
            return super().reset_parameters()
        nn.init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx].zero_()

    def _build(
        self,
        spec: Callable[[], Table],
        weight: torch.Tensor | None,
        device: Device,
        sharding: Sharding,
        group: dist.ProcessGroup | None,
        seed: int | None,
        grad_reduction: str,
        offload: OffloadTo,
        cache: CacheSize,
        output_dtype: torch.dtype | None,
    ) -> None:
        def validate() -> Config:
            table = dataclasses.replace(spec(), offload=offload, cache=cache)
            if weight is not None and weight.shape != (table.rows, table.dim):
                shapes = f"{tuple(weight.shape)}, not {(table.rows, table.dim)}"
                raise ValueError(f"the given weight has shape {shapes}")
            place = weight.device if device is None and weight is not None else device
            scaled = bool(self.scale_grad_by_freq)
            options = {"a given weight": weight is not None, "scale_grad_by_freq": scaled}
            return Config([table], sharding, [place], options, weight is None or weight.is_meta)

        (table_spec,), (table,) = build_tables(
            validate, Group(group), seed, grad_reduction, device, output_dtype
        )
        self._hold(table_spec, table)
        if weight is None or weight.is_meta:
            self.reset_parameters()
        else:
            scatter(table.local, table.place, values_behind(weight).detach())

    def _link(self) -> None:
        self._readers = readers_of(self._table)
        super()._link()

    def follow_tables(self) -> None:
        super().follow_tables()
        self._readers.follow_table()

    @classmethod
    def _from_pretrained(
        cls: type[Self], embeddings: torch.Tensor, freeze: bool, *options: Any, **named: Any
    ) -> Self:
        if embeddings.dim() != 2:
            raise ValueError(f"embeddings must be 2-D, not of shape {tuple(embeddings.shape)}")
        module = cls(*embeddings.shape, *options, _weight=embeddings, **named)
        return module.requires_grad_(not freeze)

    def local_shards(self) -> list[LocalShard]:
        """This rank's rectangles: their `rows` and `columns`, and a view of their `values`.

        Example:
            for rows, columns, values in table.local_shards():
                assert values.shape == (len(rows), len(columns))
        """
        return self._table.local_shards()

    def full_weight(self) -> torch.Tensor:
        """Collective and differentiable: a copy of the whole table, `[rows, dim]`.

        Example:
            penalty = table.full_weight().square().sum()
        """
        return self._call("full_weight", self._table.number)[0]

    def scores(self, query: torch.Tensor) -> torch.Tensor:
        """Collective and differentiable: `query @ weight.T`, without gathering the table.

        Each rank brings its own `query`, of shape `[..., dim]`, and gets `[..., rows]`. A query of
        another width or dtype raises on every rank.

        Example:
            loss = F.cross_entropy(table.scores(hidden), targets)
        """
        return self._retrieve("scores", self._table.number, query)[0]

    def extra_repr(self) -> str:
        defaults = {"padding_idx": None, "max_norm": None, "norm_type": 2, "sparse": False}
        options = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        options.append(f"sharding={str(self._table.place)!r}")
        if offload := self._table.offload:
            options.append(f"offload={offload.folder or 'cpu'!r}")
        if self._table.output_dtype:
            options.append(f"output_dtype={self._table.output_dtype}")
        return ", ".join([sizes, *options])


class Embedding(SingleTable, nn.Embedding):  # type: ignore[override]
    """`nn.Embedding`, spread over the ranks. Building and calling are collective.

    Args:
        sharding: "auto", "row", "column", "table", "replicate", or a `Grid`.
        group: The process group; by default all ranks.
        seed: Of the initial values; by default drawn from rank 0's generator.
        grad_reduction: Whether the ranks' gradients are averaged ("mean") or added up ("sum").
        offload, cache: As for `Table`: keep the rows in host memory ("cpu"), or in a folder.
        output_dtype: Of the looked-up rows, and of products with the table, which keeps its own.

    The other arguments are torch's. `scale_grad_by_freq` counts in a rank's own batch. Each rank
    brings its own ids, of any shape, and gets `ids.shape + (dim,)`. A bad id raises IndexError on
    every rank, and a bad shape or dtype ValueError or TypeError.

    Example:
        Embedding(1000, 32, sharding="row")(torch.tensor([[3, 7]]))  # [1, 2, 32]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        sharding: Sharding = "auto",
        group: dist.ProcessGroup | None = None,
        seed: int | None = None,
        grad_reduction: str = "mean",
        offload: OffloadTo = None,
        cache: CacheSize = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.scale_grad_by_freq = scale_grad_by_freq
        dtype = dtype or getattr(_weight, "dtype", None)
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        self._build(
            lambda: describe("embedding", num_embeddings, embedding_dim, dtype, None, *options),
            *(_weight, device, sharding, group, seed, grad_reduction, offload, cache, output_dtype),
        )
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls, embeddings: torch.Tensor, freeze: bool = True, *options: Any, **named: Any
    ) -> Embedding:
        """As torch's, with rank 0's values. It also takes the constructor's keyword arguments."""
        return cls._from_pretrained(embeddings, freeze, *options, **named)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Collective. The ids' rows, `input.shape + (dim,)`. Jagged ids give jagged rows."""
        return self._embed(input)


class EmbeddingBag(SingleTable, nn.EmbeddingBag):  # type: ignore[override]
    """`nn.EmbeddingBag`, spread over the ranks. Building and calling are collective.

    Args:
        sharding: "auto", "row", "column", "table", "replicate", or a `Grid`.
        group: The process group; by default all ranks.
        seed: Of the initial values; by default drawn from rank 0's generator.
        grad_reduction: Whether the ranks' gradients are averaged ("mean") or added up ("sum").
        offload, cache: As for `Table`: keep the rows in host memory ("cpu"), or in a folder.
        output_dtype: Of the looked-up rows, and of products with the table, which keeps its own.

    The other arguments are torch's. `scale_grad_by_freq` counts in a rank's own batch. Each rank
    brings its own ids, as torch takes them, and gets `[bags, dim]`. A bad id raises IndexError on
    every rank, and a bad shape or dtype ValueError or TypeError.

    Example:
        EmbeddingBag(1000, 32, sharding="column")(torch.tensor([3, 7, 7]), torch.tensor([0, 1]))
    """

    mode: str = property(lambda module: module._specs[0].pooling or module._mode or "max")  # type: ignore[assignment]

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: torch.Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        sharding: Sharding = "auto",
        group: dist.ProcessGroup | None = None,
        seed: int | None = None,
        grad_reduction: str = "mean",
        offload: OffloadTo = None,
        cache: CacheSize = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.scale_grad_by_freq = scale_grad_by_freq
        self.include_last_offset, self._mode = include_last_offset, mode
        dtype = dtype or getattr(_weight, "dtype", None)
        options = str(mode), padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        self._build(
            lambda: describe("embedding", num_embeddings, embedding_dim, dtype, *options),
            *(_weight, device, sharding, group, seed, grad_reduction, offload, cache, output_dtype),
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: torch.Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **named: Any,
    ) -> EmbeddingBag:
        """As torch's, with rank 0's values. It also takes the constructor's keyword arguments."""
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        named |= {"include_last_offset": include_last_offset, "padding_idx": padding_idx}
        return cls._from_pretrained(embeddings, freeze, *options, **named)

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Collective. One pooled row for each bag, `[bags, dim]`.

        Args:
            input: `[bags, ids per bag]`, a jagged nested tensor, or `[ids]` with `offsets`.
            offsets: `[bags]`, where each bag starts. With `include_last_offset`, the end follows.
            per_sample_weights: A factor for each id, shaped like `input`. It needs `mode="sum"`.
        """
        return self._pool(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class Linear(SingleTable, nn.Linear):  # type: ignore[override]
    """An output layer that `parallelize` has converted. Its table has a row for each output."""

    reset_parameters = nn.Linear.reset_parameters

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, sharding={str(self._table.place)!r}"
