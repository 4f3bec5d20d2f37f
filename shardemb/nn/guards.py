"""Errors for the ways in which torch's own parts would corrupt shards, or leave them untrained."""

from __future__ import annotations

import functools
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardemb.engine.fusion import send_waiting_on
from shardemb.engine.table import ShardedTable, table_of
from shardemb.nn import optimizer_state, torch_optimizers
from shardemb.runtime import callers, private

DATA_PARALLEL = (
    "nn.DataParallel can't hold a sharded table: shardemb needs one process for each GPU. "
    "Start them with torchrun, and use shardemb.data_parallel(model)."
)
_DISTRIBUTED_DATA_PARALLEL = (
    "DistributedDataParallel would overwrite every rank's shards with rank 0's. "
    "Use shardemb.data_parallel(model), which leaves the tables out."
)
# The Trainer comes first, since it calls accelerate.
_TRAINERS = {
    "transformers.trainer": "transformers.ShardedTrainer",
    "accelerate.accelerator": "accelerate.ShardedAccelerator",
    "lightning.pytorch.strategies.ddp": "lightning.ShardedStrategy",
    "pytorch_lightning.strategies.ddp": "lightning.ShardedStrategy",
}
REPLACED = (
    "something has replaced the Parameter of a sharded table, as FSDP and functional_call do. "
    "Give them only shardemb.dense_parameters(model), as in "
    "fully_shard(model, ignored_params=set(shardemb.table_parameters(model)))."
)
TRACED = (
    "a sharded table can't be traced, scripted or exported, since its lookups are made by all "
    "ranks together. Use shardemb.unshard(model), which gives a copy in plain torch."
)
TRANSFORMED = (
    "torch.func's transforms can't see through a sharded table's collectives. Look the rows up "
    "outside the transformed function, or transform shardemb.unshard(model)."
)
_PARAMETRIZED = (
    "a sharded table can't be parametrized or pruned, since each lookup would need all of it. "
    "Apply the function to the looked-up rows, or give the module to parallelize's `ignore`."
)
_REPARAMETRIZING = {
    f"torch.nn.utils.{name}" for name in ("parametrizations", "prune", "weight_norm")
}


class _Superseded(NamedTuple):
    """A weight that `parallelize` took out of a model."""

    weight: weakref.ref[torch.Tensor]
    table: weakref.ref[ShardedTable]
    module: weakref.ref[nn.Module]  # while it lives, a program may train it beside the table
    fresh: bool  # it had no gradient


_superseded: dict[int, _Superseded] = {}  # by the weight's id, while that lives


@functools.cache
def install() -> None:
    """Called for every sharded module, so that a program without one meets no hook of ours."""
    nn.modules.module.register_module_module_registration_hook(_check_wrapper)
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
    if isinstance(optimizer, optimizer_state.Delegating):
        return None
    check_optimizer(optimizer)
    if not torch.compiler.is_compiling():
        optimizer_state.check(optimizer)
        send_waiting_on(p for group in optimizer.param_groups for p in group["params"])
    return torch_optimizers.before_step(optimizer, args, kwargs)


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs as a wrapper takes its module, which is before DDP broadcasts the parameters."""
    if child is None or not isinstance(parent, (DistributedDataParallel, nn.DataParallel)):
        return
    ignored = getattr(parent, "parameters_to_ignore", ())
    if _trainers_refusal() and not callers.running("shardemb.nn.data_parallel"):
        ignored = ()  # the trainer would still clip, save and load the shards as if they were whole
    if any(table_of(value) and key not in ignored for key, value in child.named_parameters()):
        raise RuntimeError(refusal(parent))


def refuse_transforms() -> None:
    if private.is_traced():
        raise RuntimeError(TRACED)
    if private.is_transformed():
        raise RuntimeError(TRANSFORMED)


def refuse_reparametrization(caller: FrameType) -> None:
    """When a module's `.weight` or `.shard` is asked for."""
    if callers.module_of(caller) in _REPARAMETRIZING:
        raise RuntimeError(_PARAMETRIZED)


def refuse_parametrization() -> None:
    """When a module is asked whether it has any."""
    if callers.running("torch.nn.utils.parametrize", "register_parametrization"):
        raise RuntimeError(_PARAMETRIZED)


def refuse_export() -> None:
    if torch.compiler.is_exporting():
        raise RuntimeError(TRACED)


def refusal(wrapper: nn.Module) -> str:
    return DATA_PARALLEL if isinstance(wrapper, nn.DataParallel) else refusal_of_ddp()


def refusal_of_ddp() -> str:
    return _trainers_refusal() or _DISTRIBUTED_DATA_PARALLEL


def _trainers_refusal() -> str | None:
    for module, remedy in _TRAINERS.items():
        if callers.running(module):
            return (
                "this trainer would treat each rank's shards as the whole table. Use "
                f"shardemb.integrations.{remedy} in its place, and give that the model "
                "without data_parallel."
            )
    return None


def supersede(module: nn.Module, weight: torch.Tensor, table: ShardedTable) -> None:
    """From now on, an optimizer that steps one of the two in place of the other gets an error."""
    ref = weakref.ref
    _superseded[id(weight)] = _Superseded(ref(weight), ref(table), ref(module), weight.grad is None)
    weakref.finalize(weight, _superseded.pop, id(weight), None)


def successor(weight: torch.Tensor) -> ShardedTable | None:
    return _superseded[id(weight)].table() if id(weight) in _superseded else None


def step_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler watches its steps, apart from the one hook of `install`."""
    return private.step_is_observed(optimizer, ignored_hooks=1)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Raise if it holds a weight that `parallelize` replaced, or the model still trains one."""
    for old, new, module, fresh in list(_superseded.values()):
        weight, table = old(), new()
        if weight is None or table is None:
            continue
        is_stray = fresh and weight.grad is not None and module() is None
        if not is_stray and (weight.grad is None) == (table.parameter.grad is None):
            continue
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if weight.grad is None and id(weight) in held and id(table.parameter) not in held:
            raise RuntimeError(
                f"this optimizer holds the weight that table {table.name!r} had before "
                "shardemb.parallelize, so it would not train it. Create optimizers afterwards."
            )
        beside = fresh and id(table.parameter) in held and id(weight) not in held
        if weight.grad is not None and beside:
            raise RuntimeError(
                f"the weight that table {table.name!r} had before shardemb.parallelize has a "
                "gradient: the program still reaches the old module or its weight, from outside "
                "the model. Take the module's .weight after parallelize."
            )
