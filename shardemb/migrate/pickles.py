"""Pickles of formats 1 and 2, in which a table's Parameter had only the rank's own values."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardemb.keyed.table import ShardedKeys
from shardemb.lookup.fusion import Fusion
from shardemb.migrate.labels import CHECKSUMS
from shardemb.nn.classes import new_module
from shardemb.nn.collection import CollectionTable, EmbeddingCollection
from shardemb.nn.data_parallel import hide_sharded_from_ddp
from shardemb.nn.ddp_features import BesideTables
from shardemb.nn.module import ShardedModule, Statistics
from shardemb.optim.base import TableOptimizer
from shardemb.optim.combined import Combined
from shardemb.optim.optimizers import ROWWISE_SUM
from shardemb.runtime import private
from shardemb.runtime.group import Group
from shardemb.table.dense import DenseTable
from shardemb.table.sharded_table import PICKLE_FORMAT, LocalShard, Origin, ShardedTable
from shardemb.tensor.place import Place
from shardemb.tensor.sharded import ShardedTensor
from shardemb.uneven.pack_layout import PackLayout

State = dict[str, Any]

_HOOKS = "_state_dict_hooks", "_load_state_dict_pre_hooks"


def load(path: str | os.PathLike[str], map_location: Any = None) -> Any:
    """Collective. What shardemb 0.1 wrote with `torch.save` or `pickle`, as present objects.

    Each rank opens the file that the same rank wrote, and tables keep their layout. An optimizer
    must be in the same file as its model. As with any pickle, the file can run code.

    Args:
        path: This rank's file.
        map_location: As for `torch.load`.

    Raises:
        RuntimeError: On every rank, if a table was sharded for another rank or number of ranks.
        ValueError: On every rank, if an optimizer's state can't be given the table's shape.

    Example:
        model, optimizer = shardemb.migrate.load(f"rank{dist.get_rank()}.pt")
        shardemb.save("checkpoint", model, optimizer)
    """
    group, conversion, facts = Group(), _Conversion(), dict[str, object]()
    group.enter("migrate.load")

    def read() -> None:
        conversion.read(path, map_location)
        facts["the file's tables"] = [table.name for table in conversion.tables.values()]

    group.together(read, facts)
    for table in conversion.tables.values():
        table.group.enter_quietly("migrate.load")  # it checks that this is the rank that wrote it
    return conversion.result


def _removed(*_: Any) -> None:
    """Stands for a hook, or a record of a tie, that is no longer needed."""


def _view_of(table: ShardedTable, shape: Any, strides: Any, offset: int, detached: bool) -> Any:
    whole = table.parameter.detach() if detached else table.parameter
    return whole.as_strided(shape, strides, offset)


class _Statistics:
    """It was a tuple of three. The two fields on keyed tables follow as attributes, if at all."""

    def __new__(cls, *fields: Any) -> Any:
        sent, served, by_table = fields or ([], [], {})
        return Statistics(sent, served, by_table, {}, {})


_MOVED: dict[str, object] = {
    "shardemb.comm.group.Group": Group,
    "shardemb.engine.fusion.Fusion": Fusion,
    "shardemb.engine.keyed_table.ShardedKeys": ShardedKeys,
    "shardemb.engine.table.LocalShard": LocalShard,
    "shardemb.engine.table.Origin": Origin,
    "shardemb.engine.table.ShardedTable": DenseTable,
    "shardemb.nn.data_parallel._Overlapping": BesideTables,
    "shardemb.nn.module.Statistics": _Statistics,
    "shardemb.nn.replace.new_module": new_module,
    "shardemb.nn.state_dict._check_below": _removed,
    "shardemb.nn.ties._Tie": _removed,
    "shardemb.nn.ties._label": _removed,
    "shardemb.nn.ties._unlabel": _removed,
    "shardemb.nn.weight.view_of": _view_of,
    "shardemb.nn.weight.weight_of": lambda table: table.parameter,
    "shardemb.ops.pack_layout.PackLayout": PackLayout,
}


def _unpickler(convert: Callable[[Any, State], None]) -> type[pickle.Unpickler]:
    """One that lets `convert` change each object's state before the object takes it.

    Only the one that is written in Python allows that. Mapping the names of classes would not do,
    because a pickle names a program's own subclass of ours, and not ours.
    """
    base: Any = pickle._Unpickler

    class Unpickler(base):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            return _MOVED.get(f"{module}.{name}") or super().find_class(module, name)

        def load_build(self) -> None:
            if isinstance(self.stack[-1], dict):
                convert(*self.stack[-2:])
            super().load_build()

        dispatch = base.dispatch | {pickle.BUILD[0]: load_build}

    return Unpickler


class _Conversion:
    result: Any

    def __init__(self) -> None:
        self.tables: dict[int, ShardedTable] = {}  # by the id of the Parameter
        self.hooks: list[dict[int, Any]] = []  # those of modules' state dicts
        self.optimizers: list[Optimizer] = []

    def read(self, path: str | os.PathLike[str], map_location: Any) -> None:
        unpickler = _unpickler(self._convert)
        with open(path, "rb") as file:
            is_torchs = file.read(4) == zipfile.stringFileHeader  # type: ignore[attr-defined]
            if not is_torchs:
                file.seek(0)
                self.result = unpickler(file).load()
                # Torch's older format is several pickles, of which the first is this number.
                magic = torch.serialization.MAGIC_NUMBER
                is_torchs = isinstance(self.result, int) and self.result == magic
            if is_torchs:
                file.seek(0)
                tools = SimpleNamespace(__name__=__name__, Unpickler=unpickler, load=pickle.load)
                self.result = torch.load(file, map_location, tools, weights_only=False)
        for hooks in self.hooks:
            for key in [key for key, h in hooks.items() if getattr(h, "hook", h) is _removed]:
                del hooks[key]
        # Only now, because an optimizer may come before its model in the file.
        for optimizer in self.optimizers:
            self._convert_optimizer(optimizer)

    def _convert(self, instance: Any, state: State) -> None:
        if isinstance(instance, ShardedTable) and state.get("format", 1) < PICKLE_FORMAT:
            _convert_table(instance, state)
            self.tables[id(state["parameter"])] = instance
        elif isinstance(instance, Optimizer) and not isinstance(instance, Combined):
            self.optimizers.append(instance)
        elif isinstance(instance, nn.Module):
            self.hooks += [hooks for name, hooks in state.items() if name in _HOOKS]
            for name in state.pop("_shardemb_ties", ()):
                del state[name]  # the Parameter of that name is the table's now
            if isinstance(instance, ShardedModule) and "_full_keys" in state:
                _convert_module(instance, state)
            elif isinstance(instance, DistributedDataParallel):
                _convert_wrapper(state)

    def _convert_optimizer(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group.pop(CHECKSUMS, None)
            for table in filter(None, (self.tables.get(id(p)) for p in group["params"])):
                if isinstance(optimizer, TableOptimizer):
                    table.optimizers.add(optimizer)
                if isinstance(table, DenseTable):
                    state = optimizer.state.get(table.parameter, {})
                    state.update({n: _sharded_state(v, n, table) for n, v in state.items()})


def _convert_table(table: ShardedTable, state: State) -> None:
    """The Parameter changes in place, since modules and optimizers may hold it already."""
    old: Any = state["parameter"]
    place = Place(state["grid"], state["group"], table.kind, state["name"], state["mean"])
    local = old.new_empty(0, state["dim"]) if place.is_list else old.detach()
    attributes = dict(vars(old))
    torch.utils.swap_tensors(old, nn.Parameter(ShardedTensor(local, place), old.requires_grad))
    old.__dict__.update(attributes)
    state["format"] = PICKLE_FORMAT
    state.setdefault("origin", Origin())
    state.setdefault("updates", 0)


def _convert_module(module: ShardedModule, state: State) -> None:
    by_name: dict[str, ShardedTable] = state["_tables"]
    tables = state["_tables"] = list(by_name.values())
    for name in ("_full_keys", "_handle", "_names", "_weights"):
        state.pop(name, None)
    others = {name: p for name, p in state["_parameters"].items() if name not in by_name}
    if isinstance(module, EmbeddingCollection):
        children = {module._escaped(table.name): CollectionTable(table) for table in tables}
        state["_parameters"], state["_modules"] = others, children | state["_modules"]
        for child in children.values():
            child.train(state["training"])
    else:
        (state["_table"],) = tables
        state["_parameters"] = {"weight": tables[0].parameter} | others


def _convert_wrapper(state: State) -> None:
    """DDP knows by their names which Parameters to leave alone, and the tables have new ones."""
    state.pop("_buckets", None)
    model = state["_modules"]["module"]
    hide_sharded_from_ddp(model)
    hidden = vars(model)["_ddp_params_and_buffers_to_ignore"]
    state["parameters_to_ignore"] = {*state["parameters_to_ignore"], *hidden}


def _sharded_state(value: Any, name: str, table: DenseTable) -> Any:
    place = table.place_of_state(name == ROWWISE_SUM) if table.optimizers else table.place

    def sharded(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape == place.local_shape:
            return ShardedTensor(tensor if tensor.is_sparse else tensor.contiguous(), place)
        if tensor.shape not in ((), (1,)) and place.local_shape != place.shape:
            raise ValueError(
                f"an optimizer's {name!r} for table {table.name!r} is neither one number nor like "
                "this rank's part of the table, so it can't be given the table's shape"
            )
        return tensor

    return private.tree_map_only(torch.Tensor, sharded, value)
