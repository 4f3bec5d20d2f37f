"""Lists of tensors of known shapes through one all-to-all, outside autograd."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from shardemb.comm.group import Group


def exchange_tensors(
    group: Group,
    send: Sequence[Sequence[torch.Tensor]],
    shapes: Sequence[Sequence[Sequence[int]]],
    dtype: torch.dtype,
    device: torch.device,
) -> list[list[torch.Tensor]]:
    """`send[r]` goes to rank r and tensors of `shapes[r]` come from it.

    The results are views of one buffer, of `dtype` and on `device`.
    """
    parts = [tensor.reshape(-1).to(device, dtype) for tensors in send for tensor in tensors]
    buffer = torch.cat([torch.empty(0, dtype=dtype, device=device), *parts])
    sizes = [[math.prod(shape) for shape in theirs] for theirs in shapes]
    received = group.exchange(
        buffer, [sum(t.numel() for t in tensors) for tensors in send], [sum(s) for s in sizes]
    )
    flat = iter(received.split([size for theirs in sizes for size in theirs] or [0]))
    return [[next(flat).view(tuple(shape)) for shape in theirs] for theirs in shapes]
