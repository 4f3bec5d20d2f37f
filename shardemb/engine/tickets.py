"""Small tensors that stand for Python objects, since a compiled graph can pass nothing else."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

_numbers = itertools.count()
_held: dict[int, Any] = {}


def issue(value: object) -> torch.Tensor:
    """`value` is kept for as long as the ticket's memory is."""
    number = next(_numbers)
    ticket = torch.full((1,), number, dtype=torch.int64, device="cpu")
    _held[number] = value
    weakref.finalize(ticket.untyped_storage(), _held.pop, number, None).atexit = False
    return ticket


def redeem(ticket: torch.Tensor) -> Any:
    try:
        return _held[int(ticket)]
    except KeyError:
        raise RuntimeError(
            "the state of a compiled shardemb call is gone. Hooks that copy saved tensors, such "
            "as save_on_cpu, can't be used around a compiled sharded module."
        ) from None
