"""Plain `state_dict()` and `load_state_dict()`, alone and through torch's checkpointing."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from workers import on_ranks

import shardemb
from shardemb import Grid, KeyedTable, Table

CPU = ("cpu", "simulated", "cuda")
# Equal shapes on both ranks, no shard on one, replicas, and several rectangles on one.
LAYOUT = {
    "a": "column",
    "b": Grid([6], [4], [[1]]),
    "d": "replicate",
    "e": Grid([3, 3], [2, 2], [[0, 1], [1, 0]]),
}


def build(on, sharding=LAYOUT, group=None):
    """A dense layer comes first, and the tables lie two levels down."""
    specs = [Table(name, 6, 4) for name in LAYOUT]
    tables = shardemb.EmbeddingCollection(specs, sharding, group=group)
    single = shardemb.Embedding(6, 4, sharding="row", group=group)
    model = nn.Sequential(nn.Linear(4, 2), nn.Sequential(tables, single)).to(on.device)
    for parameter in model[0].parameters():
        dist.broadcast(parameter.data, group=group, group_src=0)
    return model


def plain(on):
    tables = nn.ModuleDict({name: nn.EmbeddingBag(6, 4) for name in LAYOUT})
    return nn.Sequential(nn.Linear(4, 2), nn.Sequential(tables, nn.Embedding(6, 4))).to(on.device)


def train(on, model, optimizers):
    (tables, single), ids = model[1], torch.tensor([[0, 5], [2, 2]], device=on.device)
    rows = tables(dict.fromkeys(LAYOUT, ids)).values.view(2, -1, 4).sum(1) + single(ids).sum(1)
    model[0](rows).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def optimizers_of(model, kind):
    return [
        kind(shardemb.table_parameters(model), 0.1),
        torch.optim.Adam(shardemb.dense_parameters(model), 0.1),
    ]


def assert_same(model, expected):
    expected = {key: value.cpu() for key, value in expected.items()}
    torch.testing.assert_close(shardemb.full_state_dict(model), expected, rtol=0, atol=0)


@on_ranks(2, kernels=CPU)
def test_it_has_the_plain_models_keys_and_shapes_and_is_local(on):
    def described(state):
        return [(key, value.shape, value.dtype, value.device) for key, value in state.items()]

    model, source, before = build(on), build(on), plain(on).state_dict()
    if on.rank == 1:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert described(model.state_dict()) == described(before)
        assert [name for name, _ in model.named_parameters()] == list(before)
        model.load_state_dict(source.state_dict())
        model.load_state_dict(before)


@on_ranks(2, kernels=CPU)
def test_it_round_trips_in_any_layout(on):
    source = build(on)
    for sharding, assign in ((LAYOUT, False), (LAYOUT, True), ("row", False)):
        target = copy.deepcopy(build(on, sharding))
        target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        assert_same(target, shardemb.full_state_dict(source))
        train(on, target, optimizers_of(target, shardemb.optim.SGD))


@pytest.mark.parametrize("assign", [False, True])
@on_ranks(2, kernels=CPU)
def test_each_rank_keeps_its_part_of_the_plain_models_state(on, assign):
    torch.manual_seed(0)
    model, whole = build(on), plain(on).state_dict()
    model.load_state_dict(whole, assign=assign)
    assert_same(model, whole)
    assert model[1][1].local_shards()[0].values.shape == (3, 4)
    train(on, model, optimizers_of(model, shardemb.optim.SGD))


@on_ranks(2, kernels=CPU)
def test_the_plain_model_loads_the_sharded_ones_state(on):
    model, reference = build(on), plain(on)
    reference.load_state_dict(model.state_dict())
    assert_same(model, reference.state_dict())


@on_ranks(2, kernels=["cpu"])
def test_missing_keys_and_other_shapes_are_reported_as_for_the_plain_model(on):
    for state in ({}, {"1.0.a.other": torch.zeros(1), "1.0.f.weight": torch.zeros(6, 4)}):
        ours, theirs = (m.load_state_dict(state, strict=False) for m in (build(on), plain(on)))
        assert ours == theirs
    for key in ("1.0.a.weight", "1.1.weight"):
        with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
            build(on).load_state_dict({key: torch.zeros(3, 4)}, strict=False)


@on_ranks(2, kernels=CPU)
def test_one_ranks_file_is_refused_unless_it_would_have_everything(on):
    model = build(on)
    for saved in (model, model.state_dict(), model[1][1].weight):
        with pytest.raises(RuntimeError, match="shardemb.save.*shardemb.full_state_dict"):
            torch.save(saved, io.BytesIO())
    replica, stream = shardemb.Embedding(6, 4, sharding="replicate"), io.BytesIO()
    torch.save(replica.state_dict(), stream)
    assert_same(replica, torch.load(io.BytesIO(stream.getvalue()), weights_only=True))


@on_ranks(2, kernels=CPU)
def test_torch_checkpointing_keeps_every_shard(on, tmp_path):
    source = build(on)
    expected = shardemb.full_state_dict(source)
    dcp.save({"model": source.state_dict()}, checkpoint_id=tmp_path)
    for target in (build(on), build(on, "row")):
        state = {"model": target.state_dict()}
        dcp.load(state, checkpoint_id=tmp_path)
        target.load_state_dict(state["model"])
        assert_same(target, expected)
    state = {"model": plain(on).cpu().state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    torch.testing.assert_close(state["model"], expected, rtol=0, atol=0)


@on_ranks(2, kernels=["cpu"])
def test_torchs_async_save_is_refused_before_it_writes(on, tmp_path):
    with pytest.raises(RuntimeError, match="shardemb.save, async_save"):
        dcp.async_save(build(on).state_dict(), checkpoint_id=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, shardemb.optim.SparseAdam, shardemb.optim.RowwiseAdagrad]
)
@on_ranks(3, kernels=["cpu"])
def test_get_and_set_state_dict_resume_in_another_layout_on_other_ranks(on, tmp_path, kind):
    def state_of(model, optimizers):
        return dict(enumerate(dcp_state.get_state_dict(model, optimizers)))

    pair, expected = dist.new_group([0, 1]), [None]
    if on.rank < 2:
        source = build(on, group=pair)
        optimizers = optimizers_of(source, kind)
        train(on, source, optimizers)
        dcp.save(state_of(source, optimizers), checkpoint_id=tmp_path, process_group=pair)
        train(on, source, optimizers)
        expected = [shardemb.full_state_dict(source)]
    dist.broadcast_object_list(expected)
    several = Grid([2, 4], [1, 3], [[2, 2], [0, 1]])
    target = build(on, {"a": "row", "b": "replicate", "d": several, "e": "column"})
    state = state_of(target, optimizers := optimizers_of(target, kind))
    dcp.load(state, checkpoint_id=tmp_path)
    dcp_state.set_state_dict(
        target, optimizers, model_state_dict=state[0], optim_state_dict=state[1]
    )
    train(on, target, optimizers)
    torch.testing.assert_close(shardemb.full_state_dict(target), expected[0])


@on_ranks(2, kernels=["cpu"])
def test_torchs_full_state_dict_leaves_the_tables_sharded_and_is_not_saved(on):
    options = dcp_state.StateDictOptions(full_state_dict=True)
    state = dcp_state.get_model_state_dict(build(on), options=options)
    with pytest.raises(RuntimeError, match="shardemb.full_state_dict"):
        torch.save(state, io.BytesIO())


def keyed(sharding, trained=True):
    model = shardemb.EmbeddingCollection([KeyedTable("user", 4)], sharding, seed=0)
    optimizer = shardemb.optim.Adagrad(model.parameters(), 0.1)
    if trained:
        train_keyed(model, optimizer)
    return model, optimizer


def train_keyed(model, optimizer):
    model({"user": torch.tensor([-7, 2**40, 5, 5, 11])}).values.sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(2, kernels=["cpu"])
def test_a_keyed_tables_entries_stay_on_their_rank_and_layout(on, tmp_path):
    source, target = keyed("row"), keyed("row", trained=False)
    for ours, theirs, other in zip(target, source, keyed("column"), strict=True):
        ours.load_state_dict(theirs.state_dict())
        with pytest.raises(RuntimeError, match="only the rank and layout.*shardemb.save"):
            other.load_state_dict(theirs.state_dict())
        with pytest.raises(RuntimeError, match="shardemb.save"):
            pickle.dumps(theirs.state_dict())
        with pytest.raises(dcp.CheckpointException, match="shardemb.save"):
            dcp.save(theirs.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="shardemb.save"):
        pickle.dumps(source[0])
    for run in (source, target):
        train_keyed(*run)
    assert_same(target[0], shardemb.full_state_dict(source[0]))


ODD_NAMES = "user.id", "user_id", "type", "training", "_modules", "weight", "_table_type"


@on_ranks(1, 2, kernels=["cpu"])
def test_a_name_that_no_child_can_have_is_escaped_only_for_torch(on, tmp_path):
    def make(seed):
        specs = [*(Table(name, 3, 2) for name in ODD_NAMES), KeyedTable("a.key", 2)]
        return shardemb.EmbeddingCollection(specs, "row", seed=seed)

    source = make(0)
    names, whole = [name for name, _ in source.named_parameters()], shardemb.full_state_dict(source)
    assert len(names) == len(ODD_NAMES) + 1 and names[1] == "user_id.weight"
    assert all(name.count(".") == 1 and name in source.state_dict() for name in names)
    for name, table in zip(names, ODD_NAMES, strict=False):
        assert source.get_parameter(name) is source.weight(table)
    assert list(whole)[: len(ODD_NAMES)] == [f"{name}.weight" for name in ODD_NAMES]
    assert "a.key.keys" in whole
    shardemb.save(tmp_path, source)
    for load in (
        lambda target: target.load_state_dict(source.state_dict()),
        lambda target: target.load_state_dict(whole),
        lambda target: shardemb.load_full_state_dict(target, whole),
        lambda target: shardemb.load(tmp_path, target),
    ):
        load(target := make(1))
        assert_same(target, whole)


def test_a_subclass_keeps_its_own_state(tmp_path):
    def scaled():
        module = shardemb.Embedding(3, 2)
        module.scale = nn.Parameter(torch.rand(2))
        return module

    source, target = scaled(), scaled()
    shardemb.save(tmp_path, source)
    shardemb.load(tmp_path, target)
    assert list(shardemb.full_state_dict(target)) == ["weight", "scale"]
    assert torch.equal(target.scale, source.scale)
