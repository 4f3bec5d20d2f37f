"""Another program's optimizer state for one Parameter, as our optimizer's fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.optim import Optimizer

from shardemb.checkpoint.foreign.stored import Stored
from shardemb.checkpoint.optimizers import name_of
from shardemb.checkpoint.progress import Advance
from shardemb.optim.base import TableOptimizer
from shardemb.table.blocks import Block

# What TorchRec's fused optimizers, and its RowWiseAdagrad, call our fields.
_OTHER_NAMES = {
    "sum": ("momentum1",),
    "rowwise_sum": ("momentum1", "sum"),
    "exp_avg": ("momentum1",),
    "exp_avg_sq": ("momentum2",),
    "rowwise_exp_avg_sq": ("momentum2", "exp_avg_sq"),
}
# Of torch's optimizers that make their state only in their first step.
_LAZY_STATE = {
    **dict.fromkeys((torch.optim.Adam, torch.optim.SparseAdam), ("exp_avg", "exp_avg_sq")),
    torch.optim.RMSprop: ("square_avg",),
}


def matched_fields(
    optimizer: Optimizer, parameter: torch.Tensor, key: str, stored: Mapping[str, Stored]
) -> dict[str, tuple[Stored, bool]]:
    """By the optimizer's names: each tensor, and whether it must have one value per row."""
    needed: Mapping[str, bool]
    if isinstance(optimizer, TableOptimizer):
        needed, optional = optimizer.state_names, False
    else:
        present = optimizer.state.get(parameter, {})
        names = [name for name, value in present.items() if getattr(value, "ndim", 0)]
        names += (
            n for kind, own in _LAZY_STATE.items() if isinstance(optimizer, kind) for n in own
        )
        needed, optional = dict.fromkeys(names, False), "momentum1" not in stored
    found = {
        name: next((own for own in (name, *_OTHER_NAMES.get(name, ())) if own in stored), "")
        for name in needed
    }
    if optional:
        found |= {name: name for name in stored.keys() - found.values()}
    if sorted(found.values()) != sorted(stored):
        raise ValueError(
            f"the checkpoint's state of {key!r} is {sorted(stored)}, which is not that of "
            f"{name_of(optimizer)}: give the optimizer of the same rule, or leave it out"
        )
    return {name: (stored[own], needed.get(name, False)) for name, own in found.items()}


def column_shares(state: Stored, weight: Stored | None, rows: int) -> list[float] | None:
    """Row-wise state has all rows once for each column shard. Each one's share of the width."""
    count = state.shape[0] // rows if rows else 1
    if not count or state.shape not in ((count * rows,), (count * rows, 1)):
        return None
    columns = sorted({(c.offsets[1], c.sizes[1]) for c in weight.chunks}) if weight else []
    widths = [width for _, width in columns] if len(columns) == count else [1] * count
    return [width / sum(widths) for width in widths]


def read_rowwise(
    state: Stored, shares: Sequence[float], blocks: Sequence[Block], advance: Advance
) -> None:
    """The mean of the column shards' state, by their widths, is that of whole rows."""
    rows, dims = state.shape[0] // len(shares), len(state.shape)
    for (first,), values, _, chosen in blocks:
        if chosen is None:  # the table may have grown
            values = values[: max(0, rows - first)]
        values = values.zero_().view((len(values), 1)[:dims])
        for number, share in enumerate(shares):
            own = None if chosen is None else chosen + number * rows
            state.read([Block((first + number * rows, 0)[:dims], values, False, own)], share=share)
        advance(values.nbytes)
