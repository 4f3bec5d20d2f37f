"""A caller's ids as the engine takes them, and the errors for what can be wrong with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardemb._C import wire
from shardemb.layout.table import TABLE_DTYPES, Table, features_of, specs_by_feature

MAX_IDS = 2**31 - 2
_INTEGERS = (torch.int64, torch.int32)

# How bags are given: csrc/common/staging.h explains each. WEIGHTED is added to one of the others.
FIXED, STARTS, LENGTHS = wire.FIXED, wire.STARTS, wire.LENGTHS
BOTH, PREFIX, WEIGHTED = wire.BOTH, wire.PREFIX, wire.WEIGHTED


class Feature(NamedTuple):
    """One use of a table in a lookup. Several may use the same table, with different options."""

    name: str
    table: int  # among the engine's
    spec: Table  # with the dtype of its rows, which may not be the table's
    shared: str | None = None  # the batch's key, where other tables have it too

    @property
    def key(self) -> str:
        return self.shared or self.name

    def is_among(self, names: Collection[str]) -> bool:
        return self.name in names or self.key in names

    def __str__(self) -> str:
        table = f"table {self.spec.name!r}"
        return table if self.name == self.spec.name else f"feature {self.name!r} of {table}"


def features_in(tables: Sequence[Table], numbers: Iterable[int] | None = None) -> list[Feature]:
    """A key that several tables look up gives the features `key@table`, as in TorchRec."""
    uses = Counter(key for table in tables for key in features_of(table))
    return [
        Feature(f"{key}@{table.name}", number, own, key)
        if uses[key] > 1
        else Feature(key, number, own)
        for number, table in zip(numbers or range(len(tables)), tables, strict=True)
        for key, own in specs_by_feature(table).items()
    ]


class Source(NamedTuple):
    form: int
    ids: Any
    bounds: Any  # offsets, or for LENGTHS lengths
    weights: Any


class Sources(NamedTuple):
    """A batch: a source for each feature, or one that all share, with their bags key after key."""

    tensors: list[Any]  # each source's ids, and its bounds and weights if it has any
    forms: list[int]
    places: Sequence[int] = ()  # for a shared source: each feature's key
    keys: int = 0
    key_bags: Sequence[int] = ()  # if the keys may differ in their number of bags
    # For each feature, which of its bags each sample takes. The caller applies them to the result.
    inverse: dict[str, torch.Tensor] | None = None
    # By feature: the offsets of nested ids that have further dimensions, and so are given as FIXED.
    nested: dict[str, torch.Tensor] | None = None

    def each(self, count: int | None = None) -> list[Source]:
        """The first so many, by default all."""
        rest, found = iter(self.tensors), []
        for form in self.forms[:count]:
            ids, bounds = next(rest), next(rest) if form % WEIGHTED != FIXED else None
            found.append(
                Source(form % WEIGHTED, ids, bounds, next(rest) if form >= WEIGHTED else None)
            )
        return found

    def signed(self) -> Sources:
        """With unsigned ids as the keys that have the same bits."""
        return Sources(list(map(signed, self.tensors)), *self[1:])

    def weights(self) -> list[torch.Tensor]:
        if max(self.forms) < WEIGHTED:
            return []
        return [source.weights for source in self.each() if source.weights is not None]


def signed(ids: Any) -> Any:
    is_unsigned = isinstance(ids, torch.Tensor) and ids.dtype is torch.uint64
    return ids.view(torch.int64) if is_unsigned else ids


def check_sources(sources: Sources, features: Sequence[Feature], device: torch.device) -> None:
    """Raise for all that the host can see. The stage op checks the same, faster and tersely."""
    given = sources.each()
    for number, feature in enumerate(features):
        source = given[0 if sources.places else number]
        if not sources.places or number == 0:
            _check_source(source, "the batch" if sources.keys > 1 else str(feature), device)
        pooling = feature.spec.pooling
        if source.form == FIXED and pooling and source.ids.dim() not in (1, 2):
            raise ValueError(f"{feature}: ids must be 1-D or 2-D, not {source.ids.shape}")
        if source.weights is not None and pooling != "sum":
            raise ValueError(f"feature {feature.name!r} has weights, which need sum pooling")
    if (total := sum(source.ids.numel() for source in given)) > MAX_IDS:
        raise ValueError(f"a batch may have {MAX_IDS:,} ids, not {total:,}")
    if sources.places:
        lengths, keys, bags = len(given[0].bounds), sources.keys, list(sources.key_bags)
        if not bags and lengths % keys:
            raise ValueError(f"{lengths} lengths can't be shared out equally among {keys} keys")
        if bags and (len(bags) != keys or min(bags) < 0 or sum(bags) != lengths):
            raise ValueError(f"{lengths} lengths can't be {bags} bags for {keys} keys")


def check_inverse(sources: Sources, features: Sequence[Feature], device: torch.device) -> None:
    """Each sample must take one of its feature's bags. This reads from the device."""
    inverse, faults = sources.inverse or {}, {}
    for feature, place in zip(features, sources.places, strict=True):
        if feature.name in inverse:
            taken, bags = inverse[feature.name], sources.key_bags[place]
            _check_tensor(taken, f"{feature}: inverse indices", _INTEGERS, device)
            message = f"{feature}: an inverse index is out of range for {bags} bags"
            faults[message] = ((taken < 0) | (taken >= bags)).any()
    for message, found in zip(faults, torch.stack([*faults.values()]).tolist(), strict=True):
        if found:
            raise IndexError(message)


