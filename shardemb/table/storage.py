"""The storage interface: all that depends on how a rank keeps its rows of a table.

A row lies in a *slot*. In a dense table (dense.py) its id tells the slot. A mapped table, such as a
keyed one, finds the slot in a hash map, and grows. Lookups, optimizers, checkpoints and exports use
a table only through these methods, so another kind of storage needs no change to them.

Whatever changes a table allocates first and commits last, so that a failure changes nothing.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from shardemb.table.blocks import Spread
from shardemb.table.history import Base
from shardemb.tensor.move import Move
from shardemb.tensor.place import Kind, Place

# Tensors by name: a table's entries in a state dict, or an optimizer's state for a table.
Named = dict[str, torch.Tensor]
Commit = Callable[[], None]  # makes a change that has been prepared, and allocates nothing

# The tensors of an optimizer's state beside "step", and whether each has only one value per row.
StateNames = Mapping[str, bool]

MAX_SLOTS = 2**31 - 2  # of a mapped table, on one rank
BAND_BYTES = 16 << 20  # in float32 or wider, since quantizing converts a band to that


class Form(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Changes(NamedTuple):
    """A table's entries in a delta, by field, as `forms` and `bands` have those of an export."""

    forms: dict[str, Form]
    bands: Callable[[], Iterator[Named]]


class StoredKeys(NamedTuple):
    """The ids of a mapped table in another program's file, which has `rows` rows for it."""

    rows: int
    bands: Iterator[tuple[torch.Tensor, torch.Tensor]]  # some ids, and each one's row


class Listing(ABC):
    """Where this rank's rows lie among those of a checkpoint, to be saved or loaded."""

    entries: dict[str, Spread]  # the table's own, by their keys
    is_staged = False  # they and the state are read into new tensors, and not in place

    @abstractmethod
    def spread(self, state: Any) -> Spread:
        """Of a tensor of an optimizer's state."""

    @abstractmethod
    def room(self, rowwise: bool, dtype: torch.dtype, present: Any) -> torch.Tensor:
        """A tensor into which such state can be read: the `present` one, if it fits."""

    def plan_commit(self) -> Commit:
        """Once `entries` have been read."""
        return NoneType


class Storage(ABC):
    kind: ClassVar[Kind]  # of the Parameter
    fields: ClassVar[Sequence[str]]  # the table's entries in the unsharded model's state dict

    @abstractmethod
    def values(self) -> torch.Tensor:
        """This rank's rows, as the kernels read and write them."""

    @abstractmethod
    def initialize(self, std: float, padding_idx: int | None) -> None: ...

    def allow(self, use: str) -> None:  # noqa: B027
        """Raise for a use that needs the Parameter to be the whole matrix, if it is not."""

    # The state of shardemb's optimizers.

    @abstractmethod
    def fit_state(self, state: Named, names: StateNames) -> None:
        """Create it, or let it follow the table to another device, dtype or size."""

    @abstractmethod
    def saved_state(self, state: Named) -> Named:
        """As the optimizer's `state_dict()` has it."""

    @abstractmethod
    def plan_state_load(self, given: Named, names: StateNames) -> Callable[[Named], None]:
        """Check what `saved_state` gave, or nothing. The result loads it into a state."""

    # The module's own state dict, which is local.

    @abstractmethod
    def local_entries(self) -> Named:
        """By field, but without the Parameter."""

    @abstractmethod
    def plan_local_load(self, state: dict[str, Any], key: str, assign: bool) -> Commit | None:
        """Change `state` to what torch can load, or take the entries out and return a commit."""

    # The whole table. The tables of a model share one `move`, which runs between plan and result.

    @abstractmethod
    def plan_gather(self, move: Move, everywhere: bool) -> Callable[[], Mapping[str, Any]]:
        """The result is collective, and gives the fields on the CPU: everywhere, or on rank 0."""

    @abstractmethod
    def plan_scatter(self, move: Move, state: Mapping[str, Any], key: str) -> Callable[[], Commit]:
        """From rank 0's whole `state`. The result is collective, and comes before the move."""

    @abstractmethod
    def plan_reshard(
        self, move: Move, place: Place, state: Sequence[Any]
    ) -> Callable[[int], tuple[list[Any], Commit]]:
        """The result is collective. Given `max_bytes`, it gives `state` in the new `place`."""

    @abstractmethod
    def forms(self) -> dict[str, Form]:
        """Collective. Of the whole table's fields."""

    @abstractmethod
    def bands(self) -> Iterator[Named]:
        """Collective. Those fields on rank 0's CPU, some rows at a time, in their order."""

    # Deltas.

    # If the kernels note changes: each row's last period, and then the present one. See history.py.
    stamps: torch.Tensor | None = None
    steps = 0  # those that have touched a mapped table

    @abstractmethod
    def changes_since(self, base: Base) -> Changes:
        """Collective."""

    # Checkpoints.

    def summary(self) -> Any:
        """What the other ranks must know of this rank's rows, to list theirs."""
        return None

    @abstractmethod
    def list_to_save(self, key: str, summaries: Sequence[Any], header: dict[str, Any]) -> Listing:
        """It adds to the `header` whatever `list_to_load` will need."""

    @abstractmethod
    def list_to_load(
        self, key: str, header: Mapping[str, Any], read: Callable[[Mapping[str, Spread]], None]
    ) -> Listing: ...


