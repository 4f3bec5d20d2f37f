"""Offloaded tables train to the same bits as tables on the device."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from pairs import DIM, HOMES, ROWS, Pair, assert_same_bits, offload_for
from simulated.memory import running_out
from torch import nn
from twins import assert_same, ids_for, train_both, twins
from workers import on_ranks

import shardemb
from shardemb import KeyedTable, Table
from shardemb.runtime import offloaded


def is_offloaded(tensor):
    return offloaded.is_offloaded(tensor._local)


@pytest.mark.parametrize(
    ("home", "cache", "optimizer"),
    [
        ("cpu", None, "RowwiseAdagrad"),
        ("cpu", 0, "SGD"),
        ("cpu", "4kB", "SparseAdam"),
        ("disk", "1kB", "RowwiseAdagrad"),
        ("disk", None, "SparseAdam"),
    ],
)
@on_ranks(1, 2, 3)
def test_every_layout_trains_to_the_same_bits(on, home, cache, optimizer, tmp_path):
    pair = Pair(on, offload_for(on, home, tmp_path), cache, optimizer)
    pair.train(2)
    pair.train(1, passes=2)
    pair.assert_same()
    pair.train(1)
    pair.assert_same()
    assert all(map(is_offloaded, pair.offloaded.parameters()))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("home", HOMES)
@on_ranks(1, 2)
def test_prefetched_batches_and_learned_weights(on, home, tmp_path):
    layouts = {Table("a", ROWS, DIM): "row", Table("b", ROWS, DIM): "column"}
    pair = Pair(on, offload_for(on, home, tmp_path), "3kB", layouts=layouts)
    batches, found = [pair.batch() for _ in range(4)], []
    for model, optimizer in pair:
        weights = torch.linspace(0.5, 2, 21, device=on.device).view(7, 3).requires_grad_()
        weighted = [{name: (ids, None, weights) for name, ids in b.items()} for b in batches]
        coming = model.prefetch(weighted[0])
        for batch in weighted[1:]:
            present, coming = coming, model.prefetch(batch)
            pair.loss(model, present).backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append((weights.grad, model(coming).values.detach()))
    assert_same_bits(*found)
    pair.assert_same()


@pytest.mark.parametrize("home", HOMES)
@on_ranks(1, 2)
def test_keys_come_and_go(on, home, tmp_path):
    layouts = {KeyedTable("a", DIM, dtype=torch.bfloat16): "row"}
    pair = Pair(on, offload_for(on, home, tmp_path), "2kB", "SparseAdam", layouts)
    pair.train(3)
    assert len({model.evict("a", keep=9) for model in pair.models}) == 1
    pair.assert_same()
    batch = pair.batch()
    assert_same_bits(*(m.eval()(m.prefetch(batch)).values for m in pair.models))
    for model, optimizer in pair:
        model.train().load_state_dict(model.state_dict())
        optimizer.load_state_dict(optimizer.state_dict())
    pair.train(2)
    pair.assert_same()
    table = pair.offloaded._tables[0]
    assert all(map(offloaded.is_offloaded, [table.values(), *table.state_by_slot()]))


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.bag = nn.EmbeddingBag(12, 6, sparse=sparse)
        self.rows = nn.Embedding(12, 6, sparse=sparse)

    def forward(self, ids):
        return (self.bag(ids) * self.rows(ids).sum(1)).square().mean()


@pytest.mark.parametrize("optimizer", ["SparseAdam", "SGD"])
@pytest.mark.parametrize("home", HOMES)
@on_ranks(1, 2)
def test_torchs_optimizers_train_a_sparse_table(on, home, optimizer, tmp_path):
    options = {"offload": offload_for(on, home, tmp_path), "cache": "1MB"}
    plain, sharded = twins(on, lambda: Model(sparse=True), {"bag": "column"}, **options)
    _, ours = train_both(
        on, plain, sharded, lambda m: getattr(torch.optim, optimizer)(m.parameters(), 0.1)
    )
    state = [
        v for own in ours.state.values() for v in own.values() if torch.is_tensor(v) and v.dim()
    ]
    assert len(state) == (4 if optimizer == "SparseAdam" else 0)
    assert all(map(is_offloaded, state))


@on_ranks(1, 2)
def test_a_converted_model_with_some_tables_offloaded_and_fused(on, tmp_path):
    plain, sharded = twins(on, Model, fuse=True, offload={"b*": tmp_path}, cache={"bag": 200})
    assert list(map(is_offloaded, sharded.parameters())) == [True, False]
    train_both(on, plain, sharded, ours=lambda m: shardemb.optim.SGD(m.parameters(), 0.1))
    assert list(sharded.bag.statistics().cache_misses_by_table) == ["bag"]


@pytest.mark.slow
@on_ranks(1, kernels=("cpu", "cuda"))
def test_a_compiled_model(on, tmp_path):
    plain, sharded = twins(on, Model, offload=tmp_path)
    train_both(
        on,
        plain,
        sharded,
        wrap=lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        ours=lambda model: shardemb.optim.SGD(model.parameters(), 0.1),
    )


@pytest.mark.parametrize("home", HOMES)
@on_ranks(1, 2)
def test_plain_code_sees_and_changes_the_latest_values(on, home, tmp_path):
    layouts = {Table("a", ROWS, DIM): "row"}
    pair = Pair(on, offload_for(on, home, tmp_path), "1MB", layouts=layouts)
    ids = torch.tensor([0, 1, 70], device=on.device)
    kept = [(model.state_dict(), model.local_shards("a")) for model in pair.models]
    uses = [
        lambda weight, _: weight.norm(),
        lambda weight, _: weight.mul_(0.5).sum(0),
        lambda weight, _: weight.index_fill_(0, ids, 2.0)[:4].clone(),
        lambda weight, _: nn.init.normal_(weight)[ids],
        lambda weight, _: setattr(weight, "data", weight.data + 1),
        lambda _, model: model.topk("a", torch.ones(2, DIM, device=on.device), 5),
        lambda _, model: model.rank("a", torch.ones(3, DIM, device=on.device), ids),
        lambda _, model: model.reset_parameters(),
    ]
    pair.train(1)
    assert_same_bits(
        *((state["a.weight"].sum(), shards[0].values.clone()) for state, shards in kept)
    )
    for use in uses:
        pair.train(1)
        found = []
        for model in pair.models:
            torch.manual_seed(0)
            with torch.no_grad():
                found.append(use(model.weight("a"), model))
        assert_same_bits(*found)
    for model, optimizer in pair:
        state = optimizer.state[model.weight("a")]
        state["sum"] = state["sum"] * 0.5
    pair.train(1)
    pair.assert_same()
    assert is_offloaded(pair.offloaded.weight("a"))


@on_ranks(1, kernels=("simulated",))
def test_writes_in_place_need_no_copy_of_the_shard_on_the_gpu(on):
    table, other = (shardemb.Embedding(ROWS, DIM, device=on.device, offload="cpu") for _ in "ab")
    expected = (2 * table.full_weight()).lerp(other.full_weight(), 0.25)
    with mock.patch.object(offloaded, "BAND_BYTES", 500), running_out(1000), torch.no_grad():
        torch._foreach_lerp_([table.weight.mul_(2)], [other.weight], 0.25)
    assert_same_bits(table.full_weight(), expected)


@pytest.mark.parametrize("home", HOMES)
@on_ranks(1)
def test_casts_moves_and_copies_stay_offloaded(on, home, tmp_path):
    pair = Pair(on, offload_for(on, home, tmp_path), "2kB")
    pair.train(1)
    for change in (nn.Module.double, nn.Module.cpu, lambda model: model.to(on.device)):
        for model in pair.models:
            change(model)
    pair.train(1)
    for duplicate in (copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))):
        (pair.plain, pair.offloaded), pair.optimizers = duplicate((pair.models, pair.optimizers))
        pair.models = [pair.plain, pair.offloaded]
        pair.train(1)
    pair.assert_same()
    assert all(map(is_offloaded, pair.offloaded.parameters()))


@on_ranks(1, 2)
def test_a_table_from_the_meta_device_or_from_anothers_state(on, tmp_path):
    options = {"seed": 3, "sharding": "row"}
    plain = shardemb.Embedding(12, 6, device=on.device, **options)
    table = shardemb.Embedding(12, 6, device="meta", offload=tmp_path, **options)
    table.to_empty(device=on.device).reset_parameters()
    ids = ids_for(on, on.rank, 0)
    assert_same_bits(table(ids), plain(ids))
    for target, source in ((table, plain), (plain, table)):
        target.load_state_dict({"weight": source.weight.detach().add_(1)}, assign=True)
        assert_same_bits(table(ids), plain(ids))
        assert [is_offloaded(own.weight) for own in (plain, table)] == [False, True]


@on_ranks(2, kernels=("cpu",))
def test_host_memory_changes_nothing_on_the_cpu(on):
    plain, sharded = twins(on, Model, offload="cpu")
    train_both(on, plain, sharded)
    assert_same(plain, sharded)
    assert sharded.bag.statistics().cache_misses_by_table == {}
