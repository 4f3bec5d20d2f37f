"""Tables that one call of a kernel can serve."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from shardemb.engine import compact, records
from shardemb.engine.columns import ColumnPeers
from shardemb.engine.records import Record
from shardemb.engine.table import ShardedTable, ShardSet


class Bundle:
    """Tables with one device, process group and gradient reduction."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.shards, self.scale = ShardSet(tables), tables[0].scale

    @cached_property
    def ones(self) -> list[torch.Tensor]:
        """What a step adds to each table's count. A Python number would take twice as long."""
        like = self.shards.parameters[0]
        return [like.new_ones((), dtype=torch.int64)] * len(self.shards.tables)

    @cached_property
    def peers(self) -> ColumnPeers:
        return ColumnPeers(self.shards)

    def gradient(self) -> Record:
        return records.merge(self.shards, [compact.terms_of(t) for t in self.shards.tables])

    def row_norms(self, power: float) -> list[torch.Tensor]:
        """For each shard, each touched row's sum of |g| ** power."""
        everything = np.ones(len(self.shards.plan), bool)
        return records.row_norms(self.gradient(), everything, power, self.scale)


def bundles(tables: Sequence[ShardedTable]) -> list[Bundle]:
    alike: dict[object, list[ShardedTable]] = {}
    for table in tables:
        alike.setdefault((table.parameter.device, table.group, table.scale), []).append(table)
    return [Bundle(members) for members in alike.values()]
