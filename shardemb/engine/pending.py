"""The gradients that wait for one of shardemb's optimizers, and the `.grad` that stands for them.

Such a table's `.grad` is a marker without storage. Torch's own code clears a gradient by setting
`.grad` to None or zeroing it, and tells nobody, so the markers are looked at before each use.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from shardemb.engine.gradient import SparseGradient, as_sparse
from shardemb.engine.reduce import GradientSum
from shardemb.engine.shards import Shards
from shardemb.runtime import private, streams

aten = torch.ops.aten

# Gradients are merged once there are this many, and the fresh ones outweigh both this many bytes
# and half of the merged one. So accumulation takes memory in proportion to the touched rows, and
# each row is merged only a few times.
_FEWEST_MERGED, _LEAST_MERGED_BYTES = 8, 16 << 20

_ACROSS_CAPTURE = (
    "a table's gradient from outside a CUDA graph can't be added to one from inside, or stepped "
    "there. Call zero_grad() before the capture, and before a backward that follows a replay."
)

_grad_of = operator.attrgetter("grad")


class CompactGradient(torch.Tensor):
    """Stands for a gradient that is kept as ids and rows. Clearing or zeroing it discards them."""

    table_name: str
    table: int
    zeroed: set[int]  # where it notes its table when it is zeroed
    # Once it has been cleared while the caller still held it: what it stood for then.
    earlier: GradientSum | None = None
    # Its table has been moved or cast without it, so it must be cleared before any other use.
    is_dropped = False

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is aten.zero_.default:
            args[0].zeroed.add(args[0].table)
            return args[0]
        if func is private.foreach_zero:
            for gradient in args[0]:
                gradient.zero_()
            return None
        tensors = private.tree_leaves((args, kwargs))
        name = next(tensor.table_name for tensor in tensors if isinstance(tensor, cls))
        raise RuntimeError(
            f"{func} can't use the gradient of table {name!r}: a shardemb.optim optimizer holds "
            "the table, or it is keyed, so the gradient is compact. Use "
            "shardemb.clip_grad_norm_ and shardemb.GradScaler, and give torch's optimizers "
            "shardemb.dense_parameters(model). For an L2 penalty, use the optimizer's weight_decay."
        )

    def following(self, parameter: torch.Tensor) -> CompactGradient:
        """What can be the `.grad` of its table's Parameter, now that this may have been moved."""
        if (parameter.device, parameter.dtype) == (self.device, self.dtype):
            return self
        marker = private.tensor_without_storage(CompactGradient, parameter)
        vars(marker).update(vars(self), earlier=None, is_dropped=True)
        return marker

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactGradient(table={self.table_name!r})"


