"""Every optimizer of `pytorch_optimizer`, none of which knows that a table may be cut."""

import inspect
import random

import numpy as np
import pytest
import torch
from pytorch_optimizer.optimizer import OPTIMIZERS
from torch import nn
from twins import ids_for, twins
from workers import _pool, on_ranks

import shardemb

pytestmark = pytest.mark.filterwarnings("ignore")

REFUSED = {
    *("adahessian", "sophiah"),  # create_graph=True
    "dash",  # data_ptr()
    "shampoo",  # transpose_() on the gradient
}
FAIL_ON_THE_PLAIN_MODEL = {
    "distributedmuon",  # its all_gather needs matrices of one shape
    "lorarite",  # it takes only pairs of LoRA's factors
}
NEED_FLOAT32 = {"demo", "fadam"}
NEED_A_HESSIAN = {"adahessian", "sophiah"}
STEP_IN_BACKWARD = {"lomo", "adalomo"}
NEED_A_CLOSURE = {"alig", "bsam", "lbfgs", "ssam"}
STEPS = 7  # some change their rule after five or six
# Each is given to the optimizers that take it.
OPTIONS = {"lr": 0.01, "weight_decay": 0.01, "num_data": 100, "num_iterations": 20}
OPTIONS |= {"keep_num": 2, "threshold": 0.8}  # or else AdaShift and SaRA would change nothing
# Without these, the low-rank optimizers are plain Adam.
LOW_RANK = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}


def teardown_module():
    """PyKEEN can't be imported after this package: it lists every optimizer's class by name."""
    _pool.stop()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 6), nn.Linear(6, 3)

    def forward(self, ids):
        return (self.head(self.table(ids)).tanh() - 0.5).square().mean()


def optimizer_for(name, model):
    kind = OPTIMIZERS[name]
    takes = inspect.signature(kind).parameters
    options = {key: value for key, value in OPTIONS.items() if key in takes}
    if "model" in takes:
        return kind(model, **options)
    if "optimizer" in takes:
        return kind(torch.optim.Adam(model.parameters(), lr=0.01))
    matrices = {"params": [model.table.weight, model.head.weight], "use_muon": True}
    if name in ("galore", "fira", "apollo", "conda"):
        matrices |= LOW_RANK
    groups = [matrices, {"params": [model.head.bias], "use_muon": False}]
    if name == "spectralsphere":  # for matrices alone
        return kind([matrices], power_iteration_steps=2, solver_max_iterations=3, **options)
    return kind(model.parameters() if name == "lbfgs" else groups, **options)


def train(name, model, loss_at):
    torch.manual_seed(0)
    optimizer = optimizer_for(name, model)
    for step in range(STEPS):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(step)

        @torch.enable_grad()
        def closure(step=step):
            optimizer.zero_grad()
            (loss := loss_at(step)).backward(create_graph=name in NEED_A_HESSIAN)
            return loss

        if name in STEP_IN_BACKWARD:
            optimizer.fused_backward(loss_at(step), 0.01)
        elif name in NEED_A_CLOSURE:
            closure()
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


class _Averaged(torch.autograd.Function):
    """The mean of the ranks' losses, for the optimizers that read it. DDP averages the gradient."""

    @staticmethod
    def forward(ctx, loss):
        torch.distributed.all_reduce(total := loss.clone())
        return total / torch.distributed.get_world_size()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("sharding", ["row", "column"])
@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - FAIL_ON_THE_PLAIN_MODEL))
@on_ranks(2, kernels=["cpu"])
def test_an_optimizer_gives_the_plain_result_or_is_refused(on, name, sharding):
    dtype = torch.float32 if name in NEED_FLOAT32 else torch.float64
    plain, model = twins(on, lambda: Model().to(dtype), sharding)
    start = {key: value.clone() for key, value in plain.state_dict().items()}
    # These don't work under DDP with a plain model either, so all ranks take the same batch.
    is_alone = name in NEED_A_HESSIAN | STEP_IN_BACKWARD
    ranks = [0] * on.size if is_alone else range(on.size)
    train(name, plain, lambda step: sum(plain(ids_for(on, r, step)) for r in ranks) / on.size)
    wrapped = model if is_alone else shardemb.data_parallel(model)

    def loss_at(step):
        return _Averaged.apply(wrapped(ids_for(on, ranks[on.rank], step)))

    if name in REFUSED:
        with pytest.raises(RuntimeError, match="shardemb"):
            train(name, model, loss_at)
        return
    train(name, model, loss_at)
    actual = shardemb.full_state_dict(model)
    for key, expected in plain.state_dict().items():
        # Against the size of the change, which a tolerance for the weights could hide.
        change = (expected - start[key]).abs().max().item()
        assert change > 0 or key != "table.weight", "the table was not trained"
        torch.testing.assert_close(actual[key], expected, rtol=0, atol=1e-3 * change)


def test_most_optimizers_give_the_result():
    assert len(OPTIMIZERS.keys() - REFUSED - FAIL_ON_THE_PLAIN_MODEL) >= 95
