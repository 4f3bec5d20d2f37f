"""Both examples on two ranks, through the CUDA kernels, against their unsharded models."""

import os
from pathlib import Path
from unittest import mock

import pytest
from example_runs import example, figure, printed, run_here
from workers import GPUS, on_ranks


def data_option(name):
    """Real data where SHARDEMB_DATA has it. Without the option, an example generates its own."""
    folder = os.environ.get("SHARDEMB_DATA")
    return ["--data", Path(folder, name)] if folder and Path(folder, name).exists() else []


@on_ranks(2, kernels=GPUS)
def test_distmult_has_the_unsharded_losses(on):
    distmult, losses = example("distmult"), {1: [], 2: []}
    train_epoch = distmult.train_epoch

    def recorded(*arguments):
        loss = train_epoch(*arguments)
        losses[arguments[-1].size].append(loss)
        return loss

    with mock.patch.object(distmult, "train_epoch", recorded):
        output = run_here("distmult", on, *data_option("umls"), "--epochs", 3)
    assert "cuda" in output
    assert losses[2][-1] < losses[2][0]
    if on.rank == 0:
        assert losses[2] == pytest.approx(losses[1], rel=1e-5)
    assert figure(output, "MRR difference") < 0.005
    assert figure(output, "Largest weight difference") < 1e-4


@on_ranks(2, kernels=GPUS)
def test_dlrm_has_the_unsharded_losses(on):
    options = ["--max-rows", 200, "--batch-size", 200, "--steps", 4, "--test-batches", 1]
    output = run_here("dlrm", on, *data_option("criteo_2000.csv"), *options, "--compare")
    assert "cuda" in output
    assert figure(output, "Largest loss difference") < 1e-5
    assert figure(output, "Largest weight difference") < 1e-4


@pytest.mark.slow
@on_ranks(2)
def test_dlrm_has_the_same_losses_and_weights_when_it_is_offloaded(on, tmp_path):
    options = ["--max-rows", 200, "--batch-size", 200, "--steps", 4, "--test-batches", 1]
    options += data_option("criteo_2000.csv")
    homes = [[], ["--offload", tmp_path], *[["--offload", "cpu"]] * (on.device.type == "cuda")]
    outputs = [run_here("dlrm", on, *options, *home) for home in homes]
    for label in ("Training loss", "Weights digest"):
        assert len({printed(output, label) for output in outputs}) == 1
