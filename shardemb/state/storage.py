"""Blocks of tensors, to and from the files of `torch.distributed.checkpoint`.

Its writer and reader are driven through their public interfaces. `dcp.save` would replace files in
place, and `dcp.load` would change a model before it had seen that all of them are whole.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint import planner as planning
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardemb.state import folder

# Whoever reads any part of a chunk holds all of it, so no chunk is much larger than this.
_CHUNK_BYTES = 32 << 20


class Block(NamedTuple):
    """A part of a tensor that this rank holds. Of equal blocks, one is `written`."""

    offsets: Sequence[int]
    values: torch.Tensor
    written: bool


class Spread(NamedTuple):
    """A tensor as one rank sees it."""

    shape: Sequence[int]
    dtype: torch.dtype
    blocks: Sequence[Block]


Entries = Mapping[str, Spread | bytes]
Written = list[tuple[Any, Any]]  # each item's chunk, if it is a tensor, and its WriteResult


def write(path: Path, subfolder: str, entries: Entries, rank: int) -> Written:
    """This rank's file. Rank 0 writes the entries that are bytes."""
    items, data = [], {}
    for key, entry in entries.items():
        if isinstance(entry, bytes):
            if rank == 0:
                items.append(dcp.WriteItem(meta.MetadataIndex(key), planning.WriteItemType.BYTE_IO))
                data[items[-1].index] = io.BytesIO(entry)
            continue
        for block in _bands(entry):
            chunk, index = _chunk(block), meta.MetadataIndex(key, block.offsets)
            about = planning.TensorWriteData(chunk, _properties(entry), torch.Size(entry.shape))
            items.append(dcp.WriteItem(index, planning.WriteItemType.SHARD, tensor_data=about))
            data[index] = block.values  # type: ignore[assignment]
    if not items:
        return []
    # Copying ahead waits only for the current GPU, which need not be the tensors'.
    writer = _Writer(path / subfolder, sync_files=False, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(rank == 0, rank=rank)
    # A plan's place in the list names its file.
    plan = writer.prepare_global_plan([dcp.SavePlan([])] * rank + [dcp.SavePlan(items)])[rank]
    results = writer.write_data(plan, _Source(data)).wait()
    for name in {result.storage_data.relative_path for result in results}:
        folder.sync(path / subfolder / name)
    chunks = {item.index: item.tensor_data and item.tensor_data.chunk for item in items}
    return [(chunks[result.index], result) for result in results]


def write_index(
    path: Path, subfolder: str, entries: Entries, aliases: Mapping[str, str], written: Written
) -> None:
    """List every rank's items. A key in `aliases` shares the data of another."""
    described: dict[str, Any] = {
        key: dcp.BytesStorageMetadata()
        if isinstance(entry, bytes)
        else dcp.TensorStorageMetadata(_properties(entry), torch.Size(entry.shape), [])
        for key, entry in entries.items()
    }
    described |= {alias: described[key] for alias, key in aliases.items()}
    results = []
    for chunk, result in written:
        key, place = result.index.fqn, result.storage_data
        place = dataclasses.replace(place, relative_path=f"{subfolder}/{place.relative_path}")
        if chunk is not None:
            described[key].chunks.append(chunk)
        for name in (key, *(alias for alias, first in aliases.items() if first == key)):
            index = meta.MetadataIndex(name, result.index.offset)
            results.append(dataclasses.replace(result, index=index, storage_data=place))
    metadata = dcp.Metadata(described, storage_data={r.index: r.storage_data for r in results})
    _check_whole(path, metadata)
    _Writer(path / subfolder, sync_files=False).finish(metadata, [results])
    # A checksum follows the pickle, where other readers don't look.
    with (path / subfolder / folder.INDEX).open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())


