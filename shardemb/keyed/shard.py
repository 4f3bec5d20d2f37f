"""This rank's keys of a keyed table, with their rows and their optimizer state.

The table's Parameter has no rows, since autograd, optimizers and compiled code count on a
Parameter's shape. It stands for the table, and carries its dtype, its device and its `.grad`. An
optimizer's state has a row for each slot, and is zero beyond those in use.
"""

from __future__ import annotations

from typing import Any

import torch

from shardemb._C import wire
from shardemb.keyed.contents import STATE_KEYS, KeyedContents, by_slot, copies, selected
from shardemb.keyed.key_map import KeyMap
from shardemb.layout.grid import Grid
from shardemb.layout.table import KeyedTable, Offload
from shardemb.runtime import growing, offloaded
from shardemb.runtime.signals import signals_deferred
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import Commit, Named


class KeyedShard(ShardedTable):
    """table.py builds the storage interface on this."""

    stored: KeyMap
    waiting: KeyMap  # a key that has since been stored stays for a while, with a count of 0

    def __init__(self, spec: KeyedTable, *rest: Any) -> None:
        self.min_count, self.init_std = spec.min_count, spec.init_std
        self.max_keys, self.padding_key = spec.max_keys, spec.padding_key
        super().__init__(spec, *rest)

    def _start_unlinked(self) -> None:
        super()._start_unlinked()
        self.steps = self.stale = 0  # `stale` counts the waiting keys whose count is 0
        self.version = 0
        self._sorted: tuple[torch.Tensor, torch.Tensor] | None = None

    def local_shape(self) -> tuple[int, ...]:
        return 0, self.dim

    def _set_grid(self, grid: Grid) -> None:
        super()._set_grid(grid)
        self.columns, self.positions = range(0), range(0)
        if self.rectangles:
            ((rows, self.columns),) = self.rectangles
            self.positions = range(
                *(row * wire.POSITIONS // sum(grid.rows) for row in (rows.start, rows.stop))
            )

    def bind(self, parameter: Any) -> None:
        self._move_keys(parameter._local)
        super().bind(parameter)

    def rebind(self, local: torch.Tensor) -> None:
        with signals_deferred():
            self._move_keys(local)
            super().rebind(local)

    def _move_keys(self, like: torch.Tensor) -> None:
        """They follow a cast or a move."""
        before = self.contents() if hasattr(self, "stored") else None
        was = None if before is None else before.stored["weight"]
        if was is None or not growing.is_like(was, like.dtype, like.device, self.offload):
            self._forget_shards()
            if before is None or was is None or was.is_meta or like.is_meta:
                before = self.nothing(like)
            self.stored, self.waiting = _maps_of(before, like, self.offload, copy=True)
            self.stale, self._sorted = 0, None

    def values(self) -> torch.Tensor:
        return self.stored.columns["weight"]

    def counts_keys(self) -> bool:
        """Whether this is the one rank that counts its keys, of those that hold their columns."""
        return self.columns.start == 0

    def contents(self) -> KeyedContents:
        """Views, where they can be."""
        waiting = self.waiting.used()
        if self.stale:
            waiting = selected(waiting, waiting["counts"] > 0)
        return KeyedContents(self.stored.used(), waiting, self.steps, self.seed)

    def nothing(self, like: torch.Tensor) -> KeyedContents:
        def integers(*names: str) -> Named:
            return {name: torch.zeros(0, dtype=torch.int64, device=like.device) for name in names}

        weight = torch.zeros((0, len(self.columns)), dtype=like.dtype, device=like.device)
        stored = integers("keys", "last_steps") | {"weight": weight}
        return KeyedContents(stored, integers("keys", "last_steps", "counts"), 0, self.seed)

    def plan_replacement(
        self, contents: KeyedContents, copy: bool = True, is_move: bool = False
    ) -> Commit:
        """Take other contents. An optimizer's state then stays with the keys that remain."""
        if self.padding_key is not None and (contents.stored["keys"] == self.padding_key).any():
            raise ValueError(
                f"the state of table {self.name!r} has the key {self.padding_key}, which is its "
                "padding_key: evict that before saving, or choose another"
            )
        maps = _maps_of(contents, self.local, self.offload, copy)

        @signals_deferred()
        def commit() -> None:
            if not is_move:
                self.note_keys(self.stored.used()["keys"])
                self.history.note_write()
            for state in self.states():
                state.update(self.with_keys(state))
            (self.stored, self.waiting), self.steps, self.stale = maps, contents.steps, 0
            if contents.seed != self.seed:
                self.set_noise(contents.seed, self.updates)
            self.note_change()

        return commit

    def note_keys(self, keys: torch.Tensor) -> None:
        """They are removed or set. Of the ranks that hold their columns, one keeps the list."""
        if len(keys):
            self.history.note_keys(keys if self.counts_keys() else keys[:0])

    def sorted_ids(self) -> tuple[torch.Tensor, torch.Tensor]:
        """They are kept until the table changes, since an evaluation asks again and again."""
        if self._sorted is None:
            with torch.inference_mode(False):
                self._sorted = self.stored.used()["keys"].sort()
        return self._sorted

    def note_change(self) -> None:
        self.version, self._sorted = self.version + 1, None
        torch.autograd.graph.increment_version(self.parameter)

    def states(self) -> list[Named]:
        found = (optimizer.state.get(self.parameter) for optimizer in self.optimizers)
        return list(filter(None, found))

    def with_keys(self, state: Named) -> Named:
        """An optimizer's state in a form that doesn't depend on the slots. It has views."""
        if STATE_KEYS in state:
            return dict(state)
        # It is shorter if another optimizer has stored the last keys.
        size = min([self.stored.size, *map(len, by_slot(state).values())])
        own = {name: values[:size] for name, values in by_slot(state).items()}
        return state | own | {STATE_KEYS: self.stored.columns["keys"][:size]}

    def give_slots(self, state: Named, slots: int) -> None:
        """Give an optimizer's state a row for each of the first so many slots, in their order."""
        device = self.local.device
        for name, values in state.items():
            state[name] = growing.converted(values, values.dtype, device, self.offload)
        if STATE_KEYS in state:
            places, placed = self.stored.find(state[STATE_KEYS]), {}
            for name, values in by_slot(state).items():
                shape = slots, *values.shape[1:]
                placed[name] = growing.zeros(shape, values.dtype, device, self.offload)
                for first, band in offloaded.bands(values):
                    own = places[first : first + len(band)]
                    found = (own >= 0).nonzero()[:, 0]
                    placed[name].index_copy_(0, own[found], band.index_select(0, found))
            with signals_deferred():
                state.update(placed)
                del state[STATE_KEYS]
        for values in by_slot(state).values():
            growing.grow(values, slots, self.stored.size)

    def state_by_slot(self) -> list[torch.Tensor]:
        """The tensors of all its optimizers that follow the slots."""
        states = (state for state in self.states() if STATE_KEYS not in state)
        return [values for state in states for values in by_slot(state).values()]

    def __getstate__(self) -> dict[str, Any]:
        stored, waiting, *_ = self.contents()
        own = {"stored": copies(stored), "waiting": copies(waiting), "steps": self.steps}
        options = {name: getattr(self, name) for name in ("min_count", "max_keys", "padding_key")}
        return super().__getstate__() | own | options | {"std": self.init_std}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.min_count, self.init_std = state["min_count"], state["std"]
        self.max_keys, self.padding_key = state.get("max_keys"), state.get("padding_key")
        self.stored, self.waiting, self.stale = KeyMap(state["stored"]), KeyMap(state["waiting"]), 0
        super().__setstate__(state)
        self.steps = state["steps"]


def _maps_of(
    contents: KeyedContents, like: torch.Tensor, offload: Offload | None, copy: bool
) -> tuple[KeyMap, KeyMap]:
    """Copies get the dtype and device of `like`."""

    def map_of(columns: Named, last: str) -> KeyMap:
        own = {name: columns[name] for name in ("keys", "last_steps", last)}
        for name, column in own.items() if copy else ():
            dtype = like.dtype if name == "weight" else torch.int64
            own[name] = growing.zeros(column.shape, dtype, like.device, offload).copy_(
                column.detach()
            )
        return KeyMap(own)

    with torch.inference_mode(False):
        return map_of(contents.stored, "weight"), map_of(contents.waiting, "counts")
