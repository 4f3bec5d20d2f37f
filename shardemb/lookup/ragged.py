"""Where the samples of an unpooled feature start, for `out.jagged`."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from shardemb.lookup.sources import BOTH, FIXED, LENGTHS, Sources
from shardemb.runtime import tracing

NOT_RAGGED = "feature {!r} is pooled, or its ids were not ragged"


class Ragged(NamedTuple):
    """A batch's own lengths or offsets, so that a lookup computes nothing that may go unread."""

    form: int
    bounds: torch.Tensor
    version: int | None

    def copied(self) -> Ragged:
        """For a batch whose tensors the caller may use again. Nested ones are known by offsets."""
        return self if self.form == BOTH else Ragged(self.form, self.bounds.clone(), None)

    def nest(self, feature: str, rows: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling() and self.version not in (None, _version(self.bounds)):
            raise RuntimeError(
                f"the batch's lengths or offsets have been written to since {feature!r} was "
                "looked up: call jagged before that"
            )
        offsets = self.bounds.to(rows.device, non_blocking=True)
        if self.form == LENGTHS:
            offsets = F.pad(offsets.cumsum(0), (1, 0))
        elif self.form != BOTH:
            offsets = F.pad(offsets, (0, 1), value=rows.shape[0])
        return torch.nested.nested_tensor_from_jagged(rows, offsets)


def ragged_in(sources: Sources, features: dict[str, int]) -> dict[str, Ragged]:
    """For those of the `features`, which come with their numbers, whose ids are ragged."""
    given, found = sources.each() if features else [], {}
    for name, number in features.items():
        form, _, bounds, _ = given[0 if sources.places else number]
        if sources.places:
            bags, place = sources.key_bags, sources.places[number]
            count = bags[place] if bags else bounds.shape[0] // sources.keys
            bounds = bounds.narrow(0, sum(bags[:place]) if bags else place * count, count)
        if sources.nested and name in sources.nested:
            form, bounds = BOTH, sources.nested[name]
        if form != FIXED:
            found[name] = Ragged(form, bounds, _version(bounds))
    return found


def _version(tensor: torch.Tensor) -> int | None:
    return None if torch.compiler.is_compiling() else tracing.version_or_zero(tensor)
