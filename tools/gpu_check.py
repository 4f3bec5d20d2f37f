"""Builds for this machine's GPU, then tests, sanitizes and benchmarks, and writes one report.

It works offline, with the torch that is installed, and needs nvcc, CMake, Ninja, setuptools, pytest
and tqdm. Without a GPU, `--device cpu` runs the same steps on the CPU kernels.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
OP_TESTS = [f"tests/test_ops_{name}.py" for name in ("lookup", "reduce", "tiles", "bucket")]
MODULES = (
    *("ops_checks", "pack", "uneven", "cases", "modules", "collection", "training", "optim"),
    *("faults", "host_reads", "dense_model", "reshard", "checkpoint"),
)
MODULE_TESTS = [f"tests/test_{name}.py" for name in MODULES]
SANITIZED = "lookup_equals or coalesce_equals or rowwise or sums_and_row or stable_sort or wild"


def steps(device: str, quick: bool) -> list[tuple[str, list[str], int]]:
    """Each step's title, command, and the seconds that it may take."""
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # On the CPU the op tests are named after instruction sets, so all of them run.
    chosen = ["-k", "cuda"] if device == "cuda" else []
    sanitizer = ["compute-sanitizer", "--error-exitcode=1"] if device == "cuda" else []
    bench = [python, "benchmarks/run.py", "--device", device, *(["--quick"] if quick else [])]
    rows = [f"-k{name}" for name in ("lookup", "pack", "SGD step onehot", "Adagrad step multihot")]
    return [
        ("Build", [python, "setup.py", "-q", "build_ext", "--inplace"], 400),
        ("Installation", [python, "-m", "shardemb", "info"], 30),
        ("Kernel tests", [*pytest, *OP_TESTS, *chosen], 60),
        ("Memory checker", [*sanitizer, *pytest, *OP_TESTS, "-k", SANITIZED], 90),
        ("Benchmarks", [*bench, "lookup", "pack", "step", *rows], 150),
        ("Module tests", [*pytest, *MODULE_TESTS, *chosen], 300),
    ]


def run_step(command: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str]:
    """The verdict and the output."""
    if not shutil.which(command[0]):
        return "FAILED", f"{command[0]} is not on PATH"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes)
    try:
        output = process.communicate(timeout=max(seconds, 1))[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "OUT OF TIME", process.communicate()[0]
    return ("FAILED" if process.returncode else "passed"), output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=int, default=580, help="for all steps together")
    parser.add_argument("--quick", action="store_true", help="run the benchmarks for function only")
    arguments = parser.parse_args()
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "SHARDEMB_BUILD_DIR": "build/gpu-check",
        "SHARDEMB_TEST_BACKENDS": arguments.device,
        "SHARDEMB_TEST_SEEDS": "9",
    }
    where = "the CPU alone"
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; --device cpu runs the same steps on the CPU")
        where = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        architecture = "{}.{}".format(*torch.cuda.get_device_capability())
        environment |= {"SHARDEMB_CUDA": "1", "TORCH_CUDA_ARCH_LIST": architecture}

    deadline, verdicts = time.monotonic() + arguments.seconds, []
    sections = [f"# shardemb on {where}\n"]
    for title, command, seconds in steps(arguments.device, arguments.quick):
        # Torch's allocator would hide an overrun inside one of its blocks.
        plain = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if title == "Memory checker" else {}
        start = time.monotonic()
        verdict, output = run_step(command, min(seconds, deadline - start), environment | plain)
        heading = f"{title}: {verdict} ({time.monotonic() - start:.0f} s)"
        print(heading, flush=True)
        verdicts.append(verdict)
        sections.append(f"## {heading}\n\n```\n{output[-20000:].strip()}\n```\n")
        arguments.report.write_text("\n".join(sections))
        if title == "Build" and verdict != "passed":
            break
    print(f"The report is in {arguments.report}")
    return int(set(verdicts) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
