"""The GPU check's last lines and its exit status, from the results of all its commands."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

from gpu_progress import Entry, Progress

# This stage needs other projects' packages, so it alone may skip all of its tests.
OPTIONAL = "trainers"
MOST_NAMED = 20


class Status(IntEnum):
    PASSED = 0
    FAILED = 1
    OVER_GLOO = 3
    OUT_OF_TIME = 4


class Verdict:
    """Of a stage that consists of `jobs`. They are None if this command has not listed them."""

    def __init__(self, progress: Progress, stage: str, jobs: Sequence[str] | None) -> None:
        self.stage, self.version, self.known = stage, progress.version, jobs is not None
        self.results, current = progress.results(stage), progress.current(stage)
        self.not_reached = [job for job in jobs or () if job not in current]
        self.complete = self.known and not self.not_reached
        if self.complete:  # any other result is of a test that no longer exists
            self.results = {job: self.results[job] for job in jobs}
        self.failed = [entry for entry in self.results.values() if entry.event == "failed"]
        held = [entry for job, entry in self.results.items() if job in current]
        self.passed = [entry for entry in held if entry.event == "passed"]
        self.skipped = [entry for entry in held if entry.event == "skipped"]
        self.transports = {entry.transport for entry in held} - {""}

    @property
    def word(self) -> str:
        if self.failed:
            return "FAILED"
        if not self.complete:
            return "not finished" if self.results else "not reached"
        if self.passed:
            return "passed"
        return "skipped" if self.stage == OPTIONAL and self.skipped else "FAILED"

    def lines(self) -> Iterator[str]:
        line = f"{self.stage}: {self.word}"
        if self.transports:
            refused = "gloo" in self.transports
            line += " over gloo only, since NCCL refused" if refused else " over NCCL"
        groups = self.passed, self.failed, self.skipped, self.not_reached
        names = "passed", "failed", "skipped", "not reached"
        counts = [
            f"{len(group)} {name}" for group, name in zip(groups, names, strict=True) if group
        ]
        yield f"{line} ({', '.join(counts)})" if counts else line
        if self.word == "FAILED" and not self.failed:
            yield "  no test passed, so nothing was checked"
        for reason, jobs in self._by_reason(self.failed).items():
            yield from (f"  failed: {job}: {reason}" for job in jobs[:MOST_NAMED])
            if len(jobs) > MOST_NAMED:
                yield f"  failed: {len(jobs) - MOST_NAMED} more: {reason}"
        for reason, jobs in self._by_reason(self.skipped).items():
            yield f"  skipped: {', '.join(_by_file(jobs))}: {reason}"
        never = [job for job in self.not_reached if job not in self.results]
        yield from (f"  not reached: {name}" for name in _by_file(never))
        if earlier := len(self.not_reached) - len(never):
            yield f"  not reached: {earlier} that ran only before the last change"
        if self.results and not self.known:
            yield "  this command did not list the stage, so more may be left"

    def _by_reason(self, entries: Iterable[Entry]) -> dict[str, list[str]]:
        jobs = defaultdict(list)
        for entry in entries:
            old = "" if entry.version == self.version else " (before the last change)"
            jobs[entry.reason + old].append(entry.job)
        return jobs


def _by_file(jobs: Iterable[str]) -> list[str]:
    counts = Counter(job.partition("::")[:2] for job in jobs)
    return [f"{count} of {name}" if is_test else name for (name, is_test), count in counts.items()]


def conclude(verdicts: Sequence[Verdict], asked: Sequence[str], gpus: int) -> tuple[Status, str]:
    """A failure counts even in a stage that only an earlier command asked for."""
    lines = [line for verdict in verdicts for line in verdict.lines()]
    over_gloo = gpus and any("gloo" in verdict.transports for verdict in verdicts)
    if not gpus:
        lines.append("This was a rehearsal on the CPU, and says nothing about a GPU.")
    elif over_gloo:
        lines.append("NCCL refused, so these results say nothing about NCCL.")
    if any(verdict.word == "FAILED" for verdict in verdicts):
        status, last = Status.FAILED, "FAILED"
    elif not all(verdict.complete for verdict in verdicts if verdict.stage in asked):
        status = Status.OUT_OF_TIME
        last = "OUT OF TIME, with no failure so far. The same command goes on from here."
    else:
        status = Status.OVER_GLOO if over_gloo else Status.PASSED
        passed = [v.stage for v in verdicts if v.stage in asked and v.word == "passed"]
        last = f"PASSED: {', '.join(passed)}"
    return status, "\n".join(["", *lines, last])
