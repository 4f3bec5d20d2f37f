"""A layout for each of a model's tables, and its file format."""

from __future__ import annotations

import json
import math
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardemb.layout.grid import Grid, Rectangle, cells, check_fits, is_replicated, whole
from shardemb.layout.table import MAX_DIM, MAX_ROWS
from shardemb.layout.units import counted, format_bytes, format_seconds

MAX_WORLD_SIZE = 2**20
_FORMAT = "shardemb.plan"
# Version 2 adds "offloaded". A plan without that is written as version 1, which any release reads.
_VERSION = 2


class Estimate(NamedTuple):
    """What the cost model expects of one rank: bytes held, and seconds per step."""

    memory: int
    cost: float
    host_memory: int = 0


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Plan(Mapping[str, Grid]):
    """An immutable mapping from table name to `Grid`, which any `sharding` argument accepts.

    `make_plan` returns one, and printing it lists the shards of each rank.

    Args:
        grids: A `Grid` for each table's name.
        world_size: The number of ranks that the plan is for.
        offloaded: The tables that go to host memory, unless they have an `offload` of their own.

    Raises:
        TypeError: `grids` does not map names to Grids, or `world_size` is not an integer.
        ValueError: A name is empty, or a grid names a rank that is not below `world_size`.

    Example:
        >>> plan = shardemb.Plan({"item": shardemb.Grid([135], [16, 16], [[0, 1]])}, world_size=2)
        >>> plan.save("plan.json")
        >>> assert shardemb.Plan.load("plan.json") == plan
    """

    world_size: int
    _grids: dict[str, Grid]
    _estimates: tuple[Estimate, ...]
    offloaded: tuple[str, ...] = ()

    def __init__(
        self, grids: Mapping[str, Grid], world_size: int, offloaded: Collection[str] = ()
    ) -> None:
        world_size = positive_integer(world_size, "world_size", MAX_WORLD_SIZE)
        if not isinstance(grids, Mapping):
            raise TypeError(f"grids must map table names to Grids, not be a {type(grids).__name__}")
        for name, grid in grids.items():
            if not isinstance(name, str) or not name:
                raise ValueError(f"a table's name must be a non-empty string, not {name!r}")
            if not isinstance(grid, Grid):
                raise TypeError(f"table {name!r} needs a Grid, not {grid!r}")
            rows, dim = sum(grid.rows), sum(grid.columns)
            if rows > MAX_ROWS or dim > MAX_DIM:
                raise ValueError(f"the Grid of table {name!r} is larger than any table")
            check_fits(grid, name, rows, dim, world_size)
        if isinstance(offloaded, str) or not all(name in grids for name in offloaded):
            raise ValueError(f"offloaded must list some of the plan's tables, not {offloaded!r}")
        chosen = set(offloaded)
        object.__setattr__(self, "offloaded", tuple(name for name in grids if name in chosen))
        object.__setattr__(self, "world_size", world_size)
        object.__setattr__(self, "_grids", dict(grids))
        object.__setattr__(self, "_estimates", ())

    def __getitem__(self, name: str) -> Grid:
        return self._grids[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._grids)

    def __len__(self) -> int:
        return len(self._grids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        ours, theirs = ((p.world_size, p._grids, {*p.offloaded}) for p in (self, other))
        return ours == theirs

    def __hash__(self) -> int:
        return hash((self.world_size, frozenset(self._grids.items())))

    def __repr__(self) -> str:
        offloaded = f", offloaded={self.offloaded!r}" if self.offloaded else ""
        return f"Plan({self._grids!r}, world_size={self.world_size}{offloaded})"

    def __str__(self) -> str:
        return "\n".join([*summary(self), "", *_rank_table(self)])

    def to_json(self) -> str:
        """The plan as JSON, with one line per table."""
        tables = ",".join(
            f"\n    {json.dumps(name)}: "
            + json.dumps({"rows": grid.rows, "columns": grid.columns, "owners": grid.owners})
            for name, grid in self.items()
        )
        fields = [
            f'"format": "{_FORMAT}"',
            f'"version": {_VERSION if self.offloaded else 1}',
            f'"world_size": {self.world_size}',
            f'"tables": {{{tables}\n  }}',
        ]
        if self.offloaded:
            fields.append(f'"offloaded": {json.dumps(self.offloaded)}')
        if self._estimates:
            memory, cost, on_host = zip(*self._estimates, strict=True)
            fields += [f'"memory": {json.dumps(memory)}', f'"cost": {json.dumps(cost)}']
            fields += [f'"host_memory": {json.dumps(on_host)}'] if self.offloaded else []
        return "{\n  " + ",\n  ".join(fields) + "\n}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        """Read what `to_json` wrote. Anything else raises a `ValueError`."""
        try:
            document = json.loads(
                text.removeprefix("\ufeff") if isinstance(text, str) else text,
                object_pairs_hook=_without_repeats,
            )
        except UnicodeError as error:
            raise ValueError(f"the plan is not text in UTF-8 ({error}): save it as such") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the plan is not valid JSON: {error}") from None
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError(f'this is not a shardemb plan: it lacks "format": "{_FORMAT}"')
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"the plan is damaged: its version is {version!r}")
        if version > _VERSION:
            raise ValueError(
                f"the plan has format version {version}, and this release reads up to "
                f"{_VERSION}: upgrade shardemb"
            )
        try:
            return _read_plan(document)
        except (ValueError, TypeError) as error:
            raise ValueError(f"the plan is damaged: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json()` to a file, replacing any file of that name."""
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read what `save` wrote. A damaged, foreign or newer file raises a `ValueError`."""
        content = Path(path).read_bytes()
        try:
            return cls.from_json(content)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None


def with_estimates(plan: Plan, estimates: Iterable[Estimate]) -> Plan:
    """Attach each rank's estimate to a plan that has just been made."""
    object.__setattr__(plan, "_estimates", tuple(estimates))
    return plan


def estimates_of(plan: Plan) -> tuple[Estimate, ...]:
    """One for each rank, or none if the planner didn't make the plan."""
    return plan._estimates


def positive_integer(value: int, name: str, limit: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 1 <= value <= limit:
        raise ValueError(f"{name} must be from 1 to {limit}, not {value}")
    return operator.index(value)


def summary(plan: Plan) -> list[str]:
    """The lines that head a printed or a drawn plan."""
    lines = [f"{counted(len(plan), 'table')} on {counted(plan.world_size, 'rank')}"]
    if any(estimate.cost for estimate in plan._estimates):
        memory, cost, on_host = zip(*plan._estimates, strict=True)
        excess = max(0, max(cost) / sum(cost) * len(cost) - 1)
        lines += [
            f"Busiest rank: {format_seconds(max(cost))} per step (modelled), "
            f"{excess:.1%} above the mean",
            f"Fullest rank: {format_bytes(max(memory))}, of {format_bytes(sum(memory))} in all",
        ]
        if plan.offloaded:
            most = f"up to {format_bytes(max(on_host))} per rank"
            lines.append(f"On the host: {counted(len(plan.offloaded), 'table')}, {most}")
    return lines


def _rank_table(plan: Plan) -> list[str]:
    """A line for each shard, grouped by rank."""

    def describe(name: str, rectangle: Rectangle) -> list[str]:
        label = name if name.isprintable() else repr(name)
        spans = (f"{span.start}:{span.stop}" for span in rectangle)
        return [label, *spans, "host" if name in offloaded else "device"]

    held: list[list[list[str]]] = [[] for _ in range(plan.world_size)]
    offloaded = set(plan.offloaded)
    lines = [["rank", "memory", "cost", "table", "rows", "columns", "lives on"]]
    for name, grid in plan.items():
        if is_replicated(grid) or not whole(grid).size:
            lines.append(["all", "", "", *describe(name, whole(grid))])
        else:
            for cell in cells(grid, plan.world_size):
                held[cell.owner].append(describe(name, cell.rectangle))
    for rank, shards in enumerate(held):
        lead = [str(rank), "", ""]
        if plan._estimates:
            memory, cost, _ = plan._estimates[rank]
            lead[1:] = format_bytes(memory), format_seconds(cost)
        for shard in shards or [["-", "", "", ""]]:
            lines.append(lead + shard)
            lead = ["", "", ""]
    shown = [0, *((1, 2) if plan._estimates else ()), 3, 4, 5, *([6] if offloaded else ())]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    align = [str.rjust] * 3 + [str.ljust] * 4
    return ["  ".join(align[i](line[i], widths[i]) for i in shown).rstrip() for line in lines]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} appears twice")
        fields[key] = value
    return fields


def _read_plan(document: dict[str, Any]) -> Plan:
    tables = document.get("tables")
    if not isinstance(tables, dict):
        raise ValueError('"tables" must map names to grids')
    grids = {name: _read_grid(name, fields) for name, fields in tables.items()}
    if not isinstance(offloaded := document.get("offloaded", []), list):
        raise ValueError('"offloaded" must be a list of names')
    plan = Plan(grids, document.get("world_size"), offloaded)  # type: ignore[arg-type]
    if "memory" not in document and "cost" not in document:
        return plan
    document.setdefault("host_memory", [0] * plan.world_size)
    for key in ("memory", "cost", "host_memory"):
        values = document.get(key)
        if not (
            isinstance(values, list)
            and len(values) == plan.world_size
            and all(type(value) in (int, float) and 0 <= value < 1e300 for value in values)
        ):
            raise ValueError(f'"{key}" must list a number, at least 0, for each rank')
    memory, on_host = (map(math.ceil, document[key]) for key in ("memory", "host_memory"))
    return with_estimates(plan, map(Estimate, memory, document["cost"], on_host))


def _read_grid(name: str, fields: Any) -> Grid:
    def integers(values: Any) -> bool:
        return isinstance(values, list) and all(type(value) is int for value in values)

    if not isinstance(fields, dict) or not fields.keys() >= {"rows", "columns", "owners"}:
        raise ValueError(f'table {name!r} needs "rows", "columns" and "owners"')
    rows, columns, owners = fields["rows"], fields["columns"], fields["owners"]
    if not (integers(rows) and integers(columns)):
        raise ValueError(f'table {name!r}: "rows" and "columns" must be lists of integers')
    if owners is not None and not (isinstance(owners, list) and all(map(integers, owners))):
        raise ValueError(f'table {name!r}: "owners" must be null, or lists of ranks')
    try:
        return Grid(rows, columns, owners)
    except ValueError as error:
        raise ValueError(f"table {name!r}: {error}") from None
