"""The unsharded model's state dict, to and from a sharded model."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardemb.engine.table import ShardedTable
from shardemb.engine.whole import gather, scatter
from shardemb.state.names import group_of, is_dtensor, load_dense, module_versions, unsharded_state


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Collective. The unsharded model's keys, as CPU copies; with `rank0_only`, others get `{}`."""
    wanted = not rank0_only or group_of(model).rank == 0
    gathered: dict[ShardedTable, torch.Tensor | None] = {}
    state: Any = OrderedDict()
    state._metadata = module_versions(model)
    for key, (_, value) in unsharded_state(model).items():
        if isinstance(value, ShardedTable):
            if value not in gathered:
                gathered[value] = gather(value, torch.device("cpu"), everywhere=not rank0_only)
            state[key] = gathered[value]
        elif isinstance(value, torch.Tensor):
            whole = value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]
            state[key] = whole.to("cpu", copy=True) if wanted else None
        else:
            state[key] = copy.deepcopy(value)
    return state if wanted else {}


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Collective. Set the model from rank 0's `state`, an unsharded model's state dict."""
    group, targets = group_of(model), unsharded_state(model)
    given = state if group.rank == 0 else {}

    def check() -> None:
        for key, (_, target) in targets.items():
            if getattr(getattr(target, "parameter", target), "is_meta", False):
                raise ValueError(f"{key!r} is on the meta device: call to_empty(device=...) first")
        if group.rank == 0:
            _check(given, targets)

    group.together(check)
    assert given is not None
    dense = {}
    for key, (own_key, target) in targets.items():
        if isinstance(target, ShardedTable):
            scatter(target, given.get(key))
            torch.autograd.graph.increment_version(target.parameter)
            continue
        value = given.get(key)
        # A copy, since pickling a view would send all that it is a view of.
        value = value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
        dense[own_key] = _like(target, group.broadcast_object(value))
    load_dense(model, dense, group.broadcast_object(getattr(given, "_metadata", {})))


def _like(target: Any, whole: Any) -> Any:
    if not is_dtensor(target):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)


def _check(state: Mapping[str, Any] | None, targets: Mapping[str, tuple[str, object]]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict, not {type(state).__name__}")
    missing = [key for key in targets if key not in state]
    unknown = [key for key in state if key not in targets]
    if missing or unknown:
        raise KeyError(f"the state lacks the keys {missing} and has the unknown keys {unknown}")
    for key, (_, target) in targets.items():
        value = state[key]
        if isinstance(target, ShardedTable):
            shape, like = (target.rows, target.dim), target.parameter
        elif isinstance(target, torch.Tensor):
            shape, like = target.shape, target  # type: ignore[assignment]
        else:
            continue
        if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != like.layout:
            raise TypeError(f"{key!r} must be a tensor with values, of layout {like.layout}")
        if value.is_floating_point() != like.is_floating_point():
            raise TypeError(f"{key!r} is {value.dtype}, but the model's is {like.dtype}")
        if value.shape != shape:
            raise ValueError(f"{key!r} has shape {tuple(value.shape)}, not {tuple(shape)}")
