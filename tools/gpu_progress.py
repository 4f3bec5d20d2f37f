"""What the GPU check has done so far. It is kept in a file, from which a later command goes on."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

RESULTS = "passed", "skipped", "failed"
SOURCE_SUFFIXES = ".py", ".h", ".cpp", ".cu", ".cuh", ".txt"


class Entry(NamedTuple):
    """A line of the file. A job is a test or a command, and has a name of its own in its stage."""

    stage: str
    job: str
    # One of RESULTS; "started"; "unconfirmed", a pass that counts once its process has ended well;
    # or "turn", which says that the stage has had one, of the kind that `job` names.
    event: str
    version: str
    reason: str = ""
    transport: str = ""
    seconds: float = 0.0
    kernels: Sequence[str] = ()


class Progress:
    """`version` stands for the sources, the packages and the GPUs. A result holds for one."""

    def __init__(self, path: Path, version: str) -> None:
        self.path, self.version = path, version

    def record(self, stage: str, job: str, event: str, **details: object) -> None:
        # A single write that appends keeps the lines of several processes apart.
        with self.path.open("ab", buffering=0) as file:
            line = json.dumps(Entry(stage, job, event, self.version, **details))
            file.write(f"\n{line}".encode())

    def entries(self, stage: str) -> list[Entry]:
        entries = []
        for line in self.path.read_text().splitlines() if self.path.exists() else []:
            with contextlib.suppress(json.JSONDecodeError):  # its writer was killed
                entries.append(Entry(*json.loads(line)))
        return [entry for entry in entries if entry.stage == stage]

    def results(self, stage: str) -> dict[str, Entry]:
        """Each job's latest result, of any version."""
        return {entry.job: entry for entry in self.entries(stage) if entry.event in RESULTS}

    def current(self, stage: str) -> dict[str, Entry]:
        return {job: e for job, e in self.results(stage).items() if e.version == self.version}

    def interruptions(self, stage: str) -> Counter[str]:
        """How often each job has been started since its last result."""
        starts: Counter[str] = Counter()
        for entry in self.entries(stage):
            if entry.event == "started":
                starts[entry.job] += 1
            elif entry.event in RESULTS:
                del starts[entry.job]
        return starts

    def turns(self, stage: str) -> Counter[str]:
        """How many of each kind the stage has had with this version."""
        entries = (entry for entry in self.entries(stage) if entry.version == self.version)
        return Counter(entry.job for entry in entries if entry.event == "turn")


def digest(folders: Iterable[Path], *facts: object) -> str:
    """It changes with the names and contents of the folders' source files, and with the facts."""
    hashed = hashlib.sha256(repr(facts).encode())
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix in SOURCE_SUFFIXES and path.is_file():
                hashed.update(bytes(path.relative_to(folder)) + b"\0" + path.read_bytes())
    return hashed.hexdigest()[:12]
