"""Search for the lowest cost that every rank can stay under, within its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shardemb.layout.grid import is_replicated
from shardemb.layout.units import counted, format_bytes
from shardemb.planner.cost import SECTOR_BYTES, Demand, Placement
from shardemb.planner.greedy import Limits, Tactic, place_within
from shardemb.planner.rebalance import move_shards, renumbered

_PRECISION = 1.02  # the search ends within 2%, since a smaller gain is not worth more cuts
_BALANCED = 1.05  # a busiest rank within 5% of the mean needs no other tactic
_WORTH_MOVING = 1.1  # a running model is left alone until its busiest rank is 10% above the mean
_SMALL_MEMORY = 64 * 2**20  # no table is cut just to spread fewer bytes than this
_TACTICS = (
    Tactic(),
    Tactic(SECTOR_BYTES, big_first=False, reserve=3),
    Tactic(SECTOR_BYTES, largest_share=0.5),
)
_WHOLE_ROWS = Tactic(min_row_bytes=2**62)


def place_afresh(demands: Sequence[Demand], base: Placement, capacity: float) -> Placement:
    """Add the tables to `base`, with at most `capacity` bytes per rank."""
    placement = _search(demands, base, capacity)
    if placement is None:
        raise ValueError(_does_not_fit(demands, base, capacity))
    return placement


def can_fit(demands: Sequence[Demand], base: Placement, capacity: float) -> bool:
    return base.fullest <= capacity and _any_placement(demands, base, capacity) is not None


def rebalance(now: Placement, capacity: float) -> Placement:
    """Keep `now` if it is good enough, or else repair it, or as a last resort plan afresh."""

    def good_enough(placement: Placement, or_below: float) -> bool:
        bar = max(_WORTH_MOVING * placement.mean_cost, or_below)
        return placement.fullest <= capacity and placement.busiest <= bar

    if good_enough(now, or_below=0):
        return now
    overfull, empty = now.fullest > capacity, Placement(now.setup)
    fresh = (place_afresh if overfull else _search)(list(now.grids), empty, capacity)
    if fresh is None or good_enough(now, or_below=_BALANCED * fresh.busiest):
        return now
    for repaired in _repairs(now, fresh, capacity):
        # Cuts can even the ranks out by raising the mean, so there must also be a real gain.
        gains = overfull or repaired.busiest < now.busiest
        if gains and good_enough(repaired, or_below=_PRECISION * fresh.busiest):
            return repaired
    return renumbered(fresh, now, empty)


def _repairs(now: Placement, fresh: Placement, capacity: float) -> Iterator[Placement]:
    """Better balanced placements, of which each moves more of `now` than the one before."""
    even = _first_memory_limit(list(now.grids), Placement(now.setup), capacity)
    # The limit stays just under the capacity, so an overload too small to be moved still fits.
    memory = min(max(even, fresh.fullest, now.fullest), 0.999 * capacity)
    moved = now
    # A fresh plan shows what can be reached, unless it pays for sums over columns that `now` lacks.
    reachable = fresh.busiest if fresh.latency <= now.latency else 0
    for _ in range(3):  # cuts add work, so the cost limit must follow the mean up
        cost_limit = max(_BALANCED * moved.mean_cost, reachable)
        moved = move_shards(moved, Limits(cost_limit, memory))
        yield moved
        memory = _relaxed(memory, capacity)
    for part in (0.002, 0.02, 0.2):
        partly = _place_some_again(now, capacity, _BALANCED * fresh.busiest, part)
        if partly and partly.busiest <= _WORTH_MOVING * fresh.busiest:
            yield partly


def _place_some_again(
    now: Placement, capacity: float, cost_limit: float, part: float
) -> Placement | None:
    """Move the tables of ranks above `cost_limit`, and the smallest, up to `part` of all bytes."""
    bytes_left, busy = part * sum(demand.stored for demand in now.grids), now.cost > cost_limit
    to_place, rest = [], Placement(now.setup)
    for demand, grid in sorted(now.grids.items(), key=lambda item: item[0].stored):
        bytes_left -= demand.stored
        if bytes_left >= 0 or any(busy[owner].any() for owner, _, _ in demand.charges(grid)):
            to_place.append(demand)
        else:
            rest.put(demand, grid)
    placement = _search(to_place, rest, capacity)
    return placement and renumbered(placement, now, rest)


def _search(demands: Sequence[Demand], base: Placement, capacity: float) -> Placement | None:
    """Raise the memory limit until the tables fit at all, and then balance their cost."""
    memory = _first_memory_limit(demands, base, capacity)
    while (placement := _any_placement(demands, base, memory)) is None:
        if memory >= capacity:
            return None
        memory = min(capacity, 1.5 * memory)
    return _balance(demands, base, placement, memory, capacity) if demands else placement


def _first_memory_limit(demands: Sequence[Demand], base: Placement, capacity: float) -> float:
    """A limit that spreads memory, but not so evenly that it forces cuts for nothing."""
    stored = sum(demand.stored for demand in demands)
    buffers = sum(demand.uncut.memory for demand in demands) - stored
    # Buffers get a wide margin: cuts multiply them, and balancing the cost spreads them anyway.
    mean = (1.25 * (stored + sum(base.memory.tolist())) + 4 * buffers) / len(base.memory)
    harmless = capacity / 2 if capacity < math.inf else _SMALL_MEMORY
    return min(capacity, max(mean, base.fullest, harmless))


def _relaxed(memory: float, capacity: float) -> float:
    """The limit to use once `memory` has stood in the way of a balanced cost."""
    return max(memory, 0.8 * capacity) if capacity < math.inf else memory


def _any_placement(demands: Sequence[Demand], base: Placement, memory: float) -> Placement | None:
    """A placement within `memory`, whatever it costs."""
    limits = Limits(math.inf, memory)
    with_replicas = place_within(demands, base, limits, Tactic())
    return with_replicas or place_within(demands, base, limits, Tactic(replicas=False))


def _balance(
    demands: Sequence[Demand], base: Placement, best: Placement, memory: float, capacity: float
) -> Placement:
    """Improve on `best` by bisecting the cost limit, with finer shards only if they pay."""
    ranks = len(base.cost)
    work = sum(min(demand.uncut.cost, demand.replica.cost * ranks) for demand in demands)
    floor = max(base.mean_cost + work / ranks, base.busiest)
    # If `best` had no room for the replicas that always pay, no cheaper placement will.
    replicas = all(is_replicated(best.grids[d]) for d in demands if d.best_replicated)

    def bisected(tactic: Tactic, high: float, cost_limit: float) -> Placement | None:
        """The best placement that it finds below `high`, starting from `cost_limit`."""
        low, found = floor, None
        while high > low * _PRECISION * (1 + 1e-9):
            placement = place_within(
                demands, base, Limits(cost_limit, memory), tactic._replace(replicas=replicas)
            )
            if placement and placement.busiest < high:
                found, high = placement, placement.busiest
            else:
                low = cost_limit
            # The answer is usually near the floor, so step up from it before halving.
            cost_limit = min(math.sqrt(low * high), low * max(low / floor, _PRECISION) ** 3)
        return found

    for attempt, tactic in enumerate(_TACTICS):
        # At first try for a nearly perfect balance; later, for any gain at all.
        first_limit = best.busiest / _PRECISION if attempt else floor * _PRECISION
        best = bisected(tactic, best.busiest, first_limit) or best
        if best.busiest <= _BALANCED * max(best.mean_cost, base.busiest):
            break
        memory = _relaxed(memory, capacity)
    if latency := best.latency - base.latency:
        with_latency = best.busiest + latency
        best = bisected(_WHOLE_ROWS, with_latency, with_latency / _PRECISION) or best
    return best


def _does_not_fit(demands: Sequence[Demand], base: Placement, capacity: float) -> str:
    """The error message, with a `memory` that is enough."""
    total = sum(base.memory.tolist()) + sum(demand.uncut.memory for demand in demands)
    low, high = capacity, max(capacity, total / len(base.cost))
    while not _any_placement(demands, base, high):
        low, high = high, 1.25 * high
    while high > 1.001 * low:
        middle = (low + high) / 2
        if _any_placement(demands, base, middle):
            high = middle
        else:
            low = middle
    # Greedy placement may fail under a larger limit, so the rounded figure itself must be tried.
    high = _rounded_up(high)
    while not _any_placement(demands, base, high):
        high = _rounded_up(high * 1.0001)
    return (
        f"the tables don't fit on {counted(len(base.memory), 'rank')} of {format_bytes(capacity)}: "
        f"with optimizer state and buffers they need {format_bytes(high)} per rank, "
        f"which is {format_bytes(high - capacity)} more"
    )


def _rounded_up(size: float) -> int:
    """To the three digits that `format_bytes` shows."""
    last_digit: int = 10 ** max(0, len(str(math.ceil(size))) - 3)
    return -(-math.ceil(size) // last_digit) * last_digit
