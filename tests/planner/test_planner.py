import random
import re
import runpy
from dataclasses import replace

import pytest
import torch
from support import ROOT

from shardemb.layout.grid import (
    Grid,
    by_column,
    by_row,
    cells,
    check_fits,
    is_replicated,
    on_rank,
    rectangles_of,
    replicated,
)
from shardemb.layout.plan import estimates_of
from shardemb.layout.table import MAX_SHARD_ROWS, TABLE_DTYPES, Table
from shardemb.layout.units import parse_memory
from shardemb.planner import greedy
from shardemb.planner.tables import plan_tables

DCNV2 = runpy.run_path(str(ROOT / "benchmarks/workloads.py"))["DCNV2"]
DCNV2_ROWS = [table.rows for table in DCNV2]
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def plan_for(tables, world_size, batch_size=1024, **options):
    return plan_tables(tables, world_size, batch_size=batch_size, **options)


def busiest(plan):
    return max(rank.cost for rank in estimates_of(plan))


def imbalance(plan):
    return busiest(plan) * plan.world_size / sum(rank.cost for rank in estimates_of(plan))


def fullest(plan):
    return max(rank.memory for rank in estimates_of(plan))


def weight_bytes(tables, plan, rank):
    return sum(r.size * t.dtype.itemsize for t in tables for r in rectangles_of(plan[t.name], rank))


def moved_values(before, after):
    return sum(
        cell.rectangle.size
        - sum(cell.rectangle.intersect(r).size for r in rectangles_of(before[name], cell.owner))
        for name, grid in after.items()
        for cell in cells(grid, after.world_size)
    )


def random_tables(rng, count):
    return [
        Table(
            f"t{i}",
            rng.choice([0, 1, int(10 ** rng.uniform(0, 8)), int(10 ** rng.uniform(4, 10))]),
            rng.choice([0, 1, 3, 16, 33, 64, 128, 4100]),
            pooling=rng.choice(["sum", "mean", None]),
            features=[f"f{i}.{j}" for j in range(rng.randint(1, 3))],
            dtype=rng.choice(TABLE_DTYPES),
            max_norm=rng.choice([None, None, 1.0]),
            ids_per_sample=rng.choice([None, 0, 0.1, 5, 200]),
        )
        for i in range(count)
    ]


def assert_valid(plan, tables, memory=None):
    assert list(plan) == [table.name for table in tables]
    for table in tables:
        check_fits(plan[table.name], table.name, table.rows, table.dim, plan.world_size)
        assert max(plan[table.name].rows) <= MAX_SHARD_ROWS
    for rank, estimate in enumerate(estimates_of(plan)):
        assert weight_bytes(tables, plan, rank) <= estimate.memory * (1 + 1e-12)
        assert memory is None or estimate.memory <= memory


@pytest.mark.parametrize("world_size", [8, 64, 128])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_dcnv2_is_balanced(world_size, optimizer):
    for batch_size in (512, 2048, 8192):
        plan = plan_for(DCNV2, world_size, batch_size, memory="80GB", optimizer=optimizer)
        assert_valid(plan, DCNV2, 80e9)
        assert imbalance(plan) <= 1.1
        assert all(is_replicated(plan[t.name]) for t in DCNV2 if t.rows < 200)
        assert all(width >= 8 and width % 4 == 0 for g in plan.values() for width in g.columns)


@pytest.mark.parametrize("world_size", [8, 64, 128])
def test_dcnv2_is_cheaper_than_any_one_kind_of_layout(world_size):
    ranks = range(world_size)
    planned = busiest(plan_for(DCNV2, world_size, memory="80GB"))
    for grids in (
        {t.name: by_row(t.rows, t.dim, ranks) for t in DCNV2},
        {t.name: by_column(t.rows, t.dim, ranks) for t in DCNV2},
        {t.name: on_rank(t.rows, t.dim, i % world_size) for i, t in enumerate(DCNV2)},
    ):
        assert planned < 0.75 * busiest(plan_for(DCNV2, world_size, fixed=grids))


