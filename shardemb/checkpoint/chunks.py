"""Blocks of tensors, to and from files in the format of `torch.distributed.checkpoint`.

`dcp.save` would replace files in place, and `dcp.load` would change a model before it had seen that
they are whole. Here the index ends with its own SHA-256, and holds a checksum of each item.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import math
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import NoneType, SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from shardemb.checkpoint import folder
from shardemb.checkpoint.progress import Advance, silent
from shardemb.checkpoint.url import Location, Url
from shardemb.runtime import dcp_index, memory
from shardemb.runtime.dcp_index import Entry, Item
from shardemb.runtime.errors import is_out_of_memory
from shardemb.runtime.offloaded import is_offloaded
from shardemb.table.blocks import Block, Spread

# Version 2 adds keyed tables. In version 3, a tensor's checksums are XXH3 and not SHA-256.
VERSION = 3
EXTRA = "shardemb/extra"
# Whoever reads any part of a chunk holds all of it, so no chunk is much larger than this.
_CHUNK_BYTES = 8 << 20
_HASHED_AT_ONCE = 256 << 10
_MOST_READERS = 3  # each holds its chunk twice
_HASHES: dict[int, Any] = {16: xxhash.xxh3_128, 32: hashlib.sha256}  # by the checksum's length


Entries = Mapping[str, Spread | bytes]
Written = list[tuple[str, Item]]
# What a chunk has in common with some blocks: a view of each, and its place in the chunk.
_Shares = list[tuple[torch.Tensor, tuple[Any, ...]]]


class _Needed(NamedTuple):
    item: Item
    dtype: torch.dtype
    shares: _Shares


def write(
    path: Location,
    subfolder: str,
    entries: Entries,
    rank: int,
    advance: Advance = silent,
    part: int = 0,
) -> Written:
    """Write and sync a file of this rank's. Rank 0 writes the entries that are bytes."""
    name, written = folder.data_file(subfolder, rank, part), []
    with (path / name).open("wb") as file:
        for key, entry in entries.items():
            for offsets, value in _items(entry, rank):
                start, digest = file.tell(), _write_item(file, value)
                sizes = () if isinstance(value, bytes) else tuple(value.shape)
                written.append(
                    (key, Item(offsets, sizes, name, start, file.tell() - start, digest))
                )
                if not isinstance(value, bytes):
                    folder.start_sync(file, start)
                    advance(value.nbytes)
    folder.sync(path / name)
    return written


def written_bytes(entries: Entries) -> int:
    """Of this rank's blocks."""
    spreads = (entry for entry in entries.values() if isinstance(entry, Spread))
    return sum(block.values.nbytes for s in spreads for block in s.blocks if block.written)


def offloaded_part(entries: Entries) -> Entries:
    """Those that are too large for a `snapshot`."""
    return {
        key: entry
        for key, entry in entries.items()
        if isinstance(entry, Spread) and any(is_offloaded(block.values) for block in entry.blocks)
    }


def snapshot(entries: Entries) -> Entries:
    """With copies in host memory of what this rank writes, but for its `offloaded_part`."""

    def is_copied(block: Block) -> bool:
        return block.written and not is_offloaded(block.values)

    def copied(block: Block) -> Block:
        values = memory.zeros(block.values.shape, block.values.dtype, torch.device("cpu"))
        return block._replace(values=values.copy_(block.values.detach()))

    return {
        key: entry._replace(blocks=list(map(copied, filter(is_copied, entry.blocks))))
        if isinstance(entry, Spread)
        else entry
        for key, entry in entries.items()
    }


def index_of(
    path: Location, entries: Entries, aliases: Mapping[str, str], written: Written
) -> bytes:
    """The index of all ranks' items, if they are whole. An alias shares another key's items."""
    described = {
        key: Entry(None, None, [])
        if isinstance(entry, bytes)
        else Entry(tuple(entry.shape), entry.dtype, [])
        for key, entry in entries.items()
    }
    for key, item in written:
        described[key].items.append(item)
    check_whole(path, described)
    index = dcp_index.dumps(described | {alias: described[key] for alias, key in aliases.items()})
    return index + hashlib.sha256(index).digest()  # after the pickle, where torch doesn't look


