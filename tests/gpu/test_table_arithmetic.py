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
        torch.nn.utils.clip_grad_value_(tables.parameters(), 0.75)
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


@on_ranks(1, 2, kernels=GPUS)
def test_operands_of_every_kind_on_another_stream(on):
    torch.manual_seed(0)
    shapes = {"row": (6, 4), "column": (6, 4), "table": (1, 4)}
    plain = [torch.randn(shape, device=on.device).requires_grad_() for shape in shapes.values()]
    ours = [
        shardemb.Embedding.from_pretrained(values.detach().clone(), False, sharding=layout)
        for layout, values in zip(shapes, plain, strict=True)
    ]
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    ramp = torch.arange(4.0, device=on.device)

    def results(by_row, by_column, one_row):
        learned, half = ramp.clone().requires_grad_(), torch.tensor(0.5, device=on.device)
        copies = by_row.clone(), by_column.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            moved = (copies[0] * copies[1]).sum()
        main.wait_stream(side)
        others = one_row, one_row.detach(), by_column[0], ramp, ramp.expand(2, 1, 4), learned, half
        loss = moved + sum((by_row * other).sum() for other in others)
        loss.backward()
        torch.cuda.synchronize()
        return loss, learned.grad, by_row.grad, by_column.grad, one_row.grad

    for pair in zip(results(*(table.weight for table in ours)), results(*plain), strict=True):
        assert_close(*pair)


@on_ranks(2, kernels=GPUS)
def test_a_write_takes_the_plain_operand_of_rank_0(on):
    tables, _, before = table_and_optimizer(on, torch.optim.SGD)
    weight, own = tables.weight("t").detach(), torch.full((4,), 2.0 + on.rank, device=on.device)
    assert_close(weight * own, before * own.cpu())
    weight.mul_(own)
    assert_close(tables.full_weight("t"), 2 * before)


@on_ranks(2, kernels=GPUS)
def test_a_capture_refuses_a_plain_tensor_as_a_gradient(on):
    tables, _, before = table_and_optimizer(on, torch.optim.SGD)
    gradient = before.to(on.device)
    with (
        pytest.raises(RuntimeError, match="needs a sharded tensor in a CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        tables.weight("t").grad = gradient + 1
