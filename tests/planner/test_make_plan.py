"""`make_plan` on tables and models. test_planner.py has the planner itself."""

import pytest
import torch
from torch import nn
from workers import on_ranks

import shardemb
from shardemb import Grid, Table
from shardemb.checkpoint.names import distinct_tables, named_tables
from shardemb.layout.plan import estimates_of
from shardemb.planner.make_plan import _measured_loads
from shardemb.planner.tables import plan_tables

CPU = ("cpu", "cuda")


def test_every_argument_reaches_the_planner():
    tables = [Table("user", 40_000_000, 128), Table("item", 3_000_000, 128, ids_per_sample=20)]
    options = {"batch_size": 512, "memory": "20GB", "ranks_per_node": 2, "optimizer": "adam"}
    plan = shardemb.make_plan(iter(tables), 8, **options)
    assert plan.to_json() == plan_tables(tables, 8, **options).to_json()


def test_what_has_no_tables_or_no_measurements_is_refused():
    for error, message, given, measured in (
        (TypeError, "not a Table", Table("t", 1, 1), False),
        (ValueError, "no embedding tables", nn.Linear(1, 1), False),
        (ValueError, "needs a sharded model", nn.Embedding(1, 1), True),
    ):
        with pytest.raises(error, match=message):
            shardemb.make_plan(given, 2, batch_size=1, measured=measured)


def layout_of(model):
    return {spec.name: table.grid for table, spec in distinct_tables(model).items()}


@on_ranks(2, kernels=CPU)
def test_its_names_are_those_of_parallelize_and_reshard(on):
    with torch.device("meta"):
        inner = nn.Sequential(nn.EmbeddingBag(20_000, 16), nn.Embedding(20_000, 16))
        inner[1].weight = inner[0].weight
        models = nn.ModuleDict({"a": nn.Embedding(5, 4), "b": inner}), nn.Embedding(9, 2)
    for model, names in zip(models, (["a", "b.0"], ["embedding"]), strict=True):
        plan = shardemb.make_plan(model, 2, batch_size=64)
        model = shardemb.parallelize(model, plan, device=on.device)
        assert list(plan) == names and layout_of(model) == dict(plan)
        shardemb.reshard(model, "row")
        plan = shardemb.make_plan(model, 2, batch_size=64)
        shardemb.reshard(model, plan)
        assert layout_of(model) == dict(plan)
        if on.rank == 1:  # alone, and for a job of another size
            assert list(shardemb.make_plan(model, 5, batch_size=64)) == names
            assert shardemb.make_plan(model, 2, batch_size=64).world_size == 2


@pytest.mark.parametrize("static", [False, True])
@on_ranks(2, kernels=CPU)
def test_loads_count_each_id_once_under_any_layout(on, static):
    layout = {"a": "row", "b": "column", "c": "replicate"}
    tables = [Table(name, 10, 4) for name in layout]
    model = nn.ModuleDict(
        {
            "all": shardemb.EmbeddingCollection(tables, layout, static_shapes=static),
            "history": shardemb.Embedding(10, 4, sharding="table"),
        }
    ).to(on.device)
    assert _measured_loads(model, distinct_tables(model)) == {}
    ids = torch.tensor([[0, 1, 2, 9]] * 3, device=on.device)
    model["all"](dict.fromkeys(layout, ids))
    model["history"](ids)
    assert _measured_loads(model, distinct_tables(model)) == {
        "all.a": [3, 1],
        "all.b": [4],
        "all.c": [4],
        "history": [4],
    }


@on_ranks(2, kernels=CPU)
def test_measured_loads_rebalance_a_running_model(on):
    layout = {
        name: Grid([20_000], [32], [[rank]])
        for name, rank in zip("abcd", (0, 0, 1, 1), strict=True)
    }
    tables = [Table(name, 20_000, 32) for name in layout]
    model = shardemb.EmbeddingCollection(tables, layout, device=on.device)
    batch = {
        name: torch.randint(20_000, (64, 50 if name in "ab" else 1), device=on.device)
        for name in layout
    }

    def imbalance():
        with torch.no_grad():
            model(batch)
        served = model.statistics().ids_served
        return max(served) * 2 / sum(served)

    assert imbalance() > 1.9
    assert dict(shardemb.make_plan(model, 2, batch_size=1024)) == layout
    shardemb.reshard(model, shardemb.make_plan(model, 2, batch_size=1024, measured=True))
    assert imbalance() < 1.15
    assert sum(table.grid == layout[name] for name, table in named_tables(model).items()) >= 2


LARGE = [
    Table("hot", 10_000_000, 128, ids_per_sample=50),
    Table("cold", 20_000_000, 128),
    Table("warm", 20_000_000, 128, ids_per_sample=5),
    shardemb.KeyedTable("keys", 128, expected_keys=1_000_000, ids_per_sample=3),
]


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    ("memory", "host_memory", "offloaded"),
    [
        (30e9, 30e9, ()),
        (20e9, 30e9, ("cold",)),
        (12e9, 30e9, ("cold", "warm")),
        (13.5e9, 16e9, ("hot", "cold", "keys")),
    ],
)
def test_the_tables_with_the_fewest_ids_per_byte_go_to_the_host(
    ranks, memory, host_memory, offloaded
):
    limits = {"memory": memory / ranks, "host_memory": host_memory / ranks}
    plan = shardemb.make_plan(LARGE, ranks, batch_size=64, **limits)
    assert plan.offloaded == offloaded
    on_host = sum(table.rows * 516 for table in LARGE if table.name in offloaded)
    assert sum(rank.host_memory for rank in estimates_of(plan)) == on_host
    assert max(rank.memory for rank in estimates_of(plan)) <= limits["memory"]
    read = shardemb.Plan.from_json(plan.to_json())
    assert (read, str(read)) == (plan, str(plan))
    assert (" host\n" in f"{plan}\n") == ('"version": 2' in plan.to_json()) == bool(offloaded)


def test_an_offloaded_table_is_charged_its_cache_and_must_fit_the_host():
    def fullest(**options):
        table = Table("a", 10_000_000, 128, ids_per_sample=0, **options)
        plan = shardemb.make_plan([table], 2, batch_size=1, host_memory="3GB")
        return max(rank.memory for rank in estimates_of(plan))

    assert fullest(offload="cpu") == pytest.approx(500_000 * (516 + 8))
    assert fullest(offload="cpu", cache="1GB") == pytest.approx(1e9)
    assert fullest(offload="/scratch", cache=0) == 0
    with pytest.raises(ValueError, match="need 5.16 GB of host memory per rank"):
        fullest(offload="cpu", dtype=torch.float64)
    with pytest.raises(ValueError, match="don't fit on 1 rank"):
        shardemb.make_plan(LARGE, 1, batch_size=1, memory="2GB", host_memory="1TB")
