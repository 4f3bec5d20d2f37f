"""`softcap`, `normalize` and nested queries, against torch's own operations."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from reference import random_sharding
from support import assert_close
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table
from shardemb.retrieval import blocks


def nested(values, lengths):
    offsets = torch.tensor([0, *lengths], device=values.device).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def table_of(on, weight, sharding="row"):
    return shardemb.Embedding.from_pretrained(weight.to(on.device), freeze=False, sharding=sharding)


def assert_as_torch(on, rng, rows, dtype, options):
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    weight, bias, *queries = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in [(rows, 6), (rows,), *[(5, 6)] * on.size]
    )
    targets = torch.randint(-1, rows, (on.size, 5), generator=generator)
    table = table_of(on, weight, random_sharding(rng, Table("t", rows, 6), on.size))
    shared = {"ignore_index": -1, "label_smoothing": rng.choice([0, 0.1]), "reduction": "sum"}
    ours = [t.to(on.device, copy=True).requires_grad_() for t in (queries[on.rank], bias)]
    loss = table.cross_entropy(
        ours[0], targets[on.rank].to(on.device), bias=ours[1], **shared, **options
    )
    loss.backward()
    weight = weight.double().requires_grad_()
    for rank in range(on.size):
        theirs = [t.double().clone().requires_grad_() for t in (queries[rank], bias)]
        scores = F.linear(
            theirs[0], F.normalize(weight) if options["normalize"] else weight, theirs[1]
        )
        if cap := options["softcap"]:
            scores = cap * (scores / cap).tanh()
        (expected := F.cross_entropy(scores, targets[rank], **shared)).backward()
        for found, wanted in zip(
            (loss, *(t.grad for t in ours)), (expected, *(t.grad for t in theirs)), strict=True
        ):
            if rank == on.rank:
                assert_close(found, wanted, dtype)
    assert_close(torch.cat([table.weight.grad]), weight.grad / on.size, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@on_ranks(1, 2)
def test_the_loss_and_its_gradients(on, dtype):
    rng = random.Random(str(dtype))
    with mock.patch.dict(blocks.BLOCK_LIMITS, cpu=(3, 60, 200), cuda=(3, 60, 200)):
        for softcap, normalize in ((2, False), (None, True), (1.5, True), (1e6, False)):
            assert_as_torch(on, rng, 37, dtype, {"softcap": softcap, "normalize": normalize})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_long_lines_on_each_instruction_set(device, dtype):
    on = mock.Mock(rank=0, size=1, device=device)
    assert_as_torch(on, random.Random(0), 4500, dtype, {"softcap": 3.0, "normalize": False})


@on_ranks(2)
def test_a_row_of_zeros_and_an_infinite_bias_are_as_in_torch(on):
    weight = torch.tensor([[0.0, 0], [3, 4], [1, 0]], dtype=torch.float64, requires_grad=True)
    query, bias = weight.new_tensor([[1, 2]]), weight.new_tensor([0, 0, -torch.inf])
    target, table = torch.tensor([1]), table_of(on, weight.detach())
    given = (t.to(on.device) for t in (query, target))
    table.cross_entropy(*given, bias=bias.to(on.device), softcap=2, normalize=True).backward()
    F.cross_entropy(2 * (F.linear(query, F.normalize(weight), bias) / 2).tanh(), target).backward()
    torch.testing.assert_close(torch.cat([table.weight.grad]).cpu(), weight.grad)


@pytest.mark.parametrize("is_keyed", [False, True])
@on_ranks(1, 2)
def test_rankings_by_cosine(on, is_keyed):
    torch.manual_seed(0)
    weight, query = torch.randn(30, 8) * torch.rand(30, 1), torch.randn(30, 8).to(on.device)
    spec, ids = (
        KeyedTable("a", 8) if is_keyed else Table("a", 30, 8),
        torch.arange(30, device=on.device),
    )
    tables = EmbeddingCollection([spec], "column", device=on.device)
    if is_keyed:
        tables.upsert("a", ids, weight)
    else:
        tables.load_state_dict({"a.weight": weight})
    expected = (query.cpu() @ F.normalize(weight).T).sort(descending=True)
    scores, best = tables.topk("a", query, 4, normalize=True)
    assert_close(scores, expected.values[:, :4])
    assert torch.equal(best.cpu(), expected.indices[:, :4])
    places = tables.rank("a", query, ids, normalize=True)
    assert torch.equal(places.cpu(), 1 + expected.indices.argsort().diagonal())


@on_ranks(1, 2, kernels=["cpu", "cuda"])
def test_nested_queries_targets_and_exclusions(on):
    torch.manual_seed(0)
    table, lengths = table_of(on, torch.randn(20, 4)), [2, 0, 3 - on.rank]
    ids = torch.arange(sum(lengths), device=on.device)
    query, target, flat = table(nested(ids, lengths)), nested(ids + 1, lengths), table(ids)
    losses = table.cross_entropy(query, target, reduction="none")
    assert losses.shape == query.shape[:2]
    assert_close(losses.values(), table.cross_entropy(flat, ids + 1, reduction="none"))
    gradients = [
        torch.cat(torch.autograd.grad(table.cross_entropy(*given), table.weight))
        for given in ((query, target), (flat, ids + 1))
    ]
    assert_close(*gradients)
    for scores in (table.scores(query), F.linear(query, table.weight)):
        assert_close(scores.values(), table.scores(flat))
    seen = torch.stack([ids, ids + 2], 1)
    expected = table.topk(flat, 3, exclude=seen)[1]
    for exclude in (nested(seen, lengths), nested(seen.flatten(), [2] * len(ids))):
        assert torch.equal(table.topk(query, 3, exclude=exclude)[1].values(), expected)
        places = table.rank(query, target, exclude=exclude).values()
        assert torch.equal(places, table.rank(flat, ids + 1, exclude=seen))
    assert torch.equal(table.topk(flat, 3, exclude=exclude)[1], expected)
    by_sequence = nested(torch.arange(17, device=on.device), [8, 1, 8])
    own = torch.stack([torch.arange(8) + (0 if at < 2 else 9) for at in range(len(ids))])
    expected = table.topk(flat, 13, exclude=own.to(on.device))[1]
    assert torch.equal(table.topk(query, 13, exclude=by_sequence)[1].values(), expected)
    with pytest.raises(ValueError, match="not nested as the query is"):
        table.cross_entropy(query, nested(ids, lengths[::-1]) if on.rank == 0 else target)


@on_ranks(1, 2, kernels=["cpu", "cuda"])
def test_a_collection_takes_nested_ids_of_more_dimensions(on):
    tables = EmbeddingCollection([Table("a", 9, 4, pooling=None)], "row", device=on.device)
    ids = nested(torch.arange(9, device=on.device).view(3, 3), [2, 1])
    expected = F.embedding(ids, tables.weight("a"))
    plain = shardemb.unshard(tables).to(on.device)
    for out in (tables({"a": ids}), tables(tables.prefetch({"a": ids})), plain({"a": ids})):
        assert torch.equal(out.jagged("a").values(), expected.values())
        assert torch.equal(out.jagged("a").offsets(), ids.offsets())


@on_ranks(2, kernels=["cpu"])
def test_bad_and_differing_options_raise_on_all_ranks(on):
    table, given = table_of(on, torch.ones(4, 2)), (torch.ones(1, 2), torch.tensor([1]))
    for cap in (0, -1.0, float("nan"), float("inf"), "30"):
        with pytest.raises(ValueError, match="softcap must be"):
            table.cross_entropy(*given, softcap=cap if on.rank else 1.0)
    with pytest.raises(RuntimeError, match="softcap=2.0"):
        table.cross_entropy(*given, softcap=1 + on.rank)
    with pytest.raises(RuntimeError, match="normalize=True"):
        table.topk(given[0], 1, normalize=on.rank == 1)


def test_they_compile():
    table = shardemb.Embedding(9, 4, output_dtype=torch.bfloat16)

    def loss_of(ids):
        return table.cross_entropy(table(ids), ids, softcap=2.0, normalize=True)

    ids = nested(torch.arange(5), [2, 3])
    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(ids), loss_of(ids))
