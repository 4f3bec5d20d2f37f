"""The planner's speed, the balance that it reaches, and how much rebalancing moves."""

import random
import statistics
import time

from workloads import DCNV2

from shardemb.layout.grid import cells, rectangles_of
from shardemb.layout.plan import estimates_of
from shardemb.layout.table import Table
from shardemb.planner.tables import plan_tables

BATCH_SIZE = 2048


def random_tables(count, seed=0):
    rng = random.Random(seed)
    return [
        Table(
            f"t{i}",
            rows=int(10 ** rng.uniform(1, 8)),
            dim=rng.choice([16, 32, 64, 128, 256]),
            pooling=rng.choice(["sum", "sum", "sum", None]),
            ids_per_sample=int(10 ** rng.uniform(0, 2)),
        )
        for i in range(count)
    ]


def above_mean(plan):
    costs = [rank.cost for rank in estimates_of(plan)]
    return max(costs) / statistics.mean(costs) - 1


def moved_part(before, after):
    moved = sum(
        cell.rectangle.size
        - sum(cell.rectangle.intersect(r).size for r in rectangles_of(before[name], cell.owner))
        for name, grid in after.items()
        for cell in cells(grid, after.world_size)
    )
    return moved / sum(sum(grid.rows) * sum(grid.columns) for grid in after.values())


def report_plan(label, tables, ranks, memory):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        plan = plan_tables(tables, ranks, batch_size=BATCH_SIZE, memory=memory)
        seconds.append(time.process_time() - start)
    print(
        f"| {label} | {ranks:,} | {memory or 'not given'} | {statistics.median(seconds):.3f} s "
        f"| {above_mean(plan):.1%} |"
    )


def report_rebalancing(ranks):
    """Triple the ids of each table in turn, and report on those that upset the balance."""
    options = {"batch_size": BATCH_SIZE, "memory": "80GB"}
    current = plan_tables(DCNV2, ranks, **options)
    moved, imbalances = [], []
    for table in DCNV2:
        per_row = 3 * table.ids_per_sample / table.rows
        loads = {table.name: [per_row * rows for rows in current[table.name].rows]}
        plan = plan_tables(DCNV2, ranks, current=current, loads=loads, **options)
        imbalances.append(above_mean(plan))
        if plan != current:
            moved.append(moved_part(current, plan))
    print(
        f"| {ranks} | {len(moved)} | {statistics.median(moved):.1%} | {max(moved):.1%} "
        f"| {max(imbalances):.1%} |"
    )


def main():
    print("| Tables | Ranks | Memory | CPU time | Busiest above mean |\n|---|---|---|---|---|")
    for ranks in (8, 64, 128):
        report_plan("DCNv2", DCNV2, ranks, "80GB")
    report_plan("8 random", random_tables(8), 4, None)
    for memory in ("80GB", "12GB", None):
        report_plan("1,000 random", random_tables(1000), 1024, memory)
    print("\n| Ranks | Cases that move | Median moved | Most moved | Worst above mean |")
    print("|---|---|---|---|---|")
    for ranks in (8, 64, 128):
        report_rebalancing(ranks)


if __name__ == "__main__":
    main()