class Reader:
    """A checkpoint's items. Whatever is damaged raises a ValueError before it is unpickled."""

    def __init__(self, path: Location, index: bytes) -> None:
        self.path = path
        if folder.HEADER.encode() not in index:
            raise ValueError(f"{path} was not written by shardemb.save, or its index is damaged")
        try:
            if hashlib.sha256(index[:-32]).digest() != index[-32:]:
                raise ValueError("its checksum is wrong")
            self.entries = dcp_index.loads(index[:-32])
        except Exception as error:
            raise ValueError(f"{path / folder.INDEX} is damaged: {error}") from error
        check_whole(path, self.entries)

    def read_object(self, key: str) -> Any:
        return self._read(self.entries[key].items[0])

    def read_header(self) -> Any:
        header = self.read_object(folder.HEADER)
        if not 1 <= header["version"] <= VERSION:
            raise ValueError(
                f"{self.path} has format version {header['version']}, but this release of "
                f"shardemb reads versions up to {VERSION}"
            )
        return header

    def verify_all(self) -> None:
        for entry in self.entries.values():
            for item in entry.items:
                self._read(item) if entry.dtype is None else self._verify(item, entry.dtype)

    def verify(self, tensors: Mapping[str, Spread], advance: Advance = silent) -> None:
        """Raise whatever `read` would, but change nothing."""
        for shares, _ in _in_threads(self._verify, self._needed(tensors)):
            advance(sum(target.nbytes for target, _ in shares))

    def read(self, tensors: Mapping[str, Spread], advance: Advance = silent) -> None:
        """Fill the blocks."""
        for shares, chunk in _in_threads(self._read_chunk, self._needed(tensors)):
            for target, in_chunk in shares:
                target.copy_(chunk[in_chunk])
                advance(target.nbytes)
            del chunk  # before the next is read

    def bytes_for(self, tensors: Mapping[str, Spread]) -> int:
        """How much of the blocks `read` will fill."""
        return sum(
            block.values[common[0]].nbytes
            for key, spread in tensors.items()
            for item in self.entries[key].items
            for block in spread.blocks
            if (common := overlap(block, *item[:2]))
        )

    def _needed(self, tensors: Mapping[str, Spread]) -> list[_Needed]:
        return [
            _Needed(item, spread.dtype, shares)
            for key, spread in tensors.items()
            for item in self.entries[key].items
            if (
                shares := [
                    (b.values[s[0]], s[1]) for b in spread.blocks if (s := overlap(b, *item[:2]))
                ]
            )
        ]

    def _verify(self, item: Item, dtype: torch.dtype) -> None:
        if item.checksum is None:
            self._read_chunk(item, dtype)
            return
        # In pieces that stay in the cache from the read to the checksum.
        digest = _HASHES[len(item.checksum)]()
        piece = memoryview(bytearray(min(item.length, _HASHED_AT_ONCE)))
        with self._opened(item) as file:
            for left in range(item.length, 0, -len(piece)):
                digest.update(piece[: file.readinto(piece[:left])])
            _compare(digest.digest(), item.checksum)

    def _read_chunk(self, item: Item, dtype: torch.dtype) -> torch.Tensor:
        chunk = self._read(item)
        if (getattr(chunk, "shape", None), chunk.dtype) != (item.sizes, dtype):
            raise ValueError(f"{self.path / item.file} is another checkpoint's")
        return chunk

    def _read(self, item: Item) -> Any:
        with self._opened(item) as file:
            data = file.read(item.length)
            if item.checksum is None:
                data = _rewritten(data)
            else:
                _compare(_HASHES[len(item.checksum)](data).digest(), item.checksum)
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)

    @contextlib.contextmanager
    def _opened(self, item: Item) -> Iterator[Any]:
        """An error in the block, unless it is the disk's or the memory's, means damage."""
        path, end = self.path / item.file, item.start + item.length
        is_remote = isinstance(path, Url)  # and so read in one request
        with (
            io.BytesIO(path.read_bytes(item.start, end))
            if isinstance(path, Url)
            else path.open("rb") as file
        ):
            file.seek(0 if is_remote else item.start)
            try:
                yield file
            except Exception as error:
                if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
                    raise
                where = f"{self.path / item.file} is damaged after byte {item.start:,}"
                raise ValueError(f"{where}: {error}") from error


def _compare(found: bytes, expected: bytes) -> None:
    if found != expected:
        raise ValueError("its checksum is wrong, or it belongs to another save")


def _in_threads(
    work: Callable[[Item, torch.dtype], Any], needed: list[_Needed]
) -> Iterator[tuple[_Shares, Any]]:
    """Each chunk's result, in order. Reading and checking it need no GIL."""
    is_large = sum(item.length for item, *_ in needed) > _CHUNK_BYTES
    if not is_large or (threads := min(torch.get_num_threads(), _MOST_READERS)) == 1:
        yield from ((shares, work(item, dtype)) for item, dtype, shares in needed)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[tuple[_Shares, Future[Any]]] = deque()
        for item, dtype, shares in needed:
            if len(running) == threads:
                yield running[0][0], running.popleft()[1].result()
            running.append((shares, pool.submit(work, item, dtype)))
        while running:
            yield running[0][0], running.popleft()[1].result()


