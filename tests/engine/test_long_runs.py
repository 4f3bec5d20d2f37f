"""What shows only over many calls: memory, work, threads and rounding."""

import gc
import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from small import ids, zeros
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workers import on_ranks

import shardemb


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Bytes(TorchDispatchMode):
    """Counts the tensors that ops take and return, but for `table`.

    `peak` is the most that were alive at once, and `work` all that shardemb's kernels were given.
    `resident` has the process's size after each kernel, with idle buffers and scratch space too.
    """

    def __init__(self, table):
        super().__init__()
        self.table, self.alive = table.untyped_storage().data_ptr(), {}
        self.peak, self.work, self.resident = 0, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, result)):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if storage.data_ptr() != self.table:
                    self.alive[StorageWeakRef(storage)] = storage.nbytes()
                    self.work += tensor.nbytes * (func.namespace == "shardemb")
        if func.namespace == "shardemb":
            self.resident.append(resident_bytes())
        if sum(self.alive.values()) > self.peak:
            self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


def accumulate(on, rows, micro_batches):
    # Left as allocated, and zeroed: drawing the values would take longer than the test.
    with torch.device("meta"):
        table = shardemb.Embedding(rows, 32)
    table.to_empty(device=on.device).weight.data.zero_()
    optimizer = shardemb.optim.SGD(table.parameters(), lr=1.0)
    batches = [torch.randint(rows, (2048,), device=on.device) for _ in range(micro_batches)]
    counts = torch.cat(batches).bincount(minlength=rows)
    with Bytes(table.weight._local) as seen:
        while batches:
            table(batches.pop()).sum().backward()
        optimizer.step()
    assert torch.equal(table.weight[:, 31], -counts.float())
    limit = 3 * counts.count_nonzero() * 128 + 64e6
    assert 2048 * 128 < seen.peak <= limit
    assert on.device.type != "cpu" or max(seen.resident) - seen.resident[0] <= limit
    # A gradient row is looked up, sent, merged a few times and applied. Merging all that has been
    # gathered after every few calls would pass over it about a hundred times.
    assert 1 < seen.work / (micro_batches * 2048 * 128) < 20


@on_ranks(1, kernels=["cpu", "cuda"])
def test_accumulation_over_few_rows_takes_little_memory(on):
    accumulate(on, 1000, 400)


@on_ranks(1, kernels=["cpu", "cuda"])
def test_accumulation_over_many_rows_takes_memory_and_work_in_proportion(on):
    accumulate(on, 2_000_000, 1000)


@on_ranks(1, 2, kernels=["cpu", "cuda"])
def test_a_dropped_model_is_freed(on):
    def train(kind, last):
        table = zeros(on, 4, 2, sharding="column")
        optimizer = kind(table.parameters(), lr=1.0)
        table(ids(on, 1)).sum().backward()
        last(table, optimizer)
        return weakref.ref(table), StorageWeakRef(table.weight._local.untyped_storage())

    endings = [
        lambda table, optimizer: None,
        lambda table, optimizer: optimizer.step(),
        lambda table, optimizer: (optimizer.step(), optimizer.zero_grad()),
        lambda table, optimizer: shardemb.clip_grad_norm_(table.parameters(), 1.0),
        lambda table, optimizer: table(ids(on, 1)),
    ]
    kinds = torch.optim.SGD, shardemb.optim.SGD, shardemb.optim.RowwiseAdagrad
    dropped = [train(kind, last) for kind in kinds for last in endings]
    gc.collect()
    kept = [n for n, (module, values) in enumerate(dropped) if module() or not values.expired()]
    assert kept == []


@on_ranks(1, kernels=["cpu", "cuda"])
def test_threads_lose_no_gradient(on):
    table = zeros(on, 4, 2)
    optimizer = shardemb.optim.SGD(table.parameters(), lr=1.0)

    def work(_):
        for _ in range(250):
            table(ids(on, 1)).sum().backward()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    optimizer.step()
    assert table.weight[:, 0].tolist() == [0, -1000, 0, 0]


@on_ranks(1, kernels=["cpu", "cuda"])
def test_rounding_noise_does_not_restart_with_the_optimizer(on):
    ones = torch.ones(4, 64, dtype=torch.bfloat16, device=on.device)
    table = shardemb.Embedding.from_pretrained(ones, freeze=False, seed=0)
    for _ in range(1000):
        optimizer = shardemb.optim.SGD(table.parameters(), lr=1e-4)
        table(ids(on, 0, 1, 2, 3)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    # Each value has a standard deviation of 0.02.
    assert (table.weight.float() - 0.9).abs().max() < 0.1
    assert table.weight.float().mean().item() == pytest.approx(0.9, abs=0.005)


@on_ranks(1, kernels=["cpu"])
def test_the_clipping_norm_does_not_depend_on_the_number_of_threads(on):
    threads = torch.get_num_threads()
    for compact in (True, False):
        table = shardemb.Embedding(100_000, 2, dtype=torch.float64)
        optimizer = (shardemb.optim if compact else torch.optim).SGD(table.parameters())
        for _ in range(3):
            gradient, norms = torch.randn(100_000, 2, dtype=torch.float64), set()
            try:
                for count in (1, 2, 3):
                    torch.set_num_threads(count)
                    optimizer.zero_grad()
                    table(torch.arange(100_000)).backward(gradient)
                    norms.add(shardemb.clip_grad_norm_(table.parameters(), 1.0).item())
            finally:
                torch.set_num_threads(threads)
            assert list(norms) == [pytest.approx(gradient.norm().item(), rel=1e-12)]
