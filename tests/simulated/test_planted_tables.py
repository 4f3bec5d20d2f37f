"""The simulated device sees through a sharded tensor, to the memory that holds its values."""

import contextlib

import pytest
import torch
from support import backends, device_of, kernels_of

import shardemb
import simulated

pytestmark = pytest.mark.skipif("simulated" not in backends(), reason="not among the backends")


@contextlib.contextmanager
def weight_on_a_gpu():
    with device_of("simulated", kernels_of("simulated")) as device:
        module = shardemb.Embedding(6, 4, device=device)
        yield module.weight.detach()


def test_a_table_and_its_values_are_on_the_same_device():
    with weight_on_a_gpu() as weight:
        for device, tensors in {
            "cuda:0": [weight, weight * 2, weight.double(), torch.zeros_like(weight)],
            "cuda:1": [weight.to("cuda:1"), torch.empty_like(weight, device="cuda:1")],
            "cpu": [weight.cpu(), weight.cpu() * 2, torch.ones_like(weight, device="cpu")],
        }.items():
            for tensor in tensors:
                found = tensor, tensor._local, tensor.T, tensor.sum(0), tensor.new_zeros(1)
                assert {str(each.device) for each in found} == {device}


@pytest.mark.parametrize("shape", [(4,), (6, 4)])
def test_an_operand_on_the_host_is_refused(shape):
    with weight_on_a_gpu() as weight, pytest.raises(RuntimeError, match="same device"):
        weight.mul_(torch.ones(shape))


def test_a_read_of_a_result_waits_for_the_gpu():
    with weight_on_a_gpu() as weight:
        with simulated.host_waits() as waits:
            total = weight.mul_(2).norm() + weight.sum()
        assert not waits
        with simulated.host_waits() as waits:
            total.item(), weight.cpu()
        assert len(waits) == 2


@pytest.mark.parametrize("use", [torch.neg, torch.sum, torch.norm, lambda w: w.T @ w])
def test_a_read_that_races_with_a_write(use):
    with pytest.raises(simulated.Hazard, match="nothing orders"), weight_on_a_gpu() as weight:
        torch.cuda.synchronize()
        weight.mul_(2)
        with torch.cuda.stream(torch.cuda.Stream()):
            use(weight)


@pytest.mark.parametrize("recorded", [False, True])
def test_values_that_are_freed_while_another_stream_reads_them(recorded):
    hazard = pytest.raises(simulated.Hazard, match="needs record_stream")
    with contextlib.nullcontext() if recorded else hazard, weight_on_a_gpu() as weight:
        doubled, side = weight * 2, torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            doubled.neg()
        if recorded:
            doubled.record_stream(side)
        del doubled
        torch.cuda.synchronize()
