"""Which stored tensors make up which key of a model of transformers, by its own conversions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardemb.checkpoint.foreign.stored import Stored, joined, stacked


class Parts(NamedTuple):
    keys: list[str]  # in the files
    whole: Stored


def parts_of(
    model: Any, conversions: list[Any], stored: Mapping[str, Stored], tables: Collection[str]
) -> dict[str, Parts]:
    """For the keys of the `tables`, and for any other that is only joined, as experts are.

    Transformers would hold such a tensor twice, in parts and whole.
    """
    renamings = [own for own in conversions if isinstance(own, WeightRenaming)]
    converters = [own for own in conversions if isinstance(own, WeightConverter)]
    by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
    state, found = model.state_dict(), dict[str, dict[Any, list[str]]]()
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if name not in state and key in state:
            name, pattern = key, None
        if name in tables or (pattern is not None and name in state):
            found.setdefault(name, {}).setdefault(pattern, []).append(key)
    parts = {}
    for name, sources in found.items():
        keys = [key for own in sources.values() for key in own]
        if (converter := by_pattern.get(next(iter(sources)))) is None:
            parts[name] = Parts(keys, stored[keys[0]])
            continue
        lists = [[stored[key] for key in sources.get(own, ())] for own in converter.source_patterns]
        if (whole := _converted(converter, [own for own in lists if own], name)) is not None:
            converter.force_cpu = False  # or the joined tensor would be moved off the meta device
            parts[name] = Parts(keys, whole)
        elif name in tables:
            raise ValueError(
                f"the files keep the table {name!r} in a form that needs {converter.operations}, "
                f"which can't be done in parts: give ignore=[{name.removesuffix('.weight')!r}]"
            )
    return parts


def _converted(converter: Any, lists: list[list[Stored]], name: str) -> Stored | None:
    """`lists` has the tensors of each source pattern. None unless they are only joined."""
    for operation in converter.operations:
        if type(operation) is MergeModulelist:
            lists = [[stacked(own, operation.dim, name)] for own in lists]
        elif type(operation) is Concatenate:
            lists = [[joined([part for own in lists for part in own], operation.dim, name)]]
        else:
            return None
    return lists[0][0] if len(lists) == 1 else None
