"""The tensors that a lookup returns, and where each feature lies in them.

Eager and compiled code both take the outputs' shapes from here. None of it depends on the layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardemb.lookup.sources import BOTH, FIXED, PREFIX, Feature, Source, Sources

# A size that only the data decides. It is no number, which the compiler might make a variable.
UNKNOWN: Any = None

Shape = tuple[int, ...]


class Outputs:
    """The pooled features of one dtype lie side by side, and any other has an output of its own.

    If the pooled features differ in their number of bags, each has its own too: it is `separate`.
    So is a batch whose keys each state their number of bags.
    """

    def __init__(self, features: Sequence[Feature], separate: bool = False) -> None:
        self.separate = separate
        groups: dict[torch.dtype | int, list[int]] = {}
        for number, feature in enumerate(features):
            joins = feature.spec.pooling and not separate
            groups.setdefault(feature.spec.dtype if joins else number, []).append(number)
        self.members = list(groups.values())  # each output's features
        self.widths = [[features[number].spec.dim for number in own] for own in self.members]
        self.dtypes = [features[own[0]].spec.dtype for own in self.members]
        self.pooled = [feature.name for feature in features if feature.spec.pooling]
        found = {
            n: (output, at) for output, own in enumerate(self.members) for at, n in enumerate(own)
        }
        # By name: the feature's output, and its place among that output's features.
        self.places = {feature.name: found[number] for number, feature in enumerate(features)}
        self.unpooled = {own.name: n for n, own in enumerate(features) if not own.spec.pooling}
        self._is_pooled = [bool(feature.spec.pooling) for feature in features]
        # Each output's first feature, and its whole width.
        self._heads = [(own[0], sum(self.widths[n])) for n, own in enumerate(self.members)]

    def shapes(self, sources: Sources) -> list[Shape]:
        """Those of a valid batch. Rows that are not pooled take the shape of their ids."""
        # Taking the sources apart costs a microsecond each, so stop at the last that is needed.
        needed = 1 if sources.places else self.members[-1][0] + 1
        given = sources.each(needed)
        return [(*self._leading(sources, given, first), width) for first, width in self._heads]

    def can_join(self, sources: Sources) -> bool:
        if sources.key_bags:
            return False
        given = sources.each()
        pooled = [number for number, pooled in enumerate(self._is_pooled) if pooled]
        bags = [self._leading(sources, given, number)[0] for number in pooled]
        return all(count == bags[0] for count in bags)

    def _leading(self, sources: Sources, given: list[Source], number: int) -> Shape:
        form, ids, bounds, _ = given[0 if sources.places else number]
        if not self._is_pooled[number]:
            return (UNKNOWN,) if form == PREFIX or sources.keys > 1 else tuple(ids.shape)
        if sources.key_bags:
            return (sources.key_bags[sources.places[number]],)
        if form == FIXED:
            return (ids.shape[0],)
        return ((bounds.shape[0] - (1 if form >= BOTH else 0)) // (sources.keys or 1),)
