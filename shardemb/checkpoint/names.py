"""The names that a model's parts have in the unsharded model."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardemb.layout.table import Table
from shardemb.nn.collection import CollectionTable
from shardemb.nn.holder import ParametersOnly
from shardemb.nn.module import HeldTable, ShardedModule, sharded_modules
from shardemb.runtime import private
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import ShardedTable
from shardemb.tensor.sharded import ShardedTensor

# Where torch.compile and the activation checkpoint wrapper keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def module_prefixes(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By each module's prefix in `state_dict()`: the module, and its prefix without wrappers."""
    found: dict[str, tuple[nn.Module, str]] = {}

    def visit(module: nn.Module, actual: str, plain: str) -> None:
        found[actual] = module, plain
        for name, child in private.children_by_name(module).items():
            wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
            # The checkpoint wrapper takes its name out of `state_dict()` itself.
            inner = actual if name == _WRAPPED[1] else f"{actual}{name}."
            own = child._table.name if isinstance(child, CollectionTable) else name  # unescaped
            visit(child, inner, plain if wrapped else f"{plain}{own}.")

    visit(model, "", "")
    return found


def unsharded_state(model: nn.Module) -> dict[str, tuple[str, Any]]:
    """By the unsharded model's keys, in its order: the key in `state_dict()`, and the value.

    A table's value is its ShardedTable.
    """
    prefixes, found = module_prefixes(model), {}
    for key, value in model.state_dict(destination=ParametersOnly()).items():
        ends = [at + 1 for at, character in enumerate(key) if character == "."]
        prefix = next(key[:end] for end in reversed([0, *ends]) if key[:end] in prefixes)
        table = value._table() if isinstance(value, ShardedTensor) else None
        found[prefixes[prefix][1] + key[len(prefix) :]] = key, table or value
    return found


def named_tables(model: nn.Module) -> dict[str, ShardedTable]:
    """By key without `.weight`. A table that modules share comes once for each."""
    return {_table_name(key, held): held.table for key, held in _held_tables(model)}


def table_keys(model: nn.Module) -> list[str]:
    """The keys of the tables that are looked up, without those of output layers."""
    found = module_prefixes(model).values()
    heads = {prefix + "weight" for module, prefix in found if isinstance(module, nn.Linear)}
    return [key for key, _ in _held_tables(model) if key not in heads]


def distinct_tables(model: nn.Module) -> dict[ShardedTable, Table]:
    """Each table once, described under its first name in the model."""
    specs: dict[ShardedTable, Table] = {}
    for key, held in _held_tables(model):
        specs.setdefault(held.table, dataclasses.replace(held.spec, name=_table_name(key, held)))
    return specs


def parameter_keys(model: nn.Module) -> dict[torch.Tensor, str]:
    """Each Parameter's first key in the unsharded model."""
    keys: dict[torch.Tensor, str] = {}
    for key, held in _held_tables(model):
        keys.setdefault(held.table.parameter, key)
    for module, plain in module_prefixes(model).values():
        for name, parameter in module.named_parameters(recurse=False):
            keys.setdefault(parameter, plain + name)
    return keys


def _held_tables(model: nn.Module) -> Iterator[tuple[str, HeldTable]]:
    """Each module's tables, with their unsharded keys."""
    for module, plain in module_prefixes(model).values():
        for held in module.held_tables() if isinstance(module, ShardedModule) else ():
            yield plain + held.key, held


def _table_name(key: str, held: HeldTable) -> str:
    return key.removesuffix("weight").removesuffix(".") or held.table.name


def group_of(model: nn.Module) -> Group:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    groups = {table.group for table in named_tables(model).values()}
    if len(groups) > 1:
        raise ValueError("the model's tables use different process groups: pass each part alone")
    return groups.pop() if groups else Group()


def finish_lookups(model: nn.Module) -> None:
    """Collective. Wait for the lookups in flight, and raise their errors, before tables change."""
    for module in sharded_modules(model):
        module.finish_lookups()


def is_dtensor(value: object) -> bool:
    # Importing that module takes a second, and no DTensor exists until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_spread(value: object) -> bool:
    """Whether ranks hold parts of it, as of FSDP2's Parameters or of a copy of a table."""
    return isinstance(value, ShardedTensor) or is_dtensor(value)


def whole_of(tensor: Any) -> torch.Tensor:
    """Collective. Shards that FSDP2 has offloaded to the CPU travel on their mesh's device."""
    if isinstance(tensor, ShardedTensor):
        return torch.cat([tensor.detach()])
    kind = tensor.device_mesh.device_type
    return (tensor if tensor.device.type == kind else tensor.to(kind)).full_tensor()


def module_versions(model: nn.Module) -> dict[str, dict[str, int]]:
    """What torch notes beside a state dict's keys, under the unsharded model's names."""
    found = module_prefixes(model).values()
    return {plain.removesuffix("."): {"version": private.version_of(m)} for m, plain in found}
