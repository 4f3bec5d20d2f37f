"""Routes: what a lookup of some features needs that is the same for every batch."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from shardemb import _C
from shardemb.gradient.anchor import reach_of
from shardemb.lookup.late_errors import LateErrors
from shardemb.lookup.outputs import Outputs
from shardemb.lookup.sources import Feature, fault_error
from shardemb.lookup.static_shapes import FirstBatch
from shardemb.runtime.group import Group, digest
from shardemb.table.shards import Shards, native_dtype

_MOST_ROUTES = 64
_FURTHER_KEYS = ": to ignore them, give the lookup or prefetch features=tables.features"


class Routes:
    """A module's routes under one layout, one for each choice of its features, and its counts."""

    def __init__(
        self,
        shards: Shards,
        label: str,
        features: Sequence[Feature],
        comm_dtype: torch.dtype | None,
        static: bool,
        counts: Counts | None = None,
        separate: bool = False,
    ) -> None:
        """With `separate`, each feature has an output of its own."""
        self.shards, self.static, self._features = shards, static, features
        self.counts = counts or Counts(shards)
        options = comm_dtype, static, self.counts, separate
        self._make = functools.partial(Route, shards, label, *options)
        self._routes: dict[frozenset[str] | None, Route] = {}
        self.latest: Route | None = None

    def select(self, names: Iterable[str] | None) -> Route:
        """The route of these features, by default all."""
        key = None if names is None else frozenset(as_names(names))
        route = self._routes.get(key)
        if route is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes = {k: r for k, r in self._routes.items() if r.must_stay()}
            with torch.inference_mode(False):
                route = self._routes[key] = self._make(self._features, key)
        self.latest = route
        return route

    def names_of(self, names: Iterable[str]) -> list[str]:
        """Of the features that these choose, followed by those of them that choose none."""
        given = set(as_names(names))
        chosen = [feature for feature in self._features if feature.is_among(given)]
        rest = given.difference(*((feature.name, feature.key) for feature in chosen))
        return [*(feature.name for feature in chosen), *rest]

    def check(self) -> None:
        """Collective. Raise any error that a GPU has found, and the host not yet seen."""
        # Sorted, since a bad batch on one rank can leave the ranks' dicts in different orders.
        for route in sorted(self._routes.values(), key=lambda route: route.tag):
            if route.must_stay():
                route.late_errors().check()


class Counts:
    """What this rank has done for `statistics()`. A captured CUDA graph adds to the tensors."""

    def __init__(self, shards: Shards) -> None:
        self.samples = self._bytes_sent = 0
        self._on_gpu = shards.is_gpu
        # For each shard; and if any table is keyed, then for each those that were not stored.
        size = len(shards.local) * (2 if shards.mapped else 1)
        self.ids_served = torch.zeros(size, dtype=torch.int64, device=shards.device)
        self._bytes_replayed = self.ids_served.new_zeros(())

    def add_bytes(self, count: int) -> None:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            self._bytes_replayed += count
        else:
            self._bytes_sent += count

    def add_headers(self, group: Group) -> None:
        self.add_bytes(8 * _C.wire.HEADER_WORDS * (group.size - 1))

    def bytes_sent(self) -> int:
        return self._bytes_sent + int(self._bytes_replayed)

    def reset(self) -> None:
        self.samples = self._bytes_sent = 0
        self.ids_served.zero_()
        self._bytes_replayed.zero_()


class Selection:
    """Some of a module's features, by default all, in the module's order."""

    def __init__(self, features: Sequence[Feature], names: Collection[str] | None) -> None:
        self.is_whole = names is None  # otherwise a batch may have other keys too
        if names is not None:
            wanted = set(names)
            if not wanted:
                raise ValueError("features must name at least one feature")
            known = {name for feature in features for name in (feature.name, feature.key)}
            if unknown := sorted(map(repr, wanted - known)):
                raise KeyError(f"the collection has no features {', '.join(unknown)}")
            features = [feature for feature in features if feature.is_among(wanted)]
        self.features, self.names = features, [feature.name for feature in features]
        self.keys = [feature.key for feature in features]
        # Staging takes each id of a shared source once, so a key's further uses need copies.
        self.copies = max([1, *Counter(self.keys).values()])
        self.outputs, self.separate_outputs = Outputs(features), Outputs(features, separate=True)
        self._known: tuple[list[str] | None, list[int]] = None, []

    def places_among(self, keys: Sequence[str]) -> list[int]:
        """Where each feature is among `copies` times a batch's keys, which seldom change."""
        known, keys = self._known, list(keys)
        if keys != known[0]:
            wanted, given = set(self.keys), Counter(keys)
            for problem, culprits in (
                ("has unknown", [key for key in given if self.is_whole and key not in wanted]),
                ("repeats", [key for key, count in given.items() if count > 1 and key in wanted]),
                ("lacks", [key for key in dict.fromkeys(self.keys) if key not in given]),
            ):
                if culprits:
                    listed = ", ".join(map(repr, culprits))
                    remedy = _FURTHER_KEYS if problem == "has unknown" else ""
                    raise KeyError(f"the batch {problem} features {listed}{remedy}")
            places = {key: itertools.count(place, len(keys)) for place, key in enumerate(keys)}
            known = self._known = keys, [next(places[key]) for key in self.keys]
        return known[1]

    def entries(self, batch: Mapping[str, Any]) -> list[Any]:
        """Each feature's item of a dict."""
        self.places_among(batch)  # type: ignore[arg-type]
        return [batch[key] for key in self.keys]


