"""The description of a table."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import torch

from shardemb.layout.units import parse_memory

TABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_ROWS = 2**40
MAX_DIM = 2**24
MAX_SHARD_ROWS = 2**32 - 1
_DEFAULT_EXPECTED_KEYS = 1_000_000
_MIN_EXPECTED_KEYS = 1024  # so that there are always enough rows to cut
_POOLINGS = "sum", "mean", None
CACHED_SHARE = 0.1  # of an offloaded table's rows, by default
CACHE_TAG_BYTES = 8  # for each row in the cache


OffloadTo = str | os.PathLike[str] | None
CacheSize = int | str | None


class Offload(NamedTuple):
    """Where a table lives, if not on its device."""

    folder: str | None  # None for pinned host memory
    cache: int | None  # bytes on a GPU; None for a tenth of the rows

    def cached_share(self, rows: int, size: int) -> float:
        """Of a rank's `rows`, which take `size` bytes with their state."""
        if self.cache is None:
            return CACHED_SHARE
        return min(1.0, self.cache / max(1, size + CACHE_TAG_BYTES * rows))


class _Poolings(dict[str, str | None]):
    """By feature. Unlike a plain dict, it leaves its table hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True)
class Table:
    """The description of one table, for `EmbeddingCollection` and `make_plan`. It holds no weights.

    Args:
        name: The table's name in layouts, plans and state dicts.
        rows, dim: The shape of the whole table, at most 2**40 by 2**24.
        pooling: "sum" or "mean" gives one row per bag, and None gives one row per id.
        features: The names of the features that look the table up; by default, its own name.
            A dict gives each a pooling of its own.
        dtype: float32, bfloat16, float16 or float64.
        init_std: The standard deviation of the initial values, which are normal with mean 0.
        padding_idx, max_norm, norm_type, sparse: As in `nn.EmbeddingBag`.
        ids_per_sample: The mean number of ids per sample over all features, for the planner alone.
            By default each feature is taken to have one.
        offload: Keep the rows and their optimizer state in pinned host memory ("cpu"), or in
            scratch files in a folder (a `Path`, or any other string). Results stay the same.
        cache: The bytes of each rank's GPU for an offloaded table's recent rows, such as "4GB".
            By default it has room for a tenth of the rows, and 0 means none.

    Raises:
        TypeError: A size or `padding_idx` is not an integer, or the dtype is not one of the four.
        ValueError: A value is out of range. The message names the table and the field.

    Example:
        >>> shardemb.Table("item", 3_000_000, 128, features=["clicked", "bought"])
    """

    name: str
    rows: int
    dim: int
    pooling: str | None = "sum"
    features: Sequence[str] | Mapping[str, str | None] | None = None
    dtype: torch.dtype = torch.float32
    init_std: float = 1.0
    padding_idx: int | None = None
    max_norm: float | None = None
    _: KW_ONLY
    norm_type: float = 2.0
    sparse: bool = False
    ids_per_sample: float | None = None
    # Ranks compare their tables' reprs, and may differ in these.
    offload: OffloadTo = field(default=None, repr=False)
    cache: CacheSize = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a table's name must be a non-empty string, not {self.name!r}")
        self._store_integer("rows", 0, MAX_ROWS)
        self._store_integer("dim", 0, MAX_DIM)
        if self.padding_idx is not None:
            padding = self._store_integer("padding_idx", -self.rows, self.rows - 1)
            object.__setattr__(self, "padding_idx", padding % self.rows)
        if self.dtype not in TABLE_DTYPES:
            raise TypeError(self._must_be("dtype", "float32, bfloat16, float16 or float64"))
        features = (self.name,) if self.features is None else self.features
        if isinstance(features, Mapping):
            object.__setattr__(self, "features", features := _Poolings(features))
        elif not isinstance(features, str):  # a string is refused, or each letter would be one
            object.__setattr__(self, "features", features := tuple(features))
        named = not isinstance(features, str) and all(isinstance(f, str) and f for f in features)
        poolings = features.values() if isinstance(features, Mapping) else ()
        for key, holds, expected in (
            ("features", named and features, "a list of non-empty strings"),
            ("pooling", self.pooling in _POOLINGS, '"sum", "mean" or None'),
            (
                "features",
                all(own in _POOLINGS for own in poolings),
                'pooled by "sum", "mean" or None',
            ),
            ("init_std", 0 <= self.init_std < math.inf, "finite and at least 0"),
            ("max_norm", self.max_norm is None or self.max_norm >= 0, "None or at least 0"),
            ("norm_type", self.norm_type > 0, "above 0"),
            ("ids_per_sample", 0 <= (self.ids_per_sample or 0) < math.inf, "finite and at least 0"),
        ):
            if not holds:
                raise ValueError(self._must_be(key, expected))
        if not isinstance(self.offload, str | os.PathLike | None):
            raise TypeError(self._must_be("offload", 'None, "cpu" or a folder'))
        if self.offload == "":
            raise ValueError(self._must_be("offload", 'None, "cpu" or a folder'))
        if self.cache is not None:
            try:
                object.__setattr__(self, "cache", parse_memory(self.cache, least=0))
            except (TypeError, ValueError) as error:
                expected = 'None, a number of bytes, or a size such as "4GB"'
                raise type(error)(self._must_be("cache", expected)) from None

    def _store_integer(self, key: str, low: int, high: int) -> int:
        try:
            value = operator.index(getattr(self, key))
        except TypeError:
            raise TypeError(self._must_be(key, "an integer")) from None
        if not low <= value <= high:
            raise ValueError(self._must_be(key, f"from {low} to {high}"))
        object.__setattr__(self, key, value)
        return value

    def _must_be(self, key: str, expected: str) -> str:
        return f"table {self.name!r}: {key} must be {expected}, not {getattr(self, key)!r}"


@dataclass(frozen=True)
class KeyedTable(Table):
    """A table whose ids are any int64, for a collection. It grows as training meets new keys.

    Args:
        name, dim, pooling, features, dtype, init_std, ids_per_sample, offload, cache: As for
            `Table`.
        min_count: A key is stored by the step in which it has had so many gradients, up to 2**24.
        expected_keys: A hint for the planner, which otherwise assumes `max_keys`, or a million.
        max_keys: A step that leaves more keys evicts all but the most recent nine tenths of this.
        padding_key: It reads as zeros, doesn't count in a mean, and is never stored.

    Raises:
        TypeError, ValueError: As for `Table`.

    Example:
        >>> shardemb.KeyedTable("user", 64, min_count=2)
    """

    # It has no fixed rows, but a grid needs some to cut. A block with a third of these rows gets a
    # third of the keys.
    rows: int = field(init=False, repr=False)
    dim: int = 64
    padding_idx: int | None = field(default=None, init=False, repr=False)
    max_norm: float | None = field(default=None, init=False, repr=False)
    norm_type: float = field(default=2.0, init=False, repr=False)
    sparse: bool = field(default=True, init=False, repr=False)
    _: KW_ONLY
    pooling: str | None = "sum"
    features: Sequence[str] | Mapping[str, str | None] | None = None
    dtype: torch.dtype = torch.float32
    init_std: float = 1.0
    min_count: int = 1
    expected_keys: int | None = None
    max_keys: int | None = None
    padding_key: int | None = None

    def __post_init__(self) -> None:
        rows = _DEFAULT_EXPECTED_KEYS
        if self.max_keys is not None:
            rows = max(self._store_integer("max_keys", 1, MAX_ROWS), _MIN_EXPECTED_KEYS)
        if self.padding_key is not None:  # an unsigned one is the key with the same bits
            key = self._store_integer("padding_key", -(2**63), 2**64 - 1)
            object.__setattr__(self, "padding_key", (key + 2**63) % 2**64 - 2**63)
        if self.expected_keys is not None:
            rows = max(self._store_integer("expected_keys", 0, MAX_ROWS), _MIN_EXPECTED_KEYS)
        object.__setattr__(self, "rows", rows)
        self._store_integer("dim", 1, MAX_DIM)
        self._store_integer("min_count", 1, 2**24)
        super().__post_init__()


def offload_of(table: Table) -> Offload | None:
    if table.offload is None:
        return None
    folder = None if table.offload == "cpu" else os.path.abspath(os.path.expanduser(table.offload))
    return Offload(folder, None if table.cache is None else int(table.cache))


def features_of(table: Table) -> Sequence[str]:
    assert table.features is not None
    return list(table.features)


def specs_by_feature(table: Table) -> dict[str, Table]:
    """The table as each feature looks it up, so with that feature's pooling."""
    if not isinstance(table.features, Mapping):
        return dict.fromkeys(features_of(table), table)
    return {name: dataclasses.replace(table, pooling=own) for name, own in table.features.items()}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a table's values are summed, and its optimizer state is kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32
