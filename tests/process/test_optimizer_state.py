"""An optimizer's own state dict belongs to the rank that made it."""

import copy

import pytest
import torch
import torch.distributed as dist
from workers import on_ranks

import shardemb

KINDS = {"ours": shardemb.optim.Adagrad, "torch": torch.optim.Adam}


def trained(kind, sharding):
    table = shardemb.Embedding(8, 4, sharding=sharding, seed=0)
    optimizer = kind(table.parameters(), lr=0.1)
    step(table, optimizer)
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, optimizer.state_dict())
    return table, optimizer, states


def step(table, optimizer):
    optimizer.zero_grad()
    table(torch.tensor([0, 0, 7])).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", KINDS)
@on_ranks(2, kernels=["cpu"])
def test_another_ranks_state_is_refused_and_ones_own_resumes(on, name):
    table, optimizer, states = trained(KINDS[name], "row")
    before, twin = copy.deepcopy(optimizer.state[table.weight]), copy.deepcopy(table)
    with pytest.raises(ValueError, match=r"shardemb\.save"):
        optimizer.load_state_dict(states[1 - on.rank])
    torch.testing.assert_close(optimizer.state[table.weight], before)

    # No hook reaches one of torch's optimizers before its first step.
    fresh = KINDS[name](twin.parameters(), lr=0.1)
    with pytest.raises(ValueError, match=r"shardemb\.save"):
        fresh.load_state_dict(states[1 - on.rank])
        step(twin, fresh)
    fresh.load_state_dict(states[on.rank])
    step(twin, fresh)
    step(table, optimizer)
    assert torch.equal(twin.weight, table.weight)
    assert fresh.param_groups[0].keys() >= optimizer.defaults.keys()
    assert not any("shardemb" in key for key in fresh.param_groups[0])


@on_ranks(2, kernels=["cpu"])
def test_rank_0s_state_serves_where_all_ranks_have_the_same(on):
    for kind, sharding in ((torch.optim.Adam, "replicate"), (torch.optim.SGD, "row")):
        _, optimizer, states = trained(kind, sharding)
        states[0]["param_groups"][0]["lr"] = 0.5
        optimizer.load_state_dict(states[0])
        assert optimizer.param_groups[0]["lr"] == 0.5
