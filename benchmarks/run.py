"""Runs benchmark suites, each in processes of its own, and prints one table.

A suite is a module here with `RANKS` and `run(bench)`. See docs/performance.md.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import report
import torch
import torch.distributed as dist
from harness import Bench

from shardemb import _C

HERE = Path(__file__).resolve().parent
SUITES = sorted(p.stem for p in HERE.glob("*.py") if re.search("^RANKS = ", p.read_text(), re.M))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all of: {', '.join(SUITES)}")
    parser.add_argument("-k", "--filter", action="append", default=[], help="part of a row's name")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check function only")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", type=int, help="for the suites that use several")
    parser.add_argument("--json", type=Path, help="write the rows and the machine here")
    parser.add_argument("--plots", type=Path, help="write pictures to this folder")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}; choose from {', '.join(SUITES)}")
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return arguments


def work(arguments: argparse.Namespace) -> None:
    suite, output = arguments.worker
    ranks, gpus = int(os.environ.get("WORLD_SIZE", "1")), torch.cuda.device_count()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" and gpus >= ranks else "gloo")
    bench = Bench(device, arguments.quick, arguments.filter)
    importlib.import_module(suite).run(bench)
    if bench.rank == 0:
        Path(output).write_text(json.dumps([dataclasses.asdict(row) for row in bench.rows]))
    if ranks > 1:
        dist.destroy_process_group()


def launch(suite: str, ranks: int | None) -> report.Rows:
    own = importlib.import_module(suite).RANKS
    ranks = ranks if ranks and own > 1 else own
    command, environment = [sys.executable], dict(os.environ)
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        environment.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "rows.json"
        command += [__file__, *sys.argv[1:], "--worker", suite, str(output)]
        subprocess.run(command, env=environment, check=True)
        return json.loads(output.read_text())


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    where = torch.cuda.get_device_name() if device == "cuda" else _C.kernels_in_use()
    return f"{cpu}, {where}, torch {torch.__version__}, Python {platform.python_version()}"


def main() -> None:
    arguments = parse_arguments()
    if arguments.worker:
        return work(arguments)
    rows: report.Rows = []
    for suite in arguments.suites or SUITES:
        print(f"running {suite}", file=sys.stderr, flush=True)
        rows += launch(suite, arguments.ranks)
    if not rows:
        sys.exit("no benchmark matches the filters")
    machine = describe_machine(arguments.device)
    note = " (quick mode: the times mean nothing)" if arguments.quick else ""
    print(f"{machine}; copy bandwidth {rows[0]['copy_bandwidth'] / 1e9:.0f} GB/s{note}\n")
    print(report.table(rows))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    if arguments.plots:
        report.plot(rows, arguments.plots)


if __name__ == "__main__":
    main()
