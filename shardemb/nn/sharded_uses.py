"""The uses of a table's Parameter that leave the table sharded: lookups, and output layers.

Each function takes the arguments of torch's, with a TableView in the weight's place. It returns
None for a call that is not such a use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardemb.nn.table_view import TableView, table_view_of, values_behind
from shardemb.tensor import functions
from shardemb.tensor.rules import FUNCTIONS, name_of
from shardemb.tensor.sharded import Sharded

_INTEGERS = torch.int64, torch.int32


def _is_table(value: Any) -> bool:
    return isinstance(value, TableView) and value.is_table()


def _are_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, Sharded) and value.dtype in _INTEGERS


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if not _is_table(weight):
        return None
    module = weight.readers.get(None, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    with weight.grad_mode():
        return module._embed(input)


def _embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    if not _is_table(weight) or isinstance(per_sample_weights, TableView):
        return None
    if weight.detached and per_sample_weights is not None:
        return None  # they may need their gradient, and the table must get none
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, include_last_offset
    module = weight.readers.get(mode, *options)
    with weight.grad_mode():
        return module._pool(input, offsets, per_sample_weights)


def _index(weight: Any, index: Any) -> Tensor | None:
    ids, *rest = index if isinstance(index, tuple) and index else (index,)
    if not _is_table(weight) or not all(isinstance(i, slice) or i is ... for i in rest):
        return None
    if isinstance(ids, list) and all(type(i) is int for i in ids):
        ids = torch.tensor(ids, dtype=torch.int64)
    if not _are_ids(ids):
        return None
    ids = ids if ids.is_cpu else ids.to(weight.readers.table.parameter._sample.device)
    count = weight.shape[0]
    rows = weight.look_up(torch.where((ids < 0) & (ids >= -count), ids + count, ids))
    columns = [i for i in rest if i is not ...]
    return rows[(..., *columns)] if columns else rows


def _index_select(input: Any, dim: int, index: Any) -> Tensor | None:
    if not _is_table(input) or dim not in (0, -2) or not _are_ids(index) or index.dim() > 1:
        return None
    return input.look_up(index.reshape(-1))


def _product(query: Any, weight: Any, transposed: bool) -> Tensor | None:
    """`query @ weight` if the view is `transposed`, and otherwise `query @ weight.T`."""
    if (
        not isinstance(weight, TableView)
        or not isinstance(query, Tensor)
        or isinstance(query, Sharded)
    ):
        return None
    rows = weight.scored_rows(transposed)
    is_dense = query.layout is torch.strided and not query.is_nested
    if rows is None or not (is_dense or (query.layout is torch.jagged and query.dim() > 2)):
        return None
    return weight.scores(query, rows)


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    scores = _product(input, weight, False)
    if scores is None or bias is None:
        return scores
    bias = bias.read("linear") if isinstance(bias, TableView) else values_behind(bias)
    return scores + bias.to(scores.dtype)


def _matmul(input: Any, other: Any) -> Tensor | None:
    if not isinstance(input, TableView):
        return _product(input, other, True)
    if not isinstance(other, Tensor) or other.layout is not torch.strided or other.dim() == 0:
        return None
    if other.dim() == 1:
        return _product(other, input, False)
    scores = _product(other.mT, input, False)
    return None if scores is None else scores.mT.contiguous()


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    scores = None if isinstance(input, TableView) or beta == 0 else _matmul(mat1, mat2)
    return None if scores is None else alpha * scores + beta * input.to(scores.dtype)


def _einsum(equation: Any, *operands: Any) -> Tensor | None:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        return None
    given, result = equation.replace(" ", "").split("->")
    order = -1 if isinstance(operands[0], TableView) else 1
    (query, weight), (ours, theirs) = operands[::order], given.split(",")[::order]
    if len(theirs) != 2 or not ours or ours[-1] not in theirs or ours.count(ours[-1]) > 1:
        return None
    column = ours[-1]
    row = theirs.replace(column, "")
    if len(row) != 1 or row in ours or column in result:
        return None
    scores = _product(query, weight, theirs[0] == column)
    return None if scores is None else torch.einsum(f"{ours[:-1]}{row}->{result}", scores)


# By the name of torch's function or method.
USES: dict[str, Callable[..., Tensor | None]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "__getitem__": _index,
    "index_select": _index_select,
    "linear": _linear,
    "linalg_matmul": _matmul,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "__rmatmul__": lambda weight, other: _matmul(other, weight),
    "mm": lambda input, mat2: _matmul(input, mat2),
    "mv": lambda input, vec: _matmul(input, vec),
    "inner": lambda input, other: _product(input, other, False),
    "addmm": _addmm,
    "einsum": _einsum,
}


def has_usual_arguments(function: Any) -> bool:
    """Torch's ops, and these two, have the names of the functions above but other arguments."""
    is_op = hasattr(function, "overloadpacket")
    return not is_op and function is not torch.embedding and function is not torch.embedding_bag


@FUNCTIONS.implements(*USES)
def _use(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def described(value: Any) -> Any:
        if type(value) is list:
            return list(map(described, value))
        return table_view_of(value) or value

    name = name_of(function)
    if name == "__getitem__":
        args = [args[0], functions.plain_index(args[1])]
        if functions.may_slice(args[1]):
            return functions.view(function, args, kwargs)
    if "out" not in kwargs and has_usual_arguments(function):
        named = {key: described(value) for key, value in kwargs.items()}
        if (result := USES[name](*map(described, args), **named)) is not None:
            return result
        if name.startswith("embedding") and kwargs.get("max_norm") is not None:
            # On a copy, the renormalisation would be lost.
            ids, values = args[0], args[1].detach()
            torch.embedding_renorm_(values, ids, kwargs["max_norm"], kwargs["norm_type"])
            kwargs = kwargs | {"max_norm": None}
    return functions.gather_if_recorded(function, args, kwargs)
