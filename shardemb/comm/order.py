"""Keeps the collectives of a compiled graph in the order in which the program made them."""

from __future__ import annotations

from typing import Any

import torch
from torch._library.effects import EffectType


def keep_order(op: Any) -> None:
    """Chain a custom op to all others so marked: none is then reordered, merged or dropped.

    `op` is what `torch.library.custom_op` returned, and may neither write to nor alias an argument.
    """
    # torch.library's own way to say this imports the compiler, which takes a second.
    entry = torch._library.simple_registry.singleton.find(op._qualname)
    entry.effect.register(EffectType.ORDERED)