def test_the_cost_model_by_hand():
    table = Table("a", 1000, 64, ids_per_sample=10)
    plan = plan_for([table], 2, 100, fixed={"a": on_rank(1000, 64, 1)}, optimizer="sgd")
    wire = 200 * (10 * 4 + 4 + 2 * 256)
    lookups = 200 * 10 * (4 * 256 + 128)
    assert estimates_of(plan) == (
        (0, 0, 0),
        (256_000 + wire, pytest.approx(wire / 2 / 200e9 + (wire + lookups) / 2e12 + 2 * 50e-9), 0),
    )


@pytest.mark.parametrize(
    ("optimizer", "dtype", "row_bytes"),
    [
        ("sgd", torch.bfloat16, 20),
        ("adagrad", torch.bfloat16, 60),
        ("rowwise_adagrad", torch.float32, 44),
        ("rowwise_adagrad", torch.float64, 88),
        ("adam", torch.float32, 120),
    ],
)
def test_counts_optimizer_state(optimizer, dtype, row_bytes):
    plan = plan_for([Table("a", 10**8, 10, dtype=dtype)], 1, 1, optimizer=optimizer)
    assert fullest(plan) == pytest.approx(row_bytes * 10**8)


def test_slow_links_cost_more():
    assert busiest(plan_for(DCNV2, 16, ranks_per_node=2)) > 1.5 * busiest(
        plan_for(DCNV2, 16, ranks_per_node=16)
    )


def test_one_rank_holds_every_table_whole():
    assert dict(plan_for(DCNV2, 1)) == {t.name: on_rank(t.rows, t.dim, 0) for t in DCNV2}
    assert len(plan_for([], 4)) == 0


def test_cuts_suit_the_table():
    def grid(**fields):
        return plan_for([Table("a", 10**6, 128, **fields)], 4, optimizer="sgd")["a"]

    assert grid() == by_row(10**6, 128, range(4))
    assert grid(ids_per_sample=3) == by_column(10**6, 128, range(4))
    assert grid(pooling=None) == by_row(10**6, 128, range(4))
    assert grid(ids_per_sample=500) == by_row(10**6, 128, range(4))


@pytest.mark.parametrize(
    ("optimizer", "max_norm", "batch_size", "cut"),
    [
        ("sgd", None, 1024, by_column),
        ("rowwise_adagrad", None, 1024, by_row),
        ("sgd", 1.0, 1024, by_row),
        ("rowwise_adagrad", None, 65536, by_column),
    ],
)
def test_a_cut_by_column_must_pay_for_the_exchange_of_norms(optimizer, max_norm, batch_size, cut):
    table = Table("a", 10**6, 128, ids_per_sample=3, max_norm=max_norm)
    plan = plan_for([table], 4, batch_size, optimizer=optimizer, memory="80GB")
    assert plan["a"] == cut(10**6, 128, range(4))


def test_static_shapes_make_a_cut_by_row_dear():
    plan = plan_for([Table("a", 10**6, 128, pooling=None)], 4, 8192, static_shapes=True)
    assert plan["a"] == by_column(10**6, 128, range(4))


