"""`fuse=True`: the calls of many modules wait, and then travel as the features of one lookup.

All the modules' tables belong to one engine. A call copies its ids and returns a promise of its
rows. In backward each call only leaves its gradient with the engine. The anchor's backward, which
runs after theirs, sends them together. docs/compile.md describes what a user sees.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardemb.gradient import delivery
from shardemb.gradient.anchor import Reach
from shardemb.layout.table import Table
from shardemb.lookup.engine import Engine
from shardemb.lookup.forward import Lookup
from shardemb.lookup.request import Request
from shardemb.lookup.route import Counts, Routes
from shardemb.lookup.sources import Feature, Sources
from shardemb.runtime import private, streams, tracing
from shardemb.runtime.deferred import Promise
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.shards import Shards

# A loop that reads no result would otherwise collect calls without end.
MOST_WAITING = 4096
_SPARE_ROUTES = 64


class Waiting(NamedTuple):
    """One call of a module."""

    table: ShardedTable
    spec: Table
    sources: Sources | Exception  # copies of the caller's tensors, or what was wrong with them
    trained: bool
    version: int  # of the table's Parameter


class Fusion(Engine):
    """The engine of the tables that one call of `parallelize` has fused on one device."""

    def __init__(self, static: bool) -> None:
        super().__init__([])
        self.static, self.lock = static, threading.RLock()
        self.waiting: FusedLookup | None = None
        # Each call's gradient, with its lookup and its place there.
        self.returned = tracing.PerBackward[tuple[FusedLookup, int, torch.Tensor | None]]()
        self.samples = Counter[ShardedTable]()
        self._numbers = itertools.count()
        self._counts: Counts | None = None
        # By the calls' tables and the ids of their specs, which it keeps alive.
        self._routes: dict[object, tuple[Routes, list[str], list[Table]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without tables. Those of the modules that are copied with it join it."""
        return Fusion, (self.static,)

    def start(self, call: Waiting) -> tuple[FusedLookup, int, Promise]:
        """Add a call to those that wait. Returns their lookup, its place there, and its promise."""
        with self.lock:
            lookup = self.waiting
            if lookup is None or not lookup.admits(call):
                self.send_waiting()
                lookup = self.waiting = FusedLookup(self, next(self._numbers))
            return lookup, len(lookup.calls), lookup.add(call)

    def send_waiting(self) -> None:
        """Collective, if any calls wait."""
        if self.waiting is not None:
            with self.lock:
                lookup, self.waiting = self.waiting, None
                if lookup is not None:
                    lookup.send()

    def shards(self) -> Shards:
        """Whatever reads or changes the tables asks for these, and so comes after earlier calls."""
        self.send_waiting()
        return super().shards()

    def finish_lookup(self) -> None:
        self.send_waiting()
        super().finish_lookup()

    def forget_shards(self) -> None:
        super().forget_shards()
        self._counts, self._routes = None, {}
        self.samples.clear()

    def counts(self) -> Counts:
        """Of all lookups on these tables."""
        shards = super().shards()
        if self._counts is None:
            with torch.inference_mode(False):
                self._counts = Counts(shards)
        return self._counts

    def reset_counts(self) -> None:
        self.samples.clear()
        if self._counts is not None:
            self._counts.reset()

    def check(self) -> None:
        """Collective. Raise any error that a GPU has found, and the host not yet seen."""
        known = [(routes, names) for routes, names, _ in self._routes.values()]
        for routes, _ in sorted(known, key=lambda item: item[0].select(item[1]).tag):
            routes.check()

    def routes_for(self, calls: Sequence[Waiting]) -> tuple[Routes, list[str]]:
        """The route of this sequence of calls, and the names of its features."""
        shards, key = super().shards(), tuple([(call.table, id(call.spec)) for call in calls])
        known = self._routes.get(key)
        if known is None:
            if not self.static and len(self._routes) >= len(self.tables) + _SPARE_ROUTES:
                self._routes = {}
            features = list(_as_features(calls))
            options = self.label(), features, None, self.static, self.counts()
            routes = Routes(shards, *options, separate=True)
            names = [feature.name for feature in features]
            known = self._routes[key] = routes, names, [call.spec for call in calls]
        return known[:2]

    def deliver(
        self, reach: Reach, accumulates: delivery.Accumulates | None
    ) -> Mapping[int, torch.Tensor]:
        by_lookup: dict[FusedLookup, dict[int, torch.Tensor | None]] = {}
        for lookup, place, gradient in self.returned.take() if reach is None else ():
            by_lookup.setdefault(lookup, {})[place] = gradient
            del gradient  # or it would seem to have another holder, and be copied
        # Autograd's order depends on how a rank's loss uses the results, and this one doesn't.
        for lookup in sorted(by_lookup, key=lambda lookup: -lookup.number):
            lookup.backward(by_lookup.pop(lookup))
        return super().deliver(reach, accumulates)


