"""An unsharded run's optimizer goes on with sharded tables. The trainers are in `compat`."""

import copy
import functools

import pytest
import torch
from torch import nn
from twins import ids_for, layouts, train_both
from workers import on_ranks

import shardemb
from shardemb.integrations import unsharded


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(12, 6, sparse=sparse)

    def forward(self, ids):
        return self.table(ids).sin().mean()


def after_a_step(on, kind, sparse):
    model = Model(sparse).to(on.device)
    optimizer = kind(model.parameters(), lr=0.1)
    model(ids_for(on, 0, 9)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
@on_ranks(2)
def test_ours_takes_over_from_torchs(on, name):
    for sharding in layouts(on):
        plain, theirs = after_a_step(on, getattr(torch.optim, name), sparse=True)
        model = shardemb.parallelize(Model(True).to(on.device), sharding)
        ours = getattr(shardemb.optim, name)(model.parameters())
        unsharded.load_model(model, lambda own, of=plain: own.load_state_dict(of.state_dict()))
        unsharded.load_optimizer(ours, theirs.state_dict())
        train_both(on, plain, model, {plain: theirs, model: ours}.get)


@pytest.mark.parametrize("sparse", [False, True])
@on_ranks(2)
def test_an_optimizer_follows_its_table_with_its_state(on, sparse):
    kind = functools.partial(torch.optim.SGD, momentum=0.9) if sparse else torch.optim.NAdam
    for sharding in layouts(on):
        plain, theirs = after_a_step(on, kind, sparse)
        model, ours = copy.deepcopy((plain, theirs))
        shardemb.parallelize(model, sharding)
        unsharded.cut_state(ours)
        state = ours.state[model.table.weight].values()
        assert all(type(value) is type(model.table.weight) for value in state if value.dim())
        train_both(on, plain, model, {plain: theirs, model: ours}.get)


def test_another_models_optimizer_is_refused():
    table = shardemb.Embedding(12, 6)
    optimizer = shardemb.optim.Adagrad(table.parameters())
    for other, message in [(nn.Linear(2, 2), r"sizes \[2\]"), (nn.Embedding(3, 6), r"\(3, 6\)")]:
        with pytest.raises(ValueError, match=message):
            unsharded.load_optimizer(
                optimizer, torch.optim.Adagrad(other.parameters()).state_dict()
            )
