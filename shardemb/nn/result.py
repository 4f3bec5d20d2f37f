"""What a collection returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardemb.compile.ops import TracedCall
from shardemb.lookup.forward import Lookup
from shardemb.lookup.outputs import Outputs
from shardemb.lookup.ragged import NOT_RAGGED, Ragged
from shardemb.runtime import memory
from shardemb.tensor.reading import refuse_double_backward


class Lookups:
    """Each feature's rows, by name. The first read waits for them to arrive.

    `out[name]` is `[bags, dim]` for a pooled feature. For any other it is `ids.shape + (dim,)`, or
    `[ids, dim]` if the ids were ragged. An unknown name raises KeyError.

    Example:
        out = tables(batch)
        logits = top(torch.cat([out["user"], out["item"]], 1))
    """

    def __init__(
        self,
        outputs: Outputs,
        tensors: Sequence[torch.Tensor] | TracedCall,
        lookup: Lookup | None,
        inverse: dict[str, torch.Tensor] | None,
        ragged: dict[str, Ragged],
    ) -> None:
        self._outputs, self._tensors, self._lookup = outputs, tensors, lookup
        self._inverse, self._ragged = inverse, ragged
        self._parts: dict[int, Sequence[torch.Tensor]] = {}

    @property
    def values(self) -> torch.Tensor:
        """`[bags, total width]`: the pooled features, in table order and then feature order.

        Raises ValueError on every rank if none is pooled, or if on any rank they differ in their
        number of bags.
        """
        outputs, lookup = self._outputs, self._lookup
        if not outputs.pooled:
            raise ValueError("no table of the collection is pooled: read features by name")
        call: Any = lookup or self._tensors
        call.require_equal_bags()
        number = outputs.places[outputs.pooled[0]][0]
        if self._inverse is not None or len(outputs.widths[number]) < len(outputs.pooled):
            parts = [self[name] for name in outputs.pooled]
            if lookup is None and outputs.separate:
                # Uneven bags must get through tracing, so that the graph can raise on every rank.
                rows = parts[0].shape[0]
                parts = [torch.constant_pad_nd(p, (0, 0, 0, rows - p.shape[0])) for p in parts]
            return torch.cat(parts, 1)
        if lookup is not None:
            lookup.shown.add(number)
        return self._output(number)

    def __getitem__(self, feature: str) -> torch.Tensor:
        if feature not in self._outputs.places:
            shared = [name for name in self._outputs.places if name.startswith(f"{feature}@")]
            remedy = f": several tables share it, so read one of {shared}" if shared else ""
            raise KeyError(f"there is no feature {feature!r}{remedy}")
        number, place = self._outputs.places[feature]
        rows, widths = self._output(number), self._outputs.widths[number]
        if len(widths) > 1:
            # One split serves all: the backward of each slice would fill a whole tensor.
            if number not in self._parts:
                with torch.enable_grad():
                    if self._lookup is not None and rows.requires_grad:
                        self._parts[number] = _Split.apply(rows, widths, self._lookup, number)
                    else:
                        self._parts[number] = rows.split(widths, 1)
            rows = self._parts[number][place]
        if self._inverse is not None and feature in self._inverse:
            return rows.index_select(0, self._inverse[feature])
        return rows

    def jagged(self, feature: str) -> torch.Tensor:
        """`[samples, j, dim]`: an unpooled feature's rows as a nested tensor, without a copy.

        Raises ValueError if the feature is pooled, or its ids were not ragged.
        """
        rows = self[feature]
        if feature not in self._ragged:
            raise ValueError(NOT_RAGGED.format(feature))
        return self._ragged[feature].nest(feature, rows)

    def keys(self) -> list[str]:
        return list(self._outputs.places)

    def items(self) -> list[tuple[str, torch.Tensor]]:
        return [(feature, self[feature]) for feature in self._outputs.places]

    def to_dict(self) -> dict[str, torch.Tensor]:
        """A plain dict of each feature's rows, in the order of `keys()`."""
        return dict(self.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs.places)

    def __len__(self) -> int:
        return len(self._outputs.places)

    def __contains__(self, feature: object) -> bool:
        return feature in self._outputs.places

    def __repr__(self) -> str:
        return f"Lookups({', '.join(self._outputs.places)})"

    def _output(self, number: int) -> torch.Tensor:
        if isinstance(self._tensors, TracedCall):
            return self._tensors.wait()[number]
        if self._lookup is not None:
            self._lookup.wait()
        return self._tensors[number]


class _Split(torch.autograd.Function):
    """`values.split(widths, 1)`, whose backward tells the lookup which features were not used."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, widths: list[int], lookup: Lookup, output: int
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.widths, ctx.lookup, ctx.output = widths, lookup, output
        ctx.like = values.shape, values.dtype, values.device
        return values.split(widths, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_double_backward()
        whole = memory.empty(*ctx.like)
        features = ctx.lookup.outputs.members[ctx.output]
        unused = [f for f, gradient in zip(features, gradients, strict=True) if gradient is None]
        zero = whole.new_zeros(())
        parts = [
            zero.expand(len(whole), width) if gradient is None else gradient.detach().to_dense()
            for width, gradient in zip(ctx.widths, gradients, strict=True)
        ]
        torch.cat(parts, 1, out=whole)
        ctx.lookup.joined[ctx.output] = whole, unused
        return whole, None, None, None
