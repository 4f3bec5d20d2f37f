"""Small cases with known answers. Unless a test says otherwise, row i holds the value i."""

import copy

import pytest
import torch
from small import counting, ids, zeros
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb


class DistMult(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities, self.relations = nn.Embedding(135, 32), nn.Embedding(46, 32)

    def forward(self, h, r, t):
        return (self.entities(h) * self.relations(r) * self.entities(t)).sum(1)


@on_ranks(1, 2, 3)
def test_distmult_by_column_with_torch_adam(on):
    reference = DistMult().to(on.device)
    model = shardemb.parallelize(copy.deepcopy(reference), "column")
    optimizers = [torch.optim.Adam(m.parameters(), 0.01) for m in (model, reference)]
    for _ in range(8):
        batch = [torch.randint(rows, (64,)).to(on.device) for rows in (135, 46, 135)]
        losses = [nn.functional.softplus(-m(*batch)).mean() for m in (model, reference)]
        assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    state = shardemb.full_state_dict(model)
    assert list(state) == list(reference.state_dict())
    for key, value in reference.state_dict().items():
        assert_close(state[key], value)
    (shard,) = model.entities.local_shards()
    assert list(shard.columns) == torch.arange(32).tensor_split(on.size)[on.rank].tolist()
    assert torch.equal(shard.values.cpu(), state["entities.weight"][:, shard.columns])


@on_ranks(6, kernels=["cpu", "cuda"])
def test_sixteen_columns_on_six_ranks(on):
    table = counting(on, 9, 16, sharding="column")
    assert table.local_shards()[0].values.shape == (9, 3 if on.rank < 4 else 2)
    assert table(ids(on, on.rank, 8)).tolist() == [[on.rank] * 16, [8] * 16]


@pytest.mark.parametrize("sharding", ["column", "row", "table"])
@on_ranks(3)
def test_ranks_without_a_shard_or_a_batch_join_in(on, sharding):
    table = counting(on, 2, 2, sharding=sharding)
    assert on.rank < 2 or table.local_shards() == []
    mine = [[1, 1], [], [0]][on.rank]
    rows = table(ids(on, *mine))
    assert rows.shape == (len(mine), 2) and rows[:, 0].tolist() == mine
    (3 * rows.sum()).backward()
    torch.optim.SGD(table.parameters(), 1.0).step()
    assert table.full_weight().tolist() == [[-1, -1], [-1, -1]]


@pytest.mark.parametrize(("reduction", "expected"), [("mean", -0.25), ("sum", -0.5)])
@pytest.mark.parametrize("kind", [torch.optim.SGD, shardemb.optim.SGD], ids=["torch", "ours"])
@on_ranks(2)
def test_gradients_are_averaged_or_summed_over_ranks(on, kind, reduction, expected):
    table = zeros(on, 4, 2, sharding="column", grad_reduction=reduction)
    optimizer = kind(table.parameters(), lr=1.0)
    (table(ids(on, 2 * on.rank, 2 * on.rank + 1)) * 0.5).sum().backward()
    optimizer.step()
    assert table.full_weight().tolist() == [[expected] * 2] * 4


@on_ranks(1, 2)
def test_means_of_empty_bags_and_over_row_shards(on):
    bag = counting(on, 8, kind=shardemb.EmbeddingBag, mode="mean", sharding="row")
    assert bag(ids(on, 2, 4), ids(on, 0, 1, 1, 2)).flatten().tolist() == [2, 0, 4, 0]
    assert bag(ids(on, 0, 1, 7)[None]).item() == pytest.approx(8 / 3)


@on_ranks(2)
def test_padding_is_a_row_of_the_table_and_not_of_each_shard(on):
    table = counting(on, 8, padding_idx=1, sharding="row")
    table(ids(on, 1, 5)).sum().backward()
    assert table.weight.grad.flatten().tolist() == [0, 0, 0, 0, 0, 1, 0, 0]


@on_ranks(1, 2)
def test_max_norm_sees_the_whole_row(on):
    values = torch.tensor([[3.0, 4.0], [6.0, 8.0]], device=on.device)
    table = shardemb.Embedding.from_pretrained(values, max_norm=1.0, sharding="column")
    assert_close(table(ids(on, 0)), torch.tensor([[0.6, 0.8]]))
    assert_close(table.full_weight(), torch.tensor([[0.6, 0.8], [6.0, 8.0]]))


@on_ranks(1, 2)
def test_adagrad_squares_the_sum_of_a_repeated_id(on):
    table = zeros(on, 4, 2, sharding="column")
    optimizer = shardemb.optim.Adagrad(table.parameters(), lr=0.1)
    (table(ids(on, 3, 3)) * ids(on, 1, 2)[:, None]).sum().backward()
    optimizer.step()
    assert (optimizer.state[table.weight]["sum"][3] == 9).all()
    assert_close(table.full_weight()[3], torch.tensor([-0.1, -0.1]))


@pytest.mark.parametrize("size_of_gradient", [1.0, 0.3])
@on_ranks(1, 3)
def test_opposite_micro_batches_cancel_exactly(on, size_of_gradient):
    table = zeros(on, 4, 3, sharding="column")
    optimizer = shardemb.optim.Adagrad(table.parameters(), lr=0.1)
    for sign in (1, -1):
        (table(ids(on, on.rank)) * sign * size_of_gradient).sum().backward()
    optimizer.step()
    assert not table.weight.any() and not optimizer.state[table.weight]["sum"].any()


@on_ranks(1, 2)
def test_two_backward_calls_change_nothing_until_the_step(on):
    table = zeros(on, 4, 2, sharding="row")
    optimizer = shardemb.optim.SGD(table.parameters(), lr=1.0)
    rows = table(ids(on, 0, 3))
    rows.sum().backward(retain_graph=True)
    (2 * rows[1].sum()).backward()
    assert not table.full_weight().any()
    optimizer.step()
    assert table.full_weight()[:, 0].tolist() == [-1, 0, 0, -3]


@pytest.mark.parametrize("kind", [torch.optim.SGD, shardemb.optim.SGD], ids=["torch", "ours"])
@on_ranks(2)
def test_clipping_sees_every_shard(on, kind):
    table = zeros(on, 1, 2, sharding="column")
    optimizer = kind(table.parameters(), lr=1.0)
    (table(ids(on, 0)) * ids(on, 3, 4)).sum().backward()
    assert shardemb.clip_grad_norm_(table.parameters(), 1.0).item() == pytest.approx(5)
    optimizer.step()
    assert_close(table.full_weight(), torch.tensor([[-0.6, -0.8]]))


@on_ranks(3)
def test_ranks_seeded_differently_get_equal_replicas(on):
    torch.manual_seed(on.rank)
    built = shardemb.Embedding(5, 4, sharding="replicate", device=on.device)
    converted = shardemb.parallelize(nn.Embedding(5, 4).to(on.device), "replicate")
    for table in (built, converted):
        copies = [None] * on.size
        torch.distributed.all_gather_object(copies, table.weight.tolist())
        assert copies == [copies[0]] * on.size and table.weight.std() > 0.3


@on_ranks(1)
def test_the_last_row_of_a_table_of_more_than_two_billion_elements(on):
    rows, dim = 2**25 + 3, 64
    # Only the pages that are touched take memory, so the table is left as it is allocated.
    with torch.device("meta"):
        table = shardemb.Embedding(rows, dim, dtype=torch.bfloat16, sparse=True)
    table.to_empty(device=on.device)
    (shard,) = table.local_shards()
    shard.values[-1], shard.values[2] = 5, 1
    last = torch.tensor([rows - 1], dtype=torch.int32, device=on.device)
    assert table(last).tolist() == [[5] * dim]
    table(last).sum().backward()
    assert table.weight.grad._local._indices().tolist() == [[rows - 1]]
    table.zero_grad()
    optimizer = shardemb.optim.SGD(table.parameters(), lr=1.0)
    table(last).sum().backward()
    optimizer.step()
    assert shard.values[[2, -1]].tolist() == [[1] * dim, [4] * dim]


@on_ranks(1, 2)
def test_strided_tensors_act_as_their_contiguous_copies(on):
    values = torch.randn(6, 9, device=on.device).T
    bag = shardemb.EmbeddingBag.from_pretrained(values, False, mode="sum", sharding="column")
    reference = nn.EmbeddingBag.from_pretrained(values.contiguous(), False, mode="sum")
    given = torch.randint(9, (4, 10), device=on.device)[:, ::2].T
    weights, gradient = torch.rand(4, 5, device=on.device).T, torch.rand(6, 5, device=on.device).T
    for module, tidy in ((bag, lambda t: t), (reference, torch.Tensor.contiguous)):
        module(tidy(given), None, tidy(weights)).backward(tidy(gradient))
    assert_close(bag.weight.grad, reference.weight.grad)
    offsets = ids(on, 0, 9, 2, 9)[::2]
    assert_close(
        bag(given[:, 0], offsets), reference(given[:, 0].contiguous(), offsets.contiguous())
    )
    assert_close(bag.scores(gradient), gradient @ values.T)
