"""Errors for the ways in which torch's own parts would corrupt shards, or leave them untrained."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardemb.engine.table import ShardedTable, table_of

DATA_PARALLEL = (
    "nn.DataParallel can't hold a sharded table: shardemb needs one process for each GPU. "
    "Start them with torchrun, and use shardemb.data_parallel(model)."
)
DISTRIBUTED_DATA_PARALLEL = (
    "DistributedDataParallel would overwrite every rank's shards with rank 0's. "
    "Use shardemb.data_parallel(model), which leaves the tables out."
)
REPLACED = (
    "something has replaced the Parameter of a sharded table, as FSDP does. Keep it from the "
    "tables: fully_shard(model, ignored_params=set(shardemb.table_parameters(model)))."
)

# By id: a weight that `parallelize` took out of a model, while it lives, and its table.
_superseded: dict[int, weakref.ref[ShardedTable]] = {}


@functools.cache
def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs as a wrapper takes its module, which is before DDP broadcasts the parameters."""
    if child is None or not isinstance(parent, (DistributedDataParallel, nn.DataParallel)):
        return
    ignored = getattr(parent, "parameters_to_ignore", ())
    if any(table_of(value) and key not in ignored for key, value in child.named_parameters()):
        raise RuntimeError(refusal(parent))


def refusal(wrapper: nn.Module) -> str:
    return DATA_PARALLEL if isinstance(wrapper, nn.DataParallel) else DISTRIBUTED_DATA_PARALLEL


def supersede(weight: torch.Tensor, table: ShardedTable) -> None:
    """From now on, an optimizer that steps `weight` in place of `table` gets an error."""
    _watch_optimizers()
    _superseded[id(weight)] = weakref.ref(table)
    weakref.finalize(weight, _superseded.pop, id(weight), None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups if _superseded else ():
        for weight in group["params"]:
            table = _superseded[id(weight)]() if id(weight) in _superseded else None
            if table is not None and weight.grad is None and table.parameter.grad is not None:
                raise RuntimeError(
                    f"this optimizer holds the weight that table {table.name!r} had before "
                    "shardemb.parallelize, so it would not train it. Create optimizers afterwards."
                )
