"""Errors for the ways in which torch's own parts would corrupt shards, or leave them untrained."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from shardemb.engine.table import ShardedTable, table_of

Stock = nn.Embedding | nn.EmbeddingBag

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
_replaced: weakref.WeakSet[nn.Module] = weakref.WeakSet()
stock_hooks: set[Callable[..., None]] = set()


@functools.cache
def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs as a wrapper takes its module, which is before DDP broadcasts the parameters."""
    if child is None or not isinstance(parent, (DistributedDataParallel, nn.DataParallel)):
        return
    ignored = getattr(parent, "parameters_to_ignore", ())
    if any(table_of(value) and key not in ignored for key, value in child.named_parameters()):
        raise RuntimeError(_refusal(parent))


def _refusal(wrapper: nn.Module) -> str:
    return DATA_PARALLEL if isinstance(wrapper, nn.DataParallel) else DISTRIBUTED_DATA_PARALLEL


def check_convertible(model: nn.Module, stock: Mapping[str, Stock]) -> None:
    """Refuse a model that would not be the same one with these modules replaced."""
    for path, module in stock.items():
        if problem := _problem_of(module):
            raise problem[0](f"can't shard {path!r}: {problem[1]}")
    holders = {id(part): path for path, module in stock.items() for part in (module, module.weight)}
    for path, other in model.named_modules():
        wrapper = isinstance(other, (nn.DataParallel, DistributedDataParallel))
        if wrapper and any(id(parameter) in holders for parameter in other.parameters()):
            raise RuntimeError(_refusal(other))
        for name, parameter in other.named_parameters(path, recurse=False):
            if id(parameter) in holders and not isinstance(other, Stock):
                raise ValueError(
                    f"can't shard {holders[id(parameter)]!r}: its weight is tied to {name!r}. "
                    "Untie them, and compute that layer with the table's scores(query)."
                )
        for name, value in vars(other).items() if not isinstance(other, Stock) else ():
            for leaf in () if name in ("_modules", "_parameters") else tree_leaves(value):
                if held := holders.get(id(leaf.__self__ if inspect.ismethod(leaf) else leaf)):
                    raise ValueError(
                        f"can't shard {held!r}: {type(other).__name__}.{name} also refers to it, "
                        "and would keep the unsharded one. Use an nn.ModuleList or nn.ModuleDict."
                    )


def _problem_of(module: Stock) -> tuple[type[Exception], str] | None:
    kind = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    weight = module.weight
    plain = list(module.state_dict()) == ["weight"] and type(weight) is nn.Parameter
    if not plain or getattr(module.forward, "__func__", None) is not kind.forward:
        return TypeError, (
            f"{type(module).__name__} has a forward or state of its own, which would be lost. "
            f"Give it an nn.{kind.__name__} as a submodule instead."
        )
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return ValueError, "its weight has a gradient hook, which expects the whole table."
    if _successor(weight) is not None and module not in _replaced:
        return ValueError, (
            "it shares its weight with a module that an earlier call has sharded. Call "
            "parallelize once, on a model that holds both."
        )
    return None


def supersede(module: Stock, table: ShardedTable) -> None:
    """From now on, an optimizer that steps the weight in place of `table` gets an error."""
    watch_stock_optimizers(_check_optimizer)
    _replaced.add(module)
    weight = module.weight
    _superseded[id(weight)] = weakref.ref(table)
    weakref.finalize(weight, _superseded.pop, id(weight), None)


def _successor(weight: torch.Tensor) -> ShardedTable | None:
    return _superseded[id(weight)]() if id(weight) in _superseded else None


def watch_stock_optimizers(hook: Callable[[Any, Any, Any], None]) -> None:
    """Call `hook` before each step of any optimizer; shardemb's own may leave it out."""
    if hook not in stock_hooks:
        stock_hooks.add(hook)
        register_optimizer_step_pre_hook(hook)


def _check_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups if _superseded else ():
        for weight in group["params"]:
            table = _successor(weight)
            if table is not None and weight.grad is None and table.parameter.grad is not None:
                raise RuntimeError(
                    f"this optimizer holds the weight that table {table.name!r} had before "
                    "shardemb.parallelize, so it would not train it. Create optimizers afterwards."
                )
