"""An optimizer's state dict is that of the plain model's optimizer."""

import copy
import pickle

import pytest
import torch
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb

# An optimizer of the sharded table, and that of the plain one.
KINDS = {
    "our Adagrad": (shardemb.optim.Adagrad, torch.optim.Adagrad),
    "our SparseAdam": (shardemb.optim.SparseAdam, torch.optim.SparseAdam),
    "Adam": (torch.optim.Adam, torch.optim.Adam),
    "Adafactor": (torch.optim.Adafactor, torch.optim.Adafactor),
}
each_kind = pytest.mark.parametrize("name", KINDS)


def make(name, sharding=None):
    torch.manual_seed(0)
    table = nn.Embedding(8, 4, sparse="Sparse" in name, dtype=torch.float64)
    if sharding:
        shardemb.parallelize(table, sharding)
    return table, KINDS[name][sharding is None](table.parameters(), lr=0.1)


def step(*runs):
    for table, optimizer in runs:
        table(torch.tensor([0, 0, 7])).pow(3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def resumed(name, sharding, source):
    run = make(name, sharding)
    for ours, theirs in zip(run, source, strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    return run


def assert_train_alike(first, *others):
    step(first, *others)
    for table, _ in others:
        assert_close(table.full_weight(), first[0].weight)


@each_kind
@on_ranks(2, kernels=["cpu"])
def test_it_has_the_plain_keys_and_shapes_and_is_local(on, name):
    def shapes(optimizer):
        return {k: torch.as_tensor(v).shape for k, v in optimizer.state_dict()["state"][0].items()}

    plain, sharded = make(name), make(name, "row")
    step(plain, sharded)
    if on.rank == 1:
        assert shapes(sharded[1]) == shapes(plain[1])
        assert sharded[1].state_dict()["param_groups"][0].keys() == {*sharded[1].defaults, "params"}
        sharded[1].load_state_dict(sharded[1].state_dict())
    assert_train_alike(plain, sharded)


@each_kind
@on_ranks(2, kernels=["cpu"])
def test_sharded_and_whole_state_resume_in_any_layout(on, name, tmp_path):
    plain, sharded = make(name), make(name, "row")
    step(plain, sharded)
    runs = [resumed(name, layout, run) for layout in ("row", "column") for run in (plain, sharded)]
    assert_train_alike(plain, *runs)
    shardemb.save(tmp_path, *runs[0])
    shardemb.load(tmp_path, *runs[1])
    for table, optimizer in runs[2:]:
        shardemb.reshard(table, "column", optimizer)
    for table, optimizer in runs[1:]:
        state = optimizer.state[table.weight].values()
        assert all(v._place == table.weight._place for v in state if v.shape == (8, 4))
    assert_train_alike(plain, *runs)


@on_ranks(2, kernels=["cpu"])
def test_rank_0s_state_is_pickled_only_where_all_ranks_have_the_same(on):
    for name in ("our Adagrad", "Adam"):
        cut, replicated, plain = make(name, "row"), make(name, "replicate"), make(name)
        step(cut, replicated, plain)
        with pytest.raises(RuntimeError, match=r"shardemb\.save"):
            pickle.dumps(cut[1].state_dict())
        box = [pickle.dumps(replicated[1].state_dict())]
        torch.distributed.broadcast_object_list(box)
        cut[1].load_state_dict(pickle.loads(box[0]))
        assert_train_alike(plain, cut)
