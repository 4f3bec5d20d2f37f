"""What a CUDA graph's capture finds from before it, and what it leaves for afterwards."""

import copy

import pytest
import torch
import torch.distributed as dist
from gpu_training import LIMIT, RATE, Run, warm_up
from support import assert_close
from torch import nn
from workers import GPUS, needs_nccl, on_ranks

import shardemb

DDP_WARM_UP_STEPS = 11  # as torch's manual asks for


def backward(run):
    loss = run.module(run.batch).values.square().sum()
    loss.backward()
    return loss


def update(run):
    shardemb.clip_grad_norm_(run.module.parameters(), LIMIT)
    run.optimizer.step()


def warmed_up(on):
    run = Run(on)
    warm_up(on, run.step, times=1)
    run.follow()
    run.optimizer.zero_grad()
    return run


@pytest.mark.parametrize("first_step_on", ["the default stream", "the side stream"])
@on_ranks(1, 2, kernels=GPUS)
def test_a_step_is_captured_while_old_losses_are_alive(on, first_step_on):
    run, losses = Run(on), []

    def step():
        run.optimizer.zero_grad()
        losses.append(backward(run))
        update(run)

    step() if first_step_on == "the default stream" else warm_up(on, step, times=1)
    warm_up(on, step, times=1)
    run.follow(), run.follow()
    for _ in range(2):  # the second capture has the loss of the first
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            step()
        run.refill()
        graph.replay()
        assert_close(losses[-1], run.follow())
    step(), run.follow()
    run.assert_equals_unsharded()


@on_ranks(1, 2, kernels=GPUS)
def test_a_captured_backward_may_be_clipped_and_stepped_outside(on):
    run, graph = warmed_up(on), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = backward(run)
    for _ in range(3):
        run.refill()
        graph.replay()
        update(run)
        assert_close(loss, run.follow())
    run.assert_equals_unsharded()
    with pytest.raises(RuntimeError, match="zero_grad"):
        backward(run)
    run.step(), run.follow()
    run.assert_equals_unsharded()


@pytest.mark.parametrize("call", [backward, update])
@on_ranks(1, kernels=GPUS)
def test_a_gradient_from_before_the_capture_is_refused(on, call):
    run = warmed_up(on)
    backward(run)
    with pytest.raises(RuntimeError, match="zero_grad"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(run)
    update(run), run.follow()
    run.assert_equals_unsharded()


@on_ranks(1, 2, kernels=GPUS)
def test_a_result_from_before_the_capture_may_be_read_after_it(on):
    run, graph = warmed_up(on), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected, unread = run.module(run.batch).values, run.module(run.batch)
    with torch.cuda.graph(graph):
        loss = run.step()
    run.refill()
    graph.replay()
    assert_close(loss, run.follow())
    assert torch.equal(unread.values, expected)
    run.module.check()
    run.assert_equals_unsharded()


@on_ranks(2, kernels=GPUS)
def test_a_result_from_before_the_capture_is_refused_inside(on):
    run = warmed_up(on)
    expected, unread = run.module(run.batch).values, run.module(run.batch)
    with (
        pytest.raises(RuntimeError, match="first read"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        unread.values.sum()
    assert torch.equal(unread.values, expected)


@on_ranks(1, 2, kernels=GPUS)
def test_a_captured_result_may_be_first_read_after_a_replay(on):
    run, graph = warmed_up(on), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        out = run.module(run.batch)
    for _ in range(2):
        run.refill()
        graph.replay()
        assert torch.equal(out.values, run.module(run.batch).values)


@on_ranks(1, kernels=GPUS)
def test_a_batch_that_was_prefetched_before_the_capture_is_refused(on):
    run = warmed_up(on)
    sent = run.module.prefetch(run.batch)
    with pytest.raises(RuntimeError, match="prefetched"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        run.module(sent)


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.bottom, self.top = nn.Embedding(12, 4), nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, ids, numbers):
        return self.top(self.items(ids) * self.bottom(numbers)).square().mean()


@on_ranks(2, kernels=GPUS)
def test_a_step_under_ddp_is_captured_and_its_group_then_destroyed(on):
    needs_nccl(on)
    group, plain, side = dist.new_group(), Clicks(), torch.cuda.Stream()
    model = copy.deepcopy(plain).to(on.device)
    shardemb.parallelize(model, "row", static_shapes=True, group=group)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        wrapped = shardemb.data_parallel(model)
    torch.cuda.current_stream().wait_stream(side)
    optimizer = shardemb.optim.Combined(
        shardemb.optim.SGD(shardemb.table_parameters(model), torch.tensor(RATE, device=on.device)),
        torch.optim.SGD(shardemb.dense_parameters(model), RATE),
    )
    ids, numbers = torch.randint(12, (on.size, 5)), torch.randn(on.size, 5, 3)
    mine = [values[on.rank].to(on.device) for values in (ids, numbers)]

    def step():
        optimizer.zero_grad()
        wrapped(*mine).backward()
        optimizer.step()

    def follow():
        plain.zero_grad()
        plain(ids, numbers).backward()
        torch.optim.SGD(plain.parameters(), RATE).step()

    warm_up(on, step, DDP_WARM_UP_STEPS)
    for _ in range(DDP_WARM_UP_STEPS):
        follow()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(2):
        ids = torch.randint(12, ids.shape)
        mine[0].copy_(ids[on.rank])
        graph.replay(), follow()
    for name, values in shardemb.full_state_dict(model).items():
        assert_close(values, plain.state_dict()[name])
    graph.reset()
    dist.destroy_process_group(group)
