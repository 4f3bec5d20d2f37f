"""`Embedding` and `EmbeddingBag` against torch's, with every option."""

import copy
import io
import random

import pytest
import torch
from reference import loss_of, random_sharding
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb


def random_module(rng):
    rows, dim = rng.choice([2, 11, 50]), rng.choice([1, 3, 8, 33])
    options = {
        "padding_idx": rng.choice([None, 1, -1]),
        "max_norm": rng.choice([None, None, 0.8]),
        "norm_type": rng.choice([2.0, 3.0]),
        "dtype": rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    }
    mode = rng.choice([None, "sum", "mean", "max"])
    options["sparse"] = mode != "max" and rng.random() < 0.4
    if mode is None:
        module = nn.Embedding(rows, dim, **options)
    else:
        closed = rng.random() < 0.3
        module = nn.EmbeddingBag(rows, dim, mode=mode, include_last_offset=closed, **options)
    module.weight.data.normal_()
    return module


def random_arguments(rng, module):
    integer = rng.choice([torch.int32, torch.int64])
    if isinstance(module, nn.Embedding):
        shape = rng.choice([(), (0,), (7,), (3, 2), (2, 0, 3), (2, 1, 3)])
        return (torch.randint(module.num_embeddings, shape, dtype=integer),)
    offsets, shape = None, (rng.randint(1, 4), rng.randint(1, 3))
    if rng.random() < 0.6:
        lengths = torch.tensor([0] + [rng.randint(0, 4) for _ in range(rng.randint(1, 5))])
        offsets = lengths.cumsum(0)[: None if module.include_last_offset else -1].to(integer)
        shape = (int(lengths.sum()),)
    weighted = module.mode == "sum" and rng.random() < 0.5
    weights = torch.rand(shape).to(module.weight.dtype) if weighted else None
    return torch.randint(module.num_embeddings, shape, dtype=integer), offsets, weights


def converted(rng, on, unsharded):
    table = shardemb.Table("t", *unsharded.weight.shape)
    sharding = random_sharding(rng, table, on.size)
    return shardemb.parallelize(copy.deepcopy(unsharded), sharding, device=on.device)


@on_ranks(1, 2, 3)
def test_every_option_equals_torch(on):
    for seed in range(50):
        rng = random.Random(seed)
        unsharded = random_module(rng)
        module, dtype = converted(rng, on, unsharded), unsharded.weight.dtype
        batches = [random_arguments(rng, unsharded) for _ in range(on.size)]
        out = module(*(t if t is None else t.to(on.device) for t in batches[on.rank]))
        loss_of(out).backward()

        # The reference works in double, from the values that max_norm left.
        if unsharded.max_norm is not None:
            every = torch.cat([batch[0].flatten() for batch in batches])
            torch.embedding_renorm_(
                unsharded.weight.data, every, unsharded.max_norm, unsharded.norm_type
            )
        assert_close(module.full_weight(), unsharded.weight)
        unsharded.weight.data, unsharded.max_norm = (
            module.full_weight().detach().cpu().double(),
            None,
        )
        sparse, unsharded.sparse = unsharded.sparse, False
        doubled = [
            [t.double() if t is not None and t.is_floating_point() else t for t in b]
            for b in batches
        ]
        expected = [unsharded(*batch) for batch in doubled]
        (sum(map(loss_of, expected)) / on.size).backward()
        assert out.dtype == dtype, seed
        assert_close(out, expected[on.rank])
        assert module.weight.grad.is_sparse == sparse, seed
        assert_close(module.weight.grad, unsharded.weight.grad)


@on_ranks(1, 2, 3)
def test_scores_and_full_weight_equal_torch(on):
    for seed in range(25):
        rng = random.Random(seed)
        unsharded = nn.Embedding(
            rng.choice([1, 7, 30]), rng.choice([1, 5, 16]), 0, sparse=seed % 2 == 0
        )
        module, compact = converted(rng, on, unsharded), seed % 3 == 0
        optimizer = (shardemb.optim.SGD if compact else torch.optim.SGD)(module.parameters(), lr=1)
        shapes = [rng.choice([(), (0,), (4,), (2, 3)]) for _ in range(on.size)]
        queries = [torch.randn(*s, unsharded.embedding_dim, requires_grad=True) for s in shapes]
        query = queries[on.rank].detach().to(on.device).requires_grad_()
        ids = torch.randint(unsharded.num_embeddings, (5,))

        scores = module.scores(query)
        assert_close(scores, queries[on.rank] @ unsharded.weight.T)
        whole = loss_of(module.full_weight()) * on.rank
        (loss_of(scores) + whole + loss_of(module(ids.to(on.device)))).backward()
        total = sum(
            loss_of(q @ unsharded.weight.T)
            + loss_of(unsharded.weight) * rank
            + loss_of(unsharded(ids))
            for rank, q in enumerate(queries)
        )
        total.backward()
        optimizer.step()
        assert_close(query.grad, queries[on.rank].grad)
        assert_close(module.full_weight(), unsharded.weight - unsharded.weight.grad / on.size)


@on_ranks(1, 2)
def test_nested_tensors_trailing_ids_and_tables_without_values(on):
    values, offsets = (
        torch.tensor([4, 1, 1, 0, 3]).to(on.device),
        torch.tensor([0, 2, 2, 5]).to(on.device),
    )
    nested = torch.nested.nested_tensor_from_jagged(values, offsets)
    weight = torch.randn(5, 4, device=on.device)
    table = shardemb.Embedding.from_pretrained(weight, sharding="row")
    rows = table(nested)
    assert rows.shape[:2] == nested.shape and torch.equal(rows.values(), weight[values])
    for mode in ("sum", "max"):
        options = {"mode": mode, "include_last_offset": True}
        bag = shardemb.EmbeddingBag.from_pretrained(weight, sharding="row", **options)
        expected = nn.functional.embedding_bag(values, weight, offsets, **options)
        assert_close(bag(nested), expected)
        assert_close(bag(values, offsets[:3]), expected[:2])
        assert not bag(nested).requires_grad

    empty = shardemb.EmbeddingBag(0, 3, sharding="column", device=on.device)
    out = empty(values[:0], offsets[:1])
    out.sum().backward()
    assert out.tolist() == [[0, 0, 0]]
    assert shardemb.Embedding(5, 0, sharding="row", device=on.device)(values).shape == (5, 0)


