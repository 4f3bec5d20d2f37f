"""Before an uneven collective, ranks tell each other what they will send, or what went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from shardemb.runtime.group import Group
from shardemb.uneven.pack_layout import Shape, decode, encode

_DTYPES = sorted({value for value in vars(torch).values() if type(value) is torch.dtype}, key=str)


class Announcement(NamedTuple):
    """The dtype and device are None if no rank has said what they are."""

    shapes: Sequence[Sequence[Shape]]  # by rank
    dtype: torch.dtype | None
    device: torch.device | None
    needs_grad: bool


class _Header(NamedTuple):
    failed: int
    dtype: int  # a place in _DTYPES, or -1
    on_gpu: int
    needs_grad: int
    tensors: int
    length: int  # of the shapes that follow


def announce(group: Group, mine: Announcement, error: Exception | None = None) -> Announcement:
    """Collective. The shapes that each rank will send here, and what holds for all of them.

    If any rank gives an `error`, or dtypes differ, every rank raises.
    """
    if mine.device is not None:
        group.use_device(mine.device)
    if group.size == 1:
        group.enter_quietly("")
        return mine
    code = -1 if mine.dtype is None else _DTYPES.index(mine.dtype)
    on_gpu = mine.device is not None and mine.device.type == "cuda"
    bodies = [ndims + sizes for ndims, sizes in map(encode, mine.shapes)]
    sent = [
        _Header(error is not None, code, on_gpu, mine.needs_grad, len(shapes), len(body))
        for shapes, body in zip(mine.shapes, bodies, strict=True)
    ]
    headers = [_Header(*row) for row in group.enter("an uneven collective", sent)]
    if any(header.failed for header in headers):
        group.agree(error)
    dtypes = [(rank, _DTYPES[h.dtype]) for rank, h in enumerate(headers) if h.dtype >= 0]
    for rank, dtype in dtypes:
        if dtype != dtypes[0][1]:
            raise TypeError(f"rank {rank} has {dtype}, but rank {dtypes[0][0]} has {dtypes[0][1]}")
    bodies = _swap(group, bodies, [header.length for header in headers])
    device = mine.device
    if device is None and any(header.on_gpu for header in headers):
        device = group.gpu()
    return Announcement(
        [decode(b[: h.tensors], b[h.tensors :]) for h, b in zip(headers, bodies, strict=True)],
        dtypes[0][1] if dtypes else None,
        device,
        any(header.needs_grad for header in headers),
    )


def fail(group: Group, error: Exception, announced: bool) -> NoReturn:
    """Raise `error`, on the other ranks too if they wait for an announcement or are debugging."""
    if announced and group.size > 1:
        announce(group, Announcement([[]] * group.size, None, None, False), error)
    elif group.debugging:
        group.enter_quietly(f"an uneven collective that raised {error!r}")
    raise error


def announce_sizes(
    group: Group, part: torch.Tensor, dim: int, needs_grad: bool = False
) -> tuple[list[int], bool]:
    """Collective. The size of each rank's `part` along `dim`, and whether any needs a gradient."""
    mine = Announcement([[part.shape, (dim,)]] * group.size, part.dtype, part.device, needs_grad)
    known = announce(group, mine)
    dims = [given for _, (given,) in known.shapes]
    if len(set(dims)) > 1:
        raise ValueError(f"the ranks gather along different dims: {dims}")
    shapes = [tuple(shape) for shape, _ in known.shapes]
    others = [(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes]
    for rank, shape in enumerate(shapes):
        if others[rank] != others[0]:
            raise ValueError(
                f"rank {rank} has a part of shape {shape} and rank 0 one of {shapes[0]}, "
                f"but they may differ only along dim {dim}"
            )
    return [shape[dim] for shape in shapes], known.needs_grad


def _swap(group: Group, send: Sequence[Sequence[int]], lengths: list[int]) -> list[list[int]]:
    device = group.device_for(torch.device("cpu"))
    numbers = torch.tensor([n for row in send for n in row], dtype=torch.int64, device=device)
    received = group.exchange(numbers, list(map(len, send)), lengths).cpu()
    return [row.tolist() for row in received.split(lengths)]
