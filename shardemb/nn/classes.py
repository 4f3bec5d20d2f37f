"""The class that a converted module gets: its own methods come first, and then the sharded ones."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from shardemb.nn.convertible import Convertible
from shardemb.nn.embedding import Embedding, EmbeddingBag, Linear, SingleTable

_OURS: dict[type[Convertible], type[SingleTable]] = {
    nn.EmbeddingBag: EmbeddingBag,
    nn.Embedding: Embedding,
    nn.Linear: Linear,
}
_originals: dict[type, type[Convertible]] = {}


@functools.cache
def sharded_class(original: type[Convertible]) -> type[SingleTable]:
    """So a subclass's `super().forward` reaches the sharded lookup."""
    ours = next(ours for plain, ours in _OURS.items() if issubclass(original, plain))
    if original in _OURS:
        return ours

    def reduce(module: Any, _: int) -> tuple[Any, ...]:
        return new_module, (original,), module.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": original.__module__}
    made = type(original.__name__, (original, ours), members)
    _originals[made] = original
    return made


def plain_class(module: SingleTable) -> type[Convertible]:
    """The one that it had before it was converted, or would have had."""
    return _originals.get(type(module)) or next(p for p in _OURS if isinstance(module, p))


def new_module(original: type) -> SingleTable:
    """Pickles name this function."""
    return object.__new__(sharded_class(original))
