"""Reads the real build's kernels from the installed extension, with cuobjdump."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from shardemb import _C


@dataclass
class Kernel:
    name: str
    architecture: str
    symbol: str
    registers: int
    local_bytes: int  # spills included
    accesses: Counter[str] = field(default_factory=Counter)  # such as LDG.128
    # The most 128-bit loads that follow each other with no branch or store between them.
    loads_in_a_row: int = 0


def _search_path() -> str:
    wheels = [str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/*/bin")]
    return os.pathsep.join([*wheels, os.environ.get("PATH", os.defpath)])


def unavailable() -> str | None:
    if not _C.cuda_architectures:
        return "shardemb was built without CUDA"
    for program in ("cuobjdump", "nvdisasm"):
        if not shutil.which(program, path=_search_path()):
            return f"{program} is missing: pip install nvidia-cuda-{program}"
    return None


def _dump(*options: str) -> str:
    environment = {**os.environ, "PATH": _search_path()}
    return subprocess.check_output(["cuobjdump", *options, _C.__file__], env=environment, text=True)


def kernels() -> list[Kernel]:
    """The project's own kernels, without CUB's, for every architecture."""
    found = []
    for part in re.split(r"^arch = ", _dump("-res-usage"), flags=re.M)[1:]:
        usage = r"Function (_ZN8shardemb\S*):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
        for symbol, registers, stack, local in re.findall(usage, part):
            name = re.search(r"\d([a-z_]+)_kernel", symbol)[1]
            found.append(
                Kernel(name, part.split()[0], symbol, int(registers), int(stack) + int(local))
            )
    return found


def disassemble(wanted: list[Kernel]) -> None:
    """Fills in what the kernels' instructions tell. They must be of one architecture."""
    by_symbol = {kernel.symbol: kernel for kernel in wanted}
    listing = _dump("-sass", "-arch", wanted[0].architecture, "-fun", ",".join(by_symbol))
    for part in listing.split("Function : ")[1:]:
        kernel, run = by_symbol[part.split(maxsplit=1)[0]], 0
        for opcode in re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)", part):
            kind, *modifiers = opcode.split(".")
            wide = "128" in modifiers
            if kind in ("LDG", "STG", "LDL", "STL", "ATOM", "ATOMG", "RED", "REDG"):
                kernel.accesses[kind + ".128" * wide] += 1
            run = 0 if kind in ("BRA", "STG") else run + (kind == "LDG" and wide)
            kernel.loads_in_a_row = max(kernel.loads_in_a_row, run)
