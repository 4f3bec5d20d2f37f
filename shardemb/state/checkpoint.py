"""Checkpoints that load under any layout and any number of ranks. See docs/checkpoints.md."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardemb.state.optimizers import Optimizers


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Collective. Write the model, the optimizers and rank 0's `extra` to a folder that all see.

    A checkpoint that is there already stays whole until the new one replaces it.
    """
    # torch.distributed.checkpoint takes a second to import.
    from shardemb.state.saving import Saving

    with torch.inference_mode(False), torch.no_grad():
        Saving(model).run(path, optimizers, extra)


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizers: Optimizers = ()
) -> dict[str, Any]:
    """Collective. Restore in place what `save` wrote, and return its `extra`.

    The model keeps its layout. Give the optimizers in the order in which they were saved, or none.
    Raises FileNotFoundError if there is no checkpoint at `path`, but never for a damaged one.
    """
    from shardemb.state.loading import Loading

    with torch.inference_mode(False), torch.no_grad():
        return Loading(model).run(path, optimizers)
