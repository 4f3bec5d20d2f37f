"""Whole steps in one process: forward, backward, `step()` and `zero_grad()`."""

import copy

import torch
from contenders import LR, race
from harness import Bench, one_thread
from report import OURS
from workloads import SKEWS, WORKLOADS, alike

import shardemb

CASES = {
    "row-wise Adagrad": ["onehot", "multihot", "narrow", "ragged", "dcnv2"],
    "SGD": ["onehot", "multihot", "narrow", "ragged"],
    "Adagrad": ["onehot", "multihot", "narrow"],
    "SparseAdam": ["onehot", "multihot", "narrow"],
}
# FBGEMM's time differs fourfold between machines, so only what races torch alone has a target.
TARGETS = {"SparseAdam": 3.5}


def run(bench: Bench) -> None:
    for optimizer, names in CASES.items():
        for name in names:
            workload = WORKLOADS[name]
            if name == "multihot" and optimizer in ("Adagrad", "SparseAdam"):
                name, workload = "multihot (rows ÷ 4)", workload.shrunk(4)  # for the state to fit
            target = TARGETS.get(optimizer) if bench.on_cpu else None
            race(bench, f"{optimizer} step {name}", workload, optimizer, target)
    unpooled(bench)
    if bench.on_cpu:
        # FBGEMM's training kernels use one thread on the CPU.
        with one_thread():
            for name in ("onehot", "multihot", "narrow"):
                title = f"row-wise Adagrad step on 1 thread {name}"
                race(bench, title, WORKLOADS[name], "row-wise Adagrad")


def unpooled(bench: Bench) -> None:
    name, workload = "unpooled SGD step", alike(1, 1_000_000, 64, 4096, 26)
    if not bench.wants(name):
        return
    workload = bench.sized(workload)
    plain = torch.nn.Embedding(workload.rows[0], workload.width, sparse=True, device=bench.device)
    ours = shardemb.parallelize(copy.deepcopy(plain))
    gradient = torch.randn(workload.batch, 26, workload.width, device=bench.device)

    def stepper(module, optimizer, batches):
        def step(turn: int) -> None:
            module(batches[turn % len(batches)]).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

        return step

    optimizers = shardemb.optim.SGD(ours.parameters(), LR), torch.optim.SGD(plain.parameters(), LR)
    for number, (variant, skew) in enumerate(SKEWS.items()):
        batches = [ids.view(-1, 26) for ids, _ in workload.draw(skew, bench.device)]
        steps = {
            OURS: stepper(ours, optimizers[0], batches),
            "torch": stepper(plain, optimizers[1], batches),
        }
        if number == 0:
            for step in steps.values():
                step(0)
            torch.testing.assert_close(ours.local_shards()[0].values, plain.weight)
        bench.compare(name, steps, variant=variant, target=1.5, bytes_moved=5 * workload.row_bytes)
