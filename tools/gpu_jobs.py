"""The GPU check's two kinds of job, commands and tests, and how they run in a stage's turn."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpu_progress import Progress
from gpu_steps import OUT_OF_TIME, Runner, Step

PYTEST = sys.executable, "-m", "pytest", "-p", "gpu_pytest", "-p", "no:cacheprovider"
PYTEST += "--tb=short", "--no-summary", "--continue-on-collection-errors"


class Turn(NamedTuple):
    """A stage's time. Its moments are those of `time.monotonic`, which all processes share."""

    runner: Runner
    progress: Progress
    stage: str
    last_start: float  # no job starts later
    end: float  # a job that still runs is interrupted, and left for another turn
    limit: float  # a job that takes so many seconds has hung, and fails
    transport: str = ""

    def is_open(self) -> bool:
        return time.monotonic() < self.last_start

    def run(self, step: Step, seconds: float) -> str | None:
        variables = {"SHARDEMB_TEST_TRANSPORT": self.transport} if self.transport else {}
        step = dataclasses.replace(step, variables={**step.variables, **variables})
        return self.runner.run(step, seconds)

    def record(self, job: str, event: str, **details: object) -> None:
        self.progress.record(self.stage, job, event, transport=self.transport, **details)

    def fail(self, jobs: Sequence[str], reason: str) -> None:
        for job in jobs:
            self.record(job, "failed", reason=reason)
        others = f" and {len(jobs) - 1} more" if len(jobs) > 1 else ""
        self.runner.say(f"FAILED {jobs[0]}{others}: {reason}")


@dataclass
class Commands:
    steps: Sequence[Step]
    first: bool = False  # whether they belong to the first minutes
    ranks: int = 1
    lanes: int = 1
    needs_nccl: bool = False

    @property
    def jobs(self) -> dict[str, bool]:
        return {step.title: self.first for step in self.steps}

    def run(self, jobs: Sequence[str], turn: Turn) -> None:
        steps = {step.title: step for step in self.steps}
        turn.runner.side_by_side(lambda job: self._run(steps[job], turn), jobs, self.lanes)

    def _run(self, step: Step, turn: Turn) -> None:
        if self.needs_nccl and turn.transport != "nccl":
            turn.record(step.title, "skipped", reason="NCCL refused")
        elif turn.is_open():
            turn.record(step.title, "started")
            left = turn.end - time.monotonic()
            fault = turn.run(step, min(left, turn.limit))
            if not fault:
                turn.record(step.title, "passed")
            elif fault != OUT_OF_TIME:
                turn.fail([step.title], fault)
            elif left >= turn.limit:
                turn.fail([step.title], f"it took more than {turn.limit:g} s")


class Order(NamedTuple):
    """What the plugin in `gpu_pytest` is to do in one process."""

    tests: Sequence[str]
    progress: str
    version: str
    stage: str
    prefix: str
    transport: str
    last_start: float
    limit: float
    profile: bool
    confirm: bool


@dataclass
class Tests:
    root: Path
    tests: Mapping[str, bool]  # in their order, and whether each belongs to the first minutes
    variables: Mapping[str, str] = field(default_factory=dict)
    ranks: int = 1
    lanes: int = 1
    label: str = ""  # tells the jobs apart, where a stage runs a test in several ways
    profile: bool = False  # record the kernels that each test launches
    # A command that runs pytest, and says by its exit status whether it saw a fault.
    tool: Sequence[str] = ()

    @property
    def prefix(self) -> str:
        return self.label and f"{self.label} "

    @property
    def jobs(self) -> dict[str, bool]:
        return {self.prefix + test: first for test, first in self.tests.items()}

    def run(self, jobs: Sequence[str], turn: Turn) -> None:
        count = max(1, min(self.lanes, len(jobs), len(os.sched_getaffinity(0)) // 2))

        def run_lane(lane: int) -> None:
            left = list(jobs[lane::count])
            while left and turn.is_open():
                self._run_process(left, turn, f"{self.label or 'tests'} {lane + 1}")
                done = turn.progress.current(turn.stage)
                left = [job for job in left if job not in done]

        turn.runner.side_by_side(run_lane, range(count), count)

    def _run_process(self, jobs: Sequence[str], turn: Turn, title: str) -> None:
        tests = [job.removeprefix(self.prefix) for job in jobs]
        order = Order(
            tests,
            progress=str(turn.progress.path),
            version=turn.progress.version,
            stage=turn.stage,
            prefix=self.prefix,
            transport=turn.transport,
            last_start=turn.last_start,
            limit=turn.limit,
            profile=self.profile,
            confirm=bool(self.tool),
        )
        order_file = turn.runner.folder / f"{title}.json"
        order_file.write_text(json.dumps(order))
        files = sorted({self.root / test.partition("::")[0] for test in tests})
        command = [*self.tool, *PYTEST, "-q", f"--rootdir={self.root}", f"--order={order_file}"]
        before = len(turn.progress.entries(turn.stage))
        fault = turn.run(
            Step(title, [*command, *files], self.variables), turn.end - time.monotonic()
        )
        if fault == OUT_OF_TIME:
            return
        # What this process did last with each of its jobs.
        last = {e.job: e.event for e in turn.progress.entries(turn.stage)[before:] if e.job in jobs}
        running = [job for job, event in last.items() if event == "started"]
        passed = [job for job, event in last.items() if event in ("passed", "unconfirmed")]
        if running:
            turn.fail(running, f"it hung or killed its process ({fault or 'exit status 0'})")
        elif fault and passed:
            turn.fail(passed, f"the process that ran it ended badly ({fault})")
        elif fault and not last:
            turn.fail(jobs, f"pytest did not start ({fault})")
        elif fault:
            turn.fail(list(last)[-1:], f"the process that ran it ended badly ({fault})")
        elif self.tool:
            for job in passed:
                turn.record(job, "passed")


Jobs = Commands | Tests
