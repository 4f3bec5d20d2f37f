"""Saving and exporting 2 GB of tables, against copying, and writing and syncing, the same bytes."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import local_values
from harness import Bench
from memory import resident
from report import OURS, Figure, Timing

import shardemb


def run(bench: Bench) -> None:
    """The files go in the folder for temporary ones, so set TMPDIR to choose the disk."""
    rows = 1000 if bench.quick else 2_000_000
    specs = [shardemb.Table(f"t{number}", rows, 64) for number in range(4)]
    tables = shardemb.EmbeddingCollection(specs, "row", device=bench.device)
    optimizer = shardemb.optim.RowwiseAdagrad(tables.parameters())
    shards = local_values(tables, [spec.name for spec in specs])
    # As large as this rank's part of the optimizer's state.
    state = [shard.new_ones(len(shard)) for shard in shards]
    box = [tempfile.mkdtemp() if bench.rank == 0 else None]
    dist.broadcast_object_list(box)
    folder = Path(str(box[0]))

    def write(tensors: list[torch.Tensor]) -> None:
        with (folder / f"plain{bench.rank}.new").open("wb") as file:
            for tensor in tensors:
                file.write(tensor.cpu().reshape(-1).numpy().data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, folder / f"plain{bench.rank}")

    def compare(name: str, ours, plain, figure: str, then=lambda _: None) -> None:
        if not bench.wants(name):
            return
        times: dict[str, list[float]] = {OURS: [], "plain": []}
        for _ in range(2 if bench.quick else 3):
            for key, call in zip(times, (ours, plain), strict=True):
                results: list[object] = []
                times[key].append(bench.time(lambda _: results.append(call()), 0, 1))  # noqa: B023
                then(results.pop())
        timings = {key: Timing.of(own) for key, own in times.items()}
        bench.record(name, timings, figure=Figure(figure), target=1.5)

    def export() -> None:
        shardemb.export(folder / "model.safetensors", tables)

    if bench.on_cpu and bench.wants(name := "peak memory of export"):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        export()
        peak = (resident("VmHWM") - before) / 1e6
        bench.record(name, {}, figure=Figure("MB on rank 0"), value=peak, target=256)
    writing = "ours ÷ writing and syncing"
    compare(
        "save",
        lambda: shardemb.save(folder / "run", tables, optimizer),
        lambda: write(shards + state),
        writing,
    )
    compare("export", export, lambda: write(shards), writing)
    compare(
        "async_save, until it returns",
        lambda: shardemb.async_save(folder / "run", tables, optimizer),
        lambda: [tensor.to("cpu", copy=True) for tensor in shards + state],
        "ours ÷ a copy",
        then=lambda result: isinstance(result, list) or result.result(),
    )
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)
