"""Arithmetic on a table's Parameter and gradient, across streams and in CUDA graphs."""

import pytest
import torch
from gpu_training import warm_up
from support import assert_close
from workers import GPUS, on_ranks

import shardemb

OPTIMIZERS = pytest.mark.parametrize(
    "kind", [shardemb.optim.SGD, torch.optim.SGD], ids=["ours", "torch's"]
)


def table_and_optimizer(on, kind):
    specs = [shardemb.Table("t", 6, 4)]
    tables = shardemb.EmbeddingCollection(specs, "row", device=on.device, static_shapes=True)
    return tables, kind(tables.parameters(), 0.125), tables.full_weight("t").detach().cpu()


@OPTIMIZERS
@on_ranks(1, 2, kernels=GPUS)
def test_a_penalty_on_another_stream_reaches_the_step(on, kind):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    tables, optimizer, before = table_and_optimizer(on, kind)
    loss = tables({"t": torch.arange(6, device=on.device)}).values.sum()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        penalty = tables.weight("t").square().sum()
    main.wait_stream(side)
    (loss + penalty).backward()
    optimizer.step()
    assert_close(tables.full_weight("t"), 0.75 * before - 0.125)


@OPTIMIZERS
@pytest.mark.filterwarnings("ignore:the CUDA graph will keep lr")
@on_ranks(1, 2, kernels=GPUS)
def test_torchs_clipping_a_decay_and_an_average_can_be_captured(on, kind):
    tables, optimizer, expected = table_and_optimizer(on, kind)
    ids, average = torch.arange(6, device=on.device), torch.zeros_like(tables.weight("t"))

    def step():
        optimizer.zero_grad()
        tables({"t": ids}).values.sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 24**0.5 / 2)
        optimizer.step()
        with torch.no_grad():
            average.lerp_(tables.weight("t").mul_(0.5), 0.25)

    warm_up(on, step, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay(), graph.replay()
    mean = torch.zeros_like(expected)
    for _ in range(4):
        mean.lerp_(expected.sub_(0.125 / 2).mul_(0.5), 0.25)
    assert_close(tables.full_weight("t"), expected)
    assert_close(average, mean)
    graph.reset()
