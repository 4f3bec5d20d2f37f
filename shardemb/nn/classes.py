"""The class that a converted module gets: its own methods come first, and then the sharded ones."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from shardemb.nn.convertible import TorchEmbedding
from shardemb.nn.embedding import Embedding, EmbeddingBag, SingleTable

_originals: dict[type, type[TorchEmbedding]] = {}


@functools.cache
def sharded_class(original: type[TorchEmbedding]) -> type[SingleTable]:
    """So a subclass's `super().forward` reaches the sharded lookup."""
    ours = EmbeddingBag if issubclass(original, nn.EmbeddingBag) else Embedding
    if original in (nn.Embedding, nn.EmbeddingBag):
        return ours

    def reduce(module: Any, _: int) -> tuple[Any, ...]:
        return new_module, (original,), module.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": original.__module__}
    made = type(original.__name__, (original, ours), members)
    _originals[made] = original
    return made


def plain_class(module: SingleTable) -> type[TorchEmbedding]:
    """The one that it had before it was converted, or would have had."""
    return _originals.get(type(module)) or (
        nn.EmbeddingBag if isinstance(module, EmbeddingBag) else nn.Embedding
    )


def new_module(original: type) -> SingleTable:
    """Pickles name this function."""
    return object.__new__(sharded_class(original))
