"""From a sharded model to a copy in plain torch. See docs/serving.md."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.names import finish_lookups, group_of, is_spread, whole_of
from shardemb.checkpoint.safetensors_file import DTYPE_NAMES
from shardemb.nn.classes import plain_class
from shardemb.nn.collection import CollectionTable, EmbeddingCollection
from shardemb.nn.convertible import OWN_NAMES
from shardemb.nn.embedding import Embedding, EmbeddingBag, SingleTable
from shardemb.nn.holder import TableHolder
from shardemb.nn.module import ShardedModule, sharded_modules
from shardemb.nn.table_view import values_behind
from shardemb.runtime import private, wrappers
from shardemb.serving import notes
from shardemb.serving import quantize as forms
from shardemb.serving.closures import Reach
from shardemb.serving.collection import PlainCollection, RootCollection, check_tables
from shardemb.serving.export import states_of
from shardemb.serving.known_state import KnownState
from shardemb.serving.tables import PlainTable, QuantizedEmbedding, QuantizedEmbeddingBag
from shardemb.table.sharded_table import ShardedTable, table_of
from shardemb.table.storage import Form, Named
from shardemb.tensor.move import Move
from shardemb.tensor.sharded import ShardedView, attributes_of

_OPTIONS = "num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type", "sparse"
_FORWARDS = Embedding.forward, EmbeddingBag.forward, EmbeddingCollection.forward


def unshard(model: nn.Module, *, quantize: str | None = None, rank0_only: bool = False) -> Any:
    """Collective. A copy of the model in plain torch, on the CPU. The model itself is unchanged.

    Each `Embedding` and `EmbeddingBag` becomes torch's, or the subclass that it replaced, with its
    options and its ties. A collection becomes a module of torch's operations that takes the same
    batches. The wrappers of DDP, FSDP2 and `torch.compile` are left out.

    Args:
        model: Any module.
        quantize: "float16", "bfloat16", "int8" or "int4", for the tables alone.
        rank0_only: The other ranks get None, and need no memory for it.

    Raises:
        TypeError, ValueError: On every rank, if `quantize` is unknown or doesn't suit a table, or
            if a subclass's own `forward` would be lost.

    Example:
        torch.jit.script(shardemb.unshard(model, quantize="int8")).save("model.pt")
    """
    model, group = wrappers.inside(model), group_of(model)
    group.enter("unshard")
    finish_lookups(model)
    change = _Unsharding(model, quantize, not rank0_only)
    with torch.inference_mode(False), torch.no_grad():
        group.together(change.inspect, change.facts)
        for table in change.tables:
            change.gather(table)
        for tensor in change.others:
            change.gather_other(tensor)
        group.together(change.make_copy)
        change.note_state()
    return change.plain


class _Unsharding:
    def __init__(self, model: nn.Module, quantize: str | None, everywhere: bool) -> None:
        self.model, self.group, self.quantize = model, group_of(model), quantize
        self.everywhere, self.wanted = everywhere, everywhere or self.group.rank == 0
        self.facts: dict[str, object] = {"rank0_only": not everywhere, "quantize": quantize}
        self.states: dict[ShardedTable, dict[str, torch.Tensor]] = {}
        # `deepcopy` takes what it finds here for the copy of the object with that id.
        self.memo: dict[int, Any] = {}
        self.plain: nn.Module | None = None

    def inspect(self) -> None:
        self.contents = contents = Contents(self.model)
        self.facts |= contents.facts()
        self.tables = list(contents.tables.values())
        self.reach = Reach(self.model)
        held = (v for v in self.reach.values.values() if issubclass(type(v), torch.Tensor))
        self.others = [
            t for t in held if (is_spread(t) or isinstance(t, ShardedView)) and not table_of(t)
        ]
        self.facts["the other sharded tensors"] = [tuple(t.shape) for t in self.others]
        modules = self.model.modules()
        others = (m for m in modules if isinstance(m, nn.Linear) or not isinstance(m, TableHolder))
        self.tied = {table_of(p) for module in others for p in module.parameters(recurse=False)}
        forms.check(self.quantize, "", 0)
        for table in self.tables:
            forms.check(self.quantize, table.name, table.dim)
        for module in sharded_modules(self.model):
            keeps_class = self._keeps_class(module)
            if not keeps_class and type(module).forward not in _FORWARDS:
                raise TypeError(
                    f"{type(module).__name__} has a forward of its own, which a "
                    f"{'quantized table' if self.quantize else 'plain collection'} would lose"
                )
            if not keeps_class and (names := _besides_tables(module)):
                raise TypeError(
                    f"{type(module).__name__} has {names} beside its tables, which the plain "
                    "module would lose. Move them to a parent module, or use shardemb.export."
                )

    def _keeps_class(self, module: nn.Module) -> bool:
        """An output layer is never quantized."""
        return isinstance(module, SingleTable) and (
            not self.quantize or isinstance(module, nn.Linear)
        )

    def gather(self, table: ShardedTable) -> None:
        """Collective. One table at a time."""
        if self.quantize and table not in self.tied:
            return self._gather_quantized(table)
        move = Move(self.group, table.local.device)
        gather = self.group.locally(lambda: table.plan_gather(move, self.everywhere))
        move.run()
        state = dict(gather())
        self.group.together(lambda: self._keep(table, state) if self.wanted else None)

    def _gather_quantized(self, table: ShardedTable) -> None:
        """Collective. Band by band, so that the table is never whole and unquantized."""
        group, entries, state = self.group, table.forms(), dict[str, torch.Tensor]()
        like = torch.empty(entries["weight"].shape, dtype=table.local.dtype, device="meta")
        dtype, width = forms.form_of(self.quantize, like.dtype, table.dim)
        entries["weight"], filled = Form(dtype, (len(like), width)), Counter[str]()

        def allocate() -> None:
            for field, form in entries.items() if self.wanted else ():
                state[field] = torch.empty(form.shape, dtype=form.dtype, device="cpu")

        def quantized(band: Named) -> Named:
            if group.rank > 0 or "weight" not in band:
                return band
            return {**band, "weight": forms.quantized(band["weight"], self.quantize, table.name)}

        group.together(allocate)
        for whole in table.bands():
            band = group.locally(functools.partial(quantized, whole))
            band = group.broadcast_object(band) if self.everywhere else band
            for field, rows in band.items() if self.wanted else ():
                flat, at = state[field].view(-1), filled[field]
                flat[at : at + rows.numel()], filled[field] = rows.flatten(), at + rows.numel()
        self.states[table] = state
        # A reference to it gets no values, and so fails, where packed bytes would be wrong.
        self.memo[id(table.parameter)] = _parameter_like(table.parameter, like)

    def _keep(self, table: ShardedTable, state: dict[str, torch.Tensor]) -> None:
        """An output layer that shares a quantized table keeps the values as they were."""
        weight = self.memo[id(table.parameter)] = _parameter_like(table.parameter, state["weight"])
        state["weight"] = (
            forms.quantized(weight.data, self.quantize, table.name) if self.quantize else weight
        )
        self.states[table] = state

    def gather_other(self, tensor: Any) -> None:
        """Collective. For one of FSDP2's DTensors, or a copy or a view of a table."""
        whole = whole_of(tensor) if is_spread(tensor) else values_behind(tensor)
        if self.wanted:
            whole = whole.to("cpu", copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            self.memo[id(tensor)] = (
                nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
            )

    def make_copy(self) -> None:
        if not self.wanted:
            return
        memo = self.memo
        modules = [m for m in self.model.modules() if not isinstance(m, CollectionTable)]
        # Straight to the CPU, since a GPU may have no room for a second copy.
        for parameter in self.model.parameters():
            if type(parameter) is nn.Parameter and parameter.is_cuda and id(parameter) not in memo:
                memo[id(parameter)] = nn.Parameter(parameter.cpu(), parameter.requires_grad)
                vars(memo[id(parameter)]).update(vars(parameter))
        for module in modules:
            memo[id(module)] = self._shell(module)
            for value in private.tree_leaves(vars(module)):
                # An activation, which torch won't copy.
                if type(value) is torch.Tensor and value.grad_fn:
                    memo[id(value)] = value.detach().clone()
        for module in modules:
            memo[id(module)] = memo[id(wrappers.inside(module))]
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            copy.deepcopy(tensor, memo)
        with self.reach.rebinding(memo):
            for module in modules:
                if module is wrappers.inside(module):
                    self._fill(module, memo[id(module)])
        self.plain = plain = memo[id(self.model)].cpu()
        if any(isinstance(module, PlainTable) for module in plain.modules()):
            plain.register_load_state_dict_pre_hook(check_tables)

    def note_state(self) -> None:
        """Collective. Tell the copy which exports it equals, for `apply_delta`."""
        contents, digests = self.contents, {}
        for key in contents.tensors:
            value = contents.values[key]
            whole = whole_of(value) if is_spread(value) else value
            if self.group.rank == 0 and whole.dtype in DTYPE_NAMES:
                digests[key] = notes.digest_of(whole)
        own = notes.Notes(states_of(contents), self.quantize, dense=notes.combined(digests))
        state = self.group.broadcast_object(own.state)
        if self.plain is not None:
            tensors = self.plain.state_dict(keep_vars=True)
            tables = {key: tensors[key] for key in own.tables if key in tensors}
            KnownState(self.plain, tables).remember(state)

    def _shell(self, module: nn.Module) -> nn.Module:
        """What takes a module's place. It may still lack its state."""
        if isinstance(module, EmbeddingCollection):
            tables = {
                spec: PlainTable(spec, self.states[table], self.quantize)
                for *_, table, spec in module.held_tables()
            }
            return (RootCollection if module is self.model else PlainCollection)(tables)
        if isinstance(module, SingleTable) and not self._keeps_class(module):
            ((*_, table, spec),) = module.held_tables()
            kind = QuantizedEmbeddingBag if isinstance(module, EmbeddingBag) else QuantizedEmbedding
            plain = kind(
                dataclasses.replace(spec, features=None), self.states[table], self.quantize
            )
            for name in ("num_embeddings", "mode", "include_last_offset"):
                if hasattr(module, name):
                    setattr(plain, name, getattr(module, name))
            return plain
        if isinstance(module, SingleTable):
            return object.__new__(plain_class(module))
        if wrappers.is_copied_whole(module):
            return copy.deepcopy(module)
        return object.__new__(wrappers.class_of(module))

    def _fill(self, module: nn.Module, plain: nn.Module) -> None:
        if isinstance(plain, (PlainCollection, PlainTable)):
            private.copy_forward_hooks(module, plain, self.memo)
            plain.train(module.training)
        elif isinstance(module, ShardedModule):
            options = *_OPTIONS, *(["mode"] if isinstance(module, EmbeddingBag) else [])
            state = {name: value for name, value in vars(module).items() if name not in OWN_NAMES}
            if not isinstance(module, nn.Linear):
                state |= {name: getattr(module, name) for name in (*options, "scale_grad_by_freq")}
            vars(plain).update(copy.deepcopy(wrappers.unwrapped(state), self.memo))
        elif not wrappers.is_copied_whole(module):
            state = wrappers.unwrapped(module.__getstate__())
            plain.__setstate__(copy.deepcopy(state, self.memo))


def _parameter_like(sharded: torch.Tensor, values: torch.Tensor) -> nn.Parameter:
    plain = nn.Parameter(values, sharded.requires_grad)
    vars(plain).update(attributes_of(sharded))
    return plain


def _besides_tables(module: ShardedModule) -> list[str]:
    members = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
    named = [*members[0], *members[1], *module.named_children()]
    return [
        name
        for name, member in named
        if not (table_of(member) or isinstance(member, CollectionTable))
    ]
