"""Peak memory against the size of the shards, and a step's time against rows and ids."""

import dataclasses

import torch
from contenders import Ours
from harness import OURS, Bench, reset_resident_peak, resident
from workloads import WORKLOADS, Workload

RANKS = 1


def stepping(bench: Bench, workload: Workload) -> Ours:
    workload = workload.shrunk(1000, 64) if bench.quick else workload
    ours = Ours(workload, "row-wise Adagrad", bench.device)
    size = workload.batch, len(workload.rows) * workload.width
    ours.load(workload.draw(0.0, bench.device), torch.randn(size, device=bench.device))
    return ours


def run(bench: Bench) -> None:
    large = WORKLOADS["multihot"]
    name = "memory from building to the 20th step"
    if bench.wants(name) and bench.device.type == "cpu" and (before := reset_resident_peak()):
        ours = stepping(bench, large)
        for turn in range(20):
            ours.step(turn)
        peak = resident("VmHWM") - before
        state = [value for own in ours.optimizer.state.values() for value in own.values()]
        held = sum(tensor.nbytes for tensor in (*ours.weights, *state))
        variant = f"multihot: {peak / held:.2f} x shards and state"
        row = bench.compare(name, {OURS: ours.step}, variant=variant, seconds=0.5)
        row.timings[OURS].peak_bytes = peak
        del ours, state
    for name, small, most in (
        ("a step with 10 x the rows", large.shrunk(rows=10), 1.5),
        ("a step with 10 x the ids", dataclasses.replace(large, batch=large.batch // 10), 11),
    ):
        if bench.wants(name):
            steps = {OURS: stepping(bench, large).step, "a tenth": stepping(bench, small).step}
            bench.compare(name, steps, variant="multihot", target=round(1 / most, 3))
            del steps
