"""Shares the GPU check's time among its stages: a little of each first, and then the depth."""

import time
from collections.abc import Callable, Sequence

from gpu_jobs import Jobs, Turn
from gpu_progress import Entry
from gpu_stages import Stages, torchrun
from gpu_steps import OUT_OF_TIME, STOP_SECONDS, Step

FIRST_SECONDS = 480
# Of the first minutes. The build gets the rest, and what a stage leaves goes to those after it.
SHARES = {
    "examples": 70,
    "one-rank": 70,
    "graphs": 90,
    "two-ranks": 60,
    "trainers": 70,
    "bench": 80,
}
# After the first minutes, a stage starts jobs for so long, and then gives way to another.
TURN_SECONDS = 120
# A job that started with less time left would only be interrupted.
LEAST_SECONDS = 3
PROBE_SECONDS = 60

# Given a job's result for another version, if any, and whether it belongs to the first minutes.
Wanted = Callable[[Entry | None, bool], bool]


def _urgent(earlier: Entry | None, first: bool) -> bool:
    return earlier.event == "failed" if earlier else first


def _unproven(earlier: Entry | None, first: bool) -> bool:
    return not earlier or earlier.event == "failed"


def _any(earlier: Entry | None, first: bool) -> bool:
    return True


class Schedule:
    """Everything has ended `seconds` after `start`. A job fails after `limit` seconds."""

    def __init__(self, stages: Stages, start: float, seconds: float, limit: float) -> None:
        self.stages, self.runner, self.progress = stages, stages.runner, stages.progress
        self.start, self.end, self.limit = start, start + seconds - STOP_SECONDS, limit
        self._transports: dict[int, str] = {}  # by the number of ranks that were tried

    def run(self, asked: Sequence[str]) -> bool:
        """Whether the build was completed."""
        if not self._build():
            return False
        self.runner.side_by_side(self._list, self.stages.listings(asked), lanes=2)
        self._first_minutes(asked)
        # What passed with other sources comes last, so that a fix costs little of the time.
        for wanted in _unproven, _any:
            while self._left() > LEAST_SECONDS and (
                waiting := [stage for stage in asked if self._due(stage, wanted)]
            ):
                stage = min(waiting, key=lambda stage: self.progress.turns(stage)["later"])
                self.progress.record(stage, "later", "turn")
                self._turn(stage, wanted, time.monotonic() + TURN_SECONDS, self.end)
        return True

    def _build(self) -> bool:
        """Only the deadline limits it, since nothing can run without it."""
        self.runner.say("== build")
        for step in self.stages.install():
            if fault := self.runner.run(step, self._left()):
                if fault != OUT_OF_TIME:
                    self.progress.record(
                        "build", "build", "failed", reason=f"{step.title}: {fault}"
                    )
                return False
        self.progress.record("build", "build", "passed")
        return True

    def _list(self, step: Step) -> None:
        left = self._left()
        fault = self.runner.run(step, min(left, self.limit))
        if not fault:
            self.progress.record("build", step.title, "passed")
        elif fault != OUT_OF_TIME or left >= self.limit:
            self.progress.record("build", step.title, "failed", reason=fault)

    def _first_minutes(self, asked: Sequence[str]) -> None:
        stages = [
            stage
            for stage in asked
            if stage in SHARES
            and not self.progress.turns(stage)["first"]
            and self._due(stage, _urgent)
        ]
        for number, stage in enumerate(stages):
            for group, _ in self._due(stage, _urgent):
                self._transport(group.ranks)  # before the share is reckoned
            left = self.start + FIRST_SECONDS - STOP_SECONDS - time.monotonic()
            seconds = left * SHARES[stage] / sum(SHARES[later] for later in stages[number:])
            # After a long build, a share must still be enough to get started.
            end = time.monotonic() + min(max(seconds, SHARES[stage] / 2), 2 * SHARES[stage])
            self._turn(stage, _urgent, end, min(end, self.end))
            if end <= self.end:  # otherwise the next command gives it its whole share
                self.progress.record(stage, "first", "turn")

    def _due(self, stage: str, wanted: Wanted) -> list[tuple[Jobs, list[str]]]:
        """Earlier failures lead. Jobs that were interrupted, and so may hang, come last."""
        results, interruptions = self.progress.results(stage), self.progress.interruptions(stage)
        done, due = self.progress.current(stage), []
        failed = {job for job, result in results.items() if result.event == "failed"}
        for group in self.stages.jobs(stage):
            jobs = [j for j, first in group.jobs.items() if wanted(results.get(j), first)]
            if jobs := [job for job in jobs if job not in done]:
                jobs.sort(key=lambda job: (interruptions[job], job not in failed))
                due.append((group, jobs))
        return sorted(due, key=lambda pair: interruptions[pair[1][0]])

    def _turn(self, stage: str, wanted: Wanted, last_start: float, end: float) -> None:
        last_start = min(last_start, end - LEAST_SECONDS)
        while time.monotonic() < last_start and (due := self._due(stage, wanted)):
            group, jobs = due[0]
            transport = self._transport(group.ranks)
            if transport is None:
                return
            elapsed = time.monotonic() - self.start
            self.runner.say(f"== {stage}, at {elapsed:.0f} s: {len(jobs)} to run")
            turn = Turn(self.runner, self.progress, stage, last_start, end, self.limit, transport)
            group.run(jobs, turn)

    def _transport(self, ranks: int) -> str | None:
        """NCCL if it works on the GPUs, shared if there are too few for `ranks`; otherwise gloo.

        It is empty for one rank, and None if the deadline came before the answer.
        """
        if ranks == 1:
            return ""
        gpus = self.stages.gpus
        tried = max(2, gpus + (ranks > gpus))
        if tried not in self._transports:
            refused = self._probe(tried, "nccl")
            if self._left() <= 0:
                return None
            self._transports[tried] = "gloo" if refused else "nccl"
            where = f"{tried} ranks on {gpus} GPUs"
            self.runner.say(f"NCCL {'REFUSED' if refused else 'works with'} {where}")
            if refused and self._probe(tried, "gloo") and self._left() > 0:
                self.runner.say("gloo fails too, so what follows is no fault of shardemb's")
        return self._transports[tried]

    def _probe(self, ranks: int, transport: str) -> str | None:
        variables = {"SHARDEMB_TEST_TRANSPORT": transport, "NCCL_DEBUG": "WARN"}
        step = Step(f"{transport} probe", torchrun(ranks), variables)
        return self.runner.run(step, min(PROBE_SECONDS, self._left()))

    def _left(self) -> float:
        return self.end - time.monotonic()
