"""How a plain copy knows which state it has.

The state's name and its tables' checksums are plain values among the copy's attributes, so they
need no class of ours, and go along into a pickle. A table's version tells at once whether they
still hold. For a table that is another tensor by now, as in an unpickled copy, its checksum does.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardemb.runtime import tracing
from shardemb.table.storage import Named

_ATTRIBUTE = "_delta_state"
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_versions = weakref.WeakKeyDictionary[nn.Module, WeakIdKeyDictionary]()


def checksum_of(rows: torch.Tensor) -> int:
    """The sum of their bits, so that a delta can update a table's from its own rows."""
    word = _WORDS[math.gcd(rows.shape[1] * rows.element_size(), 4)]
    words = rows.detach().contiguous().view(-1).view(word) if rows.numel() else rows.new_empty(0)
    return sum(int(band.sum(dtype=torch.int32)) for band in words.split(1 << 22)) % 2**32


def remember(module: nn.Module, state: str, tables: Named, checksums: Mapping[str, int]) -> None:
    """Those of `checksums` that are missing are computed."""
    known = {k: checksums[k] if k in checksums else checksum_of(t) for k, t in tables.items()}
    vars(module)[_ATTRIBUTE] = state, known
    _versions[module] = WeakIdKeyDictionary({t: _version_of(t) for t in tables.values()})


def recall(module: nn.Module, tables: Named) -> tuple[str | None, dict[str, int]]:
    """Its state, unless it has none or its `tables` have been written to.

    And the checksums of those tables of which that is sure.
    """
    state, checksums = vars(module).get(_ATTRIBUTE, (None, {}))
    versions, sure = _versions.get(module, WeakIdKeyDictionary()), {}
    # Torch's own modules write to such a table in each lookup.
    bounded = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    renormed = {id(own.weight) for own in bounded if own.max_norm is not None}
    for key, table in tables.items():
        if key in checksums and id(table) not in renormed:
            is_unchanged = versions.get(table) == _version_of(table)
            if not is_unchanged and (table in versions or checksum_of(table) != checksums[key]):
                return None, {}
            sure[key] = checksums[key]
    return state, sure


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tracing.version_of(tensor)
