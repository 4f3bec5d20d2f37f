"""Names for a table's states, and what has changed since each, so that a delta can be exported.

A checkpoint or an export gives the table's state a random name, unless nothing has changed since it
got its last. So files of the same state agree on its name, a job that loads one takes that name
over, and a run that was rolled back has names that no later job knows.

The time from one name to the next is a *period*. A tracked table notes in which period each row
last changed.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

KEPT_EXPORTS = 8  # older ones are no bases, so that the lists of removed keys stay short


class Base(NamedTuple):
    """A named state."""

    period: int  # the one that it ended
    steps: int  # of a keyed table, by then


class History:
    """Rank by rank it notes changes. Only `rename` and `restart` need the ranks to agree."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.is_tracked, self.period = False, 1
        self.bases: dict[str, Base] = {}
        self._keys: list[tuple[int, torch.Tensor]] = []  # that were removed or set, by period
        self._exported: list[int] = []
        self._rewritten = 0  # the last period in which all rows may have changed
        self._is_changed = self._is_rewritten = False
        # What a CUDA graph may do at any time: change some rows, or change them without a note.
        self._is_replayed = self._is_blind = False

    def note_change(self) -> None:
        """Of some rows, which the table notes itself."""
        self._is_changed = True

    def note_write(self) -> None:
        """Of any rows."""
        self._is_changed = self._is_rewritten = True

    def note_capture(self, is_counted: bool, is_noted: bool) -> None:
        """A graph will change rows. Its updates are counted on the device, and other writes not."""
        self._is_replayed |= not is_counted
        self._is_blind |= not is_noted

    def note_keys(self, keys: torch.Tensor) -> None:
        """They have been removed, or set by other means than a step."""
        self._is_changed = True
        if self.is_tracked and len(keys):
            self._keys.append((self.period, keys.to("cpu", copy=True)))

    def unnamed(self) -> tuple[bool, bool]:
        """Whether this rank has changes since the last name, and whether to any rows."""
        is_changed = self.name is None or self._is_changed or self._is_replayed
        return is_changed, self._is_rewritten or (is_changed and self._is_blind)

    def rename(self, name: str, is_rewritten: bool, steps: int) -> None:
        if not self.is_tracked:
            self.bases = {}
        if is_rewritten:
            self._rewritten = self.period
        self.name, self.bases[name] = name, Base(self.period, steps)
        self.period += 1
        self._is_changed = self._is_rewritten = False

    def restart(self, name: str | None, steps: int) -> None:
        """After a load, which no earlier state leads to."""
        self.name, self.bases, self._keys, self._exported = None, {}, [], []
        if name is not None:
            self.rename(name, False, steps)

    def note_export(self) -> None:
        """Of the state that has just been named."""
        assert self.name is not None
        self._exported = [*self._exported, self.bases[self.name].period][-KEPT_EXPORTS:]
        if len(self._exported) == KEPT_EXPORTS:
            oldest = self._exported[0]
            self.bases = {name: base for name, base in self.bases.items() if base.period >= oldest}
            self._keys = [(period, keys) for period, keys in self._keys if period > oldest]

    def is_rewritten_since(self, base: Base) -> bool:
        return self._rewritten > base.period

    def keys_since(self, base: Base) -> list[torch.Tensor]:
        return [keys for period, keys in self._keys if period > base.period]
