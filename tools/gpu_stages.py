"""What each stage of the GPU check consists of."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import gpu_bundle
import gpu_kernels
from gpu_jobs import PYTEST, Commands, Jobs, Tests
from gpu_progress import Progress
from gpu_selection import TRAINERS, Test, broad_first
from gpu_steps import Runner, Step

ROOT = Path(__file__).resolve().parents[1]
# The most valuable first.
STAGES = [
    "build",
    "examples",
    "one-rank",
    "graphs",
    "two-ranks",
    "trainers",
    "bench",
    "sanitizer",
    "more-ranks",
]
# The sanitizer gets tests that take this long without it.
SANITIZED_SECONDS = 30


def differences_below(bounds: dict[str, float]) -> Callable[[str], str | None]:
    """A judge of what an example prints about the unsharded model."""

    def judge(output: str) -> str | None:
        for label, bound in bounds.items():
            found = re.search(rf"{label}: (\S+)", output)
            if not found or not float(found[1]) < bound:
                return f"{label} is {found[1] if found else 'missing'}, and must be below {bound}"
        return None

    return judge


def torchrun(ranks: int) -> list[object]:
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--"
    return [sys.executable, "-m", "torch.distributed.run", *options, ROOT / "tools/gpu_rank.py"]


class Stages:
    """`cards` has each GPU's architecture. With none, the stages are rehearsed on the CPU."""

    def __init__(
        self,
        runner: Runner,
        progress: Progress,
        cards: Sequence[str],
        bundle: Path | None = None,
        every_test: bool = False,
    ) -> None:
        self.runner, self.progress, self.cards, self.bundle = runner, progress, cards, bundle
        self.gpus, self.every_test = len(cards), every_test or bool(cards)
        self.site = runner.folder / "site"
        self.tests: list[Test] = []
        self.listed: set[str] = set()  # the stages whose jobs are known
        self.unusable: dict[str, list[str]] = {}  # by stage, the files that gave no tests

    def install(self) -> list[Step]:
        """The steps that complete a copy of the checkout's package, whose extension stays as it is.

        Only the extension comes from the bundle, so a fix in Python needs no new bundle.
        """
        package = self.site / "shardemb"
        shutil.rmtree(self.site, ignore_errors=True)
        shutil.copytree(ROOT / "shardemb", package, ignore=shutil.ignore_patterns("*.so"))

        def judge(output: str) -> str | None:
            if str(self.site) not in output:
                return "another installation of shardemb comes first on Python's path"
            return "this build has no CUDA kernels" if self.gpus and "sm_" not in output else None

        info = Step("info", [sys.executable, "-m", "shardemb", "info"], judge=judge)
        if self.bundle:
            gpu_bundle.unpack_dependencies(self.bundle, self.runner.folder / "dependencies")
            if gpu_bundle.unpack_extension(self.bundle, self.site):
                self.runner.say(f"The extension is the one in {self.bundle}")
                return [info]
            self.runner.say("csrc/ has changed since the bundle was made, so it is built here")
        settings = {
            "PYTHONPATH": os.pathsep.join([str(ROOT), self.runner.environment["PYTHONPATH"]]),
            "SHARDEMB_CUDA": str(int(self.gpus > 0)),
            "TORCH_CUDA_ARCH_LIST": " ".join(sorted(set(self.cards))),
        }
        code = "import sys, setup; setup.compile_extension(*sys.argv[1:])"
        command = sys.executable, "-c", code, self.runner.folder, package
        return [Step("compile", command, settings), info]

    def listings(self, stages: Sequence[str]) -> list[Step]:
        """The steps that find the tests of `stages`. They can run side by side."""
        others = {"one-rank", "graphs", "two-ranks", "sanitizer", "more-ranks"}
        self.listed = {"examples", "bench"}
        steps = [self._listing("tests", "one-rank", others)] if others & set(stages) else []
        if "trainers" in stages:
            steps.append(self._listing(TRAINERS, "trainers", {"trainers"}))
        return steps

    def _listing(self, path: str, stage: str, serves: set[str]) -> Step:
        """Files that can't be collected count for `stage`."""
        file = self.runner.folder / f"{stage}.json"
        file.unlink(missing_ok=True)

        def take(output: str) -> str | None:
            if not file.exists():
                return "pytest listed nothing"
            found = json.loads(file.read_text())
            self.tests += [Test(*test) for test in found["tests"]]
            self.unusable[stage] = [name for name, _, _ in found["unusable"]]
            for name, event, reason in found["unusable"]:
                self.progress.record(stage, name, event, reason=reason)
            self.listed |= serves
            return None

        command = [*PYTEST, ROOT / path, "--collect-only", "-qqq"]
        command += ["--list", self._backend(stage), file]
        return Step(f"list {path}", command, self._variables(stage), take)

    def jobs(self, stage: str) -> list[Jobs]:
        """The sanitizer's grow with its results."""
        return getattr(self, stage.replace("-", "_"))() if stage in self.listed else []

    def names(self, stage: str) -> list[str] | None:
        """All that needs a result before the stage is complete, or None if that isn't known."""
        if stage not in self.listed:
            return None
        names = [name for group in self.jobs(stage) for name in group.jobs]
        return names + self.unusable.get(stage, [])

    def examples(self) -> list[Jobs]:
        dlrm = ["--compare", "--max-rows", 100_000 if self.gpus else 2000, "--batch-size", 256]
        distmult = ["--epochs", 12 if self.gpus else 2]
        data = Path(os.environ.get("SHARDEMB_DATA") or os.devnull).resolve()
        clicks, triples = data / "criteo_2000.csv", data / "umls"
        dlrm += ["--data", clicks] if clicks.exists() else ["--steps", 30]
        distmult += ["--data", triples] if triples.exists() else []
        weights = {"Largest weight difference": 1e-3}
        ranks, steps = max(2, self.gpus), []
        for name, options, bounds in (
            ("dlrm", dlrm, weights | {"Largest loss difference": 1e-4}),
            ("distmult", distmult, weights | {"MRR difference": 0.005}),
        ):
            command = [*torchrun(ranks), ROOT / f"examples/{name}.py", *options, "--timeout", 90]
            steps.append(Step(name, command, judge=differences_below(bounds)))
        # Side by side, so that one that hangs leaves the other its time.
        return [Commands(steps, first=True, ranks=ranks, lanes=2)]

    def one_rank(self) -> list[Jobs]:
        return [self._tests("one-rank", lanes=4)]

    def graphs(self) -> list[Jobs]:
        return [self._tests("graphs", lanes=4)]

    def two_ranks(self) -> list[Jobs]:
        # Processes on one GPU take turns, and a collective waits for the turn of each of its ranks.
        return [self._tests("two-ranks", lanes=2)]

    def trainers(self) -> list[Jobs]:
        return [self._tests("trainers", lanes=2)]

    def more_ranks(self) -> list[Jobs]:
        return [self._tests("more-ranks")]

    def bench(self) -> list[Jobs]:
        options = ["--device", "cuda"] if self.gpus else ["--device", "cpu", "--quick"]
        command = [sys.executable, ROOT / "benchmarks/run.py", *options, "--seconds", 1]
        groups = [
            Commands([Step("bench gpu", [*command, "gpu"])], first=True),
            Commands([Step("bench pack", [*command, "pack"])], first=True),
            Commands([Step("bench host", [*command, "host"])]),
            Commands([Step("bench offload", [*command, "offload"])]),
        ]
        # Ranks that share a GPU take turns on it, so their times would mean nothing.
        if self.gpus > 1:
            steps = [
                Step(f"bench {suite}", [*command, suite, "--ranks", self.gpus, "-k", rows])
                for suite, rows in (("ranks", "onehot"), ("exchange", "all_to_all"))
            ]
            groups.append(Commands(steps, ranks=self.gpus, needs_nccl=True))
        return groups

    def sanitizer(self) -> list[Jobs]:
        """The profiler can't work under the sanitizer, so a first pass finds who launches what."""
        profiled = self._tests("one-rank", lanes=4, label="profile", profile=True)
        # Profilers can't nest.
        profiled.tests = {test: False for test in profiled.tests if "profil" not in test}
        results = self.progress.results("sanitizer")
        if not results.keys() >= profiled.jobs.keys():
            return [profiled]
        launches = [
            gpu_kernels.Launches(test, results[job].seconds, results[job].kernels)
            for test, job in zip(profiled.tests, profiled.jobs, strict=True)
            if results[job].kernels
        ]
        groups: list[Jobs] = [profiled]
        if self.progress.current("sanitizer").keys() >= profiled.jobs.keys():
            groups.append(Commands([self._every_kernel_is_among(launches)]))
        chosen = gpu_kernels.choose_tests(launches, SANITIZED_SECONDS)
        failed = {job for job, result in results.items() if result.event == "failed"}
        for tool in ("memcheck", "racecheck", "synccheck") if self.gpus else ("plain",):
            again = [test for test in profiled.tests if f"{tool} {test}" in failed]
            groups.append(self._sanitized(tool, [*chosen, *again]))
        return groups

    def _sanitized(self, tool: str, tests: Sequence[str]) -> Tests:
        # Torch's allocator would hide an overrun inside one of its blocks.
        variables = self._variables("one-rank") | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "99"]
        # Torch provokes API errors on purpose, and its own kernels are not under test.
        command += ["--report-api-errors", "no", "--print-limit", "10"]
        command += ["--kernel-name", "kns=shardemb", "--kernel-name", "kns=cub"]
        return Tests(
            ROOT,
            dict.fromkeys(tests, False),
            variables,
            lanes=4,
            label=tool,
            tool=command if self.gpus else ["env"],
        )

    def _every_kernel_is_among(self, launches: Sequence[gpu_kernels.Launches]) -> Step:
        reached = gpu_kernels.plain_names(kernel for test in launches for kernel in test.kernels)

        def judge(built: str) -> str | None:
            if not reached:
                return "no test launches a kernel"
            if self.gpus and not built.split():
                return "cuobjdump finds no kernel in the build"
            missed = sorted(set(built.split()) - reached)
            return f"no test launches {', '.join(missed)}" if missed else None

        libraries = self.site.glob("shardemb/_C*.so") if self.gpus else []
        command = [sys.executable, ROOT / "tools/gpu_kernels.py", *libraries]
        return Step("kernels", command, judge=judge)

    def _tests(self, stage: str, **settings: object) -> Tests:
        tests = [test for test in self.tests if test.stage == stage]
        if not self.every_test:
            if stage == "graphs":  # the others would spend a rehearsal's time on compiling
                tests = [test for test in tests if test.id.startswith("tests/gpu/")]
            most = 4 if stage == "one-rank" else 2
            tests = tests[:: -(-len(tests) // most) or 1]
        ranks = max((test.ranks for test in tests), default=1)
        return Tests(ROOT, broad_first(tests), self._variables(stage), ranks, **settings)

    def _backend(self, stage: str) -> str:
        # The trainers' tests are for GPUs alone, real or simulated.
        return "cuda" if self.gpus else "simulated" if stage == "trainers" else "cpu"

    def _variables(self, stage: str) -> dict[str, str]:
        backend = self._backend(stage)
        variables = {"SHARDEMB_GPU_CHECK": "1", "SHARDEMB_TEST_SEEDS": "9"}
        return variables | {"SHARDEMB_TEST_BACKENDS": backend}
