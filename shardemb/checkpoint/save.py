"""Writing a checkpoint that loads under any layout. See docs/checkpoints.md."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardemb.checkpoint import background, chunks, folder
from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint.contents import Contents, options_of, serialized, state_key
from shardemb.checkpoint.drift import checksums_of, refuse_drift
from shardemb.checkpoint.names import group_of, module_versions
from shardemb.checkpoint.reports import reports_in
from shardemb.checkpoint.save_job import Writing, naming
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import name_states, table_of


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: states.Optimizers = (),
    *,
    extra: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> None:
    """Collective. Write the model, the optimizers and rank 0's `extra` to a checkpoint.

    `path` is a folder that all ranks see, or any URL that fsspec knows. A checkpoint that is there
    already stays whole until the new one replaces it. `optimizers` is one, or several, for tables
    and other Parameters alike. `extra` may hold whatever `torch.load(weights_only=True)` reads.
    With `progress`, rank 0 shows a bar.

    Every rank raises the same error: OSError if the disk fails or the folder holds another
    program's checkpoint, TypeError for state that couldn't be loaded again, and ValueError if ranks
    differ, also in a Parameter that is not sharded.

        shardemb.save("run/latest", model, [table_optimizer, dense_optimizer], extra={"step": 100})
    """
    group = group_of(model)
    group.enter("save")
    background.finish(group)
    saving = _Saving(model, group.rank)
    # Each step is made together, so that a rank that fails stops them all.
    with torch.inference_mode(False), torch.no_grad(), saving.locks:
        subfolder = saving.start(group, path, optimizers, extra)
        written = group.together(lambda: saving.write(subfolder, progress))
        group.together(lambda: saving.commit_and_tidy(subfolder, written))


def async_save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: states.Optimizers = (),
    *,
    extra: Mapping[str, Any] | None = None,
) -> Future[None]:
    """Collective. As `save`, but it returns once each rank has a copy of its part in host memory.

    Offloaded tables are not copied, but written before it returns.

    `path`, `optimizers` and `extra` are those of `save`. The future's `result()` is local: it
    waits, and raises what `save` would have. An error that no rank has seen is raised by the next
    save or load, or at exit. Those all wait for this save.

        future = shardemb.async_save("run/latest", model, optimizer, extra={"step": 100})
    """
    group = group_of(model)
    group.enter("async_save")
    background.finish(group)
    saving = _Saving(model, group.rank)
    with torch.inference_mode(False), torch.no_grad(), saving.locks:
        subfolder = saving.start(group, path, optimizers, extra)
        group.together(lambda: saving.take_snapshot(subfolder))
        # The thread gets the locks, and nothing of the model.
        job = Writing(
            saving.path, saving.entries, saving.aliases, group.rank, saving.locks.pop_all()
        )
        given = subfolder, saving.early, saving.reports, group.size
        return background.start(partial(job.run_alone, *given))


class _Summary(NamedTuple):
    """What a rank tells the others about its model."""

    checksums: dict[str, int]  # of the Parameters that all ranks should have in common
    tables: list[Any]  # each one's `summary()`


class _Saving(Writing):
    def __init__(self, model: nn.Module, rank: int) -> None:
        self.model, self.rank = model, rank
        self.facts: dict[str, object] = {}  # which must be the same on all ranks
        self.locks = contextlib.ExitStack()

    def start(self, group: Group, *arguments: Any) -> str:
        """Collective. Check `save`'s arguments, and return the new subfolder."""
        by_rank = group.together(lambda: self.inspect(*arguments), self.facts)
        refuse_drift(self.contents, [summary.checksums for summary in by_rank])
        tables = self.contents.tables
        self.states = dict(zip(tables, name_states(group, list(tables.values())), strict=True))
        return group.together(lambda: self.begin(by_rank))[0]

    def inspect(
        self,
        path: str | os.PathLike[str],
        optimizers: states.Optimizers,
        extra: Mapping[str, Any] | None,
    ) -> _Summary:
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"extra must be a dict, not {type(extra).__name__}")
        self.path, self.optimizers = folder.location(path), states.listed(optimizers)
        self.contents = contents = Contents(self.model)
        self.objects = {chunks.EXTRA: serialized(dict(extra or {}), "extra")}
        self.objects |= {key: serialized(v, repr(key)) for key, v in contents.objects.items()}
        self.facts["the path"] = str(self.path)
        self.path = self.path.absolute()  # a background save may outlast the working directory
        self.facts |= contents.facts()
        self.fields = {}
        for number, optimizer in enumerate(self.optimizers):
            name = states.name_of(optimizer)
            if loose := [key for key in optimizer.state if not isinstance(key, torch.Tensor)]:
                raise ValueError(f"{name}'s state {loose} belongs to no Parameter: put it in extra")
            self.facts[f"optimizer {number}"] = name, contents.groups_of(optimizer)
            for parameter in states.parameters_of(optimizer):
                key = contents.keys[parameter]
                self.fields[number, key] = fields = states.fields_of(optimizer, parameter, key)
                if table_of(parameter):
                    self.facts[f"the state of {key!r} in {name}"] = states.in_common(fields)
        return _Summary(checksums_of(contents), [t.summary() for t in contents.tables.values()])

    def begin(self, by_rank: Sequence[_Summary]) -> str:
        """Collect the entries. Rank 0 returns a new subfolder."""
        contents, tables, described = self.contents, self.contents.tables, []
        tensors, header, listings = dict(contents.tensors), dict[str, Any](), {}
        for number, (key, table) in enumerate(tables.items()):
            listings[key] = table.list_to_save(key, [own.tables[number] for own in by_rank], header)
            tensors |= listings[key].entries
        for number, optimizer in enumerate(self.optimizers):
            state = {}
            for parameter in states.parameters_of(optimizer):
                key = contents.keys[parameter]
                fields = self.fields[number, key]
                state[key] = {name: tuple(field) for name, field in fields.items()}
                for name in states.in_shards(fields):
                    values = states.dense_state(optimizer, parameter, name)
                    tensors[state_key(number, key, name)] = (
                        listings[key].spread(values)
                        if key in listings
                        else contents.spread(key, values)
                    )
            described.append(
                {
                    "name": states.name_of(optimizer),
                    "groups": contents.groups_of(optimizer),
                    "options": [options_of(group) for group in optimizer.param_groups],
                    "state": state,
                }
            )
        header |= {
            "version": chunks.VERSION,
            "keys": list(contents.values),
            "aliases": contents.aliases,
            "seeds": {key: table.seed for key, table in tables.items()},
            "updates": {key: table.updates for key, table in tables.items()},
            "states": self.states,
            "modules": module_versions(self.model),
            "optimizers": described,
        }
        self.aliases = contents.aliases
        self.entries = {
            folder.HEADER: serialized(header, "an optimizer's groups and state"),
            **self.objects,
            **tensors,
        }
        with naming(self.path):
            return self.locks.enter_context(folder.writing(self.path)) if self.rank == 0 else ""

    def commit_and_tidy(self, subfolder: str, by_rank: Sequence[chunks.Written]) -> None:
        with self.locks:
            self.commit(subfolder, by_rank)

    def take_snapshot(self, subfolder: str) -> None:
        large, self.entries = chunks.offloaded_part(self.entries), chunks.snapshot(self.entries)
        with naming(self.path):
            self.early = (
                chunks.write(self.path, subfolder, large, self.rank, part=1) if large else []
            )
            self.reports = reports_in(self.path / subfolder, self.rank)
