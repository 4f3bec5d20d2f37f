"""How an optimizer's state lies over a Parameter, so that it can follow it to another layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.optim import Optimizer

from shardemb.checkpoint.names import is_dtensor
from shardemb.optim.base import TableOptimizer
from shardemb.optim.combined import Combined
from shardemb.optim.fused import FusedOptimizer
from shardemb.optim.optimizers import SGD
from shardemb.runtime import private
from shardemb.table.sharded_table import table_of
from shardemb.tensor.operands import own_part
from shardemb.tensor.sharded import Sharded, ShardedTensor

Optimizers: TypeAlias = Optimizer | Iterable[Optimizer]

# Checkpoints hold these words.
ELEMENTWISE, ROWWISE, SCALAR, OTHER = "elementwise", "rowwise", "scalar", "other"


class Field(NamedTuple):
    """One item of a Parameter's state. `value` is None where the values lie in shards."""

    kind: str
    dtype: torch.dtype | None = None
    sparse: bool = False
    value: Any = None


Fields: TypeAlias = dict[str, Field]


def listed(optimizers: Optimizers) -> list[Optimizer]:
    """Those that hold the state: a `Combined` gives its parts, and a trainer's wrapper its own."""
    given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    found: list[Optimizer] = []
    for optimizer in given:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizers must hold Optimizers, not {type(optimizer).__name__}")
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(f"{name_of(optimizer)} shards its state in a way of its own")
        inner = getattr(optimizer, "optimizer", None)
        if isinstance(inner, Optimizer) and _has_only_state_of(optimizer, inner):
            found += listed(inner)
        else:
            found += listed(optimizer.parts) if isinstance(optimizer, Combined) else [optimizer]
    return list(dict.fromkeys(found))


def _has_only_state_of(wrapper: Optimizer, inner: Optimizer) -> bool:
    """A trainer's wrapper passes `state` on, while one such as Lookahead keeps its own."""
    if isinstance(inner, Combined):
        return type(wrapper.state) is type(inner.state)
    return wrapper.state is inner.state


def was_saved_as(name: str, saved: str, given: Iterable[object]) -> bool:
    """Checkpoints of release 0.1 may name a wrapper that was `given` around the optimizer."""
    wrappers = (type(one).__name__ for one in given if hasattr(one, "optimizer"))
    return saved in (name, "AcceleratedOptimizer", f"Lightning{name}", *wrappers)


def name_of(optimizer: Optimizer) -> str:
    """As a user knows it, and as checkpoints hold it."""
    kind = type(optimizer)
    if kind.__module__ == SGD.__module__:
        return f"shardemb.optim.{kind.__name__.removeprefix('Sharded')}"
    return ("shardemb.optim." if isinstance(optimizer, FusedOptimizer) else "") + kind.__name__


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def fields_of(optimizer: Optimizer, parameter: torch.Tensor, name: str) -> Fields:
    """This rank's state of a Parameter. State that can't follow its shards is refused."""
    table = table_of(parameter)
    refusal = f"{name_of(optimizer)}'s state for {'table ' if table else ''}{name!r} can't be moved"
    if table and isinstance(optimizer, TableOptimizer):
        state = optimizer.current_state(table)
    else:
        state = optimizer.state.get(parameter, {})
    fields = {}
    for key, value in state.items():
        if value is None:
            continue
        if isinstance(value, (int, float, str)):
            fields[key] = scalar_field(value)
        elif isinstance(optimizer, TableOptimizer) and optimizer.state_names.get(key):
            fields[key] = Field(ROWWISE, value.dtype)
        elif isinstance(optimizer, TableOptimizer) and value.dim():
            fields[key] = Field(ELEMENTWISE, value.dtype)
        elif torch.is_tensor(value) and value.dim() and value.shape == parameter.shape:
            fields[key] = Field(ELEMENTWISE, value.dtype, value.is_sparse)
        elif torch.is_tensor(value) and value.shape in ((), (1,)) and not is_dtensor(value):
            fields[key] = scalar_field(value)
        elif is_dtensor(parameter) or any(
            isinstance(v, Sharded) for v in private.tree_leaves(value)
        ):
            raise ValueError(f"{refusal}: {key!r} is neither one number nor like the Parameter")
        else:
            fields[key] = Field(OTHER, value=value)
    return fields


def scalar_field(value: Any) -> Field:
    if torch.is_tensor(value):
        return Field(SCALAR, value.dtype, value=value.tolist())
    return Field(SCALAR, value=value)


def in_common(fields: Fields) -> dict[str, Field]:
    """What the ranks must agree on of a table's state."""
    return {key: field for key, field in fields.items() if field.kind != OTHER}


def in_shards(fields: Fields) -> Fields:
    return {key: field for key, field in fields.items() if field.kind in (ELEMENTWISE, ROWWISE)}


def in_place_of(parameter: torch.Tensor, value: Any) -> Any:
    """Local. This rank's part of a table's state that is whole. Anything else as it is."""
    is_table = isinstance(parameter, ShardedTensor) and not parameter._place.is_list
    if not is_table or type(value) is not torch.Tensor or value.shape != parameter.shape:
        return value
    return own_part(value, parameter._place, parameter.device)  # type: ignore[attr-defined]


def dense_state(optimizer: Optimizer, parameter: torch.Tensor, key: str) -> torch.Tensor:
    """The values of a field that lies in shards, to be read. They may lie in an earlier layout."""
    return in_place_of(parameter, optimizer.state[parameter][key]).to_dense().detach().contiguous()


def new_state(
    optimizer: Optimizer,
    group: dict[str, Any],
    parameter: torch.Tensor,
    fields: Fields,
    tensors: dict[str, torch.Tensor],
) -> dict[str, Any]:
    """A Parameter's state. `tensors` has the values of the fields that lie in shards."""
    old, new = optimizer.state.get(parameter, {}), {}
    # As in torch, the step count stays on the host unless the update reads it on the device.
    on_device = (
        isinstance(optimizer, TableOptimizer) or group.get("capturable") or group.get("fused")
    )
    for key, field in fields.items():
        if key in tensors:
            new[key] = _sparse(tensors[key]) if field.sparse else tensors[key]
        elif field.dtype is not None:
            device = parameter.device if on_device or key != "step" else torch.device("cpu")
            new[key] = torch.tensor(field.value, dtype=field.dtype, device=device)
            if fits(old.get(key), new[key].shape, field.dtype, device):
                new[key] = old[key].copy_(new[key])
        else:
            new[key] = private.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to(parameter.device), field.value
            )
    return new


def _sparse(values: torch.Tensor) -> torch.Tensor:
    if isinstance(values, ShardedTensor):
        return ShardedTensor(values._local.to_sparse(1), values._place)
    return values.to_sparse(1)


def set_state(optimizer: Optimizer, parameter: torch.Tensor, state: dict[str, Any]) -> None:
    """Replace a Parameter's state. This allocates nothing, so it can't fail on one rank alone."""
    optimizer.state.pop(parameter, None)
    if state:
        optimizer.state[parameter] = state


def fits(value: Any, shape: Sequence[int], dtype: torch.dtype | None, device: torch.device) -> bool:
    """Whether a tensor can be filled in place, which keeps a captured CUDA graph valid."""
    return (
        torch.is_tensor(value)
        and not value.is_sparse
        and (value.shape, value.dtype, value.device) == (tuple(shape), dtype, device)
    )
