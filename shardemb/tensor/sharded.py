"""A tensor with a whole table's shape, of which each rank holds a part.

Code that was written for the plain model must give the same result with it, or raise. So every
operation on it goes by a rule, on one of two levels:

- Above autograd, `FUNCTIONS` (functions.py) has the rules for results that are plain tensors and
  need a gradient. Each rank then has a loss of its own, so backward must average over the ranks.
- Below autograd, `OPS` (dispatch.py) has all else: element-wise ops on the local values,
  reductions, views and writes.

The gradient of a sharded tensor is sharded too, and has already been averaged.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from types import NoneType, SimpleNamespace
from typing import Any, Protocol

import torch

from shardemb.runtime import offloaded, private, tracing
from shardemb.tensor import whole
from shardemb.tensor.place import Kind, Place
from shardemb.tensor.rules import FUNCTIONS, OPS, Args, Kwargs

# `TRACED.rule` takes all functions while `torch.compile` traces. If it were kept in FUNCTIONS,
# compiled code would depend on that dict, and be compiled again whenever it grows.
TRACED = SimpleNamespace()


class Table(Protocol):
    """What a tensor needs of the table whose Parameter it is."""

    parameter: ShardedTensor

    def label(self) -> str:
        """A name for it that is the same on every rank, and that no other table has."""

    def settle(self) -> None:
        """Run the fused lookups of it that were put off. Collective if there are any."""

    def note_write(self) -> None:
        """Called before its values are written to."""

    def rebind(self, local: torch.Tensor) -> None:
        """Give the Parameter other values, which may have another dtype or device."""


class Link:
    """Leads from a Parameter, or an alias of it, to its table and to what looks its rows up.

    The references are weak, because the garbage collector can't free a cycle that passes through
    autograd's nodes, and those hold the Parameter.
    """

    readers: Callable[[], Any] = staticmethod(NoneType)

    def __init__(self, table: Table) -> None:
        self.table = weakref.ref(table)


class Sharded(torch.Tensor):
    """A sharded tensor, or a view of one. It has no memory of its own."""

    refusal_as_data = (
        "a plain tensor's .data can't be a table that shardemb has spread over the ranks. For its "
        "values, use other.data.copy_(weight). To share it, assign the Parameter itself, as in "
        "head.weight = embedding.weight."
    )
    _link: Link | None = None
    # The compiler can follow only the Parameter, its `.data` and their transposes. This says which
    # of them it is, and is None for all other tensors.
    _traced_as: str | None = None
    # Where `_traced_as` is set: an empty plain tensor of this dtype and device, on which traced
    # code can call `to` or `new_empty`.
    _sample: torch.Tensor

    @classmethod
    @tracing.never_compiled_alone
    def __torch_function__(
        cls, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return TRACED.rule(function, args, kwargs or {})
        return FUNCTIONS[function](function, args, kwargs or {})

    @private.dispatcher
    @tracing.never_compiled_alone
    def __torch_dispatch__(  # type: ignore[override]
        cls: Any, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with private.no_overrides():
            keep_for_this_stream(args)
            return OPS[op](op, args, kwargs or {})

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else format(repr(self), spec)


class ShardedTensor(Sharded):
    """A table's Parameter, gradient or optimizer state, or an element-wise result of those."""

    _local: torch.Tensor  # contiguous, or sparse
    _place: Place
    _is_gradient: bool = False
    # It is stored as a sparse gradient, but hooks must see a dense one, as in the plain model.
    _stands_for_dense: bool = False
    # If it needs a gradient: the numbers that it was computed with, as text. They are part of its
    # label, so the next collective on it raises if the ranks have used different ones.
    _scalars: str = ""

    @staticmethod
    def __new__(cls, local: torch.Tensor, place: Place) -> ShardedTensor:
        shape = place.shape if place.has_table_shape else local.shape
        return private.wrapper(cls, shape, local.dtype, local.device)

    def __init__(self, local: torch.Tensor, place: Place) -> None:
        self._local, self._place = local, place

    def _alias(self) -> ShardedTensor:
        """Another tensor on the same values, outside autograd."""
        alias = ShardedTensor(self._local, self._place)
        alias._link, alias._is_gradient = self._link, self._is_gradient
        alias._scalars = self._scalars
        return alias

    def _table(self) -> Any:
        """Its table, unless it has none, or the Parameter has since been given other values."""
        table = self._link and self._link.table()
        return table if table and table.parameter._local is self._local else None

    def _settle(self) -> None:
        """Run the lookups of its table that were put off, since they come before this use."""
        if self._link is not None and (table := self._table()):
            table.settle()

    def _writable(self) -> torch.Tensor:
        """The local values, ready to be written to."""
        if self._link is not None and (table := self._table()):
            table.settle()
            table.note_write()
        return self._local

    def _rebind(self, local: torch.Tensor) -> None:
        """Take other values, in place. Aliases keep the old ones."""
        with private.no_overrides():
            if (local.dtype, local.device) != (self.dtype, self.device):
                private.take_form(self, ShardedTensor(local, self._place))
            self._local = local
            if self._traced_as is not None:
                self._sample = local.new_empty(0)

    def _set_data(self, values: torch.Tensor, own_part: Callable[[], torch.Tensor]) -> None:
        """For `self.data = values`. Finding this rank's part of them may be collective."""
        table = self._table()
        if table and table.parameter is self:
            table.rebind(own_part().to_dense())
        else:
            self._rebind(own_part())

    def _lend(self) -> None:
        """Called when a program reads it from a `.grad`, and so may keep it."""
        self._is_gradient = True

    def _powers(self, power: float) -> list[torch.Tensor]:
        """Tensors whose elements add up to this rank's sum of |x| ** power."""
        if self._place.kind in (Kind.KEYED, Kind.FLAGS):
            raise refusal("a norm", self)
        return powers_of(self._local, power)

    @staticmethod
    def _unscale(tensors: list[Any], overflow: torch.Tensor, factor: torch.Tensor) -> None:
        """Multiply them by `factor`, and set `overflow` if a value on this rank isn't finite."""
        private.check_and_unscale([tensor._writable() for tensor in tensors], overflow, factor)

    def _label(self) -> str:
        """How a collective names it. Ranks compare this to find out that their calls differ."""
        table = self._table()
        name = table.label() if table else f"table {self._place.name!r}"
        what = f"the gradient of {name}" if self._is_gradient else name
        return f"{what}, computed with {self._scalars}" if self._scalars else what

    def _parts(self) -> list[torch.Tensor]:
        """A matrix for each of this rank's rectangles. They may be copies, so don't write."""
        return self._place.parts(self._local.to_dense())

    def __repr__(self) -> str:  # type: ignore[override]
        with private.no_overrides():
            form = f"{list(self.shape)}, {self.dtype}, {self.device}"
        return f"ShardedTensor({self._place.name!r}, {form}, sharding={str(self._place)!r})"

    def __copy__(self) -> ShardedTensor:
        return self._like_self(self._alias())

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise RuntimeError("only tensors that are leaves of autograd's graph can be copied")
        # Torch's own deep copy lets tensors that share their memory share it in the copy too.
        return self._like_self(ShardedTensor(self._local.__deepcopy__(memo), self._place))

    def _like_self(self, other: Any) -> Any:
        """`other`, made a Parameter if this is one, and needing a gradient if this does."""
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(other, self.requires_grad)
        return other.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As the plain tensor, if this rank has all of it."""
        place = self._place
        if place.is_cut or (place.is_list and place.group.size > 1):
            raise RuntimeError(
                f"other ranks hold parts of table {place.name!r}, so this rank's file or pickle "
                "would lack them. Use shardemb.save, or save shardemb.full_state_dict(model)."
            )
        values = self._local
        if not place.is_list and values.shape != place.shape:
            values = whole.gather(values.to_dense(), place)  # from its own blocks, so it is local
        plain = self._like_self(offloaded.on_device(values).detach())
        vars(plain).update(attributes_of(self))
        return plain.__reduce_ex__(protocol)

    # `torch.distributed.checkpoint` calls the methods below to find this rank's chunks.

    def _chunks(self) -> list[tuple[torch.Size, torch.Tensor]]:
        """The offsets and the values of each of this rank's chunks."""
        place, dims = self._place, self.dim()
        if place.is_list or self._local.is_sparse:
            kind = "keyed" if place.is_list else "sparse"
            raise RuntimeError(
                f"torch.distributed.checkpoint can't hold {kind} state of table {place.name!r}: "
                "use shardemb.save and shardemb.load"
            )
        if not self.numel():
            return [(torch.Size([0] * dims), self._local.view(self.shape))]
        return [
            (torch.Size((rows.start, columns.start)[:dims]), part.view(part.shape[:dims]))
            for (rows, columns), part in zip(place.rectangles, self._parts(), strict=True)
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, part.shape) for offsets, part in self._chunks()]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        # A rank with several blocks of one row has that row's state several times.
        chunks = {chunk.offsets: chunk for chunk in self.__create_chunk_list__()}
        return [
            planner.WriteItem(
                metadata.MetadataIndex(key, offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for offsets, chunk in chunks.items()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        """Blocks of one row have the same offsets, so a load tells them apart by their number."""
        found = {n: part for n, (at, part) in enumerate(self._chunks()) if at == index.offset}
        return found[index.index if index.index in found else min(found)]


class ShardedView(Sharded):
    """Some elements of a sharded tensor: its strides are those that the plain tensor's view has.

    It reads them only when an operation needs them, and a write goes to the shards.
    """

    _whole: ShardedTensor
    # It was made by slicing. Each rank may slice differently, so which collectives a read makes
    # must depend on this, and not on the shape.
    _is_sliced: bool
    # The tensor that it was made from, if a read may send its gradient straight there. Otherwise
    # the gradient goes through the backward of each view, which builds a plain whole one.
    _source: ShardedTensor | None = None

    @staticmethod
    def __new__(cls, whole: ShardedTensor, model: torch.Tensor, is_sliced: bool) -> ShardedView:
        """`model` is the same view of a tensor on the meta device."""
        geometry = model.stride(), model.storage_offset()
        return private.wrapper(cls, model.shape, model.dtype, whole.device, *geometry)

    def __init__(self, whole: ShardedTensor, model: torch.Tensor, is_sliced: bool) -> None:
        self._whole, self._link, self._is_sliced = whole, whole._link, is_sliced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a view of shape {list(self.shape)} of {self._whole!r}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """Collective. A plain tensor."""
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._whole.__reduce_ex__(protocol)  # it raises if other ranks have parts
        return self.detach().clone().__reduce_ex__(protocol)


_OWN_ATTRIBUTES = {*Sharded.__annotations__, *ShardedTensor.__annotations__, "_is_param"}


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The Python attributes that a program has set on it."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def powers_of(plain: torch.Tensor, power: float) -> list[torch.Tensor]:
    """The sum of |x| ** power in float64, or the largest |x| for an infinite power.

    The list has that one number, or none if the tensor is empty.
    """
    values = plain.coalesce().values() if plain.is_sparse else plain
    if not values.numel():
        return []
    wide = torch.promote_types(values.dtype, torch.float32)
    norm = torch.linalg.vector_norm(values, power, dtype=wide)
    norm = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).double()  # FSDP2's
    return [norm if power == math.inf else norm**power]


def keep_for_this_stream(values: Args) -> None:
    """In backward, tell CUDA's allocator that the current stream uses these tensors.

    Autograd does that for a gradient that changes streams, but can't find a sharded one's memory.
    """
    if private.is_in_backward():
        for value in values:
            if type(value) is ShardedTensor and (local := value._local).is_cuda:
                for part in private.dense_parts(local):
                    part.record_stream(torch.cuda.current_stream(local.device))


def whole_behind(tensor: Sharded) -> ShardedTensor:
    return tensor._whole if isinstance(tensor, ShardedView) else tensor  # type: ignore[return-value]


def refusal(operation: str, tensor: ShardedTensor) -> RuntimeError:
    """The error for an operation that needs the whole of a tensor which has none."""
    place = tensor._place
    remedy = "Train it with an optimizer from shardemb.optim, and read it by its keys."
    if not place.is_keyed:
        remedy = "Use the dense gradient, such as grad.to_dense(), or shardemb.clip_grad_norm_."
    return RuntimeError(
        f"{operation} can't take this tensor of table {place.name!r}: it is {place.kind.value}. "
        f"{remedy}"
    )
