"""Sends each batch's ids ahead, while the batches before it compute."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardemb.nn.collection import EmbeddingCollection
from shardemb.runtime import wrappers

_ENDED = "the end of prefetch's loader (for loaders of unequal lengths, use shardemb.lockstep)"


def prefetch(
    loader: Iterable[Any],
    tables: nn.Module,
    *,
    key: str | int | None = None,
    depth: int = 1,
    features: Iterable[str] | None = None,
) -> Iterator[Any]:
    """Collective. The loader's items on the tables' device, with their ids already on their way.

    Args:
        loader: This rank's items. All ranks must have as many, which `lockstep` can see to.
        tables: An `EmbeddingCollection`.
        key: The index or the attribute at which an item has the collection's batch. By default the
            item is that batch. It is replaced, in a copy of the item, by what `tables.prefetch`
            returns.
        depth: How many items are sent before the one that is in use has been looked up.
        features: As for `tables.prefetch`.

    Raises:
        RuntimeError: On every rank, if one's loader ends before another's. If a loader raises, its
            rank gets that error, and the others get this one.

    Example:
        for item in shardemb.prefetch(loader, model.tables, key="sparse"):
            model(item["dense"], item["sparse"]).sum().backward()
    """
    collection = wrappers.inside(tables) if isinstance(tables, nn.Module) else tables
    if not isinstance(collection, EmbeddingCollection):
        raise TypeError(f"prefetch takes an EmbeddingCollection, not a {type(tables).__name__}")
    if type(depth) is not int or depth < 0:
        raise ValueError(f"depth must be a whole number of at least 0, not {depth!r}")
    names = features if features is None or isinstance(features, str) else list(features)
    return _ahead(_sent(loader, collection, key, names), depth)


def _ahead(items: Iterator[Any], depth: int) -> Iterator[Any]:
    waiting = collections.deque[Any]()
    for item in items:
        waiting.append(item)
        if len(waiting) > depth:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def _sent(loader: Any, tables: EmbeddingCollection, key: Any, features: Any) -> Iterator[Any]:
    """A rank that stops meets the others' next header, so agreeing costs a batch nothing."""
    group, items = tables._engine.group, _taken_apart(loader, key)
    while True:
        try:
            item, name, batch = next(items)
        except StopIteration:
            group.enter(_ENDED)
            return
        except Exception as error:
            with contextlib.suppress(RuntimeError):
                group.enter(f"prefetch, whose loader has raised {error!r}")
            raise
        if tables._static:  # whose lookups have no header
            group.enter("the next item of prefetch's loader")
        sent = tables.prefetch(batch, features)
        device = tables._engine.shards().device
        yield sent if key is None else _on_device(device, item, {name: sent})


def _taken_apart(loader: Iterable[Any], key: Any) -> Iterator[tuple[Any, Any, Any]]:
    for item in loader:
        parts = {None: item} if key is None else _parts_of(item) or {}
        name = dict(enumerate(getattr(item, "_fields", ()))).get(key, key)  # of a named tuple
        if name not in parts:
            kind, known = type(item).__name__, list(parts)
            raise KeyError(f"the loader gives a {kind} that has the parts {known}, and no {key!r}")
        yield item, name, parts[name]


def _parts_of(item: Any) -> dict[Any, Any] | None:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        return dict(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return getattr(item, "__dict__", None)


def _on_device(device: torch.device, item: Any, replaced: Mapping[Any, Any] | None = None) -> Any:
    """Containers are copied. So is any object in which a part is `replaced`."""
    if not replaced and hasattr(item, "to"):
        return item.to(device, non_blocking=True)
    is_container = isinstance(item, Mapping | list | tuple | SimpleNamespace)
    if not (replaced or is_container or dataclasses.is_dataclass(type(item))):
        return item
    moved, replaced = functools.partial(_on_device, device), replaced or {}
    own = (_parts_of(item) or {}).items()
    parts = {name: replaced[name] if name in replaced else moved(part) for name, part in own}
    if isinstance(item, list | tuple):
        kind: Any = type(item)
        return kind(**parts) if hasattr(item, "_fields") else kind(parts.values())
    if isinstance(item, Mapping) and not isinstance(item, dict | collections.UserDict):
        return parts
    result: Any = copy.copy(item)
    # Through `object`, since a dataclass may be frozen.
    assign: Any = operator.setitem if isinstance(item, Mapping) else object.__setattr__
    for name, part in parts.items():
        assign(result, name, part)
    return result
