"""Reading a checkpoint into any layout. See docs/checkpoints.md."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardemb.checkpoint import background, chunks, folder
from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint import progress as bars
from shardemb.checkpoint.contents import Contents, state_key
from shardemb.checkpoint.names import finish_lookups, group_of
from shardemb.checkpoint.url import Location
from shardemb.runtime.signals import signals_deferred


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: states.Optimizers = (),
    *,
    strict: bool = True,
    progress: bool = False,
) -> dict[str, Any]:
    """Collective. Restore in place what `save` wrote to `path`, and return its `extra`.

    `path` is a folder or a URL. The model keeps its layout, whatever the ranks and the layout of
    the one that was saved. Give the optimizers in the order in which they were saved, or none to
    load the model alone.

    Without `strict`, a table that has grown gets the saved rows and their optimizer state, and keys
    that only one side has are left alone. One warning lists those. With `progress`, rank 0 shows a
    bar.

    Every rank raises the same error, and model and optimizers are then unchanged: FileNotFoundError
    only if no save to `path` has finished, ValueError for a damaged checkpoint, other shapes or
    other optimizers, KeyError for other keys, and TypeError for another dtype.

        step = shardemb.load("run/latest", model, [table_optimizer, dense_optimizer])["step"]
    """
    group = group_of(model)
    group.enter("load")
    background.finish(group)
    loading = _Loading(model, bool(strict), progress and group.rank == 0)
    with torch.inference_mode(False), torch.no_grad(), loading.locks:
        seen = group.together(lambda: loading.inspect(path, optimizers), loading.facts)
        # All ranks use rank 0's index, because another job may replace it at any moment.
        index = group.together(lambda: loading.open() if group.rank == 0 else None)[0]
        where = loading.path  # without a URL's credentials
        if index is None and any(seen):
            raise ValueError(f"ranks differ in seeing {where}: rank {seen.index(True)} does, not 0")
        if index is None:
            raise _no_checkpoint(where)
        try:
            # Nothing changes until every rank has checked all that it will read.
            group.together(lambda: loading.prepare(index))
            finish_lookups(model)
            versions = loading.header.get("modules", {})
            with signals_deferred(), loading.contents.loading_dense(loading.read_dense, versions):
                group.together(loading.read_tables_and_optimizers)
        except FileNotFoundError as error:  # callers would take it to mean a fresh start
            raise ValueError(f"can't load {where}: {error}") from error
    if loading.notes:
        warnings.warn(f"warm start from {where}: {'; '.join(loading.notes)}", stacklevel=2)
    return loading.extra


def read_extra(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Local. For a trainer that needs it before it has a model."""
    with folder.reading(where := folder.location(path)) as index:
        if index is None:
            raise _no_checkpoint(where)
        return chunks.Reader(where, index).read_object(chunks.EXTRA)


def _no_checkpoint(path: Location) -> FileNotFoundError:
    return FileNotFoundError(f"there is no checkpoint at {path}: it has no {folder.INDEX}")


