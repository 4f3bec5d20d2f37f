"""The options that are applied by the requester, to the rows of an unpooled lookup."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from shardemb.lookup.from_host import uploaded
from shardemb.lookup.sources import STARTS, Source


def scaled_by_frequency(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`rows`, whose gradients will be divided by how often their ids occur among `ids`."""
    if not rows.requires_grad:
        return rows
    flat = _beside(rows, ids.flatten()[: rows.shape[:-1].numel()]).contiguous()
    ordered = flat.sort().values
    counts = torch.searchsorted(ordered, flat, right=True) - torch.searchsorted(ordered, flat)
    return _DivideGradient.apply(rows, counts.view(*rows.shape[:-1], 1))


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(counts)
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient / ctx.saved_tensors[0], None


def pooled(rows: torch.Tensor, source: Source, mode: str, padding_idx: int | None) -> torch.Tensor:
    """Torch's own pooling, with the rows as its table."""
    ids = _beside(rows, source.ids)
    bounds, weights = (t if t is None else _beside(rows, t) for t in source[2:])
    rows, padding = rows.flatten(0, -2), None
    count = rows.shape[0]
    if bounds is not None:  # the ids beyond a last offset have no rows
        ids, weights = ids[:count], None if weights is None else weights[:count]
    places = torch.arange(count, device=ids.device, dtype=ids.dtype).view_as(ids)
    if padding_idx is not None or count == 0:
        rows, padding = F.pad(rows, (0, 0, 0, 1)), count
    if padding_idx is not None:
        places = places.masked_fill(ids == padding_idx, count)
    return F.embedding_bag(
        places,
        rows,
        bounds,
        mode=mode,
        per_sample_weights=None if weights is None else weights.to(rows.dtype),
        include_last_offset=bounds is not None and source.form != STARTS,
        padding_idx=padding,
    )


def _beside(rows: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """On the device of `rows`. A compiled graph can't pin memory, so there the host may wait."""
    if tensor.is_cpu and rows.is_cuda and not torch.compiler.is_compiling():
        return uploaded(tensor, rows.device)
    return tensor.to(rows.device)
