"""The contents of another program's files, by key. Nothing in them is run."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shardemb.checkpoint import chunks, safetensors_file
from shardemb.checkpoint.folder import INDEX
from shardemb.checkpoint.foreign.archive import Archive
from shardemb.checkpoint.foreign.stored import Chunk, Raw, Stored, in_one_chunk
from shardemb.checkpoint.url import Location, Url
from shardemb.runtime import dcp_index, private
from shardemb.runtime.dcp_index import Item

# By key: a tensor, or what reads any other value.
Entries = dict[str, Stored | Callable[[], Any]]

# What a folder's one file, or its index of several, may be called, in the order of preference.
_ENDINGS = ".safetensors.index.json", ".safetensors", ".bin.index.json", "pytorch_model.bin"


def file_in(folder: Location) -> str | None:
    """The name of the model's file or index, in a folder without a checkpoint's index."""
    names = (
        folder.names() if isinstance(folder, Url) else os.listdir(folder) if folder.is_dir() else []
    )
    if any(name.endswith(".distcp") for name in names):
        raise ValueError(f"{folder} holds a checkpoint's data, but {folder / INDEX} is missing")
    if ".snapshot_metadata" in names:
        raise ValueError(
            f"{folder} is TorchSnapshot's: restore it, and write the state dicts with "
            "torch.distributed.checkpoint.save"
        )
    for ending in _ENDINGS:
        found = sorted(name for name in names if name.endswith(ending) and name[0] != ".")
        if len(found) > 1:
            raise ValueError(f"{folder} has {found}, and no index that says which count: name one")
        if found:
            return found[0]
    return None


def checkpoint_entries(folder: Location, index: bytes) -> Entries:
    """Of what `torch.distributed.checkpoint.save` wrote."""
    try:
        described = dcp_index.loads(index)
    except Exception as error:
        raise ValueError(f"{folder / INDEX} is damaged: {error}") from error
    chunks.check_whole(folder, described)

    def opened(item: Item) -> Archive:
        return Archive(folder / item.file, item.start, item.length)

    def locate(key: str, dtype: torch.dtype, item: Item) -> Raw:
        archive = opened(item)
        found = getattr(archive.value, "shape", None), getattr(archive.value, "dtype", None)
        if found != (item.sizes, dtype):
            raise ValueError(f"{folder / item.file} is another checkpoint's")
        return archive.stored(archive.value, key).chunks[0].locate()

    def read(key: str, item: Item) -> Any:
        archive = opened(item)
        return _with_values(archive, archive.value, key)

    entries: Entries = {}
    for key, (shape, dtype, items) in described.items():
        if shape is None or dtype is None:
            entries[key] = functools.partial(read, key, items[0])
            continue
        own = [
            Chunk(
                item.offsets,
                item.sizes,
                functools.cache(functools.partial(locate, key, dtype, item)),
            )
            for item in items
            if all(item.sizes)
        ]
        entries[key] = Stored(shape, dtype, own)
    return entries


def file_entries(path: Location) -> Entries:
    """Of a safetensors file, a `torch.save`d state dict, or an index of several of those."""
    if str(path).endswith(".json"):
        return _indexed_entries(path)
    size = path.stat().st_size
    start = safetensors_file.read_range(path, 0, 9) if size else b""
    if start.startswith(b"PK\x03\x04"):
        archive = Archive(path, 0, size)
        if not isinstance(archive.value, Mapping):
            raise TypeError(f"{path} holds no state dict, but one value alone")
        return dict(_flattened(archive, archive.value, ""))
    if start.startswith(b"\x80") and not start.endswith(b"{"):
        raise ValueError(
            f"{path} is a plain pickle, or in torch's format from before 1.6, which can't be read "
            "in parts: load it, and write it again with torch.save"
        )
    header = safetensors_file.read_header(path)

    def locate(key: str) -> Raw:
        strides = torch.empty(header.forms[key].shape, device="meta").stride()
        return Raw(path, header.starts[key], strides)

    return {
        key: in_one_chunk(shape, dtype, functools.partial(locate, key))
        for key, (dtype, shape) in header.forms.items()
    }


def _indexed_entries(path: Location) -> Entries:
    try:
        places = json.loads(path.read_bytes())["weight_map"]
        files = {name: _beside(path, name) for name in places.values()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{path} is damaged, or is no index of a model's files ({problem})"
        ) from None
    if missing := [name for name, file in files.items() if not file.is_file()]:
        raise ValueError(f"{path} names the files {missing}, which are missing")
    contents = {name: file_entries(file) for name, file in files.items()}
    for key, name in places.items():
        if key not in contents[name]:
            raise ValueError(f"{files[name]} lacks {key!r}, which {path} says that it has")
    return {key: contents[name][key] for key, name in places.items()}


def _beside(path: Location, name: str) -> Location:
    if Path(name).name != name or name.endswith(".json"):
        raise ValueError(f"{name!r} is no file of tensors in its folder")
    return path.parent / name


def _flattened(
    archive: Archive, state: Mapping[Any, Any], prefix: str
) -> Iterator[tuple[str, Any]]:
    """Dicts within dicts get dotted keys, as `torch.distributed.checkpoint` gives them."""
    for name, value in state.items():
        key = f"{prefix}{name}"
        is_extra = key.endswith("_extra_state")
        if isinstance(value, Mapping) and not is_extra:
            yield from _flattened(archive, value, key + ".")
        elif (
            isinstance(value, torch.Tensor)
            and private.offset_in_file(value) is not None
            and not is_extra
        ):
            yield key, archive.stored(value, key)
        else:
            yield key, functools.partial(_with_values, archive, value, key)


def _with_values(archive: Archive, value: Any, key: str) -> Any:
    def read(tensor: torch.Tensor) -> torch.Tensor:
        stored = archive.stored(tensor, key)
        for chunk in stored.chunks:
            chunk.verify()
        return stored.whole()

    return private.tree_map_only(torch.Tensor, read, value)
