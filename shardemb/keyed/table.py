"""The storage interface, for a `KeyedTable`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardemb.keyed import changes, eviction, listing, moving, upsert
from shardemb.keyed.admission import KeySlots
from shardemb.keyed.contents import (
    FIELDS,
    STATE_KEYS,
    WAITING,
    KeyedContents,
    copies,
    flattened,
    labelled,
    parsed,
    position_bounds,
    selected,
    unlabelled,
)
from shardemb.keyed.key_map import positions_of
from shardemb.keyed.shard import KeyedShard
from shardemb.layout.grid import replicated
from shardemb.layout.table import KeyedTable, sum_dtype
from shardemb.runtime import growing
from shardemb.table import storage
from shardemb.table.storage import Commit, Form, MappedStorage, Named, StateNames
from shardemb.tensor.move import Move
from shardemb.tensor.place import Kind, Place
from shardemb.tensor.sharded import ShardedTensor

_REFUSALS: dict[str, tuple[type[Exception], str]] = {
    "matrix": (
        TypeError,
        "so it is no matrix that could be read, written or scored whole. Look keys up, or use "
        "keys, upsert, topk, rank or shardemb.full_state_dict.",
    ),
    "torch's gradient": (
        RuntimeError,
        "and no optimizer from shardemb.optim holds it, so it would never store a key. Make that "
        "optimizer before the first backward, or freeze the table.",
    ),
    "autograd.grad": (
        RuntimeError,
        "so autograd.grad has no tensor for its gradient: use backward(), and an optimizer from "
        "shardemb.optim",
    ),
    "hook": (
        RuntimeError,
        "so shardemb has no tensor of its gradient to give to a hook: register the hook on the "
        "looked-up rows",
    ),
    "cleared gradient": (
        RuntimeError,
        "so its gradient can't be put back once it has been cleared: call step() first",
    ),
    "second name": (ValueError, "so a model can't be saved that has it under two names"),
}


class ShardedKeys(KeyedShard, MappedStorage, holds=KeyedTable):
    kind, fields = Kind.KEYED, FIELDS

    def initialize(self, std: float, padding_idx: int | None) -> None:
        self.plan_replacement(self.nothing(self.local))()

    def allow(self, use: str) -> None:
        kind, reason = _REFUSALS[use]
        raise kind(f"table {self.name!r} is keyed, {reason}")

    def slot_map(self) -> torch.Tensor:
        return self.stored.entries

    def counts_uses(self) -> bool:
        return self.min_count > 1

    def slot_ids(self) -> torch.Tensor:
        return self.stored.columns["keys"]

    def initial_rows(self) -> tuple[int, int]:
        return self.seed, struct.unpack("q", struct.pack("d", self.init_std))[0]

    def positions_by_block(self) -> list[int]:
        bounds = zip(self.grid.rows, itertools.pairwise(position_bounds(self.grid)), strict=True)
        return [end - start for height, (start, end) in bounds if height]

    find_slots = staticmethod(KeySlots)
    changes_since = changes.changes_since
    evict = eviction.evict
    upsert = upsert.upsert

    def keep_within_limit(self) -> None:
        if self.max_keys is not None and self.count_ids() > self.max_keys:
            self.evict(None, self.max_keys * 9 // 10, None)

    def all_ids(self) -> torch.Tensor:
        keys, everywhere = {"keys": self.stored.used()["keys"]}, replicated(self.rows, self.dim)
        with torch.inference_mode(False):
            keys = moving.moved(self, keys, self.grid, everywhere, torch.device("cpu"))
            return self.group.locally(lambda: keys["keys"].sort().values)

    def held(self) -> tuple[int, int]:
        return self.stored.size, self.stored.nbytes(self.state_by_slot()) + self.waiting.nbytes()

    def count_ids(self) -> int:
        return eviction.count_keys(self, self.stored.size)

    def fit_state(self, state: Named, names: StateNames) -> None:
        """Each step calls this, since the table may have grown."""
        rows = self.values()
        dtype, device = sum_dtype(rows.dtype), rows.device
        storage.fit_step_count(state, device)
        for name, shape in self._state_shapes(names, 0).items():
            if name not in state or state[name].is_meta:
                state[name] = growing.zeros(shape, dtype, device, self.offload)
            elif state[name].dtype != dtype:
                state[name] = growing.converted(state[name], dtype, device, self.offload)
        self.give_slots(state, len(rows))

    def saved_state(self, state: Named) -> Named:
        return labelled(copies(self.with_keys(state)), self.place)

    def plan_state_load(self, given: Named, names: StateNames) -> Callable[[Named], None]:
        """Its rows find their slots later, so the model may be loaded before or after it."""
        own = copies(unlabelled(given, self.place)) if given else {}
        if own:
            keys = len(own.get(STATE_KEYS, ()))
            shapes = {"step": (), **self._state_shapes(names, keys), STATE_KEYS: (keys,)}
            storage.check_state_shapes(self.name, own, shapes)

        def load(state: Named) -> None:
            state.clear()
            state.update(own)

        return load

    def _state_shapes(self, names: StateNames, keys: int) -> dict[str, tuple[int, ...]]:
        return {
            n: (keys,) if rowwise else (keys, len(self.columns)) for n, rowwise in names.items()
        }

    def local_entries(self) -> Named:
        return labelled(copies(flattened(self.contents())), self.place)

    def plan_local_load(self, state: dict[str, Any], key: str, assign: bool) -> Commit:
        """From this rank's own entries, or from those of the whole table."""
        prefix = key.removesuffix("weight")
        given = {
            prefix + name: state.pop(prefix + name) for name in FIELDS if prefix + name in state
        }
        if isinstance(given[key], ShardedTensor):
            own = parsed(unlabelled(given, self.place), prefix, len(self.columns), self.seed)
            return self.plan_replacement(own)
        whole = parsed(given, prefix, self.dim, self.seed)
        stored, waiting = map(self._own_rows, whole[:2])
        return self.plan_replacement(whole._replace(stored=stored, waiting=waiting))

    def _own_rows(self, columns: Named) -> Named:
        positions, own = positions_of(columns["keys"]), self.positions
        rows = selected(columns, (positions >= own.start) & (positions < own.stop))
        part = slice(self.columns.start, self.columns.stop)
        return {name: v[:, part] if v.dim() == 2 else v for name, v in rows.items()}

    def plan_gather(self, move: Move, everywhere: bool) -> Callable[[], Mapping[str, Any]]:
        own = self.contents()
        return lambda: flattened(moving.gathered(self, own, everywhere))

    def plan_scatter(self, move: Move, state: Mapping[str, Any], key: str) -> Callable[[], Commit]:
        prefix = key.removesuffix("weight")
        is_given = self.group.rank == 0
        whole = parsed(state, prefix, self.dim, self.seed) if is_given else self.nothing(self.local)
        whole = moving.on_cpu(self, whole)

        def scatter() -> Commit:
            own = moving.scattered(self, whole)
            return self.group.locally(lambda: self.plan_replacement(own, copy=False))

        return scatter

    def plan_reshard(
        self, move: Move, place: Place, state: Sequence[Any]
    ) -> Callable[[int], tuple[list[Any], Commit]]:
        own = self.contents()

        def travel(max_bytes: int) -> tuple[list[Any], Commit]:
            beside = {
                str(number): values[: self.stored.size] for number, values in enumerate(state)
            }
            stored, waiting = (
                moving.moved(
                    self, part, self.grid, place.grid, self.local.device, place.offload, max_bytes
                )
                for part in (own.stored | beside, own.waiting)
            )
            moved = [stored.pop(name) for name in beside]
            contents = KeyedContents(stored, waiting, own.steps, own.seed)
            replace, local = self.group.locally(
                lambda: (
                    self.plan_replacement(contents, copy=False, is_move=True),
                    place.kept(self.local),
                )
            )

            def commit() -> None:
                replace()
                self.reshard(place, local)

            return moved, commit

        return travel

    def forms(self) -> dict[str, Form]:
        forms = {}
        for prefix, columns in zip(("", WAITING), self.contents()[:2], strict=True):
            count = eviction.count_keys(self, len(columns["keys"]))
            for name, values in columns.items():
                forms[prefix + name] = Form(values.dtype, (count, self.dim)[: values.dim()])
        return forms | dict.fromkeys(("steps", "seed"), Form(torch.int64, ()))

    def bands(self) -> Iterator[Named]:
        contents = self.contents()
        for prefix, columns in zip(("", WAITING), contents[:2], strict=True):
            for band in moving.bands(self, columns):
                yield {prefix + name: values for name, values in band.items()}
        yield {name: flattened(contents)[name] for name in ("steps", "seed")}

    def summary(self) -> tuple[range, int, int]:
        stored, waiting, *_ = self.contents()
        return self.positions, len(stored["keys"]), len(waiting["keys"])

    list_to_save = listing.to_save
    list_to_load = listing.to_load
    list_to_import = listing.to_import