class FusedLookup:
    """Calls that wait together, and then the lookup that they became."""

    _lookup: Lookup
    _failure: tuple[type[Exception], tuple[Any, ...]] | None = None

    def __init__(self, fusion: Fusion, number: int) -> None:
        self.fusion, self.number = fusion, number
        self.calls: list[Waiting] = []
        self._promises: list[Promise] = []  # those of the calls
        self._derived: list[Promise] = []  # those of their views and casts
        self._steps: list[Callable[[], None]] = []
        self._device = device = fusion.tables[0].local.device
        self._stream = streams.current(device)
        self._is_captured = streams.is_capturing(device)

    def admits(self, call: Waiting) -> bool:
        if streams.current(self._device) != self._stream:
            return False
        # An earlier call must not see the rows that a later one scales down to its max_norm.
        if call.table.renormed and any(
            _norm_of(other.spec) != _norm_of(call.spec)
            for other in self.calls
            if other.table is call.table
        ):
            return False
        return len(self.calls) < MOST_WAITING

    def add(self, call: Waiting) -> Promise:
        promise = Promise(self)
        self.calls.append(call)
        self._promises.append(promise)
        return promise

    def then(self, step: Callable[[], None], promises: Sequence[Promise]) -> None:
        with self.fusion.lock:
            if self.fusion.waiting is self:
                self._steps.append(step)
                self._derived += promises
            else:
                self.wait()
                step()

    def wait(self) -> None:
        with self.fusion.lock:
            if self.fusion.waiting is self:
                self.fusion.send_waiting()
        if self._failure is not None:
            kind, arguments = self._failure
            raise kind(*arguments)
        streams.take_over(self._stream)

    def send(self) -> None:
        """Collective. Look all the calls up, and fill their promises."""
        calls, promises, derived, steps = self.calls, self._promises, self._derived, self._steps
        self.calls, self._promises, self._derived, self._steps = [], [], [], []
        self._failure = RuntimeError, ("the lookup that this result comes from was interrupted",)
        try:
            if streams.is_capturing(self._device) != self._is_captured:
                raise RuntimeError(
                    "a fused lookup was made on one side of a CUDA graph's capture, but its result "
                    "is first needed on the other. Use it before the capture begins or ends."
                )
            with torch.inference_mode(False), torch.no_grad(), streams.on(self._stream):
                with private.no_overrides():
                    found = self._look_up(calls)
                for promise, rows in zip(promises, found, strict=True):
                    promise.values = rows
                for step in steps:
                    step()
        except Exception as error:
            # Not the error itself, whose traceback would keep the batch alive.
            self._failure = type(error), error.args
            raise
        self._failure = None
        streams.take_over(self._stream)
        # On a GPU each reader must still be ordered after this stream.
        for promise in (*promises, *derived) if self._stream is None else ():
            promise.supplier = None

    def _look_up(self, calls: Sequence[Waiting]) -> list[torch.Tensor]:
        fusion = self.fusion
        routes, names = fusion.routes_for(calls)
        with torch.set_grad_enabled(any(call.trained for call in calls)):
            request = Request(routes, names, _joined, calls)
        with _thawed(call.table.parameter for call in calls if call.trained):
            lookup = Lookup(fusion, request)
        outputs, saved = lookup.forward()
        lookup.wait()
        if any(call.trained for call in calls):
            # Autograd must not free these: the calls may belong to losses with a backward each.
            self._lookup, self._saved, self._count = lookup, saved, len(calls)
        for call, shape in zip(calls, request.shapes, strict=True):
            fusion.samples[call.table] += shape[0] if len(shape) > 1 else 1
        return outputs

    def backward(self, gradients: dict[int, torch.Tensor | None]) -> None:
        """Collective. Leave the tables' gradients, from those of some calls' rows, by place."""
        self.wait()
        keep = self.fusion.loans.keep if self.fusion.keeps_gradients() else None
        given = [gradients.get(place) for place in range(self._count)]
        with streams.on(self._stream):
            self.fusion.leave(None, self._lookup.backward(self._saved, given, keep)[1])


def _as_features(calls: Sequence[Waiting]) -> Iterator[Feature]:
    seen = Counter[str]()
    for table, spec, *_ in calls:
        seen[spec.name] += 1
        name = spec.name if seen[spec.name] == 1 else f"{spec.name} (call {seen[spec.name]})"
        yield Feature(name, table.number, dataclasses.replace(spec, dtype=table.rows_dtype()))


def _joined(_: object, calls: Sequence[Waiting]) -> Sources:
    joined = Sources([], [])
    for table, _, sources, _, version in calls:
        if isinstance(sources, Exception):
            raise sources
        if tracing.version_of(table.parameter) != version:
            raise RuntimeError(
                f"table {table.name!r} was changed in place while a fused lookup of it was "
                "waiting. Use the lookup's result, or call the module's check(), before the change."
            )
        joined.tensors.extend(sources.tensors)
        joined.forms.extend(sources.forms)
    return joined


def _norm_of(spec: Table) -> tuple[float, float] | None:
    return None if spec.max_norm is None else (spec.max_norm, spec.norm_type)


@contextlib.contextmanager
def _thawed(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """A table counts as trained if it was when it was called, though it may be frozen by now."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