def test_tables_that_balance_whole_are_not_cut():
    plan = plan_for([Table(f"t{i}", 10**6, 128) for i in range(16)], 8)
    assert sorted(grid.owners for grid in plan.values()) == [((i // 2,),) for i in range(16)]


def test_max_norm_is_never_replicated():
    plan = plan_for([Table("a", 40, 32), Table("b", 40, 32, max_norm=1.0)], 4)
    assert is_replicated(plan["a"])
    assert not is_replicated(plan["b"])


def test_a_big_cold_table_is_spread_without_a_memory_limit():
    tables = [Table("cold", 10**8, 64, ids_per_sample=0.01)]
    tables += [Table(f"hot{i}", 10**5, 64, ids_per_sample=50) for i in range(8)]
    plan = plan_for(tables, 8)
    assert fullest(plan) < 1.35 * 10**8 * 64 * 4 / 8
    assert imbalance(plan) <= 1.1


@pytest.mark.parametrize("world_size", [1, 2, 300])
def test_no_shard_is_too_tall(world_size):
    tables = [Table("a", 2**40, 1), Table("b", 2**32, 64), Table("c", 2**33, 0)]
    assert_valid(plan_for(tables, world_size), tables)


def test_fixed_tables_stay_and_count():
    tables = [Table(name, 10**6, 64) for name in "abc"]
    fixed = {"a": on_rank(10**6, 64, 1), "b": on_rank(10**6, 64, 0)}
    assert dict(plan_for(tables, 3, fixed=fixed)) == fixed | {"c": on_rank(10**6, 64, 2)}


@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_says_how_much_memory_is_missing(world_size):
    with pytest.raises(ValueError, match="don't fit on . ranks? of 10 GB") as caught:
        plan_for(DCNV2, world_size, memory="10GB")
    sizes = re.search("need (.*) per rank, which is (.*) more", str(caught.value)).groups()
    needed, missing = map(parse_memory, sizes)
    assert missing == pytest.approx(needed - 10e9, rel=0.01)
    assert needed == pytest.approx(sum(DCNV2_ROWS) * 129 * 4 / world_size, rel=0.02)
    assert_valid(plan_for(DCNV2, world_size, memory=needed), DCNV2, needed)


def test_replicas_give_way_when_memory_is_short():
    tables = [Table(f"t{i}", 900, 64) for i in range(16)]
    roomy = plan_for(tables, 16, 8192, optimizer="adam")
    assert all(map(is_replicated, roomy.values()))
    memory = fullest(roomy) - 1000
    tight = plan_for(tables, 16, 8192, optimizer="adam", memory=memory)
    assert_valid(tight, tables, memory)
    assert imbalance(tight) <= 1.1


@pytest.mark.parametrize("memory", [None, "3GB"])
def test_big_cold_and_small_hot_tables_share_ranks(memory):
    tables = [Table(f"big{i}", 10**7, 64) for i in range(4)]
    tables += [Table(f"hot{i}", 10**5, 64, ids_per_sample=60) for i in range(2)]
    plan = plan_for(tables, 4, memory=memory)
    assert_valid(plan, tables, 3.4e9)
    assert imbalance(plan) <= 1.1


@pytest.mark.parametrize("seed", range(40))
def test_random_models(seed):
    rng = random.Random(seed)
    tables, world_size = random_tables(rng, rng.randint(1, 12)), rng.choice([1, 2, 3, 8, 33])
    options = {"batch_size": rng.choice([1, 4096]), "optimizer": rng.choice(OPTIMIZERS)}
    plan = plan_for(tables, world_size, **options)
    assert_valid(plan, tables)
    assert plan_for(tables, world_size, **options).to_json() == plan.to_json()
    assert plan_for(tables, world_size, current=plan, **options) == plan

    loads = {n: [rng.choice([0, 1, 80]) for rows in g.rows if rows] for n, g in plan.items()}
    running = {"current": plan, "loads": loads, **options}
    rebalanced = plan_for(tables, world_size, **running)
    assert_valid(rebalanced, tables)
    assert busiest(rebalanced) <= busiest(plan_for(tables, world_size, fixed=plan, **running))

    memory = max(1, int(fullest(plan) * rng.uniform(0.6, 1.1)))
    try:
        tight = plan_for(tables, world_size, memory=memory, **running)
    except ValueError as error:
        memory = parse_memory(re.search("need (.*) per rank", str(error))[1])
        tight = plan_for(tables, world_size, memory=memory, **running)
    assert_valid(tight, tables, memory)


def test_the_work_grows_in_proportion_to_the_tables_and_ranks(monkeypatch):
    """Work is the number of ranks that are looked at. Small groups keep the test quick."""
    place, looked_at = greedy._place, []

    def counting(demand, placement, among, *rest):
        looked_at.append(len(placement.cost[among]))
        return place(demand, placement, among, *rest)

    monkeypatch.setattr(greedy, "_GROUP_SIZE", 64)
    monkeypatch.setattr(greedy, "_place", counting)
    work = []
    for copies in (2, 16):
        tables = [replace(t, name=f"{t.name}.{i}") for t in DCNV2 for i in range(copies)]
        plan = plan_for(tables, 32 * copies, memory="80GB")
        assert fullest(plan) <= 80e9 and imbalance(plan) <= 1.1
        work.append(sum(looked_at))
        looked_at.clear()
    assert work[1] < 2 * 8 * work[0]  # and not 8 * 8 times


def test_only_a_large_search_shows_its_progress(capsys):
    for world_size, shown in ((64, False), (5000, True)):
        plan_for([Table("a", 10**5, 16)], world_size)
        assert ("Trying a placement" in capsys.readouterr().err) == shown


def test_a_balanced_layout_stays_as_it_is():
    current = {t.name: by_column(t.rows, t.dim, range(8)) for t in DCNV2}
    assert dict(plan_for(DCNV2, 8, current=current)) == current


def test_rebalancing_moves_the_small_hot_tables():
    tables = [Table(f"big{i}", 10**7, 64) for i in range(4)]
    tables += [Table(f"small{i}", 10**5, 64) for i in range(8)]
    current = {t.name: on_rank(t.rows, 64, i % 4) for i, t in enumerate(tables)}
    plan = plan_for(tables, 4, current=current, loads={"small0": [60], "small4": [60]})
    assert imbalance(plan) <= 1.1
    assert 0 < moved_values(current, plan) <= 2 * 10**5 * 64


def test_rebalancing_splits_a_hot_row_block():
    table = Table("a", 4 * 10**6, 64, pooling=None)
    current = {"a": Grid([10**6, 0, 10**6, 10**6, 10**6], [64], [[0], [0], [1], [2], [3]])}
    plan = plan_for([table], 4, current=current, loads={"a": [1, 1, 37, 1]})
    assert imbalance(plan) <= 1.1
    hot = cells(current["a"], 4)[2].rectangle
    held = [sum(r.intersect(hot).size for r in rectangles_of(plan["a"], k)) for k in range(4)]
    assert max(held) < 0.3 * hot.size
    assert moved_values(current, plan) < 0.8 * hot.size


@pytest.mark.parametrize("world_size", [8, 64, 128])
def test_rebalancing_dcnv2_moves_little(world_size):
    current = plan_for(DCNV2, world_size, memory="80GB")
    loads = {"t22": [30 * rows / DCNV2_ROWS[22] for rows in current["t22"].rows]}
    assert imbalance(plan_for(DCNV2, world_size, fixed=current, current=current, loads=loads)) > 1.3
    plan = plan_for(DCNV2, world_size, memory="80GB", current=current, loads=loads)
    assert imbalance(plan) <= 1.1
    assert moved_values(current, plan) < 0.02 * sum(DCNV2_ROWS) * 128


def test_rebalancing_meets_a_memory_limit_that_replicas_break():
    tables = [Table("a", 10**7, 64), Table("b", 10**7, 64), Table("c", 10**7, 64)]
    current = {"a": replicated(10**7, 64), "b": on_rank(10**7, 64, 2), "c": on_rank(10**7, 64, 0)}
    plan = plan_for(tables, 3, memory="3GB", current=current)
    assert_valid(plan, tables, 3e9)
    assert (plan["b"], plan["c"]) == (current["b"], current["c"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"world_size": 0}, ValueError, "world_size"),
        ({"batch_size": 1.5}, TypeError, "batch_size"),
        ({"ranks_per_node": 0}, ValueError, "ranks_per_node"),
        ({"optimizer": "lion"}, ValueError, "optimizer must be one of"),
        ({"memory": "80 Gigs"}, ValueError, "memory"),
        ({"memory": float("nan")}, ValueError, "memory"),
        ({"memory": True}, TypeError, "memory"),
        ({"tables": ["a"]}, TypeError, "Tables"),
        ({"tables": [Table("a", 1, 1)] * 2}, ValueError, "two tables are named 'a'"),
        ({"tables": [Table("a", 1, 1, ids_per_sample=1e300)]}, ValueError, "ids_per_sample"),
    ],
)
def test_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        plan_for(**{"tables": [Table("a", 9, 4)], "world_size": 2} | options)


@pytest.mark.parametrize(
    ("size", "count"),
    [("80GB", 80e9), (" 1.5 GiB", 1.5 * 2**30), ("512m", 512e6), ("8e10", 8e10), (7, 7)],
)
def test_memory_sizes(size, count):
    assert parse_memory(size) == count


def test_more_memory_than_a_float_holds():
    assert plan_for(DCNV2, 2, memory=10**400) == plan_for(DCNV2, 2, memory="1000PB")
