"""State dicts of release 0.1, which had each rank's part of a table under a key of its own."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from shardemb.checkpoint.names import finish_lookups, group_of, is_dtensor, module_prefixes
from shardemb.keyed.contents import KeyedContents, flattened, labelled, parsed
from shardemb.keyed.table import ShardedKeys
from shardemb.migrate import folders, labels
from shardemb.migrate.labels import CHECKSUMS, Label
from shardemb.migrate.parts import joined, joined_keys
from shardemb.nn.collection import CollectionTable
from shardemb.nn.holder import ParametersOnly, TableHolder
from shardemb.optim.optimizers import ROWWISE_SUM
from shardemb.table.dense import DenseTable
from shardemb.table.sharded_table import ShardedTable, table_of

Saved: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
Parts: TypeAlias = dict[Label, dict[str, Any]]  # of one table: each part's tensors, by name


def load_state_dicts(
    model: nn.Module,
    state: Saved,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    states: Saved | Iterable[Saved] = (),
) -> None:
    """Collective. Load state dicts of shardemb 0.1 into a model and its optimizers, in any layout.

    Args:
        model: The same model as was saved, sharded in any way.
        state: One rank's `model.state_dict()`; the ranks together must have all that were saved.
            Or the folder that `dcp.save` made of them, which any number of ranks can read. If that
            was given `{"model": state}`, add the entry's name to the path: "folder/model".
        optimizers: Any of the model's optimizers, with their Parameters in the saved order.
        states: For each, the same rank's `state_dict()`, or a folder as above.

    Raises:
        KeyError, ValueError: On every rank, and with nothing changed, if keys or parts of a table
            are missing, or if a folder has only one rank's optimizer state.

    Example:
        saved = torch.load(f"rank{dist.get_rank()}.pt")
        shardemb.migrate.load_state_dicts(model, saved["model"], [optimizer], [saved["optimizer"]])
    """
    change = _Loading(model)
    group = change.group
    group.enter("migrate.load_state_dicts")
    finish_lookups(model)
    with torch.inference_mode(False), torch.no_grad():
        found = group.together(lambda: change.read(state, optimizers, states), change.facts)
        change.note_labels(found)
        new_state = change.model_state()
        new_states = [change.optimizer_state(*saved) for saved in change.optimizers]

    def load() -> None:
        model.load_state_dict(new_state)
        for (optimizer, *_), new in zip(change.optimizers, new_states, strict=True):
            optimizer.load_state_dict(new)

    group.together(load)


class _Loading:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.group = model, group_of(model)
        self.facts: dict[str, object] = {}  # which must be the same on all ranks

    def read(self, state: Saved, optimizers: Any, states: Any) -> list[list[Label]]:
        """Local. Returns the labels of this rank's parts of each table."""
        optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        states = [states] if isinstance(states, (Mapping, str, os.PathLike)) else list(states)
        if len(optimizers) != len(states):
            raise ValueError(f"there are {len(optimizers)} optimizers, but {len(states)} states")
        self.is_folder = not isinstance(state, Mapping)
        self._read_model(self._opened(state))
        self.optimizers = [
            (optimizer, _checked(optimizer, self._opened(saved)), not isinstance(saved, Mapping))
            for optimizer, saved in zip(optimizers, states, strict=True)
        ]
        self.facts["the tables"] = list(self.keys)
        self.facts["the optimizers"] = [type(optimizer).__name__ for optimizer in optimizers]
        return [list(parts) for parts in self.parts.values()]

    def _opened(self, saved: Saved) -> Mapping[str, Any]:
        return saved if isinstance(saved, Mapping) else folders.read(saved, self.group)

    def _read_model(self, state: Mapping[str, Any]) -> None:
        own, prefixes = (
            self.model.state_dict(destination=ParametersOnly()),
            module_prefixes(self.model),
        )
        self.keys: dict[str, ShardedTable] = {}
        by_old_name: dict[str, ShardedTable] = {}
        for key, value in own.items():
            if table := hasattr(value, "_table") and value._table():
                holder = prefixes.get(key.removesuffix("weight"), [None])[0]
                self.keys[key] = by_old_name[_old_name(key, holder)] = table
        self.parts: dict[ShardedTable, Parts] = {table: {} for table in self.keys.values()}
        self.dense: Any = OrderedDict()
        vars(self.dense).update(getattr(state, "__dict__", {}))  # the versions of the modules
        unexpected = []
        for key, value in state.items():
            if (old := labels.parsed(key)) and old.parameter in by_old_name:
                fields = self.parts[by_old_name[old.parameter]].setdefault(old.label, {})
                fields[old.field or "weight"] = value
            elif key in own and key not in self.keys:
                self.dense[key] = _like(own[key], value)
            else:
                unexpected.append(key)
        missing = [key for key in own if key not in self.keys and key not in self.dense]
        if missing or unexpected:
            raise KeyError(
                f"this is not the state dict that shardemb 0.1 made of this model: it lacks "
                f"{missing}, and has the unexpected keys {unexpected}"
            )
        for key, value in self.dense.items():
            is_tensor = torch.is_tensor(value) and not nn.parameter.is_lazy(own[key])
            if is_tensor and value.shape != own[key].shape:
                shapes = f"{tuple(value.shape)}, not {tuple(own[key].shape)}"
                raise ValueError(f"{key!r} has the shape {shapes}")

    def note_labels(self, by_rank: list[list[list[Label]]]) -> None:
        self.labels = {
            table: {label for own in by_rank for label in own[number]}
            for number, table in enumerate(self.parts)
        }

    def model_state(self) -> dict[str, Any]:
        """Collective. As this release's `state_dict()` would have it."""
        fields = {table: self._table_state(table) for table in self.parts}
        for key, table in self.keys.items():
            if table.place.is_list:
                prefix = key.removesuffix("weight")
                self.dense.update({prefix + name: value for name, value in fields[table].items()})
            else:
                self.dense[key] = fields[table]["weight"]
        return self.dense

    def _table_state(self, table: ShardedTable) -> dict[str, torch.Tensor]:
        parts, what = self.parts[table], f"table {table.name!r}"
        if not self.labels[table]:
            raise KeyError(f"the state lacks {what}")
        contents: dict[Label, KeyedContents] = {}

        def parse() -> list[tuple[int, int]]:
            for label, fields in parts.items():
                if ("keys" in fields) != table.place.is_list:
                    raise ValueError(f"{what} is keyed in only one of the state and the model")
                for cell in label.rectangles if table.place.is_list else ():
                    contents[label] = parsed(fields, "", len(cell.columns), table.seed)
            return [(own.steps, own.seed) for own in contents.values()]

        numbers = [own for theirs in self.group.together(parse) for own in theirs]
        if not isinstance(table, ShardedKeys):
            weights = {label: fields["weight"] for label, fields in parts.items()}
            return {"weight": joined(weights, table.place, table.local, what)}
        stored = joined_keys({label: own.stored for label, own in contents.items()}, table, what)
        waiting = joined_keys({label: own.waiting for label, own in contents.items()}, table, what)
        moved = KeyedContents(stored, waiting, *numbers[0])
        return labelled(flattened(moved), table.place)

    def optimizer_state(
        self, optimizer: Optimizer, saved: Mapping[str, Any], is_folder: bool
    ) -> dict[str, Any]:
        """Collective. As this release's `state_dict()` would have it."""
        # The keys are numbers or names, and a folder has made strings of them.
        old = {str(key): state for key, state in saved.get("state", {}).items()}
        states: dict[int, Any] = {}
        groups, number = [], 0
        for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            first, checksums = number, dict(enumerate(theirs.get(CHECKSUMS, ())))
            for parameter, key in zip(group["params"], theirs["params"], strict=True):
                state = old.get(str(key), {})
                if table := table_of(parameter):
                    checksum = None if is_folder else checksums.get(number - first, 0)
                    state = self._state_of_table(table, state, checksum)
                else:
                    state = {name: _like(parameter, value) for name, value in state.items()}
                states |= {number: state} if state else {}
                number += 1
            options = {k: v for k, v in theirs.items() if k not in (CHECKSUMS, "param_names")}
            groups.append(options | {"params": list(range(first, number))})
        return {"state": states, "param_groups": groups}

    def _state_of_table(
        self, table: ShardedTable, saved: Mapping[str, Any], checksum: int | None
    ) -> dict[str, Any]:
        """Collective. `checksum` is None for a folder, and 0 for a state dict that has none."""
        parts: Parts = {}

        def sort() -> dict[str, Any]:
            """Returns the scalars, and `...` for each tensor that lies in parts."""
            scalars: dict[str, Any] = {}
            for name, value in saved.items():
                if isinstance(value, dict) and all(map(labels.parsed, value)):
                    for label, part in value.items():
                        parts.setdefault(Label(label), {})[name] = part
                elif torch.is_tensor(value) and value.dim():
                    parts.setdefault(self._label_of(table, checksum), {})[name] = value
                else:
                    scalars[name] = value.cpu() if torch.is_tensor(value) else value
            return scalars | {name: ... for part in parts.values() for name in part}

        everyone = self.group.together(sort)
        state = {name: value for theirs in everyone for name, value in theirs.items()}
        spread = [name for name, value in state.items() if value is ...]
        what = f"the optimizer's state for table {table.name!r}"
        if isinstance(table, ShardedKeys):
            columns = joined_keys(parts, table, what) if spread else {}
            return state | labelled(columns, table.place)
        assert isinstance(table, DenseTable)
        for name in spread:
            own = {label: part[name] for label, part in parts.items() if name in part}
            place = table.place_of_state(name == ROWWISE_SUM) if table.optimizers else table.place
            state[name] = joined(own, place, table.local, f"{name!r} in {what}")
        return state

    def _label_of(self, table: ShardedTable, checksum: int | None) -> Label:
        """Which part of a table an optimizer's state is for, if its key doesn't tell."""
        if table not in self.labels:
            raise ValueError(f"an optimizer holds table {table.name!r}, which the model doesn't")
        candidates = list(self.labels[table])
        if checksum:
            candidates = [label for label in candidates if label.checksum == checksum]
        elif checksum is not None and not self.is_folder:
            candidates = list(self.parts[table])
        if len(candidates) == 1:
            return candidates[0]
        if checksum is None:
            raise ValueError(
                f"the folder has only one rank's optimizer state for table {table.name!r}: under "
                "shardemb 0.1, dcp.save lost that of the others. Give each rank's own state dict "
                "of that optimizer, or leave the optimizer out."
            )
        raise ValueError(
            f"the optimizer's state for table {table.name!r} can't be matched to a part of the "
            "table: give each rank the model's state dict that was saved with it"
        )


def _old_name(key: str, holder: nn.Module | None) -> str:
    """That of a table's Parameter. An ordinary module that shares a table had the present one."""
    if isinstance(holder, CollectionTable):
        parent = key.removesuffix(".weight").rpartition(".")
        return parent[0] + parent[1] + labels.name_in_collection(holder._table.name)
    return key.removesuffix("weight") + "shard" if isinstance(holder, TableHolder) else key


def _checked(optimizer: Optimizer, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    if "param_groups" not in saved:
        raise KeyError(f"an optimizer's state dict has 'param_groups', but this has {list(saved)}")
    sides = saved["param_groups"], optimizer.param_groups
    theirs, ours = ([len(group["params"]) for group in side] for side in sides)
    if theirs != ours:
        raise ValueError(f"the state dict's param groups have the sizes {theirs}, not {ours}")
    return saved


def _like(own: Any, value: Any) -> Any:
    """A folder gives whole tensors, where FSDP2 has sharded ones."""
    if not is_dtensor(own) or type(value) is not torch.Tensor or value.shape != own.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, own.device_mesh, own.placements, src_data_rank=None)
