"""An engine: some tables, and all that outlives a single call on them."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import torch

from shardemb.gradient import delivery
from shardemb.gradient.anchor import Reach, new_anchor
from shardemb.gradient.loans import Loans
from shardemb.gradient.pending import PendingGradients
from shardemb.gradient.unsummed import TableGradient, TableGradients, tensors_of
from shardemb.runtime import private, streams, tracing
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.shards import Shards

_MOST_ANCHORS = 256
_requires_grad = operator.attrgetter("requires_grad")


class Engine:
    """A table belongs to one engine, so modules that share a table share that too."""

    group: Group
    device: torch.device  # of the tables, when their shards were last described
    pending: PendingGradients
    noise: torch.Tensor  # for each table: the seed of its rounding noise, and its updates so far

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.tables: list[ShardedTable] = []
        # What each call's backward has left, for which anchor, and on which stream.
        self._left = tracing.PerBackward[tuple[Reach, TableGradients, streams.Stream]]()
        self.unfinished: Callable[[], None] | None = None  # a lookup whose rows are on their way
        # A weak reference to the last prefetched batch that has offloaded rows.
        self.last_prefetched: Callable[[], Any] = NoneType
        self.prefetched, self.loans = 0, Loans()
        self._shards: Shards | None = None
        self._anchors: dict[Reach, tuple[torch.Tensor, object]] = {}
        self._building = threading.Lock()
        self._copy: int | None = None
        self._optimizers: list[weakref.ref[Any]] = []
        self.lent_to: list[weakref.WeakMethod[Callable[[], None]]] = []  # how to take anchors back
        for table in tables:
            self.add(table)

    def add(self, table: ShardedTable) -> None:
        self.forget_shards()
        self.group, self._optimizers = table.group, []
        table.join(self, len(self.tables))
        self.tables.append(table)

    def shards(self) -> Shards:
        """Those of the tables as they are now."""
        return self._shards or self._describe_shards()

    def _describe_shards(self) -> Shards:
        with self._building, torch.inference_mode(False), private.no_overrides():
            if self._shards is None:
                shards = Shards(self.tables)
                noise = [(table.seed, table.updates) for table in self.tables]
                self.noise = torch.tensor(noise, device=shards.device)
                self.device, self.pending = shards.device, PendingGradients(shards)
                self._shards = shards
            return self._shards

    def is_current(self, shards: Shards | None = None) -> bool:
        """Whether there are shards that describe the tables, or whether these do."""
        return self._shards is not None and shards in (None, self._shards)

    def forget_shards(self) -> None:
        """Call this before a table gets another Parameter, grid, dtype or device."""
        if self._shards is not None:
            with private.no_overrides():
                self.pending.make_ordinary()
            for table, (_, updates) in zip(self.tables, self.noise.tolist(), strict=True):
                table.remember_updates(updates)
            del self.pending
        self._shards, self._anchors = None, {}
        borrowers, self.lent_to = self.lent_to, []
        for take_back in filter(None, (reference() for reference in borrowers)):
            take_back()

    def label(self) -> str:
        """Names the engine alike on every rank, and unlike any other there."""
        names = ", ".join(repr(table.name) for table in self.tables[:3])
        more = f" and {len(self.tables) - 3} more" if len(self.tables) > 3 else ""
        return f"{names}{more} ({self.identity()})"

    def identity(self) -> str:
        origin = self.tables[0].origin
        if self._copy is None:
            self._copy = origin.copy_number(self.tables[0].name)
        return f"module {origin.number}" + (f", copy {self._copy}" if self._copy else "")

    def send_waiting(self) -> None:
        """Collective, if any fused calls wait. Call this before a table is changed."""

    def finish_lookup(self) -> None:
        """Complete the last lookup, if its caller has not yet looked at the result.

        One from before a graph capture is left until that has ended, or replays would repeat it.
        """
        finish = self.unfinished
        if finish is not None and not streams.is_capturing(self.device):
            self.unfinished = None
            finish()

    def anchor(self, reach: Reach) -> torch.Tensor:
        """The one tensor through which autograd reaches these tables' Parameters."""
        # Autograd runs a node on the stream on which it was made, so each stream needs its own.
        device = self.tables[0].local.device
        where = streams.current(device), streams.is_capturing(device)
        known = self._anchors.get(reach)
        if known is None or known[1] != where:
            if known is not None or len(self._anchors) >= _MOST_ANCHORS:
                known, self._anchors = None, {}
            parameters = [table.parameter for table in self.tables]
            known = self._anchors[reach] = new_anchor(weakref.ref(self), parameters, reach), where
        return known[0]

    def leave(self, reach: Reach, gradients: TableGradients) -> None:
        """In a call's backward: keep its gradients for the backward of its anchor."""
        self._left.current().append((reach, gradients, streams.current(self.device)))

    def deliver(
        self, reach: Reach, accumulates: delivery.Accumulates | None
    ) -> Mapping[int, torch.Tensor]:
        """In an anchor's backward: what autograd gets, by table."""
        found: list[TableGradient] = []
        self.loans.settle()
        for reached, gradients, stream in self._left.take():
            if reached != reach:
                self._left.current().append((reached, gradients, stream))
                continue
            if callable(gradients):
                with streams.on(stream):
                    gradients = gradients()
            if stream is not None:
                streams.take_over(stream, tensors_of(gradients))
            found += gradients
        shards = self._shards
        if not found or shards is None:
            return {}
        trained = map(_requires_grad, shards.parameters)
        is_usual = accumulates is None and not private.any_gradient_hooks(shards.parameters)
        if is_usual and self._all_compact() and all(trained):
            delivery.keep_compact(shards, self.pending, found)
            return {}
        return delivery.deliver(shards, self.pending, found, accumulates)

    def keeps_gradients(self) -> bool:
        """Whether a gradient may outlive the backward pass that it came from."""
        return self._all_compact() or any(table.optimizers for table in self.tables)

    def _all_compact(self) -> bool:
        """Whether shardemb's optimizers hold every table. It stays true while they all live."""
        if self._optimizers and None not in map(weakref.ref.__call__, self._optimizers):
            return True
        if not all(table.optimizers for table in self.tables):
            return False
        distinct = {optimizer for table in self.tables for optimizer in table.optimizers}
        self._optimizers = list(map(weakref.ref, distinct))
        return bool(distinct)


def engine_of(tables: Sequence[ShardedTable]) -> Engine:
    return tables[0].engine() or Engine(tables)


def by_engine(tables: Iterable[ShardedTable]) -> list[tuple[Engine, list[int]]]:
    """Each engine with the numbers of its tables among these, in an order that all ranks share."""
    found: dict[Engine, list[int]] = {}
    for table in tables:
        found.setdefault(table.engine() or Engine([table]), []).append(table.number)
    engines = sorted(found, key=Engine.label) if len(found) > 1 else found
    return [(engine, sorted(found[engine])) for engine in engines]
