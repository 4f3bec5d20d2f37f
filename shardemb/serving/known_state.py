"""How a plain copy knows which state it has.

The state's name and its tables' checksums are plain values among the copy's attributes, so they
need no class of ours, and go along into a pickle. A table's version tells at once whether they
still hold. For a table that has other memory by now, as in an unpickled copy, its checksum does.
"""

from __future__ import annotations

import math
import weakref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardemb.runtime.tracing import version_or_zero
from shardemb.table.storage import Named

_ATTRIBUTE = "_delta_state"
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# For each copy, the version that each table had, by its storage.
_versions = weakref.WeakKeyDictionary[nn.Module, WeakIdKeyDictionary]()


class KnownState:
    def __init__(self, module: nn.Module, tables: Named) -> None:
        self._module, self._tables = module, tables
        # Torch's own modules scale such a table's rows in a lookup, which keeps only their signs.
        bounded = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._renormed = {id(own.weight) for own in bounded if own.max_norm is not None}
        self._checksums: dict[str, int] = {}

    def recall(self) -> tuple[str | None, bool]:
        """The state, unless a table has been written to; and whether no table's signs stood in."""
        state, checksums = vars(self._module).get(_ATTRIBUTE, (None, {}))
        versions, is_sure = _versions.get(self._module, WeakIdKeyDictionary()), True
        for key, table in self._tables.items():
            version = versions.get(table.untyped_storage())
            if version != version_or_zero(table):
                is_renormed = id(table) in self._renormed
                is_written = version is not None and not is_renormed
                if is_written or checksums.get(key) != self._checksum_of(key, table):
                    return None, False
                is_sure &= not is_renormed
        self._checksums = dict(checksums)
        return state, is_sure

    def note_change(self, key: str, lost: Tensor, gained: Tensor) -> None:
        """Of some of a table's rows."""
        if key in self._checksums:
            change = self._checksum_of(key, gained) - self._checksum_of(key, lost)
            self._checksums[key] = (self._checksums[key] + change) % 2**32

    def remember(self, state: str) -> None:
        for key in self._tables.keys() - self._checksums.keys():
            self._checksums[key] = self._checksum_of(key, self._tables[key])
        vars(self._module)[_ATTRIBUTE] = state, self._checksums
        versions = {t.untyped_storage(): version_or_zero(t) for t in self._tables.values()}
        _versions[self._module] = WeakIdKeyDictionary(versions)

    def _checksum_of(self, key: str, rows: Tensor) -> int:
        """A sum of bits, so that a delta can update it from its own rows."""
        total = 0
        for band in rows.detach().split(1 + (1 << 22) // rows.shape[1]) if len(rows) else ():
            bits = band.signbit() if id(self._tables[key]) in self._renormed else band
            word = _WORDS[math.gcd(bits.shape[1] * bits.element_size(), 4)]
            total += int(bits.contiguous().view(-1).view(word).sum(dtype=torch.int32))
        return total % 2**32
