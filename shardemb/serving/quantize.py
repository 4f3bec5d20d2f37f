"""The forms in which a table's rows can leave training."""

from __future__ import annotations

import torch

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_KINDS = (*_DTYPES, "int8", "int4")


def check(kind: str | None, name: str, dim: int) -> None:
    if kind is not None and kind not in _KINDS:
        raise ValueError(f"quantize must be None or one of {_KINDS}, not {kind!r}")
    if kind == "int4" and dim % 2:
        raise ValueError(f"int4 packs two values in a byte, but table {name!r} has the width {dim}")


def form_of(kind: str | None, dtype: torch.dtype, dim: int) -> tuple[torch.dtype, int]:
    """The dtype and width of quantized rows. Integers end with the row's scale and offset."""
    if kind in ("int8", "int4"):
        return torch.uint8, dim + 8 if kind == "int8" else dim // 2 + 4
    return (dtype if kind is None else _DTYPES[kind]), dim


def quantized(rows: torch.Tensor, kind: str | None, name: str) -> torch.Tensor:
    """Each row on its own, so a table may be taken in bands. Torch packs only on the CPU."""
    dtype, width = form_of(kind, rows.dtype, rows.shape[1])
    if kind is None:
        return rows
    if not rows.numel():
        return rows.new_zeros((len(rows), width), dtype=dtype)
    # int4 keeps a row's scale and offset in float16.
    limit = torch.finfo(torch.float16 if kind in ("float16", "int4") else torch.bfloat16).max
    limit /= 2 if kind == "int8" else 1  # a row's range must fit too
    for extreme in map(float, rows.aminmax()):
        if not abs(extreme) <= limit:
            raise ValueError(f"table {name!r} has the value {extreme}, which {kind} can't hold")
    if kind == "int8":
        return torch.ops.quantized.embedding_bag_byte_prepack(rows.float().contiguous())
    if kind == "int4":
        return torch.ops.quantized.embedding_bag_4bit_prepack(rows.float().contiguous())
    return rows.to(dtype)
