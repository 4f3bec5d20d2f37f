"""From a single-process model to a sharded one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from shardemb.layout.plan import Plan
from shardemb.layout.sharding import Sharding, by_name
from shardemb.layout.table import CacheSize, OffloadTo, Table
from shardemb.lookup.fused_call import fusions_for
from shardemb.nn.classes import sharded_class
from shardemb.nn.construct import Config, Device, build_tables
from shardemb.nn.convertible import (
    Convertible,
    awaiting_values,
    check_convertible,
    find,
    left_alone,
    named_linears,
)
from shardemb.nn.embedding import SingleTable
from shardemb.nn.module import ShardedModule
from shardemb.nn.one_table import describe
from shardemb.nn.tied_init import initialize_before_tying
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import ShardedTable
from shardemb.tensor.sharded import ShardedTensor
from shardemb.tensor.whole import scatter

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    sharding: Sharding = "auto",
    *,
    fuse: bool = False,
    static_shapes: bool = False,
    group: dist.ProcessGroup | None = None,
    device: Device = None,
    grad_reduction: str = "mean",
    ignore: Iterable[str] | str = (),
    offload: OffloadTo | Mapping[str, OffloadTo] = None,
    cache: CacheSize | Mapping[str, CacheSize] = None,
    output_dtype: torch.dtype | None = None,
) -> Model:
    """Collective. Shard every `nn.Embedding` and `nn.EmbeddingBag` in place, with rank 0's weights.

    Args:
        model: any module. A weight on the meta device is initialised shard by shard.
        sharding: "auto", "row", "column", "table", "replicate", a `Grid`, a `Plan`, or a dict of
            the first six by module name. An `nn.Linear` that it names in full becomes a table too.
        fuse: let the modules' lookups wait, and travel together when a result is first needed.
        static_shapes: a promise that this rank's lookups keep the sizes of their first call.
        group: the ranks that share the tables, by default all.
        device: where the shards go, by default the weight's device.
        grad_reduction: "mean" averages a table's gradient over the ranks, as DDP does; or "sum".
        ignore: names or globs of embedding modules to leave as they are.
        offload, cache: as for `Table`, or dicts of those by module name or glob.
        output_dtype: of looked-up rows, and of products with the tables, which keep their own.

    Returns:
        `model`. Its modules and their Parameters are the same objects as before.

    Raises:
        TypeError, ValueError: on every rank and with the model unchanged, if the ranks' models or
            arguments differ, or if a module would behave differently once sharded.

    Example:
        >>> model = nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 1))
        >>> shardemb.parallelize(model, {"0": "column"})
    """
    originals: dict[str, Convertible] = {}
    # A weight's table takes its name from the first module that holds it.
    holders: dict[int, str] = {}
    specs: dict[str, Table] = {}

    ranks = Group(group)

    def validate() -> Config:
        for parameter in model.parameters() if device is None else ():
            ranks.use_device(parameter.device)
        originals.update(find(model, ignore))
        embedded = {id(module.weight): path for path, module in reversed(originals.items())}
        linears = named_linears(model, sharding)
        ties = {p: embedded[id(m.weight)] for p, m in linears.items() if id(m.weight) in embedded}
        originals.update({path: module for path, module in linears.items() if path not in ties})
        check_convertible(model, originals)
        if not originals and sharding != "auto" and table_parameters(model):
            raise ValueError("the model's tables are sharded already: use shardemb.reshard")
        for path, module in originals.items():
            specs[path] = describe_module(holders.setdefault(id(module.weight), path), module)
        names = {path: spec.name for path, spec in specs.items()}
        names |= {path: names[other] for path, other in ties.items()}
        for option, given in (("offload", offload), ("cache", cache)):
            chosen = by_name(
                with_aliases(given, names, option), [*dict.fromkeys(names.values())], option
            )
            for path, spec in specs.items():
                own: dict[str, Any] = {option: chosen.get(spec.name)}
                specs[path] = dataclasses.replace(spec, **own)
        firsts = {specs[path].name: originals[path].weight for path in holders.values()}
        facts: dict[str, object] = {
            f"the weight of {name!r} (on meta, trained, has a gradient)": (
                weight.is_meta,
                weight.requires_grad,
                weight.grad is not None,
            )
            for name, weight in firsts.items()
        }
        facts |= {f"the class of {p!r}": type(m).__name__ for p, m in originals.items()}
        facts |= {
            f"the scaling of {p!r}": getattr(m, "scale_grad_by_freq", False)
            for p, m in originals.items()
        }
        facts |= {"fuse": bool(fuse), "static_shapes": bool(static_shapes)}
        return Config(
            [specs[path] for path in holders.values()],
            with_aliases(sharding, names),
            [_device_for(weight, device) for weight in firsts.values()],
            facts | {f"module {path!r}": spec for path, spec in specs.items()},
            any(weight.is_meta for weight in firsts.values()),
        )

    _, built = build_tables(validate, ranks, None, grad_reduction, device, output_dtype)
    tables = dict(zip(holders, built, strict=True))
    were_on_meta = {module: None for module in originals.values() if module.weight.is_meta}
    for path, table in zip(holders.values(), built, strict=True):
        if originals[path] not in awaiting_values:
            _fill(table, originals[path].weight, specs[path].padding_idx)
    for path, table in zip(holders.values(), built, strict=True):
        gradient, table.parameter.grad = table.parameter.grad, None
        table.take_over(originals[path].weight)
        table.parameter.grad = gradient

    fusions = fusions_for(built, bool(static_shapes)) if fuse else {}
    for path, module in originals.items():
        if not isinstance(module, ShardedModule):  # it may have several paths
            table, new = tables[id(module.weight)], cast(Any, module)
            new._mode = module.mode if isinstance(module, nn.EmbeddingBag) else None
            new._had_values = module not in were_on_meta
            new.__class__ = sharded_class(new.__class__)
            new._hold(specs[path], table, fusions.get(table), bool(static_shapes))
    if were_on_meta:
        _leave_meta(model)
        initialize_before_tying(model)
    for module in were_on_meta:
        if type(module).reset_parameters is not SingleTable.reset_parameters:  # type: ignore[comparison-overlap]
            module.reset_parameters()
    left_alone.update(find(model, ()).values())
    return model


def _fill(table: ShardedTable, weight: torch.Tensor, padding_idx: int | None) -> None:
    """Collective. Give a table rank 0's values and gradient, or from the meta device its own."""
    if weight.is_meta:
        return table.initialize(1.0, padding_idx)
    scatter(table.local, table.place, weight.detach())
    if weight.grad is not None:
        table.parameter.grad = ShardedTensor(local := torch.zeros_like(table.local), table.place)
        scatter(local, table.place, weight.grad.to_dense())


