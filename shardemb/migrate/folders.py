"""Reads back a state dict of release 0.1 that was given to `dcp.save`.

Each rank's part of a table has a key of its own there, so any number of ranks can share them out.
"""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import torch

from shardemb.migrate import labels
from shardemb.runtime.group import Group

_INDEX = ".metadata"


def read(path: str | os.PathLike[str], group: Group) -> dict[Any, Any]:
    """Local. All that is no part of a table, and this rank's share of the parts.

    `path` may go on below the folder, as "run/model" does for `dcp.save({"model": ...}, "run")`.
    """
    from torch.distributed.checkpoint import FileSystemReader  # this takes a second

    given = Path(path)
    folder = next((up for up in (given, *given.parents) if (up / _INDEX).is_file()), None)
    if folder is None or (folder != given and given.exists()):
        raise FileNotFoundError(f"{given} is not a folder that dcp.save made, or an entry of one")
    index, below = FileSystemReader(folder).read_metadata(), given.relative_to(folder).parts
    paths = {key: (key,) for key in index.state_dict_metadata} | (index.planner_data or {})
    places = {(item.fqn, item.offset): place for item, place in index.storage_data.items()}
    state: dict[Any, Any] = {}
    readers: dict[object, int] = {}
    for key in sorted(index.state_dict_metadata):
        *parents, last = steps = paths[key]
        if tuple(map(str, parents[: len(below)])) != below:
            continue
        if part := labels.parsed(last):
            # All fields and columns of a keyed table's block of rows go to one rank.
            block = [r.rows for r in part.label.rectangles] if part.field else part.label
            unit = *parents, part.parameter, str(block)
            if readers.setdefault(unit, len(readers) % group.size) != group.rank:
                continue
        node = state
        for step in steps[len(below) : -1]:
            node = node.setdefault(step, {})
        node[last] = _value(folder, key, index.state_dict_metadata[key], places)
    if not state and not readers:
        names = sorted({str(steps[0]) for steps in paths.values()})
        raise KeyError(f"{folder} has no entry {'/'.join(below)!r}, but has {names}")
    return _with_lists(state)


def _value(folder: Path, key: str, described: Any, places: dict[Any, Any]) -> Any:
    def item(offsets: Any) -> Any:
        place = places[key, offsets]
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            data = io.BytesIO(file.read(place.length))
        return torch.load(data, map_location="cpu", weights_only=offsets is not None)

    if not hasattr(described, "chunks"):
        return item(None)
    whole = torch.empty(described.size, dtype=described.properties.dtype, device="cpu")
    for chunk in described.chunks if whole.numel() else ():
        sides = zip(chunk.offsets, chunk.sizes, strict=True)
        whole[tuple(slice(start, start + size) for start, size in sides)] = item(chunk.offsets)
    return whole


def _with_lists(node: Any) -> Any:
    """In the index, a step into a list is an integer, and a step into a dict is a string."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}
