"""Whole steps in one process: forward, backward, `step()` and `zero_grad()`."""

import copy

import torch
from contenders import LR, race
from harness import OURS, Bench
from workloads import SKEWS, WORKLOADS, alike

import shardemb

RANKS = 1
TARGETS = {
    "row-wise Adagrad": {"onehot": 5, "multihot": 3.5, "narrow": 8, "tiny": 2, "dcnv2": 3.5},
    "SGD": {"onehot": 3, "multihot": 2.7, "narrow": 4, "tiny": 1.5},
    "Adagrad": {"onehot": 3.5, "multihot": 3.5, "narrow": 3.5},
    "SparseAdam": {"onehot": 3.5, "multihot": 3.5, "narrow": 3.5},
}
ONE_THREAD_TARGETS = {"onehot": 2.5, "multihot": 2, "narrow": 4}
GPU_TARGET = 1.3


def run(bench: Bench) -> None:
    on_cpu = bench.device.type == "cpu"
    for optimizer, targets in TARGETS.items():
        for name, target in targets.items():
            workload = WORKLOADS[name]
            if name == "multihot" and optimizer in ("Adagrad", "SparseAdam"):
                name, workload = "multihot (rows ÷ 4)", workload.shrunk(4)  # for the state to fit
            race(
                bench,
                f"{optimizer} step {name}",
                workload,
                optimizer,
                target if on_cpu else GPU_TARGET,
            )
    unpooled(bench)
    if on_cpu:
        torch.set_num_threads(1)
        for name, target in ONE_THREAD_TARGETS.items():
            title = f"row-wise Adagrad step on 1 thread {name}"
            race(bench, title, WORKLOADS[name], "row-wise Adagrad", target)


def unpooled(bench: Bench) -> None:
    name, workload = "unpooled SGD step", alike(1, 1_000_000, 64, 4096, 26)
    if not bench.wants(name):
        return
    workload = workload.shrunk(1000, 64) if bench.quick else workload
    stock = torch.nn.Embedding(workload.rows[0], workload.width, sparse=True, device=bench.device)
    ours = shardemb.parallelize(copy.deepcopy(stock))
    gradient = torch.randn(workload.batch, 26, workload.width, device=bench.device)

    def stepper(module, optimizer, batches):
        def step(turn: int) -> None:
            module(batches[turn % len(batches)]).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

        return step

    optimizers = shardemb.optim.SGD(ours.parameters(), LR), torch.optim.SGD(stock.parameters(), LR)
    for number, (variant, skew) in enumerate(SKEWS.items()):
        batches = [ids.view(-1, 26) for (ids,) in workload.draw(skew, bench.device)]
        steps = {
            OURS: stepper(ours, optimizers[0], batches),
            "torch": stepper(stock, optimizers[1], batches),
        }
        if number == 0:
            for step in steps.values():
                step(0)
            torch.testing.assert_close(ours.shard, stock.weight)
        bench.compare(name, steps, variant=variant, target=1.5, bytes_moved=5 * workload.row_bytes)
