"""A collection in plain torch. TorchScript compiles these classes."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardemb.layout.table import Table
from shardemb.lookup.ragged import NOT_RAGGED, Ragged
from shardemb.lookup.route import Selection
from shardemb.lookup.sources import BOTH, STARTS, features_in
from shardemb.nn.batch import sources_of
from shardemb.runtime import private
from shardemb.serving import readers
from shardemb.serving.tables import PlainTable

# A feature's ids, offsets and weights.
Bags = tuple[Tensor, Tensor | None, Tensor | None]
Entry = Tensor | tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]
# Each collection's last choice of features. It is no attribute, so that pickles don't have it.
_chosen = weakref.WeakKeyDictionary[nn.Module, tuple[Any, Selection]]()


class PlainLookups:
    """What a sharded collection's result offers."""

    def __init__(
        self, rows: dict[str, Tensor], pooled: list[str], starts: dict[str, Tensor]
    ) -> None:
        self.rows, self.pooled, self.starts = rows, pooled, starts

    @property
    def values(self) -> Tensor:
        return torch.cat([self.rows[name] for name in self.pooled], 1)

    def __getitem__(self, feature: str) -> Tensor:
        return self.rows[feature]

    def __contains__(self, feature: str) -> bool:
        return feature in self.rows

    def __len__(self) -> int:
        return len(self.rows)

    @torch.jit.unused
    def jagged(self, feature: str) -> Tensor:
        rows = self.rows[feature]
        if feature not in self.starts:
            raise ValueError(NOT_RAGGED.format(feature))
        return Ragged(STARTS, self.starts[feature], None).nest(feature, rows)

    def keys(self) -> list[str]:
        return list(self.rows.keys())

    def items(self) -> list[tuple[str, Tensor]]:
        return list(self.rows.items())

    def to_dict(self) -> dict[str, Tensor]:
        return self.rows.copy()


def _iterate(lookups: PlainLookups) -> Iterator[str]:
    return iter(lookups.rows)


# Added afterwards, since TorchScript has no iterators.
PlainLookups.__iter__ = torch.jit.unused(_iterate)  # type: ignore[attr-defined]


class PlainCollection(nn.Module):
    """It takes a sharded collection's batches. Under TorchScript they must be dicts."""

    features: list[str]
    __jit_ignored_attributes__ = ("_specs", "_names")

    def __init__(self, tables: Mapping[Table, PlainTable]) -> None:
        super().__init__()
        self._specs, self._names = list(tables), dict[str, str]()
        features = features_in(self._specs)
        self.features = [feature.name for feature in features]
        for number, (spec, table) in enumerate(tables.items()):
            table.names = {f.key: f.name for f in features if f.shared and f.table == number}
            name = spec.name
            if not (name.isascii() and name.isidentifier()) or hasattr(self, name):
                name = f"_table_{number}"
                self._names[name] = spec.name
            self.add_module(name, table)
        self.register_load_state_dict_post_hook(_report_own_names)

    def forward(self, batch: Any, features: list[str] | None = None) -> PlainLookups:
        if not torch.jit.is_scripting():
            return self._look_up_any(batch, features)
        return self._look_up(_from_dict(batch), features)

    def _look_up(self, batch: dict[str, Bags], features: list[str] | None) -> PlainLookups:
        rows: dict[str, Tensor] = {}
        starts: dict[str, Tensor] = {}
        pooled: list[str] = []
        keys: list[str] = []
        for table in self.children():
            own: Any = table
            for key in own.features:
                name = own.names.get(key, key)
                if features is None or name in features or key in features:
                    ids, offsets, weights = batch[key]
                    mode = own.modes.get(key, own.mode)
                    rows[name] = own(ids, offsets, weights, mode)
                    keys.append(key)
                    if mode != "":
                        pooled.append(name)
                    elif offsets is not None:
                        starts[name] = offsets
        if features is not None:
            for name in features:
                if name not in rows and name not in keys:
                    raise KeyError(f"there is no feature {name}")
        return PlainLookups(rows, pooled, starts)

    @torch.jit.unused
    def _look_up_any(self, batch: Any, features: list[str] | None) -> PlainLookups:
        is_eager, choice = not torch.compiler.is_compiling(), features and tuple(features)
        last, selection = _chosen.get(self, (None, None)) if is_eager else (None, None)
        if selection is None or last != choice:
            selection = Selection(features_in(self._specs), features)
            if is_eager:
                _chosen[self] = choice, selection
        sources = sources_of(selection, batch).signed()
        given = [
            (ids, bounds[:-1] if form == BOTH else bounds, weights)
            for form, ids, bounds, weights in sources.each()
        ]
        if sources.places:
            by_key = _by_key(*given[0], sources.keys, list(sources.key_bags))
            given = [by_key[place] for place in sources.places]
        bags = dict(zip(selection.keys, given, strict=True))
        found = readers.read(self._look_up, bags, selection.names)
        for name, offsets in (sources.nested or {}).items():
            found.starts[name] = offsets[:-1]
        for name, taken in (sources.inverse or {}).items():
            found.rows[name] = found.rows[name].index_select(0, taken)
        return found

    def state_dict(self, *, destination: Any = None, prefix: str = "", **options: Any) -> Any:  # type: ignore[override]
        """With the tables' own names, where those can't be a module's."""
        state = super().state_dict(destination=destination, prefix=prefix, **options)
        for attribute, name in self._names.items():
            _rename(state, f"{prefix}{attribute}.", f"{prefix}{name}.")
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        check_tables(self, state, prefix)
        for attribute, name in self._names.items():
            _rename(state, f"{prefix}{name}.", f"{prefix}{attribute}.")
        super()._load_from_state_dict(state, prefix, *rest)


