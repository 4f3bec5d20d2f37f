"""`Combined` against one of torch's optimizers on the unsharded model."""

import copy
import operator
import pickle

import pytest
import torch
from torch import nn
from twins import ids_for, train_both, twins
from workers import on_ranks

import shardemb
from shardemb.optim import Combined


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.top = nn.Embedding(12, 6), nn.Linear(6, 1)

    def forward(self, ids):
        return self.top(self.table(ids)).square().mean()


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)


def combined(model):
    tables = shardemb.optim.Adagrad(shardemb.table_parameters(model), lr=0.1, eps=1e-4)
    return Combined(tables, adagrad(model.top))


@on_ranks(1, 2)
def test_it_is_scheduled_scaled_resharded_and_saved_as_its_parts(on, tmp_path):
    plain, sharded = twins(on, Model)
    theirs, ours = train_both(on, plain, sharded, adagrad, ours=combined)
    shardemb.reshard(sharded, "column", ours)
    shardemb.save(tmp_path, sharded, ours)
    _, sharded = twins(on, Model, "table")
    shardemb.load(tmp_path, sharded, (ours := combined(sharded)).parts)

    wrapped, scaler = shardemb.data_parallel(sharded), shardemb.GradScaler(on.device)
    schedulers = [torch.optim.lr_scheduler.StepLR(own, 1, 0.5) for own in (theirs, ours)]
    for step in range(3):
        (sum(plain(ids_for(on, rank, step)) for rank in range(on.size)) / on.size).backward()
        theirs.step()
        scaler.scale(wrapped(ids_for(on, on.rank, step))).backward()
        scaler.step(ours)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
            scheduler.optimizer.zero_grad()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    expected = {key: value.cpu() for key, value in plain.state_dict().items()}
    torch.testing.assert_close(dict(shardemb.full_state_dict(sharded)), expected)
    assert [group["lr"] for group in ours.param_groups] == [0.1 / 8] * 2


def test_it_looks_like_one_optimizer():
    model, calls = shardemb.parallelize(Model()), []
    optimizer = combined(model)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        (loss := model(torch.tensor([1]))).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).requires_grad
    assert calls == ["closure", "hook"]
    assert list(map(id, optimizer.state)) == list(map(id, model.parameters()))
    assert optimizer.state[model.top.bias] is optimizer.parts[1].state[model.top.bias]
    state = optimizer.state_dict()
    assert [group["params"] for group in state["param_groups"]] == [[0], [1, 2]]
    twin, other = pickle.loads(pickle.dumps((model, Combined(optimizer))))
    torch.testing.assert_close(other.state_dict()["state"], state["state"])
    assert other.param_groups[0]["params"][0] is twin.table.weight


def test_refusals():
    model = shardemb.parallelize(Model())
    for parts, error, message in [
        ((), ValueError, "at least one"),
        (([adagrad(model)],), TypeError, "not list"),
        ((adagrad(model), adagrad(model.top)), ValueError, "the same Parameter"),
        ((torch.optim.LBFGS(model.top.parameters()),), ValueError, "LBFGS"),
    ]:
        with pytest.raises(error, match=message):
            Combined(*parts)
    with pytest.raises(TypeError, match="one of its `parts`"):
        combined(model).add_param_group({"params": []})
    with pytest.raises(ValueError, match=r"sizes \[3\], not \[1, 2\]"):
        combined(model).load_state_dict(adagrad(Model()).state_dict())
    state = torch.optim.Adagrad(Model().table.parameters(), lr_decay=0.1).state_dict()
    with pytest.raises(ValueError, match="doesn't support lr_decay"):
        combined(model).parts[0].load_state_dict(state)


@pytest.mark.parametrize("norm", ["Tensor.norm", "norm", "linalg.norm", "linalg.vector_norm"])
@on_ranks(2, kernels=["cpu"])
def test_an_unknown_optimizer_takes_the_whole_tables_norm(on, norm):
    function = operator.attrgetter(norm)(torch)

    class Normalized(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad / function(parameter.grad)

    def make(model):
        return Normalized(model.parameters(), {})

    train_both(on, *twins(on, Model, "table"), make)
    train_both(on, *twins(on, Model, "row"), make)
