"""What the subclasses of all three trainers share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardemb.checkpoint.names import group_of
from shardemb.layout.sharding import Sharding
from shardemb.nn.convert import parallelize, table_parameters
from shardemb.nn.convertible import find, left_alone
from shardemb.runtime import private
from shardemb.runtime.group import Group
from shardemb.tensor.sharded import Sharded, whole_behind

TRANSFORMERS = "transformers==5.27.1"


def output_layer(model: Any) -> Any:
    """That of a model of transformers', or None."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def with_head_by_row(model: nn.Module, sharding: Sharding, ignore: Any = ()) -> Sharding:
    """For "auto". All rows of an output layer are scored, which suits a cut by row."""
    head = output_layer(model)
    if not isinstance(sharding, str) or sharding != "auto" or head is None:
        return sharding
    weight = getattr(head, "weight", None)
    tied = [
        path
        for path, module in find(model, ignore).items()
        if module.weight is weight and module not in left_alone
    ]
    return {tied[0]: "row"} if tied else sharding


def convert(
    model: nn.Module, sharding: Sharding, fuse: bool, device: torch.device | None
) -> nn.Module:
    """Collective. Shard the tables that no earlier `parallelize` has sharded or ignored."""
    plain = find(model, ())
    ignored = [path for path, module in plain.items() if module in left_alone]
    if len(ignored) < len(plain):
        model = parallelize(model, sharding, fuse=fuse, device=device, ignore=ignored)
    for module in model.modules():
        # This finds the models of transformers that can generate text, without importing it.
        own = getattr(type(module), "generate", None)
        if inspect.isfunction(own) and "synced_gpus" in inspect.signature(own).parameters:
            vars(module).setdefault("generate", MethodType(generate, module))
    return model


def generate(model: Any, *args: Any, **options: Any) -> Any:
    """The model's `generate`, in which a rank whose texts have ended goes on with the others.

    It must, because each step looks up a table. Unpickling finds a bound method by its function's
    name, so this one can't be renamed.
    """
    if table_parameters(model) and group_of(model).size > 1:  # not so in a copy from `unshard`
        options["synced_gpus"] = True
    return type(model).generate(model, *args, **options)


def refuse_saved_shards(state: object, owner: str, remedy: str) -> None:
    """Collective. Raise if `state` has a sharded tensor, as a trainer saves it on rank 0 alone."""

    def check() -> None:
        for leaf in private.tree_leaves(state):
            if isinstance(leaf, Sharded) and whole_behind(leaf)._place.is_cut:
                raise ValueError(
                    f"{owner} holds a sharded tensor, of which only rank 0's part would be saved. "
                    "Keep such values in a sharded copy of the model, such as an AveragedModel, "
                    f"and {remedy}."
                )

    Group().enter("a trainer's checkpoint")  # one rank may come alone, as after an exception
    Group().together(check)


def require_attributes(owner: object, names: Iterable[str], tested: str) -> None:
    """Raise unless the trainer still has these private names, which the subclass relies on.

    If a newer release renamed a method, our override of it would silently never be called.
    """
    if missing := [name for name in names if not hasattr(owner, name)]:
        package, _, version = tested.partition("==")
        raise RuntimeError(
            f"shardemb relies on {', '.join(missing)}, which this release of {package} doesn't "
            f"have. It is tested with {version}: pip install {tested}"
        )
