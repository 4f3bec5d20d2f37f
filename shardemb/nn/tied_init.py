"""A tied table's initial values in a model of transformers that was converted on the meta device.

Such a model initialises each module, and only then ties some weights to others. A converted one
is tied already, so its output layer would draw over the embedding's values.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import nn

from shardemb.runtime import private
from shardemb.table.sharded_table import table_of


def initialize_before_tying(model: nn.Module) -> None:
    """This finds those models without importing transformers."""
    for module in model.modules():
        if getattr(module, "all_tied_weights_keys", None) and hasattr(module, "initialize_weights"):
            vars(module)["initialize_weights"] = MethodType(initialize_weights, module)


def initialize_weights(model: Any) -> None:
    """The model's own, in which a weight that will be replaced by a table is on the meta device.

    Unpickling finds a bound method by its function's name, so this one can't be renamed.
    """
    hidden = []
    for key in model.all_tied_weights_keys:
        path, _, name = key.rpartition(".")
        registry = private.parameters_by_name(model.get_submodule(path))
        if table_of(weight := registry.get(name)):
            hidden.append((registry, name, weight))
    try:
        for registry, name, weight in hidden:
            registry[name] = nn.Parameter(torch.empty(weight.shape, device="meta"))  # type: ignore[union-attr]
        type(model).initialize_weights(model)
    finally:
        for registry, name, weight in hidden:
            registry[name] = weight
