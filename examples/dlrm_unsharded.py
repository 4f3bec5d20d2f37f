"""Whole tables and row-wise Adagrad in plain torch, to check the sharded ones against."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import torch
from clicks import Field
from torch import nn

import shardemb


class PlainTables(nn.ModuleDict):
    def __init__(self, fields: Sequence[Field], dim: int) -> None:
        super().__init__()
        for name, rows, _ in fields:
            weight = torch.empty(rows, dim)
            self[name] = nn.EmbeddingBag(rows, dim, mode="sum", sparse=True, _weight=weight)

    def forward(self, batch: shardemb.Batch) -> SimpleNamespace:
        lengths = batch.lengths.view(len(batch.keys), -1)
        features = zip(batch.keys, batch.ids.split(lengths.sum(1).tolist()), lengths, strict=True)
        pooled = [self[key](ids, sizes.cumsum(0) - sizes) for key, ids, sizes in features]
        return SimpleNamespace(values=torch.cat(pooled, 1))


class PlainRowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, tables: Iterable[nn.Parameter], lr: float, eps: float) -> None:
        super().__init__(tables, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for table in group["params"]:
            if not self.state[table]:
                self.state[table]["sum"] = table.new_zeros(len(table), 1)
            sums, gradient = self.state[table]["sum"], table.grad.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
            sums[rows] += values.square().mean(1, keepdim=True)
            table[rows] -= group["lr"] * values / (sums[rows].sqrt() + group["eps"])