@on_ranks(1, 3)
def test_initial_values_follow_the_seed_and_not_the_layout(on):
    def build(sharding, **options):
        return shardemb.Embedding(
            40, 9, 2, sharding=sharding, device=on.device, **options
        ).full_weight()

    first = build("column", seed=7)
    assert all(torch.equal(build(other, seed=7), first) for other in ("row", "replicate", "auto"))
    assert not first[2].any() and 0.85 < first.std() < 1.15
    assert not torch.equal(build("row"), build("row"))
    torch.manual_seed(5 + on.rank)
    drawn = build("row")
    torch.manual_seed(5 + 2 * on.rank)
    assert torch.equal(build("column"), drawn)


@on_ranks(1, 2)
def test_a_module_can_be_copied_pickled_cast_and_materialised(on):
    table = shardemb.Embedding(6, 4, sharding="column", seed=1, device=on.device)
    ids = torch.tensor([5, 0], device=on.device)
    expected, parameter = table(ids).detach(), table.weight
    twins = [copy.deepcopy(table)]
    if on.size == 1:
        torch.save(table, file := io.BytesIO())
        file.seek(0)
        twins.append(torch.load(file, weights_only=False))
    for twin in twins:
        optimizer = shardemb.optim.SGD(twin.parameters(), lr=1.0)
        twin(ids).sum().backward()
        optimizer.step()
        assert_close(twin(ids), expected - 1)
    assert torch.equal(table(ids), expected)
    assert table.double()(ids).dtype == torch.float64 and table.weight is parameter
    with torch.inference_mode():
        assert_close(table(ids), expected, torch.float32)
    table(ids).sum().backward()

    with torch.device("meta"):
        late = shardemb.Embedding(6, 4, sharding="row", seed=1)
    with pytest.raises(RuntimeError, match="to_empty"):
        late(ids)
    late.to_empty(device=on.device).reset_parameters()
    assert torch.equal(late(ids), expected)


@on_ranks(1, 2)
def test_gradients_go_where_autograd_is_told(on):
    bag = shardemb.EmbeddingBag(4, 2, mode="sum", sharding="row", device=on.device)
    ids = torch.tensor([[0, 3]], device=on.device)
    gains = torch.ones(1, 2, device=on.device, requires_grad=True)
    seen = []
    hook = bag.weight.register_hook(seen.append)
    (gradient,) = torch.autograd.grad(bag(ids, None, gains).sum(), [bag.weight])
    assert bag.weight.grad is None and gradient.sum() == 4 and len(seen) == 1
    hook.remove()
    optimizer = shardemb.optim.SGD(bag.parameters(), lr=1.0)
    torch.autograd.grad(bag(ids, None, gains).sum(), [gains])
    bag(ids, None, gains).sum().backward(inputs=[gains])
    assert bag.weight.grad is None
    before = bag.weight.detach().clone()
    bag(ids, None, gains).sum().backward(inputs=[bag.weight])
    optimizer.step()
    assert_close(bag.weight, before - gradient)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(bag(ids, None, gains).sum(), [gains], create_graph=True)


@on_ranks(2)
def test_one_ranks_weights_get_their_gradient_from_a_frozen_table(on):
    values = torch.arange(8.0, device=on.device).view(4, 2)
    bag = shardemb.EmbeddingBag.from_pretrained(values, mode="sum", sharding="column")
    gains = torch.ones(1, 2, device=on.device, requires_grad=True) if on.rank == 0 else None
    bag(torch.tensor([[0, 3]], device=on.device), None, gains).sum().backward()
    assert bag.weight.grad is None and (gains is None or gains.grad.tolist() == [[1, 13]])


def test_the_weight_and_the_options_cannot_be_replaced():
    table = shardemb.Embedding(3, 2)
    with pytest.raises(RuntimeError, match="assign to weight.data"):
        table.weight = nn.Parameter(torch.zeros(3, 2))
    with pytest.raises(AttributeError, match="padding_idx: set it before parallelize"):
        table.padding_idx = 1
    assert repr(table) == "Embedding(3, 2, sharding='table, on rank 0')"


@on_ranks(2)
def test_scores_of_a_frozen_table_when_one_rank_alone_wants_a_gradient(on):
    weight = torch.randn(5, 4, device=on.device)
    table = shardemb.Embedding.from_pretrained(weight, sharding="column")
    query = torch.randn(3, 4, device=on.device, requires_grad=on.rank == 0)
    table.scores(query).sum().backward()
    if on.rank == 0:
        assert_close(query.grad, weight.sum(0).expand(3, 4))
    assert not table.scores(query.detach()).requires_grad


@on_ranks(1, 2)
def test_jagged_ids_may_have_more_dimensions(on):
    table = shardemb.Embedding(9, 4, sharding="row", device=on.device)
    ids, offsets = torch.randint(9, (5, 3)).to(on.device), torch.tensor([0, 2, 5]).to(on.device)
    rows = table(torch.nested.nested_tensor_from_jagged(ids, offsets))
    assert torch.equal(rows.values(), table.full_weight()[ids])
    assert torch.equal(rows.offsets(), offsets)
