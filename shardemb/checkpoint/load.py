"""Reading a checkpoint, ours or another program's, into any layout. See docs/checkpoints.md."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardemb.checkpoint import background, chunks, folder
from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint.foreign import formats
from shardemb.checkpoint.foreign.loading import ForeignLoading
from shardemb.checkpoint.loading import Loading, Request
from shardemb.checkpoint.names import finish_lookups, group_of
from shardemb.checkpoint.own_loading import OwnLoading
from shardemb.checkpoint.renaming import Rename
from shardemb.checkpoint.url import Location
from shardemb.runtime.signals import signals_deferred


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: states.Optimizers = (),
    *,
    strict: bool = True,
    rename: Rename = None,
    progress: bool = False,
) -> Any:
    """Collective. Restore in place what `save` wrote to `path`, and return its `extra`.

    `path` is a folder or a URL. The model keeps its layout, whatever the ranks and the layout of
    the one that was saved. Give the optimizers in the order in which they were saved, or none to
    load the model alone.

    `path` may also be another program's `torch.distributed.checkpoint` folder, such as TorchRec's,
    a safetensors file, a folder of those with its index, or a `torch.save`d state dict. It is read
    in parts, floats are cast to the model's dtypes, and the result is None.

    `rename` maps prefixes of the stored keys to the model's, or to None to leave those keys out.
    It may be a function of the key. Without `strict`, a table that has grown gets the saved rows
    and their optimizer state, and keys that only one side has are left alone. One warning lists
    those. With `progress`, rank 0 shows a bar.

    Every rank raises the same error, and model and optimizers are then unchanged: FileNotFoundError
    only if no save to `path` has finished, ValueError for a damaged checkpoint, other shapes or
    other optimizers, KeyError for other keys, and TypeError for another dtype.

        step = shardemb.load("run/latest", model, [table_optimizer, dense_optimizer])["step"]
    """
    group = group_of(model)
    group.enter("load")
    background.finish(group)
    facts: dict[str, object] = {"strict": strict}

    def checked() -> Request:
        given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        where, listed = folder.location(path), states.listed(given)
        facts.update({"the path": str(where), "the number of optimizers": len(listed)})
        is_shown = progress and group.rank == 0
        return Request(where, model, given, listed, bool(strict), rename, is_shown, facts, locks)

    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as locks:
        request = group.locally(checked, facts)
        where = request.path  # without a URL's credentials
        seen = group.together(lambda: where.is_file() or (where / folder.INDEX).is_file())
        # All ranks use rank 0's index, because another job may replace it at any moment.
        found = group.together(lambda: _find(request) if group.rank == 0 else None)[0]
        if found is None and any(seen):
            raise ValueError(f"ranks differ in seeing {where}: rank {seen.index(True)} does, not 0")
        if found is None:
            raise _no_checkpoint(where)
        try:
            # Nothing changes until every rank has checked all that it will read.
            loading = group.locally(lambda: _prepared(request, found), facts)
            finish_lookups(model)
            dense = loading.contents.loading_dense(loading.read_dense, loading.versions)
            with signals_deferred(), dense:
                group.together(loading.read_tables_and_optimizers)
        except FileNotFoundError as error:  # callers would take it to mean a fresh start
            raise ValueError(f"can't load {where}: {error}") from error
    if loading.notes:
        warnings.warn(f"warm start from {where}: {'; '.join(loading.notes)}", stacklevel=2)
    return loading.extra


def read_extra(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Local. For a trainer that needs it before it has a model."""
    with folder.reading(where := folder.location(path)) as index:
        if index is None:
            raise _no_checkpoint(where)
        return chunks.Reader(where, index).read_object(chunks.EXTRA)


def _no_checkpoint(path: Location) -> FileNotFoundError:
    return FileNotFoundError(
        f"there is no checkpoint at {path}: it has no {folder.INDEX}, and no safetensors file. Of "
        "a state dict from torch.save, name the file itself."
    )


def _find(request: Request) -> bytes | str | None:
    """A folder's index, or else the name of the file to read in it; "" if the path is that file."""
    if request.path.is_file():
        return ""
    index = request.locks.enter_context(folder.reading(request.path))
    return formats.file_in(request.path) if index is None else index


def _prepared(request: Request, found: bytes | str) -> Loading:
    path = request.path
    if isinstance(found, str):
        entries = formats.file_entries(path / found if found else path)
        loading: Loading = ForeignLoading(request, entries)
    elif folder.is_ours(path, found):
        loading = OwnLoading(request, found)
    else:
        loading = ForeignLoading(request, formats.checkpoint_entries(path, found))
    loading.prepare()
    return loading
