"""Loading a table of 2 GB from other programs' files, against their own readers."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness import Bench
from memory import resident
from report import OURS, Figure

import shardemb

# How each is written, and read into an unsharded model. The files stay in the page cache.
FORMATS = {
    "safetensors": (
        safetensors.torch.save_file,
        lambda model, path: model.load_state_dict(safetensors.torch.load_file(path)),
    ),
    "torch.save": (torch.save, lambda model, path: model.load_state_dict(torch.load(path))),
    "torch.distributed.checkpoint": (
        lambda state, path: dcp.save(state, checkpoint_id=path),
        lambda model, path: dcp.load(model.state_dict(), checkpoint_id=path),
    ),
}


def run(bench: Bench) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    rows = 1000 if bench.quick else 8_000_000
    plain = torch.nn.Embedding(rows, 64, device=bench.device)
    ours = shardemb.Embedding(rows, 64, device=bench.device)
    for kind, (write, _) in FORMATS.items():
        if bench.wants(f"load {kind}"):
            with tempfile.TemporaryDirectory() as folder:
                write(plain.state_dict(), path := Path(folder, "saved"))
                _compare(bench, kind, path, ours, plain)
                assert torch.equal(ours.local_shards()[0].values, plain.weight)
                ours.reset_parameters()


def _compare(bench: Bench, kind: str, path: Path, ours, plain) -> None:
    if bench.on_cpu:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        shardemb.load(path, ours)
        peak = (resident("VmHWM") - before) / 1e6
        bench.record(f"peak memory of load {kind}", {}, figure=Figure("MB"), value=peak, target=256)
    loads = {
        OURS: lambda _: shardemb.load(path, ours),
        "its reader": lambda _: FORMATS[kind][1](plain, path),
    }
    bench.compare(f"load {kind}", loads, target=1.0)
