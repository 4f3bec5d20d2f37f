"""What a checkpoint holds of a model and its optimizers, under the unsharded model's names."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.optim import Optimizer

from shardemb.engine.table import ShardedTable, table_of
from shardemb.layout.grid import is_replicated
from shardemb.state.names import group_of, is_dtensor, parameter_keys, unsharded_state
from shardemb.state.optimizers import ELEMENTWISE, ROWWISE, name_of, parameters_of
from shardemb.state.storage import Block, Spread


class Contents:
    def __init__(self, model: nn.Module) -> None:
        self.rank = group_of(model).rank
        self.tensors: dict[str, Spread] = {}
        self.objects: dict[str, Any] = {}
        self.tables: dict[str, ShardedTable] = {}
        self.aliases: dict[str, str] = {}  # for a table that modules share: its first key
        self.dense: dict[str, tuple[str, Any]] = {}  # the key in `state_dict()`, and the value
        state = unsharded_state(model)
        # After `state_dict()`, which makes FSDP put back the Parameters that optimizers hold.
        self.keys = parameter_keys(model)
        for key, (own_key, value) in state.items():
            if not isinstance(value, ShardedTable):
                self.dense[key] = own_key, value
                plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
                if plain and not key.endswith("_extra_state"):
                    self.tensors[key] = self.spread(key, value, value)  # type: ignore[arg-type]
                else:
                    self.objects[key] = value
            elif self.keys[value.parameter] != key:
                self.aliases[key] = self.keys[value.parameter]
            else:
                self.tables[key] = value
                self.tensors[key] = self.spread(key, value.parameter, value.parameter.detach())

    def spread(
        self, key: str, like: torch.Tensor, values: torch.Tensor, kind: str = ELEMENTWISE
    ) -> Spread:
        """Where `values` lie in the unsharded model: they are `like` a Parameter, or its state."""
        if values.is_meta:
            raise ValueError(f"{key!r} is on the meta device: call to_empty(device=...) first")
        table = table_of(like)
        if table is None:
            whole = [Block((0,) * values.dim(), values, self.rank == 0)]
            blocks = _dtensor_blocks(key, values) if is_dtensor(values) else whole
            return Spread(values.shape, values.dtype, blocks)
        written = self.rank == 0 or not is_replicated(table.grid)
        if kind == ROWWISE:
            parts = values.split([len(rows) for rows, _ in table.rectangles] or [0])
            blocks = [
                Block((rows.start,), part, written and columns.start == 0)
                for (rows, columns), part in zip(table.rectangles, parts, strict=False)
            ]
            return Spread((table.rows if table.dim else 0,), values.dtype, blocks)
        blocks = [
            Block((rows.start, columns.start), view, written)
            for (rows, columns), view in zip(table.rectangles, table.views(values), strict=True)
        ]
        return Spread((table.rows, table.dim), values.dtype, blocks)

    def groups_of(self, optimizer: Optimizer) -> list[list[str]]:
        """The keys of the Parameters in each of an optimizer's groups."""
        for parameter in parameters_of(optimizer):
            if parameter not in self.keys:
                raise ValueError(
                    f"{name_of(optimizer)} holds a Parameter of shape {tuple(parameter.shape)} "
                    "that is not the model's, so it has no key"
                )
        return [[self.keys[p] for p in group["params"]] for group in optimizer.param_groups]


def state_key(number: int, key: str, field: str) -> str:
    return f"shardemb/optimizers/{number}/{key}/{field}"


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """All but the Parameters, and the choice of kernels, which may not suit the next machine."""
    skipped = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
    return {name: value for name, value in group.items() if name not in skipped}


def serialized(value: Any, what: str) -> bytes:
    """Refuses now what `load` would refuse later."""
    # A scheduler that computes with numpy leaves its scalars in the learning rate.
    value = torch.utils._pytree.tree_map_only(np.generic, np.generic.item, value)
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except Exception as error:
        raise TypeError(
            f"{what} may hold only what torch.load(weights_only=True) reads, such as tensors, "
            f"numbers, strings, lists and dicts: {error}"
        ) from error
    return stream.getvalue()


def _dtensor_blocks(key: str, tensor: Any) -> list[Block]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{key!r} is a DTensor of partial sums")
    coordinate = tensor.device_mesh.get_coordinate() or ()
    copies = [at for at, p in zip(coordinate, tensor.placements, strict=False) if p.is_replicate()]
    items: list[Any] = create_default_local_save_plan({key: tensor}, False).items
    local = tensor.to_local().detach()
    return [Block(item.tensor_data.chunk.offsets, local, not any(copies)) for item in items]
