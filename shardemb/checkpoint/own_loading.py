"""Loading one of our own checkpoints into any layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardemb.checkpoint import chunks
from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint.contents import Contents, state_key
from shardemb.checkpoint.loading import Loading, Request
from shardemb.checkpoint.renaming import rename_own


class OwnLoading(Loading):
    def __init__(self, request: Request, index: bytes) -> None:
        super().__init__(request)
        self.reader, self.strict = chunks.Reader(self.path, index), request.strict
        self.staged: list[str] = []  # the keys of targets that can be read before any change

    def prepare(self) -> None:
        given, reader = self.request.optimizers, self.reader
        self.header = header = reader.read_header()
        if self.request.rename is not None:
            rename_own(header, reader.entries, self.request.rename)
            self.request.facts["the renamed keys"] = header["keys"]
        self.versions = header.get("modules", {})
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
        for number, (optimizer, saved) in enumerate(self.pairs):
            self._prepare_optimizer(number, optimizer, saved)
        self._check_tensors()
        self.objects = {key: reader.read_object(key) for key in contents.objects.keys() & common}
        self.extra = reader.read_object(chunks.EXTRA)
        # All is read twice: to be checked, and to be loaded.
        self.show_progress(2 * reader.bytes_for(self.targets) if self.request.shows_progress else 0)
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
        is_same = states.was_saved_as(name, saved["name"], self.request.given)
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
                    tensors[n], self.targets[target] = self.room(
                        key, group, parameter, n, field, present.get(n)
                    )
                    if key in self.listings and self.listings[key].is_staged:
                        self.staged.append(target)
                    if key in self.grown:
                        self.grown.add(target)
                self.new_states.append((optimizer, group, parameter, fields, tensors))

    def fill_dense(self) -> None:
        dense = self.contents.dense
        self.reader.read({key: s for key, s in self.targets.items() if key in dense}, self.advance)

    def fill_tables(self) -> None:
        dense = self.contents.dense
        self.reader.read({k: s for k, s in self.targets.items() if k not in dense}, self.advance)

    def finish(self) -> None:
        for key, table in self.tables.items():
            saved = self.header["aliases"].get(key, key)
            # Without a count of updates, the noise follows the optimizer's step count.
            updates = self.header.get("updates", {}).get(saved, 0)
            table.set_noise(self.header["seeds"].get(saved, table.seed), updates)
            state = None if key in self.grown else self.header.get("states", {}).get(saved)
            table.restart_history(state)
        for optimizer, saved in self.pairs:
            for group, options in zip(optimizer.param_groups, saved["options"], strict=True):
                for name, value in options.items():
                    _set_option(group, name, value)


def _set_option(group: dict[str, Any], name: str, value: Any) -> None:
    present = group.get(name)
    if isinstance(present, torch.Tensor):
        # Compiled code and CUDA graphs follow a learning rate that is a tensor by its address.
        present.copy_(torch.as_tensor(value, dtype=present.dtype, device=present.device))
    elif isinstance(present, float) and isinstance(value, torch.Tensor):
        group[name] = value.item()
    else:
        group[name] = value
