"""A table as one rank holds it."""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import nn

from shardemb.engine.parameter import set_class
from shardemb.layout.grid import Grid, Rectangle, is_replicated, rectangles_of
from shardemb.layout.table import Table
from shardemb.runtime import memory, ops
from shardemb.runtime.errors import memory_error
from shardemb.runtime.group import Group

PICKLE_FORMAT = 2

_by_parameter: weakref.WeakValueDictionary[int, ShardedTable] = weakref.WeakValueDictionary()


class LocalShard(NamedTuple):
    """A rectangle that this rank holds. `values` is a view, outside autograd."""

    rows: range
    columns: range
    values: torch.Tensor


class Origin:
    """The call that built some tables. Ranks tell their modules apart by it, and name them."""

    def __init__(self, number: int = 0, planned: bool = False) -> None:
        self.number = number
        self.planned = planned  # the planner chose a layout for some of the tables
        self._copies: Counter[str] = Counter()

    def copy_number(self, table: str) -> int:
        """Deep copies are numbered as they are first used, which all ranks do in the same order."""
        self._copies[table] += 1
        return self._copies[table] - 1

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.number,)


class ShardedTable:
    """This rank's rectangles, one after another in one Parameter. Tied modules share the object."""

    is_keyed = False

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
        self.group, self.origin = group, origin
        self.scale = 1 / group.size if mean else 1.0
        self.mean = mean
        digest = hashlib.sha256(f"{seed}/{spec.name}".encode(errors="surrogatepass")).digest()
        self._seed, self._updates = int.from_bytes(digest[:8], "little", signed=True), 0
        self._start_unlinked()
        self.set_grid(grid)
        try:
            values = memory.zeros(self.local_shape(), spec.dtype, device)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise memory_error(f"the shards of table {spec.name!r} don't fit", error) from None
        self.bind(nn.Parameter(values))

    def _start_unlinked(self) -> None:
        # shardemb's optimizers that hold the table. While there are any, its gradient is compact.
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # For each module that holds the table: what to call when the table has changed.
        self.watchers: list[weakref.WeakMethod[Callable[[ShardedTable], None]]] = []
        self.engine: Callable[[], Any] = NoneType  # a weak reference, once it has one
        self.number = 0  # among that engine's tables
        self.weight: Callable[[], Any] = NoneType  # a weak reference to its `.weight`
        self.renormed = False  # some module looks it up with max_norm

    def local_shape(self) -> tuple[int, ...]:
        return local_shape(self.rectangles)

    def kernel_values(self) -> torch.Tensor:
        """The tensor that has its rows."""
        return self.parameter

    def has_compact_gradient(self) -> bool:
        return self.is_keyed or bool(self.optimizers)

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
        self._seed, self._updates = seed, updates
        if (noise := self._noise()) is not None:
            noise.copy_(torch.tensor([seed, updates], device="cpu"))

    def remember_updates(self, updates: int) -> None:
        self._updates = updates

    def _noise(self) -> torch.Tensor | None:
        engine = self.engine()
        return engine.noise[self.number] if engine and engine.is_current() else None

    def set_grid(self, grid: Grid) -> None:
        """Call this once the Parameter has the new grid's shape."""
        self.grid = grid
        self.rectangles = rectangles_of(grid, self.group.rank)
        if hasattr(self, "parameter"):
            set_class(self.parameter, self.is_cut())
        self._changed()

    def is_cut(self) -> bool:
        """Whether the ranks hold different parts of it."""
        return self.group.size > 1 and not is_replicated(self.grid)

    def bind(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        set_class(parameter, self.is_cut())
        self.group.use_device(parameter.device)
        _by_parameter[id(parameter)] = self
        self._changed()

    def _changed(self) -> None:
        if (engine := self.engine()) is not None:
            engine.forget_shards()
        for watcher in filter(None, (reference() for reference in self.watchers)):
            watcher(self)

    def views(self, values: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Each rectangle of the Parameter, or of a tensor of its shape, as a matrix."""
        return split_shards(self.parameter.detach() if values is None else values, self.rectangles)

    def local_shards(self) -> list[LocalShard]:
        return [
            LocalShard(*place, view)
            for place, view in zip(self.rectangles, self.views(), strict=True)
        ]

    def initialize(self, std: float, padding_idx: int | None) -> None:
        for rows, columns, values in self.local_shards():
            ops.initialize(values, rows.start, columns.start, self.seed, std)
            if padding_idx is not None and padding_idx in rows:
                values[padding_idx - rows.start].zero_()

    def __getstate__(self) -> dict[str, Any]:
        names = "name", "rows", "dim", "group", "origin", "scale", "mean", "grid", "parameter"
        state = {name: getattr(self, name) for name in names}
        return state | {"format": PICKLE_FORMAT, "seed": self.seed, "updates": self.updates}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 1 has no number, origin or updates.
        if state.get("format", 1) > PICKLE_FORMAT:
            raise ValueError(
                f"table {state.get('name')!r} was pickled in format {state['format']}, but this "
                f"release of shardemb reads formats up to {PICKLE_FORMAT}"
            )
        for name in ("name", "rows", "dim", "group", "scale", "mean"):
            setattr(self, name, state[name])
        self.origin = state.get("origin") or Origin()
        self._seed, self._updates = state["seed"], state.get("updates", 0)
        self._start_unlinked()
        self.set_grid(state["grid"])
        self.bind(state["parameter"])


def table_of(parameter: torch.Tensor) -> ShardedTable | None:
    table = _by_parameter.get(id(parameter))
    return table if table is not None and table.parameter is parameter else None


def local_shape(rectangles: Sequence[Rectangle]) -> tuple[int, ...]:
    return rectangles[0].shape if len(rectangles) == 1 else (sum(r.size for r in rectangles),)


def split_shards(values: torch.Tensor, rectangles: Sequence[Rectangle]) -> list[torch.Tensor]:
    parts = values.view(-1).split([r.size for r in rectangles]) if rectangles else ()
    return [part.view(r.shape) for part, r in zip(parts, rectangles, strict=True)]
