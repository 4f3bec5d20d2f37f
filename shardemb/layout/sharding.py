"""From a user's `sharding` argument to a grid for each table."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any, TypeAlias

from shardemb.layout import grid as grids
from shardemb.layout.grid import Grid
from shardemb.layout.plan import Plan
from shardemb.layout.table import MAX_SHARD_ROWS, KeyedTable, Table

Sharding: TypeAlias = str | Grid | Plan | Mapping[str, str | Grid]

_KINDS = ("column", "row", "table", "replicate", "auto")
_ASSUMED_BATCH_SIZE = 1024
# Its `plan_tables` lays out the tables that are left to "auto". The planner puts that here.
PLANNER = SimpleNamespace()


def resolve(
    sharding: Sharding,
    tables: Sequence[Table],
    world_size: int,
    current: Mapping[str, Grid] | None = None,
    static_shapes: bool = False,
) -> dict[str, Grid]:
    """Tables that a dict leaves out keep their `current` grid; without one they get "auto"."""
    choices = _choices(sharding, [table.name for table in tables], world_size)
    ranks = range(world_size)
    chosen: dict[str, Grid] = {}
    whole_tables = []
    for table in tables:
        if static_shapes and isinstance(table, KeyedTable):
            raise ValueError(f"table {table.name!r} is keyed, and grows, so shapes can't be static")
        choice = choices.get(table.name, current[table.name] if current else "auto")
        if isinstance(choice, Grid):
            grids.check_fits(choice, table.name, table.rows, table.dim, world_size)
            chosen[table.name] = choice
        elif choice == "column":
            chosen[table.name] = grids.by_column(table.rows, table.dim, ranks)
        elif choice == "row":
            chosen[table.name] = grids.by_row(table.rows, table.dim, ranks)
        elif choice == "replicate":
            chosen[table.name] = grids.replicated(table.rows, table.dim)
        elif choice == "table":
            whole_tables.append(table)
    chosen |= _place_whole(whole_tables, world_size)
    if len(chosen) < len(tables):
        # Offloading must not change the layout, since layouts round differently.
        chosen |= PLANNER.plan_tables(
            [dataclasses.replace(table, offload=None) for table in tables],
            world_size,
            batch_size=_ASSUMED_BATCH_SIZE,
            static_shapes=static_shapes,
            fixed=chosen,
        )
    for table in tables:
        if isinstance(table, KeyedTable) and not grids.has_one_cell_per_rank(chosen[table.name]):
            raise ValueError(
                f"table {table.name!r} is keyed, so it can't be replicated, and a rank may hold "
                'only one of its cells: use "row", "column", "table" or "auto"'
            )
    for name, grid in chosen.items():
        if max(grid.rows) > MAX_SHARD_ROWS:
            raise ValueError(
                f"table {name!r} would have a shard of {max(grid.rows):,} rows, but the most is "
                f"{MAX_SHARD_ROWS:,}: cut it by row"
            )
    return {table.name: chosen[table.name] for table in tables}


def _choices(sharding: Sharding, names: Sequence[str], world_size: int) -> dict[str, str | Grid]:
    if isinstance(sharding, Plan) and sharding.world_size != world_size:
        raise ValueError(f"the Plan is for {sharding.world_size} ranks, but there are {world_size}")
    for choice in sharding.values() if isinstance(sharding, Mapping) else [sharding]:
        _check(choice)
    return by_name(sharding, names, "sharding")


def by_name(given: Any, names: Sequence[str], option: str) -> dict[str, Any]:
    """Each table's value of an option, which is one for all, or a dict by name or glob."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    known = set(names)
    choices = {name: choice for name, choice in given.items() if name in known}
    # A name comes before any glob, and an earlier glob before a later one.
    for pattern, choice in given.items():
        if pattern in known:
            continue
        is_glob = isinstance(pattern, str) and not isinstance(given, Plan)
        matches = [name for name in names if is_glob and fnmatchcase(name, pattern)]
        if not matches:
            shown = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
            raise ValueError(f"{option} names {pattern!r}, which matches no table ({shown})")
        for name in matches:
            choices.setdefault(name, choice)
    return choices


def with_offload(table: Table, sharding: Sharding) -> Table:
    """In host memory, if a plan says so and the table has no `offload` of its own."""
    is_planned = isinstance(sharding, Plan) and table.name in sharding.offloaded
    return dataclasses.replace(table, offload="cpu") if is_planned and not table.offload else table


def _check(choice: object) -> None:
    if isinstance(choice, Grid) or (isinstance(choice, str) and choice in _KINDS):
        return
    error = ValueError if isinstance(choice, str) else TypeError
    raise error(f"a table's sharding must be a Grid or one of {_KINDS}, not {choice!r}")


def _place_whole(tables: Sequence[Table], world_size: int) -> dict[str, Grid]:
    """The largest first, each on the rank that holds least."""

    def size(table: Table) -> int:
        return table.rows * table.dim * table.dtype.itemsize

    heap = [(0, rank) for rank in range(world_size)]
    placed = {}
    for table in sorted(tables, key=size, reverse=True):
        held, rank = heap[0]
        heapq.heapreplace(heap, (held + size(table), rank))
        placed[table.name] = grids.on_rank(table.rows, table.dim, rank)
    return placed
