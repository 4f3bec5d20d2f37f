"""What all kinds of table have in common: the Parameter, the layout, and who is told of changes."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from shardemb.layout.grid import Grid
from shardemb.layout.table import Table, offload_of
from shardemb.runtime import memory, offloaded, private, streams
from shardemb.runtime.errors import memory_error
from shardemb.runtime.group import Group
from shardemb.runtime.tracing import version_or_zero
from shardemb.table.cache import Counts, RowCache, cache_for
from shardemb.table.history import History
from shardemb.table.storage import Commit, Storage
from shardemb.tensor.functions import register
from shardemb.tensor.place import Place
from shardemb.tensor.sharded import Link, ShardedTensor, attributes_of

PICKLE_FORMAT = 3


class LocalShard(NamedTuple):
    """A rectangle that this rank holds. `values` is a view, outside autograd."""

    rows: range
    columns: range
    values: torch.Tensor


class Origin:
    """The call that built some tables. Ranks tell their modules apart by it, and name them."""

    def __init__(self, number: int = 0) -> None:
        self.number = number
        self._copies: Counter[str] = Counter()

    def copy_number(self, table: str) -> int:
        """Deep copies are numbered as they are first used, which all ranks do in the same order."""
        self._copies[table] += 1
        return self._copies[table] - 1

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.number,)


class ShardedTable(Storage):
    """A table as one rank holds it. Tied modules share the object. A subclass is its storage."""

    # For each class of description, the subclass that holds such a table.
    classes: ClassVar[dict[type[Table], type[ShardedTable]]] = {}
    parameter: ShardedTensor
    output_dtype: torch.dtype | None = None  # of looked-up rows and of products, if not the table's

    def __init_subclass__(cls, holds: type[Table] | None = None) -> None:
        if holds is not None:
            cls.classes[holds] = cls

    @staticmethod
    def class_for(spec: Table) -> type[ShardedTable]:
        classes = ShardedTable.classes
        return next(classes[kind] for kind in type(spec).__mro__ if kind in classes)

    def __init__(
        self,
        spec: Table,
        grid: Grid,
        group: Group,
        device: torch.device,
        seed: int,
        mean: bool,
        origin: Origin,
    ) -> None:
        self.name, self.rows, self.dim = spec.name, spec.rows, spec.dim
        self.group, self.origin, self.mean, self.offload = group, origin, mean, offload_of(spec)
        digest = hashlib.sha256(f"{seed}/{spec.name}".encode(errors="surrogatepass")).digest()
        self._seed, self._updates = int.from_bytes(digest[:8], "little", signed=True), 0
        self._start_unlinked()
        self._set_grid(grid)
        try:
            local = offloaded.zeros(self.local_shape(), spec.dtype, device, self.offload)
        except OSError as error:
            raise type(error)(error.errno, f"table {spec.name!r}: {error.strerror}") from None
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise memory_error(f"the shards of table {spec.name!r} don't fit", error) from None
        self.bind(nn.Parameter(ShardedTensor(local, self.place)))

    def _start_unlinked(self) -> None:
        # shardemb's optimizers that hold the table. While there are any, its gradient is compact.
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # For each module that holds the table: what to call when the table has changed.
        self.watchers: list[weakref.WeakMethod[Callable[[ShardedTable], None]]] = []
        self.engine: Callable[[], Any] = NoneType  # a weak reference, once it has one
        self.number = 0  # among that engine's tables
        self.link = Link(self)
        self.bytes_sent = 0  # by the calls that read all its rows
        self.renormed = False  # some module looks it up with max_norm
        self.cache_counts: Counts | None = None
        self.history = History()
        self._noted = self._updates, 0  # what `_note_changes` last saw
        register(ShardedTensor)

    def _set_grid(self, grid: Grid) -> None:
        self.grid = grid
        self.place = Place(grid, self.group, self.kind, self.name, self.mean, self.offload)
        self.rectangles = self.place.rectangles

    @property
    def local(self) -> torch.Tensor:
        """This rank's values of the Parameter."""
        return self.parameter._local

    def rows_dtype(self) -> torch.dtype:
        return self.output_dtype or self.local.dtype

    def local_shape(self) -> tuple[int, ...]:
        return self.place.local_shape

    def is_offloaded(self) -> bool:
        return offloaded.is_offloaded(self.local)

    def cache(self, state: Sequence[Any] = ()) -> RowCache:
        """Of an offloaded table. Once given an optimizer's `state`, it holds that too."""
        values: Any = self.values()
        cache = values._scratch.cache
        if cache is not None and cache.holds(state):
            return cache
        shapes = [rectangle.shape for rectangle in self.rectangles]
        if self.place.is_list:
            shapes = [values.shape] * len(shapes)
        if self.cache_counts is None:
            self.cache_counts = Counts(len(shapes), values.device)
        return cache_for(self.name, values, state, shapes, self.cache_counts)

    def label(self) -> str:
        engine = self.engine()
        return f"table {self.name!r}" + (f" ({engine.identity()})" if engine else "")

    def settle(self) -> None:
        """Collective, if fused lookups of it wait: make them, before it changes."""
        if (engine := self.engine()) is not None:
            engine.send_waiting()

    def metering(self) -> contextlib.AbstractContextManager[None]:
        def add(count: int) -> None:
            self.bytes_sent += count

        return self.group.metering(add)

    def join(self, engine: object, number: int) -> None:
        self.engine, self.number = weakref.ref(engine), number

    @property
    def seed(self) -> int:
        """Of the initial values, and of the noise with which a 16-bit table is rounded."""
        return self._seed

    @property
    def updates(self) -> int:
        """How far the rounding noise has advanced. This reads from the device."""
        noise = self._noise()
        return self._updates if noise is None else int(noise[1])

    def set_noise(self, seed: int, updates: int) -> None:
        """In place on the device, so that a captured CUDA graph follows."""
        self._note_changes()
        self._seed, self._updates, self._noted = seed, updates, (updates, self._noted[1])
        if (noise := self._noise()) is not None:
            noise.copy_(torch.tensor([seed, updates], device="cpu"))

    def remember_updates(self, updates: int) -> None:
        self._updates = updates

    def _noise(self) -> torch.Tensor | None:
        engine = self.engine()
        return engine.noise[self.number] if engine and engine.is_current() else None

    def note_write(self) -> None:
        """Before an operation that may change any row."""
        self.history.note_write()
        if streams.is_capturing(self.local.device):
            self.history.note_capture(is_counted=False, is_noted=False)

    def _note_changes(self) -> None:
        """Those that cost the history nothing when they happen: steps, and writes to a view."""
        before, self._noted = self._noted, (self.updates, version_or_zero(self.local))
        if self._noted[0] != before[0]:
            self.history.note_change()
        if self._noted[1] != before[1]:
            self.history.note_write()

    def _note_values(self, local: torch.Tensor, is_same: bool = False) -> None:
        """Before it takes other values. A move to another device is no change."""
        if self.history.name is not None:
            before = self.local
            is_written = version_or_zero(before) != self._noted[1]
            if local.is_meta:
                self.history.restart(None, self.steps)
            elif not (is_same or _is_moved(before, local)) or is_written:
                self.history.note_write()
        self._noted = self._noted[0], version_or_zero(local)

    def rename(self, name: str, is_rewritten: bool) -> None:
        self.history.rename(name, is_rewritten, self.steps)
        self._start_period()

    def restart_history(self, name: str | None) -> None:
        """Once it has been loaded with the state of that name."""
        self._note_changes()
        self.history.restart(name, self.steps)
        self._start_period()

    def _start_period(self) -> None:
        if self.stamps is not None:
            self.stamps[-1:].fill_(self.history.period)

    def plan_tracking(self) -> Commit:
        """The commit starts to note which rows change."""
        stamps = None if self.place.is_list else self.new_stamps(self.place)

        def commit() -> None:
            self.stamps, self.history.is_tracked = stamps, True
            if (engine := self.engine()) is not None and engine.is_current():
                engine.shards().follow_stamps()

        return commit

    def new_stamps(self, place: Place) -> torch.Tensor:
        rows = sum(len(rectangle.rows) for rectangle in place.rectangles)
        stamps = memory.zeros((rows + 1,), torch.int32, self.local.device)
        stamps[-1:].fill_(self.history.period)
        return stamps

    def bind(self, parameter: Any) -> None:
        """Take another Parameter, which has this table's place."""
        local = self.place.kept(parameter._local)
        if local is not getattr(getattr(self, "parameter", None), "_local", None):
            self._note_values(local)
        self._forget_shards()
        if hasattr(self, "parameter"):
            self.parameter._traced_as = None
        self.parameter = parameter
        parameter._place, parameter._link, parameter._traced_as = self.place, self.link, "weight"
        parameter._rebind(local)
        with private.no_overrides():
            private.attach_hooks(parameter)
        self._changed()

    def take_over(self, weight: torch.Tensor) -> None:
        """Make a plain Parameter this table's, in place, so that all references to it follow."""
        ours, attributes = (
            self.parameter.requires_grad_(weight.requires_grad),
            attributes_of(weight),
        )
        torch.utils.swap_tensors(weight, ours)
        vars(weight).update(attributes)
        self.bind(weight)

    def rebind(self, local: torch.Tensor) -> None:
        self.settle()
        before, local = self.local, self.place.kept(local)
        if local is not before:
            self._note_values(local)
        if (local.dtype, local.device) != (before.dtype, before.device):
            self._forget_shards()
            self.parameter._rebind(local)
            self._changed()
        elif local is not before:
            self.parameter._rebind(local)
            if (engine := self.engine()) is not None and engine.is_current():
                engine.shards().locals[self.number] = local
            if (readers := self.link.readers()) is not None:
                readers.follow_values()

    def reshard(self, place: Place, local: torch.Tensor) -> None:
        """Take this rank's values in another layout. The Parameter stays the same object."""
        self._forget_shards()
        self._note_values(local, is_same=True)
        self.offload = place.offload
        self._set_grid(place.grid)
        self.parameter._local = local
        self.bind(self.parameter)

    def _forget_shards(self) -> None:
        if (engine := self.engine()) is not None:
            engine.forget_shards()

    def _changed(self) -> None:
        self.group.use_device(self.local.device)
        if (stamps := self.stamps) is not None and stamps.device != self.local.device:
            self.stamps = (
                self.new_stamps(self.place) if stamps.is_meta else stamps.to(self.local.device)
            )
        if (counts := self.cache_counts) is not None:
            form = len(counts.values), counts.values.device
            self.cache_counts = (
                counts if form == (len(self.rectangles), self.local.device) else None
            )
        for watcher in filter(None, (reference() for reference in self.watchers)):
            watcher(self)

    def views(self, local: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Each rectangle of this rank's values, or of others of that shape, as a matrix."""
        self.allow("matrix")
        return self.place.parts(self.local if local is None else local)

    def local_shards(self) -> list[LocalShard]:
        return [
            LocalShard(*place, view)
            for place, view in zip(self.rectangles, self.views(), strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        names = "name", "rows", "dim", "group", "origin", "mean", "offload", "grid", "parameter"
        state = {name: getattr(self, name) for name in (*names, "output_dtype")}
        return state | {"format": PICKLE_FORMAT, "seed": self.seed, "updates": self.updates}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (found := state.get("format", 1)) != PICKLE_FORMAT:
            remedy = (
                "shardemb.migrate.load opens it" if found < PICKLE_FORMAT else "upgrade shardemb"
            )
            raise ValueError(
                f"table {state.get('name')!r} was pickled in format {found}, but this release of "
                f"shardemb reads format {PICKLE_FORMAT}: {remedy}"
            )
        for name in ("name", "rows", "dim", "group", "origin", "mean"):
            setattr(self, name, state[name])
        self._seed, self._updates = state["seed"], state["updates"]
        self.offload, self.output_dtype = state.get("offload"), state.get("output_dtype")
        self._start_unlinked()
        self._set_grid(state["grid"])
        if isinstance(parameter := state["parameter"], ShardedTensor):  # from a deep copy
            return self.bind(parameter)
        whole = parameter.detach()
        local = whole if self.place.is_list else self.place.cut(whole).contiguous()
        self.bind(nn.Parameter(ShardedTensor(local, self.place)))
        self.take_over(parameter)


def name_states(group: Group, tables: Sequence[ShardedTable]) -> list[str]:
    """Collective. The name of each table's present state."""
    for table in tables:
        table._note_changes()
    own = [table.history.unnamed() for table in tables]
    (name, _), *_ = everyone = group.gather_objects((secrets.token_hex(16), own))
    for number, (table, *seen) in enumerate(
        zip(tables, *(own for _, own in everyone), strict=True)
    ):
        if any(is_changed for is_changed, _ in seen):
            table.rename(f"{name}.{number}", any(is_rewritten for _, is_rewritten in seen))
    return [str(table.history.name) for table in tables]


def _is_moved(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether they are the same values on different devices."""
    if before.is_meta or before.device == after.device or before.dtype != after.dtype:
        return False
    bands = (own.view(-1).split(1 << 22) for own in (before, after))
    return all(torch.equal(old.to(new.device), new) for old, new in zip(*bands, strict=True))


def table_of(parameter: Any) -> ShardedTable | None:
    """The table whose Parameter this is, if any."""
    table = parameter._table() if isinstance(parameter, ShardedTensor) else None
    return table if table is not None and table.parameter is parameter else None
