"""Where things lie in the buffers of an all-to-all. Both ends work that out from the counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardemb.layout.route import Array, Route, starts

ALIGNMENT = 32  # a memory sector of a GPU


class Layout(NamedTuple):
    at: Array  # each part's first byte
    sizes: list[int]  # bytes for each rank
    total: int


def lay_out(sizes: Array, ranks: Array, world_size: int, header: int = 0) -> Layout:
    """Place parts of `sizes` bytes, sorted by rank, after a header for each rank."""
    ends = np.concatenate([[0], (sizes + -sizes % ALIGNMENT).cumsum()])
    bounds = ends[ranks.searchsorted(np.arange(world_size + 1))]
    total = int(bounds[-1]) + header * world_size
    return Layout(ends[:-1] + header * (ranks + 1), (np.diff(bounds) + header).tolist(), total)


class Traffic(NamedTuple):
    """Streams that go to, or come from, other ranks, sorted by that rank."""

    ranks: Array
    features: Array
    ids: Array
    bags: Array  # for a feature that is not pooled, its ids
    weighted: Array  # by the caller


class IdMessage:
    """Each stream's ids, then its offsets if it is pooled, then its weights if it has any.

    With static shapes no counts are exchanged, so an int32 header tells of the sender's fault.
    """

    def __init__(self, route: Route, traffic: Traffic) -> None:
        features = route.features[traffic.features]
        self.has_weights = traffic.weighted | (features["mean"] & (features["blocks"] > 1))
        self.counts = np.stack(
            [traffic.ids, features["pooled"] * (traffic.bags + 1), self.has_weights * traffic.ids],
            1,
        )
        units = np.array([dtype.itemsize for dtype in id_dtypes(route)])
        self.layout = lay_out(
            (self.counts * units).reshape(-1),
            traffic.ranks.repeat(3),
            route.world_size,
            ALIGNMENT if route.static else 0,
        )
        self.at = self.layout.at.reshape(-1, 3) // units
        self.headers_at = starts(np.array(self.layout.sizes if route.static else [], np.int64)) // 4


def id_dtypes(route: Route) -> tuple[torch.dtype, ...]:
    return route.id_dtype, torch.int32, route.weight_dtype


def typed_views(buffer: torch.Tensor, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
    """A buffer of bytes as each of the dtypes of its parts."""
    return [buffer.view(d) if len(buffer) else buffer.new_empty(0, dtype=d) for d in dtypes]
