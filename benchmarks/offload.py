"""Offloaded tables: on a disk against memory and a mapped torch table, and on a GPU's host.

The files go in the folder for temporary ones, so set TMPDIR to choose the disk.
"""

import ctypes
import dataclasses
import mmap
import os
import tempfile
import time
from pathlib import Path

import torch
from contenders import LR, Ours, Torch, stepping
from harness import Bench
from report import MILLISECONDS, OURS, SPEEDUP, Figure, Timing
from workloads import SKEWS, WORKLOADS, alike

import shardemb

LARGE_ROWS = 1_000_000
PAGE_OUT, SYNCHRONOUSLY = 21, 4  # for madvise and msync
LIBC = ctypes.CDLL(None)


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not bench.on_cpu:
            return on_the_host(bench)
        for case in ("onehot",) if bench.quick else ("tiny", "onehot", "narrow", "multihot"):
            if bench.wants(name := f"step {case} from the page cache"):
                from_the_page_cache(bench, name, case, folder)
        if bench.wants(name := "step from a cold disk"):
            from_a_cold_disk(bench, name, folder)
        if bench.wants(name := "building a table on a disk"):
            building(bench, name, folder)
        # It takes minutes, and more of the disk than the machine has memory, so it must be named.
        name = "a table larger than the machine's memory"
        if (bench.filters or bench.quick) and bench.wants(name):
            beyond_memory(bench, name, folder)


def against_memory(bench, name, workload, variant, offload, **row) -> None:
    steps = {
        who: stepping(bench, workload, SKEWS[variant], offload=own)
        for who, own in {OURS: offload, "in memory": None}.items()
    }
    steps[OURS].gradient = steps["in memory"].gradient
    for turn in range(2 if bench.quick else 64):  # which also fills the caches
        for player in steps.values():
            player.step(turn)
    torch.testing.assert_close(*(player.forward(0) for player in steps.values()), rtol=0, atol=0)
    bench.compare(name, {who: own.step for who, own in steps.items()}, variant=variant, **row)


def from_the_page_cache(bench: Bench, name: str, case: str, folder: str) -> None:
    workload = WORKLOADS[case]
    offload = dict.fromkeys(workload.names, folder)
    for variant in SKEWS:
        row = {"figure": Figure("ours ÷ in memory"), "target": 1.5}
        against_memory(bench, name, bench.sized(workload), variant, offload, **row)


def on_the_host(bench: Bench) -> None:
    if bench.wants(name := "DCNv2 step with its large tables on the host"):
        workload = dataclasses.replace(WORKLOADS["dcnv2"], batch=8192)
        sizes = zip(workload.names, workload.rows, strict=True)
        offload = {table: "cpu" for table, rows in sizes if rows >= LARGE_ROWS}
        row = {"figure": Figure("speed ÷ in memory", lower_is_better=False), "target": 0.9}
        against_memory(bench, name, bench.sized(workload), "zipf", offload, **row)


def mappings(folder: str) -> list[tuple[ctypes.c_void_p, ctypes.c_size_t]]:
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]
    bounds = [[int(at, 16) for at in line.split()[0].split("-")] for line in lines]
    return [(ctypes.c_void_p(start), ctypes.c_size_t(end - start)) for start, end in bounds]


def write_out(folder: str) -> None:
    for span in mappings(folder):
        LIBC.msync(*span, SYNCHRONOUSLY)


def from_a_cold_disk(bench: Bench, name: str, folder: str) -> None:
    """Each step finds none of its table in memory. A virtual machine's host may still have it."""
    workload = bench.sized(alike(1, 16_000_000, 64, 1024, 2))
    ours = Ours(workload, "SGD", bench.device, offload={"t0": folder})
    with open(Path(folder, "torch"), "w+b") as file:
        for band in ours.weights[0].split(1 << 16):
            file.write(band.clone().numpy())
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
        table = torch.frombuffer(mapped, dtype=torch.float32).view(-1, workload.width)
        players = {OURS: ours, "torch, mapped": Torch(workload, "SGD", [table])}
        batches, gradient = workload.draw(0.0, bench.device), workload.gradient(bench.device)
        steps, whole = ({who: [] for who in players} for _ in range(2))
        for player in players.values():
            player.load(batches, gradient)
        for turn in range(2 if bench.quick else 5):
            for who, player in players.items():
                write_out(folder)
                for span in mappings(folder):
                    LIBC.madvise(*span, PAGE_OUT)
                mapped.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                steps[who].append(bench.time(player.step, turn, 1))
                whole[who].append(steps[who][-1] + bench.time(lambda _: write_out(folder), 0, 1))
        torch.testing.assert_close(ours.forward(0), players["torch, mapped"].forward(0)[0])
    for variant, times in {"the step": steps, "and its writes": whole}.items():
        timings = {who: Timing.of(own) for who, own in times.items()}
        bench.record(f"{name}, {variant}", timings, figure=SPEEDUP, target=10)


def building(bench: Bench, name: str, folder: str) -> None:
    """Both end with all their bytes on the disk."""
    band, count = torch.randn(1 << (4 if bench.quick else 16), 128), 64

    def ours(_: int) -> None:
        table = shardemb.Embedding(count * len(band), band.shape[1], offload=folder)
        write_out(folder)
        del table

    def plain(_: int) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines([band.numpy()] * count)
            file.flush()
            os.fsync(file.fileno())

    calls = {OURS: ours, "plain": plain}
    times = {
        who: Timing.of([bench.time(own, 0, 1) for _ in range(3)]) for who, own in calls.items()
    }
    bench.record(name, times, figure=Figure("ours ÷ writing and syncing"), target=1.5)


def beyond_memory(bench: Bench, name: str, folder: str) -> None:
    """SGD on the sum of the rows, so that each use of a row must lower it by the learning rate."""
    size = 1 << 22 if bench.quick else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 5 // 4
    rows, width, ids_per_step = size // 512, 128, 64 if bench.quick else 16384
    began = time.perf_counter()
    table = shardemb.Embedding(rows, width, offload=folder)
    optimizer = shardemb.optim.SGD(table.parameters(), LR)
    name, built = f"{name} ({size / 1e9:.1f} GB)", time.perf_counter() - began
    bench.record(f"{name}, building", {OURS: Timing(built)}, figure=MILLISECONDS)
    # Row k of the order has odds of about 1 / k.
    batches = (rows ** torch.rand(60, ids_per_step, dtype=torch.float64)).long() * 7919 % rows
    watched = batches[0, :256]
    before = table(watched).detach()

    def step(turn: int) -> None:
        table(batches[turn]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    times = [bench.time(step, turn, 1) for turn in range(len(batches))]
    uses = torch.stack([(batches == row).sum() for row in watched])
    expected = before - LR * uses[:, None]
    torch.testing.assert_close(table(watched), expected, rtol=1e-4, atol=1e-4)
    bench.record(f"{name}, a step", {OURS: Timing.of(times[10:])}, figure=MILLISECONDS)
