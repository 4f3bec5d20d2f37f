"""What a table's Parameter, or a view of it, needs in order to be looked up and scored."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple

import torch

from shardemb.nn.batch import is_jagged, nested_like
from shardemb.nn.one_table import OneTable, describe
from shardemb.runtime import private, tracing
from shardemb.runtime.group import digest
from shardemb.table.sharded_table import ShardedTable
from shardemb.tensor import reading
from shardemb.tensor.sharded import Sharded, ShardedTensor, ShardedView
from shardemb.tensor.window import Window, on_meta


class Options(NamedTuple):
    """Those of `F.embedding` and `F.embedding_bag`."""

    mode: str | None = None
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False
    include_last_offset: bool = False
    is_cast: bool = True  # to the table's `output_dtype`, which an index leaves out


@dataclasses.dataclass(eq=False)
class TableView:
    """Some of a table's elements, with or without its gradient."""

    readers: Readers
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    detached: bool = False
    sliced: bool = False
    tensor: Any = None  # what it describes

    def is_table(self) -> bool:
        readers = self.readers
        return self.shape == (readers.rows, readers.dim) and self.strides == (readers.dim, 1)

    def scored_rows(self, transposed: bool) -> slice | None:
        """Its rows, if it is a matrix of whole rows, and so can take a part of the table's scores.

        That holds for however few, since ranks that slice differently must make the same call.
        """
        readers, order = self.readers, -1 if transposed else 1
        if len(self.shape) != 2 or not readers.dim:
            return None
        (rows, width), strides = self.shape[::order], self.strides[::order]
        if width != readers.dim or strides != (width, 1) or self.offset % width:
            return None
        if self.detached and readers.table.parameter.requires_grad and torch.is_grad_enabled():
            return None  # the query needs its gradient, and the table must get none
        return slice(self.offset // width, self.offset // width + rows)

    def scores(self, query: torch.Tensor, rows: slice) -> torch.Tensor:
        if is_jagged(query):
            query = query.contiguous()
            return nested_like(query, self.scores(query.values(), rows))
        scores = self.readers.get()._call("scores", self.readers.table.number, query=query)[0]
        return scores[..., rows].contiguous() if self.sliced else scores

    def grad_mode(self) -> Any:
        return torch.set_grad_enabled(torch.is_grad_enabled() and not self.detached)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        with self.grad_mode():
            return self.readers.look_up(ids)

    def read(self, operation: str) -> torch.Tensor:
        """Collective and differentiable. A copy."""
        if not torch.compiler.is_compiling():
            with private.no_overrides():
                return reading.read(self.tensor, operation)
        self.readers.warn_of_gather(operation)
        with self.grad_mode():
            whole = self.readers.get()._call("full_weight", self.readers.table.number)[0]
        return whole if self.is_table() else whole.T


class Readers:
    """For a table, a hidden module for each choice of options with which it is looked up.

    The modules that hold the table hold this too.
    """

    def __init__(self, table: ShardedTable) -> None:
        self.table, self.rows, self.dim = table, table.rows, table.dim
        self._attributes: dict[Options, str] = {}
        self._stand_ins: list[str] = []
        table.link.readers = weakref.ref(self)

    def get(self, *options: Any) -> OneTable:
        return getattr(self, self._attribute_for(*options))

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """Collective. Rows of the table, by ids on its device or the CPU."""
        return self.get(None, None, None, 2.0, False, False, False, False)._embed(ids)

    @tracing.run_while_tracing
    def _attribute_for(self, *given: Any) -> str:
        """Each module is an attribute, since a trace reads a dict's keys only once.

        Its name depends on the options alone, since compiled code may serve another table too.
        """
        options, table = Options(*given), self.table
        if options not in self._attributes:
            spec = describe(table.name, self.rows, self.dim, table.local.dtype, *options[:-2])
            module = OneTable()
            module.scale_grad_by_freq, module._mode = options.scale_grad_by_freq, options.mode
            module.include_last_offset = options.include_last_offset
            module._is_cast = options.is_cast
            module._hold(spec, table)
            self._attributes[options] = f"module_{digest(repr(options)):x}"
            setattr(self, self._attributes[options], module)
        return self._attributes[options]

    def follow_table(self) -> None:
        for attribute in self._attributes.values():
            getattr(self, attribute).follow_tables()
        self.follow_values()

    def follow_values(self) -> None:
        for name in self._stand_ins:
            setattr(self, name, self._new_stand_in(name))

    @tracing.run_while_tracing
    def warn_of_gather(self, operation: str) -> bool:
        reading.warn_if_large(operation, self.table.place, self.rows, self.table.local.dtype)
        return True

    def traced_view(self, name: str) -> TableView:
        """In traced code: what a tensor that is `_traced_as` this stands for."""
        order = -1 if name.endswith("_t") else 1
        shape, strides = (self.rows, self.dim)[::order], (self.dim, 1)[::order]
        return TableView(self, shape, strides, 0, name.startswith("data"))

    def stand_in(self, detached: bool, transposed: bool) -> torch.Tensor:
        """In traced code, which can follow no new sharded tensor: `.data`, `.T`, or both."""
        name = ("data" if detached else "weight") + ("_t" if transposed else "")
        return self.table.parameter if name == "weight" else getattr(self, self._keep(name))

    @tracing.run_while_tracing
    def _keep(self, name: str) -> str:
        if name not in self._stand_ins:
            self._stand_ins.append(name)
            setattr(self, name, self._new_stand_in(name))
        return name

    def _new_stand_in(self, name: str) -> Sharded:
        parameter = self.table.parameter
        with torch.inference_mode(False), private.no_overrides():
            tensor: Any = parameter._alias()
            if name.endswith("_t"):
                tensor = ShardedView(tensor, on_meta(tensor).T, False)
            if name == "weight_t":  # eager code may get it, where the graph breaks
                tensor._source = parameter
                tensor.requires_grad_().register_post_accumulate_grad_hook(_refuse_gradient)
            tensor._traced_as, tensor._sample = name, parameter._sample
        return tensor


def _refuse_gradient(_: torch.Tensor) -> None:
    raise RuntimeError(
        "compiled code has transposed one of shardemb's tables for a custom Function that it "
        "doesn't compile: transpose it outside, or give the Function full_weight()"
    )


def readers_of(table: ShardedTable) -> Readers:
    return table.link.readers() or Readers(table)


def table_view_of(tensor: Any) -> TableView | None:
    """Unless its gradient must pass through other tensors on the way to the table's Parameter."""
    if not isinstance(tensor, Sharded) or tensor._link is None:
        return None
    with private.no_overrides():
        whole = tensor._whole if isinstance(tensor, ShardedView) else tensor
        assert isinstance(whole, ShardedTensor)
        table, source = whole._table(), getattr(tensor, "_source", tensor)
        if not table or table.place.is_list or tensor.dtype != whole.dtype or tensor.is_meta:
            return None
        if (readers := table.link.readers()) is None:
            return None
        if not torch.is_grad_enabled():
            reading.expect_plain_gradient(tensor)  # this may be the forward of a custom Function
        elif tensor.requires_grad and source is not table.parameter:
            return None
        _, *place = Window.of(tensor)
        is_sliced = getattr(tensor, "_is_sliced", False)
        return TableView(readers, *place, source is not table.parameter, is_sliced, tensor)  # type: ignore[call-arg, arg-type]


def values_behind(value: Any) -> Any:
    """Collective for a sharded tensor or a view of one, which it reads. Anything else stays."""
    return torch.cat([value]) if isinstance(value, Sharded) else value
