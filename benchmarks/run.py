"""Runs benchmark suites, each in processes of its own. See docs/performance.md.

The suites use shardemb's public interface alone, so they can time any version of it: put that
version on PYTHONPATH, write its rows with --json, and give the file to another run as --baseline.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import features
import report
import torch
import torch.distributed as dist
from harness import Bench
from report import Row

import shardemb


class Suite(NamedTuple):
    about: str
    ranks: int = 1
    devices: tuple[str, ...] = ("cpu", "cuda")  # on which it runs without being named
    module: str = ""  # if it is not named as the suite is


# Each is a module here, with `run(bench)`.
SUITES = {
    "features": Suite("each feature through each interface, against plain torch"),
    "features2": Suite("the same on several ranks", ranks=2, module="features"),
    "host": Suite("small tables, where the host's time decides, against the host floor"),
    "large": Suite("large row-wise Adagrad steps against the memory floor", devices=("cpu",)),
    "gpu": Suite("kernels as shares of copy bandwidth, and the host's time", devices=("cuda",)),
    "scale": Suite("rank 0 of up to 1,024 pretended ranks", devices=("cpu",)),
    "lookup": Suite("lookups and their backward against torch and FBGEMM"),
    "step": Suite("large steps against torch and FBGEMM"),
    "rules": Suite("RowwiseAdam, FTRL and a RowOptimizer against other built-in rules"),
    "memory": Suite("peak resident memory", devices=("cpu",)),
    "growth": Suite("a step with ten times the rows or the ids"),
    "sweep": Suite("width, bag length, skew and number of tables, one at a time"),
    "dlrm": Suite("a whole DLRM step, eager and compiled"),
    "pack": Suite("pack and unpack against memcpy and cat"),
    "keyed": Suite("keyed tables against fixed ones, and their memory"),
    "offload": Suite("tables on a disk, or on a GPU's host, against those in memory"),
    "retrieval": Suite("cross_entropy and topk over a million rows against torch"),
    "retrieval2": Suite("the same on several ranks", ranks=2, module="retrieval"),
    "ranks": Suite("steps on several ranks against TorchRec and DTensor", ranks=2),
    "fuse": Suite("converted modules with and without fuse, against a collection", ranks=2),
    "exchange": Suite("all_to_all against padding", ranks=2),
    "saving": Suite("save, export and async_save against the disk and a copy", ranks=2),
    "foreign": Suite("load of other programs' files against their own readers"),
    "deltas": Suite("tracking against a plain step, and a delta against a whole export"),
    "language": Suite("a language model's loading and steps against transformers", 2, devices=()),
    "reshard": Suite("reshard against a bare all-to-all and TorchRec", ranks=2),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {n:<12}{suite.about}" for n, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="by default, all that suit the device")
    add("-k", "--filter", action="append", default=[], help="part of a row's name")
    add("--quick", action="store_true", help="small sizes, to check function only")
    add("--seconds", type=float, help="how long to time each row")
    add("--seed", type=int, default=0, help="of the shapes in the features suites")
    add("--device", choices=["cpu", "cuda"])
    add("--ranks", type=int, help="for the suites that use several")
    add("--json", type=Path, help="write the rows and the machine here")
    add("--baseline", type=Path, help="compare with the rows that an earlier run wrote")
    add("--plots", type=Path, help="write pictures to this folder")
    add("--worker", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}; choose from {', '.join(SUITES)}")
    if arguments.baseline and not arguments.baseline.is_file():
        parser.error(f"there is no file {arguments.baseline}")
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return arguments


def work(arguments: argparse.Namespace) -> None:
    output, *suites = arguments.worker
    ranks, gpus = int(os.environ.get("WORLD_SIZE", "1")), torch.cuda.device_count()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" and gpus >= ranks else "gloo")

    def on_row(row: Row) -> None:
        print(report.line(row), flush=True)
        with open(output, "a") as file:
            print(json.dumps(row._asdict()), file=file)

    bench = Bench(
        device, arguments.quick, arguments.filter, arguments.seconds, on_row, arguments.seed
    )
    for suite in suites:
        importlib.import_module(SUITES[suite].module or suite).run(bench)
    if ranks > 1:
        dist.destroy_process_group()


def launch(suites: list[str], ranks: int, output: Path) -> bool:
    """Whether the suites ran to their end. They append their rows to `output`."""
    command, environment = [sys.executable], dict(os.environ)
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}", "--"]
        environment.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    command += [__file__, *sys.argv[1:], "--worker", str(output), *suites]
    return subprocess.run(command, env=environment).returncode == 0


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    gpu = device == "cuda"
    where = torch.cuda.get_device_name() if gpu else torch.backends.cpu.get_cpu_capability()
    return f"{cpu}, {where}, torch {torch.__version__}, Python {platform.python_version()}"


def main() -> None:
    arguments = parse_arguments()
    if arguments.worker:
        return work(arguments)
    names = arguments.suites or [
        name for name, suite in SUITES.items() if arguments.device in suite.devices
    ]
    # Each suite has fresh processes, so that no other affects its times, unless they mean nothing.
    jobs: dict[object, list[str]] = {}
    for name in names:
        jobs.setdefault(SUITES[name].ranks if arguments.quick else name, []).append(name)
    machine = describe_machine(arguments.device)
    note = " (quick mode: the times mean nothing)" if arguments.quick else ""
    print(f"{shardemb.__path__[0]} on {machine}{note}\n\n{report.HEADING}", flush=True)
    failed = []
    with tempfile.NamedTemporaryFile("r") as output:
        for suites in jobs.values():
            ranks = SUITES[suites[0]].ranks
            if not launch(suites, arguments.ranks or ranks if ranks > 1 else 1, Path(output.name)):
                failed += suites
        rows = [Row.from_json(json.loads(line)) for line in output]
    print(f"\n{report.summary(rows)}\n\n{features.worst_first(rows)}")
    if arguments.baseline:
        before = [Row.from_json(row) for row in json.loads(arguments.baseline.read_text())["rows"]]
        print(f"\n{report.against_baseline(rows, before)}")
    if arguments.json:
        saved = {"machine": machine, "rows": [row._asdict() for row in rows]}
        arguments.json.write_text(json.dumps(saved, indent=1))
    if arguments.plots:
        report.plot(rows, arguments.plots)
    if failed:
        sys.exit(f"these suites did not all finish: {', '.join(failed)}")
    if not rows:
        sys.exit("no benchmark matches the filters")


if __name__ == "__main__":
    main()
