"""A step sends little more than it must, and what the planner expects."""

import runpy

import pytest
import torch
from calls import Calls
from support import ROOT, data_path
from workers import on_ranks

import shardemb
from shardemb.layout.grid import cells
from shardemb.layout.plan import estimates_of
from shardemb.planner.tables import plan_tables

alike = runpy.run_path(str(ROOT / "benchmarks/workloads.py"))["alike"]
TARGET, ID_BYTES = 1.15, 4


def bytes_of_a_step(on, module, batch):
    """Over all ranks."""
    out = module({name: ids.to(on.device) for name, ids in batch.items()})
    sum(rows.sum() for _, rows in out.items()).backward()
    return sum(module.statistics(reset=True).bytes_sent)


def foreign_blocks(on, module, table):
    return [
        c.rectangle
        for c in cells(module.held_tables()[table].table.grid, on.size)
        if c.owner != on.rank
    ]


def within(ids, rows):
    return (ids >= rows.start) & (ids < rows.stop)


def over_ranks(on, count):
    total = torch.tensor(float(count), dtype=torch.float64, device=on.device)
    torch.distributed.all_reduce(total)
    return total.item()


def least_for_distinct(on, module, ids_by_table):
    """Each distinct id that another rank owns, and its row once each way."""
    return over_ranks(
        on,
        sum(
            within(ids.unique(), rows).sum() * (ID_BYTES + 2 * 4 * len(columns))
            for table, ids in enumerate(ids_by_table)
            for rows, columns in foreign_blocks(on, module, table)
        ),
    )


@on_ranks(2, 3, kernels=["cpu", "cuda"])
@pytest.mark.parametrize("sharding", ["table", "row", "column"])
@pytest.mark.parametrize("pooling", ["sum", None])
def test_zipf_ids_travel_once(on, sharding, pooling):
    workload = alike(4, 20_000, 48, 2048, 1)
    tables = [
        shardemb.Table(f"t{n}", 20_000, 48, pooling=pooling, features=[f"a{n}", f"b{n}"])
        for n in range(2)
    ]
    module = shardemb.EmbeddingCollection(tables, sharding, device=on.device)
    ids = workload.draw(1.05, torch.device("cpu"), seed=on.rank)[0].ids.view(2, 2, -1)
    batch = {f"{f}{n}": ids[n, at] for n in range(2) for at, f in enumerate("ab")}
    assert 1 <= bytes_of_a_step(on, module, batch) / least_for_distinct(on, module, ids) <= TARGET


@on_ranks(2, kernels=["cpu", "cuda"])
@pytest.mark.parametrize("sharding", ["table", "row"])
def test_the_items_of_real_histories_travel_once(on, sharding):
    lines = data_path("beauty.txt").read_text().splitlines()[256 * on.rank :][:256]
    histories = [([0] * 50 + list(map(int, line.split()[1:])))[-50:] for line in lines]
    ids = torch.tensor(histories)
    table = shardemb.Table("item", 12_102, 64, pooling=None, padding_idx=0)
    module = shardemb.EmbeddingCollection([table], sharding, device=on.device)
    sent = bytes_of_a_step(on, module, {"item": ids})
    assert 1 <= sent / least_for_distinct(on, module, [ids]) <= TARGET


@on_ranks(6, kernels=["cpu"])
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_an_owner_answers_only_for_the_bags_that_have_its_ids(on, pooling):
    table = shardemb.Table("t", 60_000, 32, pooling=pooling)
    module = shardemb.EmbeddingCollection([table], "row")
    ids = torch.randint(60_000, (1024, 2), generator=torch.Generator().manual_seed(on.rank))
    parts = sum(within(ids, rows).any(1).sum() for rows, _ in foreign_blocks(on, module, 0))
    assert 1 <= bytes_of_a_step(on, module, {"t": ids}) / over_ranks(on, parts * 2 * 128) <= TARGET


@on_ranks(3, kernels=["cpu", "cuda"])
@pytest.mark.parametrize("sharding", ["table", "row", "column"])
@pytest.mark.parametrize("static", [False, True])
def test_the_planner_predicts_the_bytes_of_a_step(on, sharding, static):
    """It counts a rank's own share among an owner's buffers, but that isn't sent."""
    generator = torch.Generator().manual_seed(on.rank)
    for rows, length, options in [
        (300, 1, {}),
        (2000, 1, {"dtype": torch.bfloat16}),
        (50_000, 1, {}),
        (3000, 4, {"pooling": None}),
        (50_000, 2, {}),
        (50_000, 20, {}),
    ]:
        table = shardemb.Table("t", rows, 48, ids_per_sample=length, **options)
        module = shardemb.EmbeddingCollection(
            [table], sharding, device=on.device, static_shapes=static
        )
        ids = torch.randint(rows, (1024, length), generator=generator)
        fixed = {"t": module.held_tables()[0].table.grid}
        plan = plan_tables(
            [table], 3, batch_size=1024, optimizer="sgd", static_shapes=static, fixed=fixed
        )
        buffers = sum(rank.memory for rank in estimates_of(plan)) - rows * 48 * table.dtype.itemsize
        sent = bytes_of_a_step(on, module, {"t": ids})
        assert sent == pytest.approx(buffers * 2 / 3, rel=0.06), table


@pytest.mark.parametrize("sharding", ["row", "column", "replicate"])
@on_ranks(2)
def test_statistics_count_all_that_a_modules_calls_send(on, sharding):
    table = shardemb.EmbeddingBag(40, 8, 1.0, mode="sum", sharding=sharding, device=on.device)
    ids = torch.arange(12, device=on.device).view(4, 3)
    query, weights = (torch.ones(4, n, device=on.device, requires_grad=True) for n in (8, 3))
    for call in (
        lambda: table(ids, per_sample_weights=weights).sum().backward(),
        lambda: table.scores(query).sum().backward(),
        lambda: table.full_weight().sum().backward(),
        lambda: table.cross_entropy(query, ids[:, 0]).backward(),
        lambda: table.topk(query, 3),
    ):
        table.statistics(reset=True)
        with Calls() as calls:
            call()
        assert table.statistics().bytes_sent[on.rank] == calls.bytes_to_others(on.rank) > 0
