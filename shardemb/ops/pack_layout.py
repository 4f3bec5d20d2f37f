"""Where each shard lies in a packed buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal

import torch

Shape = Sequence[int]
PadTo = Literal["max"] | Shape | None


class PackLayout:
    """The arrangement that `pack(shards, pad_to)` gives to shards of these shapes.

    A value: it compares, hashes and pickles, and serves for any dtype and device.
    """

    def __init__(self, shapes: Iterable[Shape], pad_to: PadTo = None) -> None:
        self._arrange(checked_shapes(shapes), pad_to)

    @classmethod
    def of(cls, shards: Sequence[torch.Tensor], pad_to: PadTo = None) -> PackLayout:
        """The layout for these shards."""
        layout = object.__new__(cls)
        layout._arrange(tuple([shard.shape for shard in shards]), pad_to)
        return layout

    def _arrange(self, shapes: tuple[torch.Size, ...], pad_to: PadTo) -> None:
        self._shapes = shapes
        if pad_to is not None:
            self._buffer_shape = (len(shapes), *_slot(shapes, pad_to))
        elif torch.compiler.is_compiling():
            self._buffer_shape = (sum([math.prod(shape) for shape in shapes]),)
        else:
            self._buffer_shape = (sum(map(torch.Size.numel, shapes)),)
        self._padded = pad_to is not None

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return self._shapes

    @property
    def pad_to(self) -> tuple[int, ...] | None:
        """The shape of a slot, or None if the buffer is flat."""
        return self._buffer_shape[1:] if self._padded else None

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        return self._buffer_shape

    def __len__(self) -> int:
        return len(self._shapes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackLayout) and (self.shapes, self.pad_to) == (
            other.shapes,
            other.pad_to,
        )

    def __hash__(self) -> int:
        return hash((self.shapes, self.pad_to))

    def __repr__(self) -> str:
        return f"PackLayout({[tuple(shape) for shape in self.shapes]}, pad_to={self.pad_to})"


def checked_shapes(given: Iterable[Shape]) -> tuple[torch.Size, ...]:
    if torch.compiler.is_compiling():
        return tuple([torch.Size(shape) for shape in given])
    try:
        shapes = tuple(map(torch.Size, given))
    except TypeError as error:
        raise TypeError(f"shapes must be a list of sequences of integers: {error}") from None
    if min(itertools.chain.from_iterable(shapes), default=0) < 0:
        number = next(i for i, shape in enumerate(shapes) if min(shape, default=0) < 0)
        raise ValueError(f"shard {number} has a negative size: {tuple(shapes[number])}")
    return shapes


def encode(shapes: Sequence[Shape]) -> tuple[list[int], list[int]]:
    """Shapes as an op can take them: the number of dimensions of each, and all their sizes."""
    return list(map(len, shapes)), list(itertools.chain.from_iterable(shapes))


def decode(ndims: Sequence[int], sizes: Sequence[int]) -> list[Shape]:
    ends = itertools.accumulate(ndims)
    return [sizes[end - ndim : end] for ndim, end in zip(ndims, ends, strict=True)]


def _slot(shapes: Sequence[torch.Size], pad_to: str | Shape) -> tuple[int, ...]:
    if isinstance(pad_to, str) and pad_to == "max":
        if not shapes:
            return 0, 0
        _require_dimensions(shapes, len(shapes[0]), "shard 0")
        return _largest(shapes)
    if not isinstance(pad_to, (tuple, list)) or not all(
        isinstance(size, (int, torch.SymInt)) and size >= 0 for size in pad_to
    ):
        raise ValueError(f'pad_to must be None, "max" or a tuple of sizes, not {pad_to!r}')
    _require_dimensions(shapes, len(pad_to), "pad_to")
    for dim, largest in enumerate(_largest(shapes)):
        if largest > pad_to[dim]:
            number = next(i for i, shape in enumerate(shapes) if shape[dim] > pad_to[dim])
            raise ValueError(
                f"pad_to={tuple(pad_to)} is too small for shard {number}, "
                f"of shape {tuple(shapes[number])}"
            )
    return tuple(pad_to)


def _largest(shapes: Sequence[torch.Size]) -> tuple[int, ...]:
    return tuple([max(sizes) for sizes in zip(*shapes, strict=True)])


def _require_dimensions(shapes: Sequence[torch.Size], count: int, source: str) -> None:
    if set(map(len, shapes)) - {count}:
        number = next(i for i, shape in enumerate(shapes) if len(shape) != count)
        raise ValueError(
            f"can't pad shard {number}: it is {len(shapes[number])}-D, but {source} has "
            f"{count} dimensions"
        )