class Route(Selection):
    """The native route of some features, and what the host needs to know of it."""

    def __init__(
        self,
        shards: Shards,
        label: str,
        comm_dtype: torch.dtype | None,
        static: bool,
        counts: Counts,
        separate: bool,
        features: Sequence[Feature],
        names: Collection[str] | None,
    ) -> None:
        super().__init__(features, names)
        self.shards, self.static, self.counts, features = shards, static, counts, self.features
        if separate:
            self.outputs = self.separate_outputs
        self.label = label if self.is_whole else f"{label} with the features {self.names}"
        self.tag = digest(repr((label, features, comm_dtype, static))) >> 2
        self.tables = [feature.table for feature in features]
        self.reach = reach_of(self.tables, len(shards.tables))
        self.is_mapped = not shards.mapped.keys().isdisjoint(self.tables)
        self.offloaded = sorted(shards.offloaded.keys() & self.tables)
        mapped = ((n, shards.mapped.get(table)) for n, table in enumerate(self.tables))
        self.counted = [n for n, table in mapped if table and table.counts_uses()]  # features
        self.dense_tables = {feature.table for feature in features if not feature.spec.sparse}
        options = [
            _C.FeatureOptions(
                table,
                spec.pooling is not None,
                spec.pooling == "mean",
                -1 if spec.padding_idx is None else spec.padding_idx,
                self.outputs.places[name][0],
                native_dtype(spec.dtype),
            )
            for name, table, spec, _ in features
        ]
        wire_dtype = None if comm_dtype is None else native_dtype(comm_dtype)
        self.description = shards.upload(shards.grids.route(options, wire_dtype, static))

        paths = {shards.paths[table] for table in self.tables}
        self.is_answered = _C.Path.ROUTED in paths
        self.has_segments = self.is_answered or _C.Path.MIRRORED in paths
        self.has_summed = _C.Path.SUMMED in paths
        # Local shards read the outputs' gradients themselves, and not a copy that was sent.
        self.keeps_gradients = _C.Path.LOCAL in paths
        # For each feature: whether its gradient stays here, and whether the ranks add theirs up.
        self.local, self.summed = (
            [shards.paths[table] == path for table in self.tables]
            for path in (_C.Path.LOCAL, _C.Path.SUMMED)
        )
        # With static shapes, news of a fault travels with the ids, even where there are none.
        self.sends_ids = self.has_segments or (static and shards.group.size > 1)
        # The ranks must also tell each other which features reached their losses.
        self.sends_gradients = self.has_segments or (shards.group.size > 1 and len(features) > 1)
        self.max_norms: dict[tuple[float, float], list[int]] = {}
        for table, spec in {feature.table: feature.spec for feature in features}.items():
            if spec.max_norm is not None:
                self.max_norms.setdefault((spec.max_norm, spec.norm_type), []).append(table)

        self.first: FirstBatch | None = None
        self._late_errors: LateErrors | None = None
        # Sums over columns, static merges and max_norm need a buffer with a number for each touched
        # row, so the host must know how many ids each shard can get.
        self.counts_entries = shards.has_cuts or static or bool(self.max_norms)

    def caches(self) -> list[torch.Tensor] | None:
        """The `offloaded` of the next op that looks its features up."""
        return self.shards.caches(self.offloaded) if self.offloaded else None

    def is_padded(self) -> bool:
        return self.first is not None and self.first.padded

    def must_stay(self) -> bool:
        """Whether it holds a promise of static shapes, or may hold an error."""
        return self.first is not None or self._late_errors is not None

    def late_errors(self) -> LateErrors:
        if self._late_errors is None:
            shards, counts = self.shards, self.first.counts if self.first else []
            explain = functools.partial(fault_error, self.features, counts)
            self._late_errors = LateErrors(shards.group, shards.device, explain)
        return self._late_errors

    def error_in(self, report: Sequence[int]) -> Exception | None:
        return fault_error(self.features, self.first.counts if self.first else [], report)


def as_names(features: Any) -> tuple[str, ...]:
    if isinstance(features, str):
        raise TypeError(f"features must be a list of names, not {features!r}")
    return tuple(features)
