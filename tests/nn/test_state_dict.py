"""Plain `state_dict()` and `load_state_dict()`, alone and through torch's checkpointing."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from workers import on_ranks

import shardemb
from shardemb import Grid, Table

CPU = ("cpu", "simulated", "cuda")
# Equal shapes on both ranks, no shard on one, replicas, and several rectangles on one.
LAYOUT = {
    "a": "column",
    "b.c": Grid([6], [4], [[1]]),
    "d": "replicate",
    "e": Grid([3, 3], [2, 2], [[0, 1], [1, 0]]),
}


def build(on, sharding=LAYOUT):
    """A dense layer comes first, and the tables lie two levels down."""
    tables = shardemb.EmbeddingCollection([Table(name, 6, 4) for name in LAYOUT], sharding)
    single = shardemb.Embedding(6, 4, sharding="row")
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(tables, single)).to(on.device)


def assert_same(model, expected):
    torch.testing.assert_close(shardemb.full_state_dict(model), expected, rtol=0, atol=0)


@on_ranks(2, kernels=CPU)
def test_it_round_trips_on_the_same_rank_and_layout(on):
    source, stream = build(on), io.BytesIO()
    torch.save(source.state_dict(), stream)
    state = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    for assign in (False, True):
        target = copy.deepcopy(build(on))
        target.load_state_dict(dict(state), assign=assign)
        assert_same(target, shardemb.full_state_dict(source))


@pytest.mark.parametrize("strict", [True, False])
@on_ranks(2, kernels=CPU)
def test_other_rectangles_are_refused_and_nothing_changes(on, strict):
    model, states = build(on), [None, None]
    dist.all_gather_object(states, build(on).cpu().state_dict())
    before = shardemb.full_state_dict(model)
    for state, message in (
        (states[1 - on.rank], r"has '1.0.shard_a\[0:6,.*but this rank holds"),
        (build(on, LAYOUT | {"b.c": Grid([6], [4], [[0]])}).state_dict(), "this rank holds"),
        (shardemb.full_state_dict(build(on)), "load_full_state_dict"),
    ):
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state, strict=strict)
        assert_same(model, before)
    assert "1.1.weight" in model.load_state_dict({}, strict=False).missing_keys


@on_ranks(2, kernels=CPU)
def test_torch_checkpointing_keeps_every_shard(on, tmp_path):
    source, target = build(on), build(on)
    dcp.save({"model": source.state_dict()}, checkpoint_id=tmp_path)
    state = {"model": target.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    target.load_state_dict(state["model"])
    assert_same(target, shardemb.full_state_dict(source))
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"model": build(on, "row").state_dict()}, checkpoint_id=tmp_path)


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