class RootCollection(PlainCollection):
    """A collection that is the whole model. A saved program can return only torch's own types."""

    def forward(  # type: ignore[override]
        self, batch: dict[str, Entry], features: list[str] | None = None
    ) -> dict[str, Tensor]:
        if not torch.jit.is_scripting():
            found = self._look_up_any(batch, features)
            is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()
            return found.rows if is_recorded else found  # type: ignore[return-value]
        return self._look_up(_from_dict(batch), features).rows


def check_tables(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Torch loads one module after another, so all tables are checked before the first."""
    if isinstance(module, PlainTable):
        module.checked(state, prefix)
    names = module._names if isinstance(module, PlainCollection) else {}
    for name, child in private.children_by_name(module).items():
        check_tables(child, state, f"{prefix}{names.get(name, name)}.")


def _report_own_names(collection: PlainCollection, result: Any) -> None:
    for attribute, name in collection._names.items():
        for keys in result:
            keys[:] = [key.replace(f"{attribute}.", f"{name}.") for key in keys]


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state if key.startswith(old) and "." not in key[len(old) :]]:
        state[new + key[len(old) :]] = state.pop(key)


def _by_key(
    ids: Tensor, lengths: Tensor, weights: Tensor | None, keys: int, bags: list[int]
) -> list[Bags]:
    parts = (
        lengths.split(bags) if bags else lengths.view(keys, -1 if lengths.numel() else 0).unbind()
    )
    sums = [part.sum() for part in parts]
    # A trace would keep Python's numbers as constants.
    counts: Any = sums if torch.jit.is_tracing() else torch.stack(sums).tolist()
    each = [None] * keys if weights is None else weights.split(counts)
    return list(
        zip(ids.split(counts), [part.cumsum(0) - part for part in parts], each, strict=True)
    )


def _from_dict(batch: Any) -> dict[str, Bags]:
    """A TorchScript dict has one type for all its values, so each type needs a branch."""
    if torch.jit.isinstance(batch, dict[str, Entry]):
        return {name: _as_bags(entry) for name, entry in batch.items()}
    if torch.jit.isinstance(batch, dict[str, Tensor]):
        return {name: _as_bags(ids) for name, ids in batch.items()}
    if torch.jit.isinstance(batch, dict[str, tuple[Tensor, Tensor]]):
        return {name: _as_bags(pair) for name, pair in batch.items()}
    if torch.jit.isinstance(batch, dict[str, tuple[Tensor, Tensor, Tensor]]):
        return {name: _as_bags(triple) for name, triple in batch.items()}
    if torch.jit.isinstance(batch, dict[str, Tensor | tuple[Tensor, Tensor]]):
        return {name: _as_bags(either) for name, either in batch.items()}
    raise TypeError("a scripted collection takes a dict of ids, or of ids with their offsets")


def _as_bags(entry: Entry) -> Bags:
    if isinstance(entry, Tensor):
        return entry, None, None
    if torch.jit.isinstance(entry, tuple[Tensor, Tensor]):
        return entry[0], entry[1], None
    return entry  # type: ignore[return-value]
