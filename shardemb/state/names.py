"""The names that a model's parts have in the unsharded model."""

from __future__ import annotations

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardemb.comm.group import Group
from shardemb.engine.table import ShardedTable
from shardemb.nn.module import ShardedModule

# Where torch.compile and the activation checkpoint wrapper keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def module_prefixes(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By each module's prefix in `state_dict()`: the module, and its prefix without wrappers."""
    found: dict[str, tuple[nn.Module, str]] = {}

    def visit(module: nn.Module, actual: str, plain: str) -> None:
        found[actual] = module, plain
        for name, child in module._modules.items():
            if child is not None:
                wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
                # The checkpoint wrapper takes its name out of `state_dict()` itself.
                inner = actual if name == _WRAPPED[1] else f"{actual}{name}."
                visit(child, inner, plain if wrapped else f"{plain}{name}.")

    visit(model, "", "")
    return found


def unsharded_state(model: nn.Module) -> dict[str, tuple[str, object]]:
    """By the unsharded model's keys, in its order: the key in `state_dict()`, and the value.

    A table's value is its ShardedTable.
    """
    prefixes = module_prefixes(model)
    order = {prefix: place for place, prefix in enumerate(prefixes)}
    entries: list[tuple[int, str, str, object]] = []
    for prefix, (module, plain) in prefixes.items():
        if isinstance(module, ShardedModule):
            for key, table in zip(module._full_keys, module._tables.values(), strict=True):
                entries.append((order[prefix], plain + key, prefix + key, table))
    for key, value in model.state_dict().items():
        ends = [at + 1 for at, character in enumerate(key) if character == "."]
        prefix = next(key[:end] for end in reversed([0, *ends]) if key[:end] in prefixes)
        module, plain = prefixes[prefix]
        if not isinstance(module, ShardedModule):
            entries.append((order[prefix], plain + key[len(prefix) :], key, value))
    return {plain: (key, value) for _, plain, key, value in sorted(entries, key=lambda e: e[0])}


def named_tables(model: nn.Module) -> dict[str, ShardedTable]:
    """By key without `.weight`. A table that modules share comes once for each."""
    return {
        (plain + key).removesuffix("weight").removesuffix(".") or table.name: table
        for module, plain in module_prefixes(model).values()
        if isinstance(module, ShardedModule)
        for key, table in zip(module._full_keys, module._tables.values(), strict=True)
    }


def group_of(model: nn.Module) -> Group:
    groups = {table.group for table in named_tables(model).values()}
    if len(groups) > 1:
        raise ValueError("the model's tables use different process groups: pass each part alone")
    return groups.pop() if groups else Group()
