"""Runs the examples as users do, and lets tests import them."""

import contextlib
import importlib
import io
import os
import re
import subprocess
import sys

from support import ROOT

EXAMPLES = ROOT / "examples"
sys.path.append(str(EXAMPLES))


def example(name):
    return importlib.import_module(name)


def torchrun(ranks, script, *arguments, restarts=0):
    """The finished process. `script` is a name in examples/, or a whole path."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    command += [str(EXAMPLES / script), *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=900)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun stop its ranks.
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def output_of(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_here(name, rank, *arguments):
    """What the example prints on rank 0, when run on the ranks of an `on_ranks` test."""
    script, world = example(name), example("launch").World(rank.device, rank.rank, rank.size)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        script.main(script.options().parse_args(map(str, arguments)), world)
    return world.gather(output.getvalue())[0]


def printed(output, label):
    """The word that follows `label`."""
    found = re.search(rf"^ *{label}: (\S+)", output, re.MULTILINE)
    assert found, output
    return found[1]


def figure(output, label):
    return float(printed(output, label).replace(",", ""))
