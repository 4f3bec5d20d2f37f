"""Which kernels a build has, and which tests take compute-sanitizer through all of them."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Launches(NamedTuple):
    test: str
    seconds: float
    kernels: Sequence[str]  # with their template arguments


def plain_names(kernels: Iterable[str]) -> set[str]:
    """Of those in shardemb's namespace: `void shardemb::gpu::f<float>(int)` gives `f`."""
    pattern = r"(?:void )?shardemb::(?:(?:\w+|\(anonymous namespace\))::)*(\w+)"
    return {match[1] for kernel in kernels if (match := re.match(pattern, kernel))}


def kernels_in(library: Path) -> set[str]:
    """The plain names of the kernels that were compiled into the extension."""
    wheels = [str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/*/bin")]
    environment = os.environ | {"PATH": os.pathsep.join([os.environ["PATH"], *wheels])}
    usage = subprocess.check_output(
        ["cuobjdump", "-res-usage", library], env=environment, text=True
    )
    symbols = "\n".join(set(re.findall(r"Function (\S+):", usage)))
    return plain_names(subprocess.check_output(["c++filt"], input=symbols, text=True).splitlines())


def choose_tests(tests: Iterable[Launches], seconds: float) -> list[str]:
    """Quick tests that launch every form of every kernel, then others, up to `seconds` in all."""
    needed, others, reached = [], [], set()
    for test in sorted(tests, key=lambda test: test.seconds):
        (others if reached.issuperset(test.kernels) else needed).append(test)
        reached.update(test.kernels)
    seconds -= sum(test.seconds for test in needed)
    for test in others:
        if (seconds := seconds - test.seconds) < 0:
            break
        needed.append(test)
    return [test.test for test in needed]


if __name__ == "__main__":
    print(*sorted(name for library in sys.argv[1:] for name in kernels_in(Path(library))))