def _leave_meta(model: nn.Module) -> None:
    """A module that noted the meta device as its own would go on skipping its initialisation.

    So where nothing of it is on that device any more, the note gets the device that it is on.
    """
    for module in model.modules():
        state = vars(module)
        notes = [n for n, v in state.items() if type(v) is torch.device and v.type == "meta"]
        tensors = (*module.parameters(), *module.buffers()) if notes else ()
        if len(devices := {tensor.device for tensor in tensors}) == 1:
            state.update(dict.fromkeys(notes, devices.pop()))


def table_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The Parameters of the sharded tables of `model`, in the same order on every rank.

    Example:
        >>> optimizer = shardemb.optim.Adagrad(shardemb.table_parameters(model))
    """
    return [parameter for parameter in model.parameters() if isinstance(parameter, ShardedTensor)]


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The Parameters of `model` that are not sharded tables.

    Example:
        >>> optimizer = torch.optim.Adam(shardemb.dense_parameters(model))
    """
    return [
        parameter for parameter in model.parameters() if not isinstance(parameter, ShardedTensor)
    ]


def with_aliases(given: Any, names: Mapping[str, str], option: str = "sharding") -> Any:
    """Let a dict name a shared table by any module that holds it. `names` gives the first."""
    if isinstance(given, Plan) or not isinstance(given, Mapping):
        return given
    renamed: dict[str, Any] = {}
    for key, choice in given.items():
        if renamed.setdefault(names.get(key, key), choice) != choice:
            article = "an" if option == "offload" else "a"
            raise ValueError(
                f"{key!r} and {names.get(key)!r} share a table, but not {article} {option}"
            )
    return renamed


def describe_module(name: str, module: Convertible) -> Table:
    rows, dim = module.weight.shape
    if isinstance(module, nn.Linear):
        return Table(name or "linear", rows, dim, pooling=None, dtype=module.weight.dtype)
    mode = module.mode if isinstance(module, nn.EmbeddingBag) else None
    options = module.max_norm, module.norm_type, module.scale_grad_by_freq, module.sparse
    dtype = module.weight.dtype
    return describe(name or "embedding", rows, dim, dtype, mode, module.padding_idx, *options)


def _device_for(weight: torch.Tensor, device: Device) -> Device:
    if device is not None or not weight.is_meta:
        return weight.device if device is None else device
    return "cpu" if torch.get_default_device().type == "meta" else None
