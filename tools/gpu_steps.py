"""Runs the GPU check's commands, and passes their output on as it comes."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

OUT_OF_TIME = "out of time"
# How long a command may take to end, once it has been told to.
STOP_SECONDS = 5

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Step:
    title: str
    command: Sequence[object]
    variables: Mapping[str, str] = field(default_factory=dict)
    # Given the output of a command that succeeded, what is wrong with it, if anything.
    judge: Callable[[str], str | None] = lambda output: None


class Runner:
    """All that it says goes to the terminal and to the report at once, so a kill loses nothing."""

    def __init__(self, report: Path, folder: Path, environment: Mapping[str, str]) -> None:
        self.report, self.folder, self.environment = report, folder, dict(environment)
        self._lock, self._interrupted = threading.Lock(), threading.Event()
        self._processes: set[subprocess.Popen[str]] = set()

    def say(self, line: str) -> None:
        with self._lock, self.report.open("a") as file:
            print(line, flush=True)
            print(line, file=file)

    def run(self, step: Step, seconds: float) -> str | None:
        """Why the step failed, if it did. That is `OUT_OF_TIME` if it had to be stopped."""
        if not shutil.which(str(step.command[0]), path=self.environment.get("PATH")):
            return f"{step.command[0]} is not on PATH"
        if seconds <= 0:
            return OUT_OF_TIME
        process = subprocess.Popen(
            list(map(str, step.command)),
            cwd=self.folder,
            env={**self.environment, "PYTHONUNBUFFERED": "1", **step.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._processes.add(process)
        lines: list[str] = []
        reader = threading.Thread(target=self._read, args=(step, process, lines), daemon=True)
        reader.start()
        try:
            code = process.wait(0 if self._interrupted.is_set() else seconds)
            fault = f"exit status {code}" if code else None
        except subprocess.TimeoutExpired:
            fault = OUT_OF_TIME
        finally:
            _stop(process)
            self._processes.discard(process)
        reader.join(1)
        if self._interrupted.is_set():
            raise InterruptedError  # so that the step isn't blamed for how it ended
        return fault or step.judge("".join(lines))

    def side_by_side(self, work: Callable[[T], R], parts: Iterable[T], lanes: int) -> list[R]:
        """`work` may call `run`. An exception here, such as Ctrl-C's, stops all those steps."""
        with ThreadPoolExecutor(lanes) as pool:
            try:
                return list(pool.map(work, parts))
            except BaseException:
                self._interrupted.set()
                for process in list(self._processes):
                    _stop(process)
                raise

    def _read(self, step: Step, process: subprocess.Popen[str], lines: list[str]) -> None:
        with process.stdout as output:
            for line in output:
                lines.append(line)
                if line.strip():
                    self.say(f"[{step.title}] {line.rstrip()}")


def _stop(process: subprocess.Popen[str]) -> None:
    """End a command and all that it started. A rank left in a collective would hold the GPU."""
    if process.poll() is None:
        # torchrun's ranks have process groups of their own, and it passes this signal on to them.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