class Reader:
    def __init__(self, path: Path) -> None:
        self.path, self._files = path, dcp.FileSystemReader(path)
        folder.require_index_if_finished(path)
        if not (path / folder.INDEX).is_file():
            raise FileNotFoundError(f"there is no checkpoint at {path}: it has no {folder.INDEX}")
        try:
            self._metadata = self._files.read_metadata()
            self._files.set_up_storage_reader(self._metadata, False)
        except OSError:
            raise
        except Exception as error:
            raise ValueError(f"{path / folder.INDEX} is damaged: {error!r}") from error
        self.described: dict[str, Any] = self._metadata.state_dict_metadata
        if folder.HEADER not in self.described:
            raise ValueError(f"{path} was not written by shardemb.save")
        index = (path / folder.INDEX).read_bytes()
        if hashlib.sha256(index[:-32]).digest() != index[-32:]:
            raise ValueError(f"{path / folder.INDEX} is damaged: its checksum is wrong")
        _check_whole(path, self._metadata)

    def verify(self, keys: Sequence[str], rank: int, world_size: int) -> None:
        """Test the checksums of this rank's share of the items."""
        wanted = set(keys)
        places = [place for at, place in self._metadata.storage_data.items() if at.fqn in wanted]
        for place in places[rank::world_size]:
            self._checked_bytes(place)

    def read_object(self, key: str) -> Any:
        data = self._checked_bytes(self._metadata.storage_data[meta.MetadataIndex(key)])
        return torch.load(data, map_location="cpu", weights_only=True)

    def read(self, entries: Mapping[str, Spread]) -> None:
        """Fill the blocks."""
        items = []
        targets: dict[meta.MetadataIndex, torch.Tensor] = {}
        for key, entry in entries.items():
            blocks = [block for block in entry.blocks if block.values.numel()]
            chunks = [_chunk(block) for block in blocks]
            items += create_read_items_for_chunk_list(key, self.described[key], chunks)
            targets |= {meta.MetadataIndex(key, block.offsets): block.values for block in blocks}
        self._files.read_data(dcp.LoadPlan(items), _Target(targets)).wait()

    def _checked_bytes(self, place: Any) -> io.BytesIO:
        file = self.path / place.relative_path
        with file.open("rb") as stream:
            stream.seek(place.offset)
            data = io.BytesIO(stream.read(place.length))
        # An item is a zip archive, whose checksums torch writes by default but never reads.
        try:
            with zipfile.ZipFile(data) as archive:
                for member in archive.infolist():
                    if member.CRC:
                        archive.read(member)
        except Exception as error:
            raise ValueError(f"{file} is damaged after byte {place.offset:,}: {error}") from error
        data.seek(0)
        return data


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> meta.StorageMeta:
        return meta.StorageMeta()  # without the path, since a checkpoint may be moved


class _Source(dcp.DefaultSavePlanner):
    def __init__(self, data: Mapping[meta.MetadataIndex, Any]) -> None:
        super().__init__()
        self._data = data

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        return self._data[write_item.index]


class _Target(dcp.DefaultLoadPlanner):
    def __init__(self, targets: Mapping[meta.MetadataIndex, torch.Tensor]) -> None:
        super().__init__()
        self._targets = targets

    def lookup_tensor(self, index: meta.MetadataIndex) -> torch.Tensor:
        return self._targets[index]


def _chunk(block: Block) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(block.offsets), block.values.shape)


def _properties(entry: Spread) -> meta.TensorProperties:
    return meta.TensorProperties(entry.dtype)


def _bands(entry: Spread) -> Iterator[Block]:
    for offsets, values, written in entry.blocks:
        if written and not values.dim():
            yield Block(offsets, values, True)
        elif written and values.numel():
            step = max(1, _CHUNK_BYTES * len(values) // values.nbytes)
            for first in range(0, len(values), step):
                yield Block((offsets[0] + first, *offsets[1:]), values[first : first + step], True)


def _check_whole(path: Path, metadata: dcp.Metadata) -> None:
    needed: dict[str, int] = {}
    for place in metadata.storage_data.values():
        end = place.offset + place.length
        needed[place.relative_path] = max(end, needed.get(place.relative_path, 0))
    for name, size in needed.items():
        if not (path / name).is_file():
            # Not FileNotFoundError, which callers take to mean that there is nothing to resume.
            raise ValueError(f"{path / name} is missing, or not in a folder that all ranks see")
        if (found := (path / name).stat().st_size) < size:
            raise ValueError(f"{path / name} is truncated: it has {found:,} of {size:,} bytes")
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            held, size = sum(math.prod(c.sizes) for c in entry.chunks), math.prod(entry.size)
            if held != size:
                raise ValueError(f"{path} has {held:,} of the {size:,} values of {key!r}")