class FoundSlots(Protocol):
    """The jobs of some gradients, with slots in the place of the mapped tables' ids.

    An id that has no slot gets a free one, for now. The table has grown to have room for it.
    """

    jobs: torch.Tensor
    slots: torch.Tensor  # what the jobs point into

    def holds_for(self, numbers: list[int]) -> bool:
        """Whether it has these tables' slots, and they haven't changed."""

    def ids_and_uses(self, number: int, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of a table's touched `slots`, which rise: the ids, and how often each occurred."""

    def has_new_ids(self) -> bool: ...

    def prepare_update(self, number: int) -> None:
        """Give the new ids their initial rows. Nothing that can be seen changes."""

    def finish_update(self, states: Mapping[int, Named]) -> None:
        """The commit, for the tables that have been updated, each with its optimizer's state."""


class MappedStorage(Storage):
    """What a table has beside, if a hash map gives each id its slot."""

    version: int  # it grows whenever slots may have changed
    padding_key: int | None

    @abstractmethod
    def slot_map(self) -> torch.Tensor:
        """As csrc/common/keys.h describes it."""

    @abstractmethod
    def counts_uses(self) -> bool:
        """Whether it matters how often an id occurs."""

    @abstractmethod
    def slot_ids(self) -> torch.Tensor:
        """The id in each slot."""

    @abstractmethod
    def initial_rows(self) -> tuple[int, int]:
        """For ids without a slot: the seed, and the bits of the standard deviation."""

    @abstractmethod
    def positions_by_block(self) -> list[int]:
        """The ids' hashes take the place of row numbers. Each row block has so many of those."""

    @staticmethod
    @abstractmethod
    def find_slots(
        tables: Mapping[int, Any], handle: Sequence[Any], most: int, known: Sequence[Any]
    ) -> FoundSlots:
        """For some tables at once, by their numbers, and the `handle` of a gradients' sum.

        `known` has the slots that each gradient's lookup found, or None.
        """

    @abstractmethod
    def list_to_import(
        self, key: str, stored: StoredKeys, waiting: StoredKeys | None, numbers: Mapping[str, int]
    ) -> Listing:
        """As `list_to_load`. `numbers` may have "steps" and "seed". Unread entries stay 0."""

    @abstractmethod
    def held(self) -> tuple[int, int]:
        """This rank's ids, and the bytes that they take with their state."""

    @abstractmethod
    def count_ids(self) -> int:
        """Collective. Those that have a slot, on all ranks together."""

    @abstractmethod
    def all_ids(self) -> torch.Tensor:
        """Collective. Those ids, rising, on the CPU."""

    @abstractmethod
    def sorted_ids(self) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's ids, rising, and their slots."""

    @abstractmethod
    def upsert(self, keys: Any, rows: Any) -> None:
        """Collective. Each rank brings its own."""

    @abstractmethod
    def evict(self, idle_steps: int | None, keep: int | None, keys: Any) -> int:
        """Collective. Returns how many ids went."""

    @abstractmethod
    def keep_within_limit(self) -> None:
        """Collective. After a step, which may have stored too many ids."""


def key_of(key: str, field: str) -> str:
    """In a state dict, from the key of a table's Parameter."""
    if field.startswith("weight"):  # or a part of it, in a delta
        return key + field.removeprefix("weight")
    return key.removesuffix("weight") + field


def check_state_shapes(table: str, given: Named, expected: Mapping[str, Sequence[int]]) -> None:
    shapes = {name: tuple(values.shape) for name, values in given.items()}
    if shapes != expected:
        raise ValueError(f"the state of table {table!r} has {shapes}, not {expected}")


def fit_step_count(state: Named, device: torch.device) -> None:
    count = state.get("step")
    if count is None or count.is_meta:
        count = torch.zeros((), dtype=torch.int64, device=device)
    state["step"] = count.to(device, torch.int64)
