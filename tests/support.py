"""Backends, and the reasons why a test can't run here."""

import contextlib
import os
import re
from pathlib import Path

import emulator
import pytest
import simulated
import torch
from simulated.coverage import recording

from shardemb import _C

ROOT = Path(__file__).resolve().parents[1]


def require(reason):
    """Skip for `reason`, if there is one. In CI a skip would hide that nothing was checked."""
    if reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def data_path(name):
    folder = os.environ.get("SHARDEMB_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"set SHARDEMB_DATA to a folder that holds {name}")
    return Path(folder) / name


def backends(every_instruction_set=False):
    """Those of SHARDEMB_TEST_BACKENDS, by default all, that this machine has."""
    cpu = _C.instruction_sets() if every_instruction_set else ["cpu"]
    names = [*cpu, "emulator", "simulated", *(["cuda"] if torch.cuda.is_available() else [])]
    wanted = os.environ.get("SHARDEMB_TEST_BACKENDS", "cpu,emulator,simulated,cuda").split(",")
    return [name for name in names if name in wanted or (name in cpu and "cpu" in wanted)]


def kernels_of(backend):
    """What `_C.use_kernels` takes, so that this backend's kernels run."""
    if backend in ("emulator", "simulated"):
        require(emulator.unavailable())
        return str(emulator.library(os.environ.get("SHARDEMB_EMULATOR", "plain")))
    return _C.instruction_sets()[0] if backend in ("cpu", "cuda") else backend


@contextlib.contextmanager
def device_of(backend, kernels, rank=0):
    """Gives the device on which tensors go to a backend, whose `kernels_of` is `kernels`."""
    torch.manual_seed(0)
    if backend == "simulated":
        with recording(), simulated.cuda(kernels, rank) as device:
            yield device
    elif backend == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        _C.use_kernels(kernels)
        try:
            yield torch.device("cpu")
        finally:
            _C.use_kernels(_C.instruction_sets()[0])


def assert_close(actual, expected, dtype=None):
    """Equal up to the rounding of `dtype`, by default the actual one."""
    tolerance = {torch.float64: 1e-10, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}.get(
        dtype or actual.dtype, 2e-5
    )
    actual, expected = (t.detach().to_dense().cpu().double() for t in (actual, expected))
    scale = max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)


@contextlib.contextmanager
def peak_memory():
    """Gives a function that afterwards tells the most bytes by which resident memory grew."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, peak = resident("VmRSS"), []
    yield lambda: peak[0] - before
    peak.append(resident("VmHWM"))