def broken_sizes(how: str) -> ValueError:
    return ValueError(f"static_shapes=True promises the sizes of the first call: {how}")


def fault_error(
    features: Sequence[Feature], first_counts: Sequence[int], report: Sequence[int]
) -> Exception | None:
    """The exception for a fault that the kernels found on this rank, if they found one."""
    kind, number, value, before = report[wire.FAULT : wire.REPORT_WORDS]
    feature = features[number]
    if kind == wire.BAD_ID:
        return IndexError(f"{feature}: id {value} is out of range for {feature.spec.rows} rows")
    if kind == wire.BAD_SIZE:
        first = first_counts[number]
        return broken_sizes(
            f"feature {feature.name!r} has {value} ids, but at first it had {first}"
        )
    if kind != wire.BAD_OFFSET:
        return None
    if before == -1 and value:
        problem = f"the first offset is {value}, but it must be 0 (and 0 bags hold 0 ids)"
    elif value < before:
        problem = f"offset {value} follows {before}, so a bag has length {value - before}"
    else:
        problem = f"the offsets or lengths reach {value}, which is not the number of ids"
    return ValueError(f"{feature}: {problem}")


def _check_source(source: Source, where: str, device: torch.device) -> None:
    form, ids, bounds, weights = source
    _check_tensor(ids, f"{where}: ids", _INTEGERS, device)
    if weights is not None:
        _check_tensor(weights, f"{where}: weights", TABLE_DTYPES, device)
        if weights.shape != ids.shape:
            shapes = f"{tuple(weights.shape)}, but ids {tuple(ids.shape)}"
            raise ValueError(f"{where}: weights have shape {shapes}")
    if form == FIXED:
        return
    what = "lengths" if form == LENGTHS else "offsets"
    _check_tensor(bounds, f"{where}: {what}", _INTEGERS, device)
    if ids.dim() != 1 or bounds.dim() != 1:
        shapes = f"{tuple(ids.shape)} and {tuple(bounds.shape)}"
        raise ValueError(f"{where}: ids and {what} must be 1-D, not {shapes}")
    if form >= BOTH and not len(bounds):
        raise ValueError(f"{where}: offsets must include the last offset")


def _check_tensor(
    tensor: Any, what: str, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        kind = tensor.layout if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise TypeError(f"{what} must be a dense tensor, not {kind}")
    if tensor.dtype not in dtypes:
        expected = "int32 or int64" if dtypes is _INTEGERS else "floating point"
        raise TypeError(f"{what} must be {expected}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{what} are on {tensor.device}, but the table is on {device}")
