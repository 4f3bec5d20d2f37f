"""The retrieval example with keyed users and items."""

import pytest
import torch
import torch.nn.functional as F
from example_runs import example, figure, run_here
from support import assert_close, data_path
from workers import on_ranks

import shardemb


@on_ranks(2, kernels=["cpu", "cuda"])
def test_it_learns_and_its_export_serves_the_same_scores(rank, tmp_path):
    options = "--epochs", 3, "--dim", 32, "--lr", 0.03
    output = run_here("two_tower", rank, *options, "--export", tmp_path / "model")
    assert figure(output, "Test HR@10") > 0.2 and figure(output, "Stored keys") == 2500
    assert figure(output, "Largest score difference of the exported copy") < 1e-4
    assert (tmp_path / "model").is_file()


@on_ranks(3, kernels=["cpu"])
def test_the_negatives_are_those_of_all_ranks(rank):
    script, world = example("two_tower"), example("launch").World(rank.device, rank.rank, rank.size)
    data = example("histories").Histories(5, [[0, 1, 2], [3, 1, 4], [2, 4, 0]])
    samples = torch.tensor([[0, 1], [1, 1], [2, 2], [0, 2]])
    model = script.TwoTower(4, "row", rank.device).train()
    model.tower[0].p, frequency = 0.0, torch.arange(5.0)
    shardemb.data_parallel(model)
    (own,) = script.batches(data, samples, 4, world)
    with torch.no_grad():
        loss = sum(world.gather(script.loss_of(model, own, frequency)))
        queries, rows = model(script.batch_of(data, samples)["sparse"])
    scores = queries @ rows.T - frequency[[1, 1, 0, 2]]
    scores[0, 1] = scores[1, 0] = -torch.inf
    assert_close(loss, F.cross_entropy(scores, torch.arange(4)))


@pytest.mark.slow
@on_ranks(2, kernels=["cpu"])
def test_on_the_beauty_histories(rank):
    output = run_here("two_tower", rank, "--data", data_path("beauty.txt"), "--epochs", 1)
    assert figure(output, "Test HR@10") > 0.02
