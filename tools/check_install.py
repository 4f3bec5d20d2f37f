"""Installs shardemb as users do, outside the checkout, and trains with each installation.

It builds an sdist, and from that a wheel without CUDA; installs the wheel with pip and with uv; and
installs from a git URL with nvcc, if there is one, for the default GPU architectures. Each
environment borrows this Python's torch.
The GPU check starts from a bundle of that wheel, in an environment that has only torch and numpy.
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PRINT_PACKAGES = "import sysconfig; print(sysconfig.get_path('platlib'))"

# A user has none of these. SHARDEMB_WERROR stays, so that each architecture's warnings are seen.
OUR_SETTINGS = (
    *("SHARDEMB_CUDA", "SHARDEMB_BUILD_DIR", "SHARDEMB_BUILD_TYPE", "SHARDEMB_TEST_BACKENDS"),
    *("TORCH_CUDA_ARCH_LIST", "PYTHONPATH"),
)


def run(*command: object, cwd: Path, **variables: str) -> str:
    print("+", *command, flush=True)
    environment = {k: v for k, v in os.environ.items() if k not in OUR_SETTINGS}
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, env=environment | variables, text=True, capture_output=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def environment_beside(lender: str, folder: Path, only: Collection[str] = ()) -> Path:
    """The Python of a new environment that sees the lender's packages, but not its shardemb.

    With `only`, it sees just those entries of the lender's folder, and has no pip.
    """
    run(lender, "-m", "venv", *["--without-pip"] * bool(only), folder, cwd=folder.parent)
    python = folder / "bin/python"
    theirs, ours = (
        Path(run(p, "-c", PRINT_PACKAGES, cwd=folder).strip()) for p in (lender, python)
    )
    for entry in theirs.iterdir():
        if only and entry.name not in only:
            continue
        if "shardemb" not in entry.name and not (ours / entry.name).exists():
            (ours / entry.name).symlink_to(entry)
    return python


def entries_of(package: str) -> set[str]:
    """What a package and its dependencies have put into this Python's folder of packages."""
    entries = {file.parts[0] for file in importlib.metadata.files(package)}
    for needed in map(Requirement, importlib.metadata.requires(package) or []):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            entries |= entries_of(needed.name)
    return entries


def start_from_a_bundle(source: Path, wheel: Path, folder: Path) -> None:
    """Listing the tests imports all that they need. `make gpu-rehearsal` runs the other stages."""
    bundle = folder / "bundle"
    make = sys.executable, "tools/gpu_bundle.py", sys.executable, "--folder", bundle
    print(run(*make, "--wheel", wheel, cwd=source))
    only = entries_of("torch") | entries_of("numpy")
    python = environment_beside(sys.executable, folder / "bare", only)
    if (
        run(python, "-c", "import importlib.util as u; print(u.find_spec('pytest'))", cwd=folder)
        != "None\n"
    ):
        sys.exit("the environment for the bundle has a pytest of its own")
    check = python, "tools/gpu_check.py", "--rehearse", "--bundle", bundle, "--minutes", 8
    output = run(*check, "examples", "one-rank", cwd=source)
    if f"The extension is the one in {bundle.resolve()}" not in output:
        sys.exit(f"the check did not use the bundle's wheel:\n{output}")
    # Their tests would only skip if the bundle lacked a package.
    trainers = [f"shardemb.integrations.{n}" for n in ("accelerate", "lightning", "transformers")]
    path = os.pathsep.join(str(source / "build/gpu-check" / n) for n in ("site", "dependencies"))
    run(python, "-c", f"import {', '.join(trainers)}", cwd=folder, PYTHONPATH=path)


def train(python: Path, folder: Path, architectures: str = "") -> None:
    info = run(python, "-m", "shardemb", "info", cwd=folder)
    where = run(python, "-c", "import shardemb; print(shardemb.__path__[0])", cwd=folder).strip()
    print(info)
    if (
        ((architectures or "sm_") in info) != bool(architectures)
        or not (Path(where) / "py.typed").exists()
        or str(ROOT) in where
    ):
        sys.exit(f"this is not the installation that was asked for: {where}")
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    output = run(python, *launcher, "examples/dlrm.py", "--steps=20", "--compare", cwd=folder)
    difference = float(output.rpartition("Largest weight difference:")[2])
    if not difference < 1e-4:
        sys.exit(f"training differs from the unsharded model's:\n{output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", help="they try the wheel beside their own torch")
    parser.add_argument(
        "--ends", action="store_true", help="only the oldest and newest default GPU architectures"
    )
    options = parser.parse_args()
    chosen = {"TORCH_CUDA_ARCH_LIST": "7.5 12.0+PTX"} if options.ends else {}
    expected = "sm_75 sm_120" if options.ends else "sm_75 sm_80 sm_86 sm_90"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", ROOT, "source", cwd=folder)
        for part in ("examples", "tests"):
            shutil.copytree(folder / "source" / part, folder / part)
        run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, "source", cwd=folder)
        (sdist,) = folder.glob("*.tar.gz")

        python = environment_beside(sys.executable, folder / "pip")
        run(python, "-m", "pip", "wheel", "--no-deps", sdist, cwd=folder, SHARDEMB_CUDA="0")
        (wheel,) = folder.glob("*.whl")
        run(python, "-m", "pip", "install", wheel, cwd=folder)
        train(python, folder)
        run(python, "-m", "shardemb", "info", cwd=folder / "source")
        start_from_a_bundle(folder / "source", wheel, folder)
        print(
            run(
                python,
                "-m",
                "pytest",
                "tests/runtime/test_ops_checks.py",
                "-qk",
                "rebuild",
                cwd=folder,
            )
        )

        for number, lender in enumerate([sys.executable, *options.pythons]):
            python = environment_beside(lender, folder / f"uv{number}")
            uv = sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--python", python
            run(*uv, wheel, cwd=folder)
            train(python, folder)

        python = environment_beside(sys.executable, folder / "git")
        run(
            python,
            "-m",
            "pip",
            "install",
            f"git+{(folder / 'source').as_uri()}",
            cwd=folder,
            **chosen,
        )
        train(python, folder, expected if shutil.which("nvcc") else "")
    print("every installation trains")


if __name__ == "__main__":
    main()
