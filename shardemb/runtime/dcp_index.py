"""The index of a `torch.distributed.checkpoint` folder, to and from plain values.

The index is a pickle of torch's classes, some of them private. Torch's reader would call whatever
a pickle names; this one puts inert stand-ins in the classes' place, and refuses all else.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

_CHECKSUM_FIELDS = {16: "xxh3", 32: "sha256"}  # by the checksum's length


class Item(NamedTuple):
    """`length` bytes from `start` in `file`, which `torch.save` made of a chunk or an object."""

    offsets: tuple[int, ...]  # of the chunk in its tensor
    sizes: tuple[int, ...]
    file: str
    start: int
    length: int
    checksum: bytes | None  # our addition, which other readers ignore


class Entry(NamedTuple):
    """A tensor and its chunks; or, without a shape and a dtype, an object and its one item."""

    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    items: list[Item]


def dumps(entries: Mapping[str, Entry]) -> bytes:
    """An index that `dcp.load` reads."""
    # These take a second to import.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    described: dict[str, Any] = {}
    places = {}
    for key, (shape, dtype, items) in entries.items():
        if shape is None or dtype is None:
            described[key] = dcp.BytesStorageMetadata()
        else:
            chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, item[:2])) for item in items]
            properties = dcp.TensorProperties(dtype)
            described[key] = dcp.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        for item in items:
            place = _StorageInfo(item.file, item.start, item.length)
            if item.checksum is not None:
                vars(place)[_CHECKSUM_FIELDS[len(item.checksum)]] = item.checksum
            places[dcp.MetadataIndex(key, None if shape is None else item.offsets)] = place
    metadata = dcp.Metadata(described, None, places, dcp.StorageMeta(), "1.0.0")
    return pickle.dumps(metadata, protocol=4)


def loads(data: bytes) -> dict[str, Entry]:
    """What `dumps` was given. No code that the pickle names is imported or run."""
    metadata = _Unpickler(io.BytesIO(data)).load().state
    places = {
        (index.state["fqn"], index.state.get("offset", ())): place.state
        for index, place in metadata["storage_data"].items()
    }

    def item(key: str, offsets: tuple[int, ...] = (), sizes: tuple[int, ...] = ()) -> Item:
        place = places[key, offsets]
        span = place["relative_path"], place["offset"], place["length"]
        return Item(offsets, sizes, *span, place.get("xxh3", place.get("sha256")))

    entries = {}
    for key, described in metadata["state_dict_metadata"].items():
        if tensor := described.state:
            chunks = [item(key, c.state["offsets"], c.state["sizes"]) for c in tensor["chunks"]]
            entries[key] = Entry(tensor["size"], tensor["properties"].state[0], chunks)
        else:
            entries[key] = Entry(None, None, [item(key)])
    return entries


class _StandIn:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith(("torch.distributed.checkpoint.", "torch.serialization", "pathlib")):
            return _StandIn
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no index does")
