"""DistributedDataParallel for the parts of a model that are not sharded."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardemb.layout.grid import is_replicated
from shardemb.nn.convert import dense_parameters
from shardemb.nn.ddp_features import BesideTables, meet_before_broadcast
from shardemb.runtime import private
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import ShardedTable, table_of
from shardemb.tensor.sharded import Sharded
from shardemb.tensor.whole import scatter


def data_parallel(model: nn.Module, **ddp_options: Any) -> nn.Module:
    """Collective. `DistributedDataParallel` for everything that is not a table.

    Args:
        model: a model whose tables are sharded already.
        ddp_options: those of `DistributedDataParallel`. `process_group` is the tables' by default.
            With `find_unused_parameters` or `static_graph`, the dense gradients are averaged
            after the model's backward instead of during it, and DDP's warning that it found no
            unused parameters is a false positive.

    Returns:
        The wrapped model, with rank 0's dense values and replicated tables. Where no dense
        Parameter is trained, or there is no process group, that is `model` itself, with a
        `no_sync()` that does nothing.

    Raises:
        ValueError: if a table has `grad_reduction="sum"`, or is trained on other ranks than those
            of `process_group`.
        RuntimeError: if a table was sharded before the present process group was made, or if the
            group can't move tensors of the model's device.

    Example:
        >>> model = shardemb.data_parallel(shardemb.parallelize(model, "row"))
    """
    named = model.named_parameters(remove_duplicate=False)
    tables = {name: table for name, value in named if (table := table_of(value))}
    for table in tables.values():
        table.group.enter_quietly("data_parallel")
        ddp_options.setdefault("process_group", table.group.given)
    group = Group(ddp_options.get("process_group"))
    dense = dense_parameters(model)
    devices = {parameter.device for parameter in dense if parameter.requires_grad}
    for device in devices:
        group.use_device(device)
    group.enter("data_parallel")
    delayed = ddp_options.get("delay_all_reduce_named_params") or ()
    group.together(lambda: _check(tables.values(), devices, group, delayed))
    if ddp_options.get("init_sync", True):
        _copy_replicas(dict.fromkeys(tables.values()))
    if dist.is_initialized() and devices:
        hide_sharded_from_ddp(model)
        exchanges = bool(tables) and group.size > 1
        wrapper = _wrapper_type(exchanges, ddp_options)(model, **ddp_options)
        for own in dict.fromkeys(table.group for table in tables.values() if exchanges):
            wrapper.register_forward_pre_hook(functools.partial(meet_before_broadcast, own))
        return wrapper
    buffers = [buffer for buffer in model.buffers() if not isinstance(buffer, Sharded)]
    for tensor in (*dense, *buffers) if group.size > 1 else ():
        tensor.detach().copy_(group.broadcast_object(tensor.detach().cpu()))
    model.no_sync = contextlib.nullcontext  # type: ignore[assignment]
    return model


def hide_sharded_from_ddp(model: nn.Module) -> None:
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    private.hide_from_ddp(model, [name for name, value in named if isinstance(value, Sharded)])


def _wrapper_type(exchanges: bool, options: dict[str, Any]) -> type[nn.Module]:
    if not exchanges:
        return DistributedDataParallel
    if options.get("find_unused_parameters") or options.get("static_graph"):
        return _ReducesLast
    return BesideTables


def _copy_replicas(tables: Iterable[ShardedTable]) -> None:
    """Collective. Give all ranks rank 0's values of the replicated tables, as DDP would."""
    for table in tables:
        if table.group.size > 1 and is_replicated(table.grid) and table.local.numel():
            # Through `data`, since rank 0's values stay as they are, and so does their history.
            scatter(table.local.data, table.place, table.local)


def _check(
    tables: Iterable[ShardedTable],
    devices: Iterable[torch.device],
    group: Group,
    delayed: Iterable[tuple[str, nn.Parameter]],
) -> None:
    for name, parameter in delayed:
        if table_of(parameter):
            raise ValueError(
                f"delay_all_reduce_named_params has the table {name!r}, whose gradient DDP must "
                "not average. List only shardemb.dense_parameters(model)."
            )
    for device in devices:
        group.require_device(device)
    for table in tables:
        if not table.mean:
            raise ValueError(
                f'table {table.name!r} has grad_reduction="sum", but data_parallel averages the '
                "other gradients, so the two would not be those of one loss"
            )
        if table.group != group and table.parameter.requires_grad:
            theirs, ours = _members(table.group), _members(group)
            if theirs != ours:
                raise ValueError(
                    f"table {table.name!r} is sharded over the ranks {theirs}, but process_group "
                    f"has {ours}, so copies of the model would drift apart. Use one group for both."
                )


def _members(group: Group) -> list[int]:
    return sorted(dist.get_process_group_ranks(group.given or dist.group.WORLD))


class _ReducesLast(private.WrappingDDP, BesideTables):
    """Starts DDP's all-reduces after the collectives of the tables' backward, on every rank.

    DDP starts one as soon as a bucket of gradients is complete, and an unused Parameter is complete
    from the start. So ranks that use different Parameters would interleave the two differently,
    which deadlocks NCCL even if they run on different groups.
    """

    def wrap_forward(self, forward: Callable[[], Any]) -> Any:
        trained = [p for p in dense_parameters(self.module) if p.requires_grad]
        if not (trained and torch.is_grad_enabled()):
            return forward()
        # No gradient is complete until the gate's backward has run. Autograd runs the newest ready
        # node first, so the gate, which is older than the model's nodes, runs after them all.
        gate = _open_gate(trained)
        return _behind(gate, forward())


@private.not_compiled
def _open_gate(parameters: list[nn.Parameter]) -> torch.Tensor:
    return _Gate.apply(*parameters)


@private.not_compiled
def _behind(gate: torch.Tensor, output: Any) -> Any:
    """`output`, with an edge to `gate` from each tensor that DDP would find in it."""

    def link(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _Link.apply(value, gate) if value.requires_grad else value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for name in (field.name for field in dataclasses.fields(value)):
                object.__setattr__(value, name, _behind(gate, getattr(value, name)))
        elif isinstance(value, (dict, list)):  # a subclass that torch doesn't take apart
            value = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                value[key] = _behind(gate, value[key])
        return value

    return private.tree_map(link, output)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, ...]:
        # Given no gradient, DDP still counts a Parameter as unused.
        return (None,) * len(ctx.needs_input_grad)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        # A gradient on the gate's device puts its backward in that device's queue.
        ctx.nothing = gate.detach()
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return gradient, ctx.nothing