def _items(
    entry: Spread | bytes, rank: int
) -> Iterator[tuple[tuple[int, ...], torch.Tensor | bytes]]:
    """The offsets and the value of each item that this rank writes."""
    if isinstance(entry, bytes):
        yield from [((), entry)] if rank == 0 else []
        return
    for offsets, values, written, _ in entry.blocks:
        if not written or not values.numel():
            continue
        rows = max(1, _CHUNK_BYTES * len(values) // values.nbytes) if values.dim() else 0
        for number, band in enumerate(values.split(rows) if rows else [values]):
            first = [offsets[0] + number * rows] if rows else []
            yield (*first, *offsets[1:]), _alone(band.detach())


def _alone(band: torch.Tensor) -> torch.Tensor:
    """On the CPU, and with a storage of its own size, since torch saves all of a view's."""
    is_plain = band.is_cpu and band.is_contiguous() and not is_offloaded(band)
    if not is_plain or band.is_conj() or band.is_neg():
        # Not from the C heap, which such blocks leave fragmented.
        band = memory.empty(band.shape, band.dtype, torch.device("cpu")).copy_(band)
    start = band.storage_offset() * band.itemsize
    part = band.untyped_storage()[start : start + band.nbytes]
    return band.new_empty(0).set_(part, 0, band.shape)  # type: ignore[call-overload]


def _write_item(file: BinaryIO, value: torch.Tensor | bytes) -> bytes:
    """Returns the checksum of what it wrote."""
    # Every release can check the header's SHA-256, and so gets as far as reading its version.
    digest = hashlib.sha256() if isinstance(value, bytes) else xxhash.xxh3_128()
    failures = []

    def write(data: bytes) -> None:
        digest.update(data)
        try:
            file.write(data)
        except OSError as error:  # torch's writer would put an error of its own in its place
            failures.append(error)

    if isinstance(value, bytes):
        write(value)
    else:
        torch.save(value, SimpleNamespace(write=write, flush=NoneType))  # type: ignore[arg-type]
    if failures:
        raise failures[0]
    return digest.digest()


def overlap(
    block: Block, offsets: Sequence[int], sizes: Sequence[int]
) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """What a block has in common with a chunk, as an index into each."""
    in_block, in_chunk = [], list[Any]()
    sides = list(zip(block.offsets, block.values.shape, offsets, sizes, strict=True))
    if block.chosen is not None:
        *_, first, rows = sides.pop(0)
        begin, end = (int(torch.searchsorted(block.chosen, row)) for row in (first, first + rows))
        if begin == end:
            return None
        in_block.append(slice(begin, end))
        in_chunk.append(block.chosen[begin:end] - first)
    for ours, our_size, theirs, their_size in sides:
        begin, end = max(ours, theirs), min(ours + our_size, theirs + their_size)
        if begin >= end:
            return None
        in_block.append(slice(begin - ours, end - ours))
        in_chunk.append(slice(begin - theirs, end - theirs))
    return tuple(in_block), tuple(in_chunk)


def _rewritten(data: bytes) -> bytes:
    """For release 0.1.0, whose items have only the checksums of a zip archive.

    Torch doesn't test those, and none covers the archive's directory. So torch gets a new archive.
    """
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
        for member in old.infolist():
            if not member.CRC:  # torch can be told to leave them out
                del member.CRC
            new.writestr(member.filename, old.read(member))
    return stream.getvalue()


def check_whole(path: Location, entries: Mapping[str, Entry]) -> None:
    needed: Counter[str] = Counter()
    for key, entry in entries.items():
        if entry.shape is not None and not _is_covered(entry.shape, entry.items):
            raise ValueError(f"in {path}, the chunks of {key!r} don't hold each of its values once")
        for item in entry.items:
            needed[item.file] = max(needed[item.file], item.start + item.length)
    for name, size in needed.items():
        if not (path / name).is_file():
            raise ValueError(f"{path / name} is missing, or not in a folder that all ranks see")
        if (found := (path / name).stat().st_size) < size:
            raise ValueError(f"{path / name} is truncated: it has {found:,} of {size:,} bytes")


def _is_covered(shape: Sequence[int], items: Sequence[Item]) -> bool:
    """Whether the chunks tile the tensor, without comparing them in pairs.

    Count each box's corners with alternating signs. Those of the chunks add up to the tensor's own
    exactly if every value lies in one chunk.
    """
    boxes = [*((i.offsets, i.sizes, 1) for i in items), ((0,) * len(shape), shape, -1)]
    cut = [d for d, size in enumerate(shape) if any((o[d], s[d]) != (0, size) for o, s, _ in boxes)]
    corners: Counter[tuple[int, ...]] = Counter()
    for offsets, sizes, sign in boxes:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(offsets[d] + sizes[d] * n for d, n in zip(cut, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not math.prod(shape) or not any(corners.values())
