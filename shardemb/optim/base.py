"""What shardemb's optimizers share: all but the rule, which fused.py and rows.py add."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from shardemb.gradient.sums import chosen, on_all_or_none
from shardemb.gradient.unsummed import SparseGradient, skip_of
from shardemb.lookup.engine import Engine, by_engine
from shardemb.runtime import private, streams
from shardemb.runtime.group import Group
from shardemb.runtime.offloaded import is_offloaded
from shardemb.runtime.profiling import phase
from shardemb.runtime.signals import signals_deferred
from shardemb.table.sharded_table import ShardedTable, table_of
from shardemb.table.shards import Shards
from shardemb.table.storage import Commit, Named, StateNames
from shardemb.tensor.place import Place

# In a saved param group: how far each table's rounding noise is, where its step count doesn't tell.
_UPDATES = "shardemb_updates"


class Part(NamedTuple):
    """The tables of one engine that are in one param group: what one kernel call updates."""

    engine: Engine
    tables: list[int]
    group: int


# Each part that has gradients, with the tables that have them.
_Work = list[tuple[Part, Shards, list[int]]]


class TableOptimizer(torch.optim.Optimizer):
    state_names: StateNames

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self._forget_parts()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._check_options(group)
        tables = _tables(group)
        for table in tables:
            self.check_place(table.place)
        trained = [table for table in tables if table.parameter.requires_grad]
        try:
            self._make_state(trained)
        except BaseException:
            for table in trained:
                self.state.pop(table.parameter, None)
            raise
        self.param_groups.append(group)
        for table in tables:
            table.optimizers.add(self)

    def _check_options(self, group: dict[str, Any]) -> None:
        """Raise for a param group with which the rule can't work."""

    def check_place(self, place: Place) -> None:
        """Raise if the rule can't update a table that lies there."""

    def _make_state(self, tables: list[ShardedTable]) -> None:
        """Collective if any is offloaded, so that all ranks hear of a disk that is short."""

        def make_offloaded(group: Group) -> None:
            for table in tables:
                if table.group == group and table.is_offloaded():
                    table.cache(self._arrays_of(self._fitted_state(table)))

        for group in dict.fromkeys(table.group for table in tables if table.is_offloaded()):
            group.enter("the construction of an optimizer for offloaded tables")
            group.together(functools.partial(make_offloaded, group))
        for table in tables:
            self._fitted_state(table)

    def _has_strayed(self, shards: Shards, tables: list[int], states: list[Any]) -> bool:
        """Whether a program has put state on the device in the place of offloaded state."""
        own = (
            state for table, state in zip(tables, states, strict=True) if table in shards.offloaded
        )
        return not all(is_offloaded(values) for state in own for values in self._arrays_of(state))

    def _arrays_of(self, state: Named) -> list[torch.Tensor]:
        return [getattr(state[name], "_local", state[name]) for name in self.state_names]

    def step(self, *args: Any, **named: Any) -> float | None:  # type: ignore[override]
        """Collective. Update the rows that any rank has looked up since `zero_grad()`.

        As in torch, the one optional argument is a `closure` that returns the loss.
        """
        if torch.compiler.is_compiling():
            return self._uncompiled_step(*args, **named)
        observed = private.step_is_observed(self)
        return (self._observed_step if observed else self._step)(*args, **named)

    # Torch's wrapper, which runs hooks and opens a profiler range, is a tenth of a small step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with private.no_overrides():
            self._update_all()
        return loss

    def _update_all(self) -> None:
        work, gradients, is_mapped = self._collect()
        skip = skip_of(gradients)
        with phase("shardemb.update"):
            if not is_mapped:
                for part, shards, tables in work:
                    self._plan_update(part, shards, tables, skip)()
            elif skip is None or not skip.item():
                commits = self._make_room(work)
                with signals_deferred(), torch.inference_mode(False):
                    for commit in commits:
                        commit()
                    for _, shards, tables in work:
                        for table in sorted(shards.mapped.keys() & tables):
                            shards.mapped[table].keep_within_limit()

    def may_grow(self) -> bool:
        """Whether it holds a table that a step may have to make room in."""
        return any(part.engine.shards().mapped for part in self._current_parts())

    def make_room(self) -> None:
        """Collective. Raise now if `step()` would raise because a table can't grow."""
        with private.no_overrides():
            work, _, is_mapped = self._collect()
            if is_mapped:
                self._make_room(work)

    def _collect(self) -> tuple[_Work, list[SparseGradient], bool]:
        """What there is to update, all its gradients, and whether any of its tables is mapped."""
        parts, work, is_mapped = self._current_parts(), [], False
        gradients: list[SparseGradient] = []
        for group in self._groups:
            group.enter_quietly(
                "an optimizer's step", functools.partial(self._describe_step, group)
            )
        for part in parts:
            pending = part.engine.pending
            if tables := pending.collect(part.tables, is_step=True):
                work.append((part, pending.shards, tables))
                gradients += pending.total.gradients
                if mapped := pending.shards.mapped:
                    is_mapped = is_mapped or not mapped.keys().isdisjoint(tables)
        return work, gradients, is_mapped

    def _make_room(self, work: _Work) -> list[Commit]:
        """Collective. Allocate all that the step needs, and return the commits that make it."""
        mapped = (shards.tables[t] for _, shards, own in work for t in own if t in shards.mapped)
        engines, updates, admissions = by_engine(mapped), list[Commit](), list[Commit]()

        def prepare(group: Group) -> None:
            for engine, tables in (found for found in engines if found[0].group == group):
                found = engine.pending.total.find_own_slots(tables)
                states = {table: self._fitted_state(engine.tables[table]) for table in tables}
                for table in tables:
                    found.prepare_update(table)
                if found.has_new_ids():
                    engine.pending.total.sort()
                # A gradient that was only zeroed is no step of its table's.
                stepped = {t: states[t] for t in engine.pending.with_values(tables)}
                admissions.append(functools.partial(found.finish_update, stepped))
            own = (found for found in work if found[1].group == group)
            updates.extend(self._plan_update(*found, None) for found in own)

        for group, shards in {shards.group: shards for _, shards, _ in work}.items():
            on_all_or_none(shards, functools.partial(prepare, group))
        return updates + admissions

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)
    _uncompiled_step = private.not_compiled(_observed_step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients of its tables."""
        with private.no_overrides():
            self._zero_grad(set_to_none)

    def _zero_grad(self, set_to_none: bool) -> None:
        if set_to_none:
            # Torch's own spends longer on a profiler range than a small step takes.
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            super().zero_grad(False)
        for part in () if torch.compiler.is_compiling() else self._parts:
            if part.engine.is_current():
                part.engine.pending.release_cleared()

    def state_dict(self) -> dict[str, Any]:
        """Local. Its tensors are sharded as the tables are."""
        state = super().state_dict()
        for group, saved in zip(self.param_groups, state["param_groups"], strict=True):
            for table, key in zip(map(table_of, group["params"]), saved["params"], strict=True):
                if table and state["state"].get(key):
                    state["state"][key] = table.saved_state(state["state"][key])
            updates = [self._updates_beyond_steps(table_of(p)) for p in group["params"]]
            if any(updates):
                saved[_UPDATES] = updates
        return state

    def _updates_beyond_steps(self, table: ShardedTable | None) -> int:
        """A 16-bit table's count of updates, if an earlier optimizer made some, and otherwise 0."""
        if table is None or table.parameter.element_size() != 2 or table.parameter.is_meta:
            return 0
        updates, steps = table.updates, self.state.get(table.parameter, {}).get("step", 0)
        return updates if updates > steps else 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Local, for sharded state in the tables' layout, and for the plain model's whole state."""
        if any("shardemb_shards" in group for group in state_dict["param_groups"]):
            raise RuntimeError(
                "this is one rank's part of an optimizer's state, from shardemb 0.1. Give all "
                "ranks' state dicts to shardemb.migrate.load_state_dicts."
            )
        for group in state_dict["param_groups"]:  # they may be those of torch's optimizer
            self._check_options(group)
        parameters = [p for group in self.param_groups for p in group["params"]]
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        saved = {p: state_dict["state"].get(key) for p, key in zip(parameters, keys, strict=False)}
        tables, loads = [table for group in self.param_groups for table in _tables(group)], []
        for table in tables:
            state = saved.get(table.parameter) or {}
            given = {name: torch.as_tensor(v) for name, v in state.items() if v is not None}
            loads.append(table.plan_state_load(given, self.state_names))
        # Torch would round the state of a 16-bit table to the table's dtype.
        rates, states = [group["lr"] for group in self.param_groups], self.state
        super().load_state_dict({**state_dict, "state": {}})
        # A captured CUDA graph follows the state and a tensor `lr` by their addresses.
        for group, rate in zip(self.param_groups, rates, strict=True):
            # Torch's optimizer lacks some of our options, and its loader adds a default of its own.
            for name in self.defaults.keys() - group.keys() - {"differentiable"}:
                group[name] = self.defaults[name]
            if isinstance(rate, torch.Tensor):
                rate.detach().copy_(torch.as_tensor(group["lr"], dtype=rate.dtype))
                group["lr"] = rate
        counts = [n for g in self.param_groups for n in g.pop(_UPDATES, [0] * len(g["params"]))]
        for table, updates, load in zip(tables, counts, loads, strict=True):
            table.set_noise(table.seed, updates)  # from 0 it follows the loaded step count
            load(self.state.setdefault(table.parameter, states.get(table.parameter, {})))
            if not self.state[table.parameter]:
                del self.state[table.parameter]

    def current_state(self, table: ShardedTable) -> Named:
        """A table's state as the next step would use it, or `{}` if none has been created."""
        return self._fitted_state(table) if self.state.get(table.parameter) else {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_parts()
        for group in self.param_groups:
            for table in filter(None, map(table_of, group["params"])):
                table.optimizers.add(self)

    def _forget_parts(self) -> None:
        self._listed: list[list[torch.Tensor]] = []
        self._parts: list[Part] = []
        self._groups: list[Group] = []
        self._fitted_to: list[int] = []  # the `serial` of each part's shards

    def _current_parts(self) -> list[Part]:
        """In an order that all ranks share, however each has listed its Parameters."""
        listed = [group["params"] for group in self.param_groups]
        serials = [part.engine.shards().serial for part in self._parts]
        is_same = len(listed) == len(self._listed) and all(map(_are_same, listed, self._listed))
        if not is_same or serials != self._fitted_to:
            self._forget_parts()
            for number, group in enumerate(self.param_groups):
                tables = _tables(group)
                self._parts += [Part(engine, own, number) for engine, own in by_engine(tables)]
                for table in tables:
                    self.current_state(table)
            self._parts.sort(key=lambda part: (part.engine.label(), part.tables))
            self._fitted_to = [part.engine.shards().serial for part in self._parts]
            self._groups = list(dict.fromkeys(part.engine.group for part in self._parts))
            self._listed = list(map(list, listed))
        return self._parts

    def _describe_step(self, group: Group) -> str:
        def options(number: int) -> str:
            own = self.param_groups[number]
            values = {
                name: _shown(own.get(name))
                for name in sorted(self.defaults.keys() - {"differentiable"})
            }
            return ", ".join(f"{name}={value}" for name, value in values.items() if value)

        parts = [
            f"tables {part.tables} of {part.engine.label()} with {options(part.group)}"
            for part in self._parts
            if part.engine.group == group and not streams.is_capturing(part.engine.shards().device)
        ]
        return f"the step of {type(self).__name__.removeprefix('Sharded')} on {'; '.join(parts)}"

    def _fitted_state(self, table: ShardedTable) -> Named:
        table.fit_state(state := self.state[table.parameter], self.state_names)
        return state

    def _plan_update(
        self, part: Part, shards: Shards, tables: list[int], skip: torch.Tensor | None
    ) -> Commit:
        """The commit updates those of the part's tables, unless `skip` is true."""
        raise NotImplementedError

    def _state_of(self, shards: Shards, tables: list[int]) -> list[torch.Tensor]:
        """As the ops take it: each table's step count, and then each kind of each one's state."""
        # A tensor's hash is a call of Python's, so the state is read in its own order.
        parameters, states = chosen(shards.parameters, tables), list(self.state.values())
        if not _are_same(self.state, parameters):
            known = dict(zip(map(id, self.state), states, strict=True))
            states = list(map(known.get, map(id, parameters)))
        if not all(states) or (shards.offloaded and self._has_strayed(shards, tables, states)):
            states = [self._fitted_state(shards.tables[table]) for table in tables]
        state = list(map(operator.itemgetter("step"), states))
        for name in self.state_names:  # that of a mapped table is plain
            tensors = list(map(operator.itemgetter(name), states))
            state += map(getattr, tensors, itertools.repeat("_local"), tensors)
        return state


def _shown(option: Any) -> str:
    """An option that is made of numbers, so that ranks can compare it. Otherwise nothing."""
    if isinstance(option, (tuple, list)):
        return f"[{', '.join(map(_shown, option))}]"
    if isinstance(option, torch.Tensor):
        return _shown(option.tolist())
    return str(float(option)) if isinstance(option, numbers.Real) else ""


def _are_same(tensors: Collection[Any], others: Collection[Any]) -> bool:
    return len(tensors) == len(others) and all(map(operator.is_, tensors, others))


def _tables(group: dict[str, Any]) -> list[ShardedTable]:
    tables = []
    for parameter in group["params"]:
        table = table_of(parameter)
        if table is None:
            raise ValueError(
                f"a Parameter of shape {tuple(parameter.shape)} is not a sharded table, or no "
                "longer is: give shardemb's optimizers shardemb.table_parameters(model)"
            )
        tables.append(table)
    return tables
