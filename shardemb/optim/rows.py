"""An optimizer whose rule a user writes in torch's operations, on copies of the touched rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch

from shardemb.gradient.sums import GradientSum, chosen
from shardemb.layout.grid import block_counts
from shardemb.optim.base import Part, TableOptimizer
from shardemb.runtime import memory, streams
from shardemb.table.cache import MOST_ARRAYS
from shardemb.table.shards import Shards
from shardemb.table.storage import Commit, StateNames
from shardemb.tensor.place import Place

# Of one call's `rows`. On the CPU, they and the rule's temporaries then stay in the cache.
_MOST_BYTES = {"cpu": 1 << 20, "cuda": 256 << 20}


class _Chunk(NamedTuple):
    """Touched rows of one width, dtype and step count, for one call of `update`."""

    pieces: list[int]  # for each shard: its number, its first ordinal here, and how many follow
    ids: torch.Tensor
    gradient: torch.Tensor
    step: int


class RowOptimizer(TableOptimizer):
    """The base of an optimizer with a rule of your own, for the rows that a step has touched.

    A subclass names its state, which starts at 0, and defines `update`. Unless it is `elementwise`,
    which says that no value depends on another column, a table that is cut by column is refused.

    Args:
        params: Tables' Parameters, as `table_parameters` lists them, or param groups of those.
        lr: If given, the option "lr".
        **options: The other defaults of each param group.

    Raises:
        ValueError: If a Parameter is not a sharded table, or the rule can't update its layout.

    Example:
        class SignSGD(shardemb.optim.RowOptimizer):
            state_per_element, elementwise = ("momentum",), True

            def update(self, rows, grad, state, group):
                state["momentum"].lerp_(grad, 0.1)
                rows.sub_(state["momentum"].sign(), alpha=group["lr"])

        optimizer = SignSGD(shardemb.table_parameters(model), lr=1e-4)
    """

    state_per_element: Sequence[str] = ()
    state_per_row: Sequence[str] = ()
    elementwise = False

    def __init__(self, params: Iterable[Any], lr: Any = None, **options: Any) -> None:
        name, given = type(self).__name__, (self.state_per_element, self.state_per_row)
        if type(self).update is RowOptimizer.update:
            raise TypeError(f"{name} must define update(self, rows, grad, state, group)")
        if any(isinstance(own, str) or not all(isinstance(n, str) for n in own) for own in given):
            raise TypeError(f'the state of {name} must be named in tuples, such as ("momentum",)')
        names = [*self.state_per_element, *self.state_per_row]
        if len({*names, "step", "keys"}) < len(names) + 2:
            raise ValueError(
                f"the state of {name} needs distinct names but 'step' and 'keys', not {names}"
            )
        super().__init__(params, options if lr is None else {"lr": lr, **options})

    @property
    def state_names(self) -> StateNames:  # type: ignore[override]
        per_row = dict.fromkeys(self.state_per_row, True)
        return dict.fromkeys(self.state_per_element, False) | per_row

    def update(
        self, rows: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        """Change `rows` and their `state` in place, each row without regard to the others.

        A step may call it several times, with rows of several tables, and with none.

        Args:
            rows: `[n, dim]`, in float32 for a table of 16 bits. Under `elementwise`, these may be
                only some of the columns.
            grad: The summed gradient of each, which it may overwrite.
            state: By name, `[n, dim]` or for `state_per_row` `[n]`; and under "step", the number of
                this step as an int, from 1.
            group: The param group.
        """
        raise NotImplementedError

    def check_place(self, place: Place) -> None:
        name = type(self).__name__
        if not self.elementwise and block_counts(place.grid)[1] > 1:
            raise ValueError(
                f"table {place.name!r} is cut by column, and {name} needs whole rows: shard it by "
                '"row" or "table", or set elementwise = True if no value depends on another column'
            )
        if place.offload is not None and len(self.state_names) >= MOST_ARRAYS:
            raise ValueError(
                f"table {place.name!r} is offloaded, which allows {MOST_ARRAYS - 1} tensors of "
                f"state, but {name} has {len(self.state_names)}"
            )

    def _plan_update(
        self, part: Part, shards: Shards, tables: list[int], skip: torch.Tensor | None
    ) -> Commit:
        if streams.is_capturing(shards.device):
            raise RuntimeError(
                f"{type(self).__name__} reads the number of touched rows from the GPU, which a "
                "CUDA graph can't capture: step outside the graph, or use a built-in optimizer"
            )
        if skip is not None and skip.item():
            return NoneType
        total, names = part.engine.pending.total, self.state_names
        state = self._state_of(shards, tables)
        chunks = _chunks(total, tables, torch.stack(state[: len(tables)]).tolist())
        places = {table: at for at, table in enumerate(tables)}

        def commit() -> None:
            for chunk in chunks:
                is_first, own, own_state = chunk is chunks[0], tables, state
                if not is_first:  # the first counts the step of all tables
                    own = sorted({shards.local[shard].table for shard in chunk.pieces[::3]})
                    starts = range(0, len(state), len(tables))
                    own_state = [state[start + places[table]] for start in starts for table in own]
                shape, like = chunk.gradient.shape, (chunk.gradient.dtype, shards.device)
                copies = [
                    memory.empty(shape[: 2 - rowwise], *like)
                    for rowwise in (False, *names.values())
                ]
                rows = chunk.pieces, chunk.ids, copies
                total.copy_rows(own, own_state, rows)
                self._apply(copies, chunk, names, self.param_groups[part.group])
                total.copy_rows(own, own_state, rows, part.engine.noise, is_first)
                if is_first:
                    torch.autograd.graph.increment_version(chosen(shards.parameters, tables))

        return commit

    def _apply(
        self, copies: list[torch.Tensor], chunk: _Chunk, names: StateNames, group: dict[str, Any]
    ) -> None:
        rows, given = copies[0], dict(zip(names, copies[1:], strict=True))
        state: dict[str, Any] = {**given, "step": chunk.step}
        with torch.no_grad():
            result: Any = self.update(rows, chunk.gradient, state, group)  # type: ignore[func-returns-value]
            if result is not None and result is not rows:
                raise TypeError(
                    f"{type(self).__name__}.update returned a value, but must change rows in "
                    "place, as `rows -= ...` and `rows.copy_(...)` do"
                )
            if unknown := sorted(state.keys() - {*given, "step"}):
                raise KeyError(
                    f"{type(self).__name__}.update set the state {unknown}, which is in neither "
                    "state_per_element nor state_per_row"
                )
            for name, copy in given.items():
                if state[name] is not copy:
                    copy.copy_(state[name])


def _chunks(total: GradientSum, tables: list[int], steps: list[int]) -> list[_Chunk]:
    """All touched rows. There is at least one, so that a fault in the rule shows on every rank."""
    shards, counts, device = total.shards, total.count_touched(tables), total.shards.device
    alike: dict[tuple[int, torch.dtype, int], list[int]] = {}
    for table, step in zip(tables, steps, strict=True):
        for number in shards.of_table[table]:
            shard = shards.local[number]
            alike.setdefault((shard.width, shards.sum_dtype_of(shard), step), []).append(number)
    if not alike:
        alike[shards.tables[tables[0]].dim, shards.sum_dtype, steps[0]] = []
    nothing = {
        d: torch.empty(0, dtype=d, device=device)
        for d in (torch.int64, torch.float32, torch.float64)
    }
    ids = [nothing[torch.int64]] * len(counts)
    sums = [nothing[shards.sum_dtype_of(shard)] for shard in shards.local]
    chunks = []
    for (width, dtype, step), numbers in alike.items():
        sizes = [counts[number] for number in numbers]
        all_ids = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        all_sums = memory.empty((sum(sizes), width), dtype, device)
        parts = zip(
            numbers, all_ids.split_with_sizes(sizes), all_sums.split_with_sizes(sizes), strict=True
        )
        for number, own_ids, own_sums in parts:
            ids[number], sums[number] = own_ids, own_sums
        height = max(1, _MOST_BYTES[device.type] // max(1, width * dtype.itemsize))
        for at, pieces in enumerate(_pieces(numbers, sizes, height)):
            own = slice(at * height, (at + 1) * height)
            chunks.append(_Chunk(pieces, all_ids[own], all_sums[own], step + 1))
    total.coalesce_into(tables, ids, sums, shards.scale)
    return [chunk for chunk in chunks if chunk.pieces] or chunks[:1]


def _pieces(numbers: list[int], sizes: list[int], height: int) -> Iterator[list[int]]:
    """The shards' touched rows, one shard after another, `height` at a time."""
    pieces, room = list[int](), height
    for number, size in zip(numbers, sizes, strict=True):
        first = 0
        while first < size:
            if not room:
                yield pieces
                pieces, room = [], height
            count = min(room, size - first)
            pieces += number, first, count
            first, room = first + count, room - count
    yield pieces
