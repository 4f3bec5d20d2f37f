"""The rules that give each test its stage of the GPU check, and its place there."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pytest

TRAINERS = "tests/compat/test_trainers_on_gpus.py"
# Tests of these need torch's caching allocator or the compiler, and take longer than the others.
GRAPHS = re.compile("graph|captur|stream|prefetch|compil|inductor|opcheck")
# These tests are about the GPU itself, so all of them come first.
ABOUT_GPUS = "tests/gpu/", TRAINERS
# These are about the kernels, so one case of each function comes first.
ABOUT_KERNELS = "tests/runtime/"
# Any other file is about a feature.
FIRST_OF_A_FEATURE = 2


class Test(NamedTuple):
    id: str
    stage: str
    ranks: int

    @property
    def file(self) -> str:
        return self.id.partition("::")[0]

    @property
    def function(self) -> str:
        return self.id.partition("[")[0]


def place(item: pytest.Item, backend: str) -> Test | None:
    """Each test that runs on `backend` has exactly one stage."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("backend", backend) != backend:
        return None
    named = any(isinstance(value, str) and value == backend for value in parameters.values())
    reasons = " ".join(mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    if not named and not (backend == "cuda" and re.search("needs? a GPU", reasons)):
        return None
    ranks = parameters["size"] if "backend" in parameters and "size" in parameters else 1
    if item.nodeid.startswith(TRAINERS):
        stage = "trainers"
    elif ranks > 2:
        stage = "more-ranks"
    elif GRAPHS.search(item.nodeid):
        stage = "graphs"
    else:
        stage = "one-rank" if ranks == 1 else "two-ranks"
    return Test(item.nodeid, stage, ranks)


def broad_first(tests: Iterable[Test]) -> dict[str, bool]:
    """A stage's tests in their order, and whether each belongs to the first minutes.

    The files take turns, and so do the functions of a file. Wherever time runs out, the tests that
    have run are therefore as different from each other as they can be.
    """
    cases: Counter[str] = Counter()
    numbered = []
    for test in sorted(tests, key=lambda test: -test.ranks):
        numbered.append((cases[test.function], test))
        cases[test.function] += 1
    places: Counter[str] = Counter()
    ordered = []
    for case, test in sorted(numbered, key=lambda pair: pair[0]):
        first = (
            test.id.startswith(ABOUT_GPUS)
            or (test.id.startswith(ABOUT_KERNELS) and case == 0)
            or places[test.file] < FIRST_OF_A_FEATURE
        )
        # Each change between large groups would make the ranks connect again.
        group = max(test.ranks, 2)
        ordered.append(((not first, group, case > 0, places[test.file]), test.id, first))
        places[test.file] += 1
    return {name: first for _, name, first in sorted(ordered)}
