"""The cache of a table in host memory: its traffic, its streams, and CUDA graphs."""

from collections import OrderedDict

import pytest
import simulated
import torch
from gpu_training import Run, warm_up
from support import assert_close
from workers import GPUS, on_ranks

import shardemb
from shardemb import EmbeddingCollection, Table


def crossings(module):
    return module._tables[0].cache_counts.read()[1]


def trained(on, rows, **options):
    module = EmbeddingCollection(
        [Table("a", rows, 4, None, offload="cpu", **options)], "row", device=on.device
    )
    optimizer = shardemb.optim.Adagrad(module.parameters())

    def step(batch):
        module(batch)["a"].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return module, step


@on_ranks(1, kernels=GPUS)
def test_about_as_few_rows_cross_the_bus_as_with_an_ideal_lru_cache(on):
    rows, generator = 8000, torch.Generator().manual_seed(0)
    module, step = trained(on, rows)
    odds = torch.arange(1, rows + 1).pow(-1.05)[torch.randperm(rows, generator=generator)]
    recent, ideal = OrderedDict(), 0
    for ids in torch.multinomial(odds, 40 * 256, True, generator=generator).view(40, -1):
        step({"a": ids.to(on.device)})
        for row in ids.tolist():
            ideal += row not in recent
            recent[row] = recent.move_to_end(row) if row in recent else None
        while len(recent) > rows // 10:
            recent.popitem(last=False)
            ideal += 1
    print(f"{crossings(module) / ideal:.3f} times the ideal")
    assert 0.9 * ideal < crossings(module) <= 1.1 * ideal


@pytest.mark.parametrize(("cache", "again"), [(0, 3), ("1MB", 0)])
@on_ranks(1, kernels=GPUS)
def test_only_distinct_rows_cross_and_the_misses_are_counted(on, cache, again):
    module, _ = trained(on, 100, cache=cache)
    batch = {"a": torch.tensor([5, 9, 5, 5, 70, 9], device=on.device)}
    for expected in (3, again):
        module(batch)
        assert crossings(module) == expected
        assert module.statistics(reset=True).cache_misses_by_table == {"a": [expected]}


@on_ranks(1, 2, kernels=GPUS)
def test_prefetch_fetches_the_rows_before_their_lookup(on):
    module, step = trained(on, 1000, cache="1MB")
    first, second = ({"a": torch.arange(n, 1000, 100, device=on.device)} for n in (0, 1))

    def misses():
        return sum(module.statistics(reset=True).cache_misses_by_table["a"])

    present, coming = module.prefetch(first), module.prefetch(second)
    assert misses() == 10
    step(present)
    assert misses() == 10
    step(coming)
    assert misses() == 0


@on_ranks(1, 2, kernels=("simulated",))
def test_a_static_step_never_waits_for_the_gpu(on):
    run = Run(on, "Adagrad", offload="cpu", cache=200)
    for _ in range(2):
        run.step()
    with simulated.host_waits() as waits:
        run.step()
    assert [wait for wait in waits if "Event" not in str(wait)] == []


@on_ranks(1, 2, kernels=GPUS)
def test_replays_use_the_cache_and_readers_see_what_they_wrote(on):
    run = Run(on, "SparseAdam", offload="cpu", cache=200)
    warm_up(on, run.step, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = run.step()
    for _ in range(2):
        run.follow()
    for _ in range(2):
        for _ in range(2):
            run.refill()
            coming = run.module.prefetch(run.batch)
            graph.replay()
            run.module(coming).values.sum()
            assert_close(loss, run.follow())
        run.assert_equals_unsharded()
    with pytest.raises(RuntimeError, match="a CUDA graph has captured the cache of table"):
        shardemb.optim.Adagrad(run.module.parameters())


@on_ranks(1, kernels=GPUS)
def test_a_capture_refuses_a_disk(on, tmp_path):
    run = Run(on, offload=tmp_path)
    warm_up(on, run.step, 1)
    with (
        pytest.raises(RuntimeError, match="is on a disk"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        run.module(run.batch)


@on_ranks(1, kernels=GPUS)
def test_lookups_on_two_streams_share_the_cache(on):
    module, _ = trained(on, 100, cache=300)
    whole, found = shardemb.full_state_dict(module)["a.weight"], []
    batches = torch.arange(40, device=on.device).view(4, 10)
    torch.cuda.synchronize()
    for ids, stream in zip(batches, [torch.cuda.Stream(), torch.cuda.Stream()] * 2, strict=True):
        with torch.cuda.stream(stream), torch.no_grad():
            found.append(module({"a": ids})["a"])
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(found).cpu(), whole[:40])
    torch.cuda.synchronize()