class PendingGradients:
    """One list of gradients for all of an engine's tables. Several threads may add to it."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._lock = shards, threading.RLock()
        self.total = GradientSum(shards)
        self._merged_load = 0
        self._zeroed: set[int] = set()
        self._markers = [self._new_marker(table) for table in range(len(shards.tables))]
        self._own_references = sys.getrefcount(self._markers[0])
        self._marked = [False] * len(self._markers)  # whose `.grad` was the marker when last seen
        self._stream: streams.Stream = None  # the last to work on `total`
        # If `total` is from a graph capture: a factor of 1 for each table, which replays restore.
        self._replayed_ones: torch.Tensor | None = None
        self._selections: dict[tuple[int, ...], torch.Tensor] = {}

    def add(self, gradients: Sequence[SparseGradient], tables: Sequence[int]) -> None:
        """Collective. `tables` are all that the gradients are for."""
        with self._lock:
            grads, device = self._follow(), self._shards.device
            captures = streams.is_capturing(device)
            if self.total.gradients and captures != (self._replayed_ones is not None):
                raise RuntimeError(_ACROSS_CAPTURE)
            self._take_over()
            if captures and not self.total.gradients:
                self._replayed_ones = torch.ones(len(grads), dtype=torch.float64, device=device)
            self._mark(tables, grads)
            self._append(gradients)

    def collect(self, tables: list[int]) -> list[int]:
        """Bring `total` up to date, with any ordinary `.grad`. Returns the tables that have one."""
        with self._lock:
            grads = self._follow()
            self._take_over()
            if not all(self._marked):
                tables = [table for table in tables if grads[table] is not None]
                self._mark(tables, grads)
            return tables

    def release_cleared(self) -> None:
        """Free what belongs to gradients that have been cleared."""
        if self.total.gradients:
            with self._lock:
                self._follow()

    def has_values(self, table: int) -> bool:
        with self._lock:
            self._follow()
            return any(g.tables is None or table in g.tables for g in self.total.gradients)

    def multiply(self, tables: list[int], factor: torch.Tensor) -> None:
        """Scale what has been accumulated so far. Nothing is read from the device."""
        with self._lock:
            total, count, device = self.total, len(self._markers), self._shards.device
            if not total.gradients:
                return
            factors = factor.to(device, torch.float64).expand(count)
            if len(tables) < count:
                factors = torch.where(self._selection(tables), factors, 1.0)
            before = total.factors
            if self._replayed_ones is None or streams.is_capturing(device):
                total.factors = factors.clone() if before is None else before * factors
            else:  # in place, so that the next replay undoes it
                total.factors = (self._replayed_ones if before is None else before).mul_(factors)

    def make_ordinary(self) -> None:
        """Turn each compact `.grad` into a COO one, which torch can move and cast.

        A keyed table's has no such form, and is dropped. A trainer moves the model after its last
        step without clearing the gradients, so that raises only if the gradient is then used.
        """
        with self._lock:
            self._follow()
            self._take_over()
            shards = self._shards
            for table in shards.keyed:
                if self._marked[table] and self.has_values(table):
                    self._markers[table].is_dropped = True
                elif self._marked[table]:
                    shards.parameters[table].grad = None
            self._follow()
            total, marked = self.total, enumerate(self._marked)
            if tables := [table for table, has in marked if has and table not in shards.keyed]:
                for table, gradient in zip(tables, total.as_coo(tables), strict=True):
                    # The Parameter may have been cast or moved through its `.data`.
                    parameter = shards.parameters[table]
                    parameter.grad = gradient.to(parameter.device, parameter.dtype)
            self._follow()

    def _take_over(self) -> None:
        """Prepare `total` for the current stream.

        Autograd orders streams only along the tensors that it passes on, and it never sees these.
        """
        total, device = self.total, self._shards.device
        if device.type != "cuda":
            return
        if total.gradients:
            is_replayed = self._replayed_ones is not None
            if streams.is_capturing(device) and not is_replayed:
                raise RuntimeError(_ACROSS_CAPTURE)
            if is_replayed and not streams.is_capturing(device):
                total.forget_order()  # a replay may have brought other ids
            streams.take_over(self._stream, total.tensors())
        self._stream = streams.current(device)

    def _follow(self) -> list[torch.Tensor | None]:
        """Drop the gradient of each table whose marker is gone or zeroed. Returns each `.grad`."""
        grads = list(map(_grad_of, self._shards.parameters))
        marked = list(map(operator.is_, grads, self._markers))
        if marked == self._marked and not self._zeroed:
            return grads
        kept = (
            marked
            if not self._zeroed
            else [m and t not in self._zeroed for t, m in enumerate(marked)]
        )
        if max(map(sys.getrefcount, self._markers)) >= self._own_references:
            self._retire_held_markers(marked)
        total = GradientSum(self._shards)
        if any(kept):
            tables = {table for table, keeps in enumerate(kept) if keeps}
            limited = [gradient.limited_to(tables) for gradient in self.total.gradients]
            total.gradients = [gradient for gradient in limited if gradient.tables]
            total.factors = self.total.factors if total.gradients else None
        if not total.gradients:
            self._merged_load, self._replayed_ones = 0, None
        self.total, self._marked = total, marked
        self._zeroed.clear()
        return grads

    def _retire_held_markers(self, marked: list[bool]) -> None:
        """A cleared marker that the caller holds keeps its gradient, since it may be put back."""
        for table, (before, now) in enumerate(zip(self._marked, marked, strict=True)):
            if before and not now and sys.getrefcount(self._markers[table]) > self._own_references:
                marker, self._markers[table] = self._markers[table], self._new_marker(table)
                marker.earlier, marker.zeroed = self.total, self._zeroed & {table}

    def _mark(self, tables: Sequence[int], grads: list[torch.Tensor | None]) -> None:
        parameters, markers, marked = self._shards.parameters, self._markers, self._marked
        for table in tables:
            if not marked[table]:
                if (ordinary := grads[table]) is not None:
                    self._append(self._converted(table, ordinary))
                if isinstance(ordinary, CompactGradient) and not ordinary.is_dropped:
                    # As any `.grad` that is put back, it takes part in all that follows.
                    ordinary.earlier, ordinary.zeroed = None, self._zeroed
                    markers[table] = ordinary
                parameters[table].grad = markers[table]
                marked[table] = True

    def _converted(self, table: int, gradient: torch.Tensor) -> list[SparseGradient]:
        if isinstance(gradient, CompactGradient):
            if gradient.is_dropped:
                if gradient.table in gradient.zeroed:
                    return []
                raise RuntimeError(
                    f"the gradient of table {gradient.table_name!r} was lost when the table was "
                    "moved or cast: call step() before that, and zero_grad() before the next "
                    "backward()"
                )
            if (
                gradient.earlier is None
                or gradient.earlier.shards is not self._shards
                or gradient.table != table
            ):
                raise RuntimeError(
                    f"table {self._shards.tables[table].name!r} was given the compact gradient of "
                    "another table, or one from before it was moved or resharded"
                )
            if table in gradient.zeroed:
                return []
            (gradient,) = gradient.earlier.as_coo([table])
        wide = torch.promote_types(gradient.dtype, torch.float32)
        return [as_sparse(self._shards, table, gradient.detach().to(wide) / self._shards.scale)]

    def _append(self, gradients: Sequence[SparseGradient]) -> None:
        total = self.total
        if total.factors is not None:  # which are not for the new gradients
            total = self._merge(total)
        total = GradientSum(self._shards, [*total.gradients, *gradients])
        if len(total.gradients) >= _FEWEST_MERGED:
            fresh = sum(gradient.load for gradient in total.gradients) - self._merged_load
            if fresh > max(_LEAST_MERGED_BYTES, self._merged_load // 2):
                total = self._merge(total)
        self.total = total

    def _merge(self, total: GradientSum) -> GradientSum:
        merged = total.merged()
        self._merged_load = merged.load
        return GradientSum(self._shards, [merged])

    def _selection(self, tables: list[int]) -> torch.Tensor:
        """A mask on the device. It is kept, since a graph capture can't upload it."""
        key = tuple(tables)
        if key not in self._selections:
            mask = [table in tables for table in range(len(self._markers))]
            self._selections[key] = torch.tensor(mask, device=self._shards.device)
        return self._selections[key]

    def _new_marker(self, table: int) -> CompactGradient:
        marker = private.tensor_without_storage(CompactGradient, self._shards.parameters[table])
        marker.table_name, marker.table = self._shards.tables[table].name, table
        marker.zeroed = self._zeroed
        return marker
