"""Peak resident memory beyond shards and state, from building the tables to the 20th step.

Each row has fresh processes, since buffers that an earlier row left for reuse would hide its own.
"""

import ctypes
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import Ours
from harness import Bench
from report import Figure
from workloads import WORKLOADS, Workload

CASES = [
    *((name, 1, "auto") for name in ("onehot", "multihot", "narrow", "ragged", "dcnv2")),
    *((name, 2, layout) for name in ("onehot", "ragged") for layout in ("table", "column", "row")),
]


def run(bench: Bench) -> None:
    for workload, ranks, layout in CASES[-1:] if bench.quick else CASES:
        name = f"peak memory {workload}" + f" on {ranks} ranks by {layout}" * (ranks > 1)
        if bench.wants(name):
            with tempfile.TemporaryDirectory() as folder:
                job = ranks, bench.sized(WORKLOADS[workload]), layout, folder
                torch.multiprocessing.spawn(measure, job, ranks)
                peak = max(int(Path(folder, str(rank)).read_text()) for rank in range(ranks))
            figure = Figure("MB per rank beyond shards and state")
            bench.record(name, {}, figure=figure, value=peak / 1e6)


def measure(rank: int, ranks: int, workload: Workload, layout: str, folder: str) -> None:
    device = torch.device("cpu")
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    batches, gradient = workload.draw(0.0, device, rank), workload.gradient(device)
    # The first optimizer imports much of torch, which would count as ours.
    torch.optim.SGD([torch.zeros(1)])
    # Memory that the drawing has freed would serve the steps unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    ours = Ours(workload, "row-wise Adagrad", device, layout)
    ours.load(batches, gradient)
    for turn in range(20):
        ours.step(turn)
    # Row-wise Adagrad keeps a float32 for each row of a shard.
    held = sum(shard.nbytes + 4 * len(shard) for shard in ours.weights)
    Path(folder, str(rank)).write_text(str(resident("VmHWM") - before - held))
    if ranks > 1:
        dist.destroy_process_group()


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])
