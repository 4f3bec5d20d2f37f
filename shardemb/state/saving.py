"""The steps of `save`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardemb.engine.table import table_of
from shardemb.nn.construct import require_agreement
from shardemb.state import folder, storage
from shardemb.state import optimizers as states
from shardemb.state.contents import Contents, options_of, serialized, state_key
from shardemb.state.names import group_of, module_versions

VERSION = 1
EXTRA = "shardemb/extra"


class Saving:
    """Each step runs under `Group.together`, so a rank that fails stops them all."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.group = model, group_of(model)

    def run(
        self,
        path: str | os.PathLike[str],
        optimizers: states.Optimizers,
        extra: Mapping[str, Any] | None,
    ) -> None:
        group, first = self.group, self.group.rank == 0
        by_rank = group.together(lambda: self._inspect(path, optimizers, extra))
        require_agreement(group, self.facts)
        subfolder = group.together(lambda: self._begin(by_rank))[0]
        try:
            written = group.together(lambda: self._write(subfolder))
            group.together(lambda: self._commit(subfolder, written) if first else None)
        except Exception:
            if first:
                with contextlib.suppress(OSError):
                    folder.tidy(self.path)
            raise

    def _inspect(
        self,
        path: str | os.PathLike[str],
        optimizers: states.Optimizers,
        extra: Mapping[str, Any] | None,
    ) -> dict[tuple[int, str], states.Fields]:
        """Returns the fields of the tables' state."""
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"extra must be a dict, not {type(extra).__name__}")
        self.path, self.optimizers = folder.local_path(path), states.listed(optimizers)
        self.contents = contents = Contents(self.model)
        self.objects = {EXTRA: serialized(dict(extra or {}), "extra")}
        self.objects |= {key: serialized(v, repr(key)) for key, v in contents.objects.items()}
        self.facts: dict[str, object] = {"the path": str(self.path)}
        self.facts |= {repr(key): spread[:2] for key, spread in contents.tensors.items()}
        self.fields = {}
        for number, optimizer in enumerate(self.optimizers):
            if loose := [key for key in optimizer.state if not isinstance(key, torch.Tensor)]:
                name = states.name_of(optimizer)
                raise ValueError(f"{name}'s state {loose} belongs to no Parameter: put it in extra")
            groups = contents.groups_of(optimizer)
            self.facts[f"optimizer {number}"] = states.name_of(optimizer), groups
            for parameter in states.parameters_of(optimizer):
                key = contents.keys[parameter]
                self.fields[number, key] = states.fields_of(optimizer, parameter, key)
        return {at: fields for at, fields in self.fields.items() if at[1] in contents.tables}

    def _begin(self, by_rank: list[dict[tuple[int, str], states.Fields]]) -> str:
        """Collect the entries. Rank 0 returns a new subfolder."""
        contents, tensors, described = self.contents, dict(self.contents.tensors), []
        for number, optimizer in enumerate(self.optimizers):
            state = {}
            for parameter in states.parameters_of(optimizer):
                key = contents.keys[parameter]
                fields = self.fields[number, key]
                if table := table_of(parameter):
                    everyone = [theirs[number, key] for theirs in by_rank]
                    fields = states.common_fields(everyone, optimizer, table, key)
                state[key] = {name: tuple(field) for name, field in fields.items()}
                for name, field in states.in_shards(fields).items():
                    values = states.dense_state(optimizer, parameter, name, field)
                    spread = contents.spread(key, parameter, values, field.kind)
                    tensors[state_key(number, key, name)] = spread
            described.append(
                {
                    "name": states.name_of(optimizer),
                    "groups": contents.groups_of(optimizer),
                    "options": [options_of(group) for group in optimizer.param_groups],
                    "state": state,
                }
            )
        header = {
            "version": VERSION,
            "keys": [*contents.tensors, *contents.objects, *contents.aliases],
            "aliases": contents.aliases,
            "seeds": {key: table.seed for key, table in contents.tables.items()},
            "modules": module_versions(self.model),
            "optimizers": described,
        }
        self.entries: storage.Entries = {
            folder.HEADER: serialized(header, "an optimizer's groups and state"),
            **self.objects,
            **tensors,
        }
        with _naming(self.path):
            return folder.begin(self.path) if self.group.rank == 0 else ""

    def _write(self, subfolder: str) -> storage.Written:
        with _naming(self.path):
            return storage.write(self.path, subfolder, self.entries, self.group.rank)

    def _commit(self, subfolder: str, by_rank: list[storage.Written]) -> None:
        written = [item for items in by_rank for item in items]
        with _naming(self.path):
            storage.write_index(self.path, subfolder, self.entries, self.contents.aliases, written)
            folder.commit(self.path, subfolder)
            folder.tidy(self.path)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Name the checkpoint, and the disk's error, which `torch.save` hides behind its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None:
            raise
        raise type(cause)(f"can't save to {path}: {cause}") from error
