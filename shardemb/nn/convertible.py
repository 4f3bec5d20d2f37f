"""Which of torch's embedding modules a model has, and whether it stays the same without them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardemb.layout.plan import Plan
from shardemb.nn.embedding import SingleTable
from shardemb.nn.module import ShardedModule
from shardemb.runtime import guards, private
from shardemb.tensor.sharded import ShardedTensor

TorchEmbedding = nn.Embedding | nn.EmbeddingBag
Convertible = TorchEmbedding | nn.Linear

# What a sharded module adds to the attributes of the one that it replaces.
OWN_NAMES = {
    *("_specs", "_tables", "_table", "_comm_dtype", "_static", "_built", "_engine", "_registries"),
    *("_traced", "_readers"),
    *(name for name in set(dir(SingleTable)) - set(dir(nn.Embedding)) if name.startswith("_")),
}

# The modules that `parallelize` was told to ignore, so that no trainer converts them later.
left_alone: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Modules whose tables a loader will fill, so that `parallelize` neither draws nor sends values.
awaiting_values: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def find(model: nn.Module, ignore: Iterable[str] | str) -> dict[str, TorchEmbedding]:
    """By each of their paths, except the modules that one of the globs names."""
    everything = model.named_modules(remove_duplicate=False)
    found = {path: m for path, m in everything if isinstance(m, TorchEmbedding)}
    found = {path: m for path, m in found.items() if not isinstance(m, ShardedModule)}
    ignored: set[TorchEmbedding] = set()
    for glob in [ignore] if isinstance(ignore, str) else ignore:
        named = {m for path, m in found.items() if path == glob or fnmatchcase(path, glob)}
        if not named:
            raise ValueError(f"ignore has {glob!r}, which matches no embedding module")
        ignored |= named
    return {path: module for path, module in found.items() if module not in ignored}


def named_linears(model: nn.Module, sharding: object) -> dict[str, nn.Linear]:
    """Those that a dict of layouts names in full. They may share the weight of an embedding."""
    if not isinstance(sharding, Mapping) or isinstance(sharding, Plan):
        return {}
    modules = model.named_modules(remove_duplicate=False)
    named = ((path, m) for path, m in modules if path in sharding and isinstance(m, nn.Linear))
    return {path: module for path, module in named if not isinstance(module, ShardedModule)}


def check_convertible(model: nn.Module, originals: Mapping[str, Convertible]) -> None:
    for path, module in originals.items():
        if problem := _problem_of(module):
            remedy = "" if isinstance(module, nn.Linear) else f" ignore=[{path!r}] leaves it be."
            raise problem[0](f"can't shard {path!r}: {problem[1]}{remedy}")
    paths = {id(module): path for path, module in originals.items()}
    for other in model.modules():
        wrapper = isinstance(other, (nn.DataParallel, DistributedDataParallel))
        if wrapper and any(id(module) in paths for module in other.modules()):
            is_ddp = isinstance(other, DistributedDataParallel)
            raise RuntimeError(guards.WRAPPED if is_ddp else guards.DATA_PARALLEL)
    _check_ties(model, originals)
    for path, module in originals.items():
        _check_swappable(path, module.weight)


def _problem_of(module: Convertible) -> tuple[type[Exception], str] | None:
    weight = private.parameters_by_name(module).get("weight")
    if isinstance(weight, ShardedTensor):
        return ValueError, (
            "an earlier call has sharded its weight. Call parallelize once, on a model that holds "
            "all modules that share it."
        )
    if type(weight) is not nn.Parameter or weight.dim() != 2:
        return TypeError, "its weight is not a plain 2-D Parameter, as after a parametrization."
    # A method of the sharded class would hide a Parameter, buffer or child of the same name.
    members = [
        name for kind, own in vars(module).items() if private.is_registry(kind) for name in own
    ]
    hidden = {name for name in members if name != "weight" and hasattr(SingleTable, name)}
    if taken := sorted(hidden | OWN_NAMES.intersection(dir(module))):
        return TypeError, f"it has the attributes {taken}, whose names a sharded module needs."
    if private.gradient_hooks(weight):
        return ValueError, "its weight has a gradient hook, which would be lost: add it later."
    if private.has_state_dict_hooks(module):
        return ValueError, "it has a state dict hook, which our checkpoints would not call."
    return None


def _check_swappable(path: str, weight: torch.Tensor) -> None:
    """The Parameter changes in place, which torch allows only while nothing else depends on it."""
    other = nn.Parameter(torch.empty(0))
    try:
        torch.utils.swap_tensors(weight, other)
    except RuntimeError as error:
        raise ValueError(
            f"can't shard {path!r}: a view of its weight, a loss that was computed from it or "
            "compiled code is still alive, or an optimizer is applied to it in backward. Delete "
            "those, or call parallelize before making them."
        ) from error
    torch.utils.swap_tensors(weight, other)


def _check_ties(model: nn.Module, originals: Mapping[str, Convertible]) -> None:
    """Only modules that hold the very same Parameter can go on sharing their values."""
    converted = set(originals.values())
    by_memory: dict[int, list[tuple[str, torch.Tensor, nn.Module]]] = {}
    for path, module in model.named_modules():
        attributes = [
            (f"{path}.{name}".removeprefix("."), leaf)
            for name, value in vars(module).items()
            for leaf in (() if private.is_registry(name) else _tensors_in(value, set()))
        ]
        members = module.named_parameters(path, False), module.named_buffers(path, False)
        for name, tensor in itertools.chain(*members, attributes):
            by_memory.setdefault(memory_of(tensor), []).append((name, tensor, module))
    for path, module in originals.items():
        weight = module.weight
        for name, tensor, holder in by_memory[memory_of(weight)]:
            renormed = (getattr(m, "max_norm", None) is not None for m in (module, holder))
            changes = weight.requires_grad or tensor.requires_grad or any(renormed)
            if tensor is weight and isinstance(holder, TorchEmbedding) and holder not in converted:
                raise ValueError(
                    f"can't shard {path!r}: its weight is tied to {name!r}, which is ignored. "
                    "Ignore both, or neither."
                )
            if tensor is not weight and changes and _overlap(weight, tensor):
                raise ValueError(
                    f"can't shard {path!r}: its weight is tied to {name!r}, which is another "
                    "tensor on the same memory. Assign the Parameter itself, as in "
                    "head.weight = embedding.weight, and take a view where it is used."
                )


def _tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    """Through containers, which may contain themselves."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, set, dict)) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)


def memory_of(tensor: torch.Tensor) -> int:
    ordinary = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (tensor.untyped_storage().data_ptr() if ordinary else 0) or id(tensor)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_contiguous() and b.is_contiguous():
        return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes
    return a.data_ptr() == b.data_ptr()
