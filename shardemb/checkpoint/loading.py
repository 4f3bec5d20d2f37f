"""What loading one of our checkpoints and loading another program's have in common."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from shardemb.checkpoint import optimizers as states
from shardemb.checkpoint import progress
from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.renaming import Rename
from shardemb.checkpoint.url import Location
from shardemb.optim.optimizers import ROWWISE_SUM
from shardemb.table.blocks import Spread
from shardemb.table.storage import Commit, Listing


class Request(NamedTuple):
    """The checked arguments of `load`."""

    path: Location
    model: nn.Module
    given: list[Any]  # the optimizers, perhaps in wrappers
    optimizers: list[Optimizer]
    strict: bool
    rename: Rename
    shows_progress: bool
    facts: dict[str, object]  # which must be the same on all ranks
    locks: contextlib.ExitStack  # it is closed when `load` ends


class Loading(ABC):
    """`prepare` changes nothing. Then come `read_dense` and `read_tables_and_optimizers`."""

    contents: Contents
    listings: dict[str, Listing]
    commits: list[Commit]

    def __init__(self, request: Request) -> None:
        self.request, self.path, self.model = request, request.path, request.model
        self.notes: list[str] = []  # what is not loaded as it was saved
        self.grown: set[str] = set()  # the keys of such tables
        self.objects: dict[str, Any] = {}
        self.new_states: list[tuple[Any, ...]] = []
        self.versions: Mapping[str, Any] = {}  # of the modules
        self.extra: dict[str, Any] | None = None

    @abstractmethod
    def prepare(self) -> None:
        """Check all that this rank will read, and read what goes into new tensors."""

    @abstractmethod
    def fill_dense(self) -> None: ...

    @abstractmethod
    def fill_tables(self) -> None:
        """And the optimizers' tensors."""

    @abstractmethod
    def finish(self) -> None:
        """Set what is not in tensors. It can't fail."""

    def show_progress(self, total: int) -> None:
        shown = progress.bar("Loading", total, self.request.shows_progress)
        self.advance = self.request.locks.enter_context(shown)

    def room(
        self,
        key: str,
        group: dict[str, Any],
        parameter: torch.Tensor,
        name: str,
        field: states.Field,
        present: Any,
    ) -> tuple[torch.Tensor, Spread]:
        """Where a field of a Parameter's state will go: in the `present` tensor, if that fits."""
        assert field.dtype is not None
        if (listing := self.listings.get(key)) is None:
            if not states.fits(present, parameter.shape, field.dtype, parameter.device):
                present = torch.zeros_like(parameter, dtype=field.dtype)
            return present, self.contents.spread(key, present)
        is_grown = key in self.grown
        values = listing.room(
            field.kind == states.ROWWISE, field.dtype, None if is_grown else present
        )
        if is_grown and (start := _first_value(group, name)):
            values.fill_(start)
        return values, listing.spread(values)

    def read_dense(self) -> dict[str, Any]:
        """The tensors are filled in place, but modules' hooks must see them too."""
        self.fill_dense()
        values = self.contents.values | self.objects
        return {own_key: values[key] for key, own_key in self.contents.dense.items()}

    def read_tables_and_optimizers(self) -> None:
        try:
            self.fill_tables()
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            raise RuntimeError(
                f"{self.path} could be read when it was checked, but not afterwards, so tables "
                f"and optimizers are partly loaded: {error}"
            ) from error
        for commit in self.commits:
            commit()
        for optimizer, group, parameter, fields, tensors in self.new_states:
            state = states.new_state(optimizer, group, parameter, fields, tensors)
            states.set_state(optimizer, parameter, state)
        self.finish()


def _first_value(group: dict[str, Any], field: str) -> float:
    """Of a row's state. Only that of the Adagrads and of Rprop may not be 0."""
    sums = dict.fromkeys(("sum", ROWWISE_SUM), "initial_accumulator_value")
    option = {**sums, "step_size": "lr"}.get(field)
    return float(group.get(option, 0)) if option else 0