class _Loading:
    def __init__(self, model: nn.Module, strict: bool, shows_progress: bool) -> None:
        self.model, self.strict, self.shows_progress = model, strict, shows_progress
        self.notes: list[str] = []  # what is not loaded as it was saved
        self.staged: list[str] = []  # the keys of targets that can be read before any change
        self.grown: set[str] = set()  # the keys of such tables, and of their state
        self.facts: dict[str, object] = {"strict": strict}  # which must be the same on all ranks
        self.locks = contextlib.ExitStack()

    def inspect(self, path: str | os.PathLike[str], optimizers: states.Optimizers) -> bool:
        """Returns whether this rank sees a checkpoint."""
        self.given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        self.path, self.optimizers = folder.location(path), states.listed(self.given)
        self.facts |= {"the path": str(self.path), "the number of optimizers": len(self.optimizers)}
        if self.path.is_file():  # not FileNotFoundError, which callers take to mean a fresh start
            raise ValueError(
                f"{self.path} is a file, and a checkpoint is a folder. Give a state dict from a "
                "file to shardemb.load_full_state_dict."
            )
        return (self.path / folder.INDEX).is_file()

    def open(self) -> bytes | None:
        return self.locks.enter_context(folder.reading(self.path))

    def prepare(self, index: bytes) -> None:
        given = self.optimizers
        self.reader = reader = chunks.Reader(self.path, index)
        self.header = header = reader.read_header()
        self.contents = contents = Contents(self.model)
        self._check_keys(list(contents.values), header["keys"])
        self.common = common = contents.values.keys() & set(header["keys"])
        for alias, key in contents.aliases.items():
            if {alias, key} <= common and header["aliases"].get(alias, alias) != header[
                "aliases"
            ].get(key, key):
                raise ValueError(f"{alias!r} and {key!r} share a table, but not in {self.path}")
        self.targets = {key: spread for key, spread in contents.tensors.items() if key in common}
        self.tables = {key: table for key, table in contents.tables.items() if key in common}
        self.listings = {k: t.list_to_load(k, header, reader.read) for k, t in self.tables.items()}
        for key, listing in self.listings.items():
            self.targets |= listing.entries
            self.staged += listing.entries if listing.is_staged else ()
            saved, rows = reader.entries[key].shape, listing.entries[key].shape[0]
            if not self.strict and saved and saved[0] < rows:
                self.grown.add(key)
                self.notes.append(f"{key!r} has grown from {saved[0]:,} to {rows:,} rows")
        self._check_tensors()
        if given and len(given) != len(header["optimizers"]):
            names = [saved["name"] for saved in header["optimizers"]]
            raise ValueError(f"{self.path} has the optimizers {names}, but {len(given)} are given")
        self.pairs = list(zip(given, header["optimizers"], strict=False))
        self.new_states: list[tuple[Any, ...]] = []
        for number, (optimizer, saved) in enumerate(self.pairs):
            self._prepare_optimizer(number, optimizer, saved)
        self._check_tensors()
        self.objects = {key: reader.read_object(key) for key in contents.objects.keys() & common}
        self.extra: dict[str, Any] = reader.read_object(chunks.EXTRA)
        # All is read twice: to be checked, and to be loaded.
        total = 2 * reader.bytes_for(self.targets) if self.shows_progress else 0
        self.advance = self.locks.enter_context(bars.bar("Loading", total, self.shows_progress))
        staged = {key: self.targets.pop(key) for key in self.staged}
        reader.read(staged, lambda count: self.advance(2 * count))
        self.commits = [listing.plan_commit() for listing in self.listings.values()]
        reader.verify(self.targets, self.advance)

    def _check_keys(self, ours: Sequence[str], theirs: Sequence[str], whose: str = "model") -> None:
        missing, unknown = sorted({*ours} - {*theirs}), sorted({*theirs} - {*ours})
        if not self.strict:
            # What one side lacks altogether has been noted for the model.
            for keys, side in ((missing, f"the {whose}"), (unknown, f"the checkpoint's {whose}")):
                if keys := [key for key in keys if whose == "model" or key in self.common]:
                    self.notes.append(f"the keys {keys} are only in {side}")
        elif missing or unknown:
            raise KeyError(
                f"{self.path} doesn't match the {whose}: it lacks the keys {missing} and "
                f"has the unknown keys {unknown}"
            )

    def _check_tensors(self) -> None:
        for key, (shape, dtype, _) in self.targets.items():
            saved, where = self.reader.entries[key], f"in {self.path}"
            rows = int(key in self.grown)
            if saved.shape is None or saved.shape[rows:] != tuple(shape)[rows:]:
                raise ValueError(f"{key!r} has shape {saved.shape} {where}, not {tuple(shape)}")
            if saved.dtype != dtype:
                raise TypeError(f"{key!r} is {saved.dtype} {where}, not {dtype}")

    def _prepare_optimizer(self, number: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        groups, name = self.contents.groups_of(optimizer), states.name_of(optimizer)
        is_same = states.was_saved_as(name, saved["name"], self.given)
        if not is_same or len(groups) != len(saved["groups"]):
            raise ValueError(
                f"optimizer {number} is {name} with {len(groups)} param groups, but in "
                f"{self.path} it is {saved['name']} with {len(saved['groups'])}"
            )
        whose = f"param groups of optimizer {number} ({name})"
        if not self.strict:  # a Parameter's state then follows it to another group
            self._check_keys([key for keys in groups for key in keys], saved["state"], whose)
        for group, keys, theirs in zip(
            optimizer.param_groups, groups, saved["groups"], strict=True
        ):
            if self.strict:
                self._check_keys(keys, theirs, whose)
            for parameter, key in zip(group["params"], keys, strict=True):
                if key not in saved["state"]:
                    continue
                fields = {n: states.Field(*field) for n, field in saved["state"][key].items()}
                tensors, present = {}, optimizer.state.get(parameter, {})
                for n, field in states.in_shards(fields).items():
                    target = state_key(number, key, n)
                    tensors[n] = self._room(target, key, parameter, field, present.get(n))
                    if key in self.grown:
                        self.grown.add(target)
                        if start := _first_value(group, n):
                            tensors[n].fill_(start)
                self.new_states.append((optimizer, group, parameter, fields, tensors))

    def _room(
        self, target: str, key: str, parameter: torch.Tensor, field: states.Field, present: Any
    ) -> torch.Tensor:
        """Where a field's values will go: in the optimizer's `present` tensor, if it fits."""
        assert field.dtype is not None
        if listing := self.listings.get(key):
            is_rowwise = field.kind == states.ROWWISE
            present = listing.room(is_rowwise, field.dtype, None if key in self.grown else present)
            self.targets[target] = listing.spread(present)
            self.staged += [target] if listing.is_staged else ()
            return present
        if not states.fits(present, parameter.shape, field.dtype, parameter.device):
            present = torch.zeros_like(parameter, dtype=field.dtype)
        self.targets[target] = self.contents.spread(key, present)
        return present

    def read_dense(self) -> dict[str, Any]:
        """The tensors are filled in place, but modules' hooks must see them too."""
        dense, values = self.contents.dense, self.contents.values | self.objects
        self.reader.read(
            {key: spread for key, spread in self.targets.items() if key in dense}, self.advance
        )
        return {own_key: values[key] for key, own_key in dense.items()}

    def read_tables_and_optimizers(self) -> None:
        dense = self.contents.dense
        try:
            self.reader.read(
                {key: s for key, s in self.targets.items() if key not in dense}, self.advance
            )
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            raise RuntimeError(
                f"{self.path} could be read when it was checked, but not afterwards, so tables "
                f"and optimizers are partly loaded: {error}"
            ) from error
        for commit in self.commits:
            commit()
        for key, table in self.tables.items():
            saved = self.header["aliases"].get(key, key)
            # Without a count of updates, the noise follows the optimizer's step count.
            updates = self.header.get("updates", {}).get(saved, 0)
            table.set_noise(self.header["seeds"].get(saved, table.seed), updates)
            state = None if key in self.grown else self.header.get("states", {}).get(saved)
            table.restart_history(state)
        for optimizer, group, parameter, fields, tensors in self.new_states:
            state = states.new_state(optimizer, group, parameter, fields, tensors)
            states.set_state(optimizer, parameter, state)
        for optimizer, saved in self.pairs:
            for group, options in zip(optimizer.param_groups, saved["options"], strict=True):
                for name, value in options.items():
                    _set_option(group, name, value)


def _first_value(group: dict[str, Any], field: str) -> float:
    """Of a row's state. Among torch's optimizers, only Adagrad's and Rprop's may not be 0."""
    option = {"sum": "initial_accumulator_value", "step_size": "lr"}.get(field)
    return float(group.get(option, 0)) if option else 0


def _set_option(group: dict[str, Any], name: str, value: Any) -> None:
    present = group.get(name)
    if isinstance(present, torch.Tensor):
        # Compiled code and CUDA graphs follow a learning rate that is a tensor by its address.
        present.copy_(torch.as_tensor(value, dtype=present.dtype, device=present.device))
    elif isinstance(present, float) and isinstance(value, torch.Tensor):
        group[name] = value.item()
    else:
        group[name] = value
