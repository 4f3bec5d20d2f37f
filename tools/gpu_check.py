"""Proves shardemb on this machine's GPUs, offline, with the installed torch.

See docs/gpu-check.md. The exit status is 0 if all passed, 1 if anything failed, 3 if all passed but
gloo stood in for NCCL, and 4 if time ran out before any failure. The same command then goes on.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import gpu_bundle
from gpu_progress import Progress, digest
from gpu_schedule import Schedule
from gpu_stages import ROOT, STAGES, Stages
from gpu_steps import Runner
from gpu_verdict import Status, Verdict, conclude

SOURCES = "benchmarks", "csrc", "examples", "shardemb", "tests", "tools"


def positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise ValueError(text)
    return float(text)


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"by default all of {', '.join(STAGES)}; the build always runs")
    add("--minutes", type=positive, default=30, help="for the whole command (default: 30)")
    add("--seconds", type=positive, default=150, help="for one test or command (default: 150)")
    add("--fresh", action="store_true", help="forget the results of earlier commands")
    add("--report", type=Path, help="the output is appended here, and the progress kept beside it")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--bundle", type=Path, help="start from this one (default: gpu-bundle, if it exists)")
    start("--no-bundle", action="store_true", help="build, and use the installed packages")
    add("--rehearse", action="store_true", help="run a little of each stage on the CPU")
    add("--every-test", action="store_true", help="rehearse with all of a stage's tests")
    return parser


def bundle_for(arguments: argparse.Namespace) -> Path | None:
    """A rehearsal leaves the default one alone, since that is made for another machine."""
    bundle = arguments.bundle
    if not (bundle or arguments.no_bundle or arguments.rehearse) and gpu_bundle.DEFAULT.exists():
        bundle = gpu_bundle.DEFAULT
    if bundle:
        gpu_bundle.check_usable(bundle)
    return bundle and bundle.resolve()


def environment_for(folder: Path, bundled: bool, rehearsal: bool) -> dict[str, str]:
    packages = [folder / "site", bundled and folder / "dependencies", ROOT / "tools"]
    packages.append(os.environ.get("PYTHONPATH"))
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, packages))),
        # Other projects' plugins take time to load, and may claim our options' names.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
    }
    if data := environment.get("SHARDEMB_DATA"):
        environment["SHARDEMB_DATA"] = str(Path(data).resolve())
    if rehearsal:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def check(stages: Stages, asked: list[str], start: float, seconds: float, limit: float) -> Status:
    progress = stages.progress
    built = Schedule(stages, start, seconds, limit).run(asked)
    verdicts = [Verdict(progress, "build", list(progress.current("build")) if built else None)]
    verdicts += [Verdict(progress, stage, stages.names(stage)) for stage in STAGES[1:]]
    status, text = conclude(verdicts, ["build", *asked], stages.gpus)
    stages.runner.say(text)
    return status


def main() -> int:
    start, parser = time.monotonic(), options()
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}; choose from {', '.join(STAGES)}")
    try:
        bundle = bundle_for(arguments)
    except gpu_bundle.Unusable as error:
        parser.error(str(error))

    import torch  # here, since its seconds count towards the deadline

    gpus = range(0 if arguments.rehearse else torch.cuda.device_count())
    if not gpus and not arguments.rehearse:
        parser.error("torch finds no GPU; --rehearse runs the stages on the CPU")
    machine = [f"torch {torch.__version__}", *map(torch.cuda.get_device_name, gpus)]
    cards = ["{}.{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus]

    report = (arguments.report or Path("gpu-report.txt" if gpus else "gpu-rehearsal.txt")).resolve()
    folder = ROOT / "build/gpu-check"
    for needed in folder, report.parent:
        needed.mkdir(parents=True, exist_ok=True)
    # A rehearsal's results must never count for a GPU.
    path = report.with_suffix(".progress" if gpus else ".rehearsed")
    if arguments.fresh:
        path.unlink(missing_ok=True)
    wheels = sorted(wheel.name for wheel in bundle.glob("*.whl")) if bundle else []
    progress = Progress(path, digest([ROOT / name for name in SOURCES], machine, wheels))
    runner = Runner(report, folder, environment_for(folder, bool(bundle), arguments.rehearse))
    runner.say(f"==== {time.ctime()}: {', '.join(machine)}, version {progress.version}")
    if path.exists():
        runner.say(f"This goes on from {path}; --fresh would start again")

    # Leaving by an exception stops the commands that are running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    stages = Stages(runner, progress, cards, bundle, arguments.every_test)
    asked = [stage for stage in dict.fromkeys(arguments.stages or STAGES) if stage != "build"]
    return check(stages, asked, start, arguments.minutes * 60, arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
