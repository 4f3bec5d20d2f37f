"""Another program's optimizer state for one Parameter, as our optimizer's fields."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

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
# The state of torch's optimizers, which most make only in their first step. A name after a colon is
# that of the option that asks for the field.
_TORCH_STATE: dict[type[Optimizer], str] = {
    torch.optim.Adadelta: "square_avg acc_delta",
    torch.optim.Adagrad: "sum",
    torch.optim.Adam: "exp_avg exp_avg_sq max_exp_avg_sq:amsgrad",
    torch.optim.Adamax: "exp_avg exp_inf",
    torch.optim.ASGD: "ax eta mu",
    torch.optim.NAdam: "exp_avg exp_avg_sq mu_product",
    torch.optim.RAdam: "exp_avg exp_avg_sq",
    torch.optim.RMSprop: "square_avg momentum_buffer:momentum grad_avg:centered",
    torch.optim.Rprop: "prev step_size",
    torch.optim.SGD: "momentum_buffer:momentum",
    torch.optim.SparseAdam: "exp_avg exp_avg_sq",
}


def needed_fields(optimizer: Optimizer, group: Mapping[str, Any]) -> Mapping[str, bool] | None:
    """Beside "step", each with whether it has one value per row. None for an unknown optimizer."""
    if isinstance(optimizer, TableOptimizer):
        return optimizer.state_names
    for kind, fields in _TORCH_STATE.items():
        if isinstance(optimizer, kind):
            parts = (field.partition(":") for field in fields.split())
            return {name: False for name, _, option in parts if not option or group[option]}
    return None


def matched_fields(
    optimizer: Optimizer, group: Mapping[str, Any], key: str, stored: Collection[str]
) -> dict[str, tuple[str, bool]]:
    """For each stored field: the optimizer's name for it, and whether it has one value per row."""
    if (needed := needed_fields(optimizer, group)) is None:
        needed = dict.fromkeys(set(stored) - {"momentum1", "momentum2"}, False)
    found = {
        next((own for own in _OTHER_NAMES.get(name, ()) if own in stored), name): (name, rowwise)
        for name, rowwise in needed.items()
    }
    if found.keys() != set(stored):
        raise ValueError(
            f"the checkpoint's state of {key!r} is {sorted(stored)}, which is not that of "
            f"{name_of(optimizer)}: give the optimizer of the same rule, or leave it out"
        )
    return found


def column_shares(state: Stored, weight: Stored) -> list[float] | None:
    """Row-wise state has all rows once for each column shard. Each one's share of the width."""
    rows = weight.shape[0]
    count = state.shape[0] // rows if rows and state.shape else 1
    if not count or state.shape not in ((count * rows,), (count * rows, 1)):
        return None
    columns = sorted({(c.offsets[1], c.sizes[1]) for c in weight.chunks})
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
