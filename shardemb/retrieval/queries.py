"""One rank's arguments to `cross_entropy`, `topk` or `rank`, and what can be wrong with them."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shardemb.lookup.sources import signed
from shardemb.table.sharded_table import ShardedTable

REDUCTIONS = "none", "mean", "sum"


class Arguments(NamedTuple):
    """As the caller gave them, so of any type."""

    method: str
    query: Any
    target: Any = None
    bias: Any = None
    ignore_index: Any = 0
    label_smoothing: Any = 0.0
    reduction: Any = "none"
    k: Any = 1
    exclude: Any = None  # the ids, in either form
    offsets: Any = None
    softcap: Any = None
    normalize: Any = False
    nestings: Any = None  # the offsets of a nested query, and then those of its target


class _Fault(NamedTuple):
    """A check of values, which only the device knows."""

    where: torch.Tensor  # true for each of `values` that is wrong
    values: torch.Tensor
    kind: type[Exception]
    text: str  # with {} for the value


class Queries:
    """Checked arguments, with one line per query. Making it reads nothing from the device.

    What the host can see is raised at once. `is_faulty` and `fault` tell of the rest.
    """

    target: torch.Tensor
    ignored: torch.Tensor | None = None
    excluded: torch.Tensor | None = None

    def __init__(self, table: ShardedTable, given: Arguments, autocast: bool) -> None:
        self._table, self._faults = table, list[_Fault]()
        self._where = f"{given.method} of table {table.name!r}"
        self._check_options(given)
        query = self._reals("the query", given.query, autocast)
        if query.dim() == 0 or query.shape[-1] != table.dim:
            raise self._bad_shape("the query", query, f"(..., {table.dim})")
        self.shape = query.shape[:-1]
        self.count = self.shape.numel()
        self.query = query.reshape(self.count, table.dim)
        if table.place.is_keyed and given.bias is not None:
            raise TypeError(f"{self._where}: the table is keyed, so it has no rows for a bias")
        self.bias = None if given.bias is None else self._reals("the bias", given.bias, autocast)
        if self.bias is not None and self.bias.shape != (table.rows,):
            raise self._bad_shape("the bias", self.bias, (table.rows,))
        if given.method != "topk":
            self._take_target(given)
        if given.exclude is not None or given.offsets is not None:
            self._take_exclusions(given)

    def is_faulty(self) -> torch.Tensor | None:
        """A flag on the device, or None if there is nothing to check."""
        return torch.stack([f.where.any() for f in self._faults]).any() if self._faults else None

    def fault(self) -> Exception | None:
        """The first wrong value. This reads from the device."""
        for where, values, kind, text in self._faults:
            if wrong := values[where][:1].tolist():
                return kind(f"{self._where}: {text.format(*wrong)}")
        return None

    def sorted_exclusions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query's excluded ids in rising order, one query after another, and their numbers."""
        ids, device = self.excluded, self.query.device
        if ids is None:
            lengths = torch.zeros(self.count, dtype=torch.int64, device=device)
            return lengths[:0], lengths
        if ids.dim() == 2:
            return ids.sort().values.flatten(), ids.new_full((self.count,), ids.shape[1])
        ids, places = ids.sort()
        query_of = torch.searchsorted(self._bounds, places, right=True)
        return ids[query_of.argsort(stable=True)], self._bounds.diff()

    def _check_options(self, given: Arguments) -> None:
        if not self._table.rows * self._table.dim:
            raise ValueError(f"{self._where}: the table is empty")
        for name, value in (("k", given.k), ("ignore_index", given.ignore_index)):
            if not isinstance(value, numbers.Integral) or isinstance(value, bool):
                raise TypeError(f"{self._where}: {name} must be an integer, not {value!r}")
        if not 1 <= given.k < 2**31 - 1:
            raise ValueError(f"{self._where}: k must be from 1 to 2^31 - 2, not {given.k}")
        smoothing = given.label_smoothing
        if not isinstance(smoothing, numbers.Real) or not 0 <= float(smoothing) <= 1:
            raise ValueError(
                f"{self._where}: label_smoothing must be a number from 0 to 1, not {smoothing!r}"
            )
        cap = given.softcap
        is_number = isinstance(cap, numbers.Real) and not isinstance(cap, bool)
        if cap is not None and not (is_number and 1e-30 <= float(cap) <= 1e30):
            raise ValueError(
                f"{self._where}: softcap must be None, or from 1e-30 to 1e30, not {cap!r}"
            )
        if not isinstance(given.normalize, bool):
            raise TypeError(f"{self._where}: normalize must be a bool, not {given.normalize!r}")
        if given.reduction not in REDUCTIONS:
            raise ValueError(
                f'{self._where}: reduction must be "mean", "sum" or "none", not {given.reduction!r}'
            )

    def _take_target(self, given: Arguments) -> None:
        target, rows = self._integers("the target", given.target), self._table.rows
        if target.shape != self.shape:
            raise self._bad_shape("the target", target, tuple(self.shape))
        self.target = target = target.flatten()
        if given.nestings is not None:
            ours, theirs = given.nestings.tensor_split(2)
            differ = ours != theirs if len(ours) == len(theirs) else theirs >= 0
            text = "the target is not nested as the query is: it has the offset {}"
            self._faults.append(_Fault(differ, theirs, ValueError, text))
        if self._table.place.is_keyed:
            return
        outside = (target < 0) | (target >= rows)
        if given.method == "cross_entropy":
            self.ignored = target == int(given.ignore_index)
            outside &= ~self.ignored
        text = f"target {{}} is outside the table's {rows} rows"
        self._faults.append(_Fault(outside, target, IndexError, text))

    def _take_exclusions(self, given: Arguments) -> None:
        ids, rows = self._integers("exclude", given.exclude), self._table.rows
        if given.offsets is None and self._table.place.is_keyed:
            raise TypeError(f"{self._where}: -1 is a key, so exclude must be (keys, offsets)")
        if given.offsets is None:
            if ids.dim() == 0 or ids.shape[:-1] != self.shape:
                raise self._bad_shape(
                    "exclude", ids, f"({', '.join(map(str, [*self.shape, 'L']))})"
                )
            ids = ids.reshape(self.count, ids.shape[-1])
        else:
            offsets = self._integers("exclude's offsets", given.offsets)
            if ids.dim() != 1:
                raise self._bad_shape("exclude", ids, "(ids,), as it has offsets")
            if offsets.shape not in ((self.count,), (self.count + 1,)):
                raise self._bad_shape("exclude's offsets", offsets, (self.count,))
            bounds = F.pad(offsets, (0, self.count + 1 - len(offsets)), value=len(ids))
            wrong = (bounds > len(ids)) | F.pad(bounds[1:] < bounds[:-1], (1, 0))
            wrong[:1] |= bounds[:1] != 0
            wrong[-1:] |= bounds[-1:] != len(ids)
            text = f"exclude's offsets must rise from 0 to its {len(ids)} ids, but one is {{}}"
            self._faults.append(_Fault(wrong, bounds, ValueError, text))
            self._bounds = bounds
        self.excluded = ids
        if self._table.place.is_keyed:
            return
        text = f"excluded id {{}} is outside the table's {rows} rows, and is not the padding -1"
        self._faults.append(_Fault((ids < -1) | (ids >= rows), ids, IndexError, text))

    def _dense(self, name: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self._where}: {name} must be a tensor, not {type(value).__name__}")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{self._where}: {name} must be dense, or jagged as the query is")
        if value.device != (device := self._table.local.device):
            raise ValueError(
                f"{self._where}: {name} is on {value.device}, but the table is on {device}"
            )
        return value.detach()

    def _reals(self, name: str, value: Any, autocast: bool) -> torch.Tensor:
        tensor, dtype = self._dense(name, value), self._table.local.dtype
        is_cast = autocast and tensor.is_floating_point() and tensor.dtype != torch.float64
        if tensor.dtype != dtype and not is_cast:
            raise TypeError(f"{self._where}: {name} is {tensor.dtype}, but the table is {dtype}")
        return tensor

    def _integers(self, name: str, value: Any) -> torch.Tensor:
        tensor = self._dense(name, signed(value) if self._table.place.is_keyed else value)
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{self._where}: {name} must be int32 or int64, not {tensor.dtype}")
        return tensor.long()

    def _bad_shape(self, name: str, tensor: torch.Tensor, expected: object) -> ValueError:
        shape = tuple(tensor.shape)
        return ValueError(f"{self._where}: the shape of {name} is {shape}, not {expected}")
