"""A tensor as bytes in files, which is read a few megabytes at a time however large it is."""

from __future__ import annotations

import ctypes
import errno
import io
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from shardemb.checkpoint.chunks import overlap
from shardemb.checkpoint.progress import Advance, silent
from shardemb.checkpoint.url import Location, Url
from shardemb.runtime import memory
from shardemb.runtime.group import Group
from shardemb.table.blocks import Block

BAND_BYTES = 8 << 20
_MOST_READERS = 4


class Window(io.RawIOBase):
    """`size` bytes of a file or of an object in a store, from `start` on, as a file."""

    def __init__(self, path: Location, start: int, size: int) -> None:
        self._path, self._start, self._size, self._at = path, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("it names a place before its start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._at)]
        if view:
            _fill(view, self._path, self._start + self._at)
        self._at += len(view)
        return len(view)


def _fill(view: Any, path: Location, start: int) -> None:
    if isinstance(path, Url):
        data = path.read_bytes(start, start + len(view))
        count = len(data)
        view[:count] = data
    else:
        with path.open("rb") as file:
            file.seek(start)
            count = file.readinto(view)
    if count < len(view):
        raise OSError(errno.EIO, f"{path} has become shorter while it was read")


class Raw(NamedTuple):
    """Where a chunk's first value lies, and how far apart the others are, in elements."""

    path: Location
    start: int
    strides: Sequence[int]
    verify: Callable[[], object] | None = None  # raises ValueError if a checksum is wrong


class Chunk(NamedTuple):
    offsets: Sequence[int]  # in its tensor
    sizes: Sequence[int]
    locate: Callable[[], Raw]  # it may have to read, and raises ValueError for a damaged file

    def verify(self) -> None:
        """Raise ValueError if it is damaged, as far as its format can tell."""
        if (check := self.locate().verify) is not None:
            check()


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Sequence[Chunk]

    def read(self, blocks: Sequence[Block], advance: Advance = silent, share: float = 0) -> None:
        """Fill the blocks, cast to their dtype. With a `share`, add that much of the values."""
        direct: list[tuple[torch.Tensor, Location, int]] = []
        for chunk in (c for c in self.chunks if any(overlap(block, *c[:2]) for block in blocks)):
            raw = chunk.locate()
            for offsets, sizes in self._bands(blocks, raw, chunk.offsets, chunk.sizes):
                steps = zip(offsets, chunk.offsets, raw.strides, strict=True)
                start = raw.start + self.dtype.itemsize * sum((a - b) * n for a, b, n in steps)
                band = None
                for block in blocks:
                    if not (common := overlap(block, offsets, sizes)):
                        continue
                    target = block.values[common[0]]
                    if not share and self._lies_as(target, sizes, raw.strides):
                        direct.append((target, raw.path, start))
                        continue
                    band = self._read_band(raw, start, sizes) if band is None else band
                    if share:
                        target.add_(band[common[1]].to(target.device, target.dtype), alpha=share)
                    else:
                        target.copy_(band[common[1]])
                    advance(target.nbytes)
        _read_in_place(direct, advance)

    def _lies_as(self, target: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> bool:
        """Whether a band's bytes are the target's, so that they can be read straight into it."""
        is_plain = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
        steps = zip(sizes, strides, target.stride(), strict=True)
        is_alike = all(size == 1 or ours == theirs for size, ours, theirs in steps)
        return is_plain and is_alike and (target.dtype, target.shape) == (self.dtype, tuple(sizes))

    def whole(self) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read([Block((0,) * values.dim(), values, False)])
        return values

    def _bands(
        self, blocks: Sequence[Block], raw: Raw, offsets: Sequence[int], sizes: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """The parts of a chunk that the blocks need. It is halved where that saves most bytes."""
        if not any(overlap(block, offsets, sizes) for block in blocks):
            return
        if _span(sizes, raw.strides) * self.dtype.itemsize <= BAND_BYTES:
            yield offsets, sizes
            return
        dim = max(range(len(sizes)), key=lambda d: (sizes[d] - 1) * raw.strides[d])
        half = sizes[dim] // 2
        for skipped, size in ((0, half), (half, sizes[dim] - half)):
            own_offsets, own_sizes = list(offsets), list(sizes)
            own_offsets[dim], own_sizes[dim] = offsets[dim] + skipped, size
            yield from self._bands(blocks, raw, own_offsets, own_sizes)

    def _read_band(self, raw: Raw, start: int, sizes: Sequence[int]) -> torch.Tensor:
        size = _span(sizes, raw.strides) * self.dtype.itemsize
        data = memory.empty((size,), torch.uint8, torch.device("cpu"))
        _fill(data.numpy().data, raw.path, start)
        return data.view(self.dtype).as_strided(sizes, raw.strides)


def _read_in_place(bands: list[tuple[torch.Tensor, Location, int]], advance: Advance) -> None:
    """On several threads, since one alone copies from the page cache at half the speed."""

    def read(band: tuple[torch.Tensor, Location, int]) -> int:
        target, path, start = band
        _fill((ctypes.c_char * target.nbytes).from_address(target.data_ptr()), path, start)
        return target.nbytes

    torch.autograd.graph.increment_version([target for target, *_ in bands])
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS)) as pool:
        for size in (pool.map if len(bands) > 1 else map)(read, bands):
            advance(size)


def in_one_chunk(shape: Sequence[int], dtype: torch.dtype, locate: Callable[[], Raw]) -> Stored:
    chunks = [Chunk((0,) * len(shape), shape, locate)] if math.prod(shape) else []
    return Stored(tuple(shape), dtype, chunks)


def joined(parts: Sequence[Stored], dim: int, name: str) -> Stored:
    """As `torch.cat` would join the parts of the tensor of that name."""
    shape, chunks, at = list(parts[0].shape), list[Chunk](), 0
    dim %= len(shape)
    for part in parts:
        shape[dim] = part.shape[dim]
        if (list(part.shape), part.dtype) != (shape, parts[0].dtype):
            raise ValueError(f"the stored parts of {name!r} differ in their width or their dtype")
        for chunk in part.chunks:
            offsets = [offset + at * (d == dim) for d, offset in enumerate(chunk.offsets)]
            chunks.append(chunk._replace(offsets=offsets))
        at += part.shape[dim]
    shape[dim] = at
    return Stored(tuple(shape), parts[0].dtype, chunks)


def stacked(parts: Sequence[Stored], dim: int, name: str) -> Stored:
    """As `torch.stack` would join them."""
    dim %= len(parts[0].shape) + 1

    def with_one(numbers: Sequence[int], one: int) -> tuple[int, ...]:
        return *numbers[:dim], one, *numbers[dim:]

    def widened(chunk: Chunk) -> Chunk:
        def locate() -> Raw:
            raw = chunk.locate()
            return raw._replace(strides=with_one(raw.strides, 1))

        return Chunk(with_one(chunk.offsets, 0), with_one(chunk.sizes, 1), locate)

    layers = [Stored(with_one(p.shape, 1), p.dtype, list(map(widened, p.chunks))) for p in parts]
    return joined(layers, dim, name)


def are_equal(first: Stored, second: Stored) -> bool:
    """Of two matrices. They are read only if they are not the same bytes."""
    if first.shape != second.shape:
        return False
    places = ([(*c[:2], *c.locate()[:3]) for c in own.chunks] for own in (first, second))
    if next(places) == next(places):
        return True
    rows, width = first.shape
    height = max(1, BAND_BYTES // 8 // max(1, width))
    for start in range(0, rows, height):
        bands = torch.empty(
            (2, min(height, rows - start), width), dtype=torch.float64, device="cpu"
        )
        for own, band in zip((first, second), bands, strict=True):
            own.read([Block((start, 0), band, False)])
        if not torch.equal(*bands):
            return False
    return True


def verify_share(tensors: Sequence[Stored], group: Group) -> None:
    """This rank's share of the chunks. All ranks must list the same, and share their errors."""
    chunks = [chunk for own in tensors for chunk in own.chunks]
    chunks.sort(key=lambda chunk: -math.prod(chunk.sizes))
    for chunk in chunks[group.rank :: group.size]:
        chunk.verify()


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a part's first value to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
