"""Which tables go to host memory, when they don't all fit on the devices."""

from __future__ import annotations

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence

from shardemb.layout.grid import Grid, by_row
from shardemb.layout.units import format_bytes
from shardemb.planner.cost import Demand, Placement
from shardemb.planner.search import can_fit


def spread(demand: Demand) -> Grid:
    """An offloaded table is bound by the bus, so it uses those of all ranks."""
    return by_row(demand.rows, demand.dim, range(demand.setup.world_size))


def to_offload(
    demands: Sequence[Demand], base: Placement, capacity: float, host_capacity: float
) -> dict[Demand, Demand]:
    """As few as let the rest fit beside `base`, or else all that the host has room for.

    Each comes with its demand once it is offloaded. Those with the fewest ids per byte go first.
    """
    on_host = sum((d.host_memory(grid) for d, grid in base.grids.items()), 0 * base.memory)
    if on_host.max() > host_capacity:
        raise ValueError(
            f'the tables with offload="cpu" need {format_bytes(on_host.max())} of host memory per '
            f"rank, but host_memory is {format_bytes(host_capacity)}"
        )
    movable: list[tuple[Demand, Demand]] = []
    for demand in sorted(demands, key=lambda demand: demand.ids / demand.stored):
        moved = Demand(dataclasses.replace(demand.table, offload="cpu"), demand.setup)
        if (with_it := on_host + moved.host_memory(spread(moved))).max() <= host_capacity:
            movable.append((demand, moved))
            on_host = with_it

    def fits(count: int) -> bool:
        chosen, placement = dict(movable[:count]), base.copy()
        for moved in chosen.values():
            placement.put(moved, spread(moved))
        return can_fit([demand for demand in demands if demand not in chosen], placement, capacity)

    # The buffers of many tables that are cut by row may take more than offloading them saves, so
    # the count grows from below.
    low, high = 0, 0
    while high < len(movable) and not fits(high):
        low, high = high + 1, min(2 * high + 1, len(movable))
    return dict(movable[: low + bisect_left(range(low, high), True, key=fits)])
