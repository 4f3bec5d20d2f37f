"""The keys and shapes in a saved folder, from transformers' own conversions of tensors on meta."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    SplitModulelist,
    WeightConverter,
    apply_converters,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from shardemb.table.sharded_table import ShardedTable


class FolderPlan:
    """A key is the model's, and a name is the files'."""

    def __init__(self, model: Any, values: Mapping[str, Any]) -> None:
        self._state = _state_on_meta(model, values)
        self.stored = revert_weight_conversion(model, dict(self._state))  # by name
        self._names: dict[int, list[str]] = {}
        for name, own in self.stored.items():
            self._names.setdefault(id(own if own._base is None else own._base), []).append(name)

        converters = _reverse_converters(model)
        splitters = [
            c for c in converters if {*map(type, c.operations)} <= {Chunk, SplitModulelist}
        ]
        splitting = {pattern for own in splitters for pattern in own.source_patterns}
        self.converted, self.only_split = set[str](), set[str]()
        groups: dict[tuple[str, bool], list[str]] = {}
        for key in self._state:
            name, pattern = apply_converters(key, converters)
            groups.setdefault((key, False) if pattern is None else (name, True), []).append(key)
            if pattern is not None:
                self.converted.add(key)
            if pattern in splitting:
                self.only_split.add(key)
            if isinstance(values[key], ShardedTable):
                self._require_rows(key)
        self.groups = list(groups.values())  # of keys that are converted together

    def names_of(self, key: str) -> list[str]:
        """Those that hold the key's tensor as it is or in views, as a table's parts do."""
        return self._names.get(id(self._state[key]), [])

    def _require_rows(self, key: str) -> None:
        whole, parts = self._state[key], [self.stored[name] for name in self.names_of(key)]
        are_rows = all(part.is_contiguous() and part.shape[1:] == whole.shape[1:] for part in parts)
        if not are_rows or sum(map(len, parts)) != len(whole):
            raise ValueError(f"the files would keep {key!r} in another form than rows: use unshard")


def _state_on_meta(model: Any, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Without the keys that transformers doesn't save: the ignored ones, and a tie's second."""
    left_out, state = model._keys_to_ignore_on_save or (), {}
    for key, value in values.items():
        if isinstance(value, ShardedTable):
            value.allow("matrix")
            value = value.parameter
        if key not in left_out:
            state[key] = torch.empty(value.shape, dtype=value.dtype, device="meta")
    ties: dict[int, torch.Tensor] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key in state:
            state[key] = ties.setdefault(id(parameter), state[key])
    return remove_tied_weights_from_state_dict(state, model)


def _reverse_converters(model: Any) -> list[Any]:
    """Those that `revert_weight_conversion` applies."""
    if (conversions := getattr(model, "_weight_conversions", None)) is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [
        own.reverse_transform() for own in conversions[::-1] if isinstance(own, WeightConverter)
    ]
