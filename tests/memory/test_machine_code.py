"""The AVX-512 kernels' masked accesses, read from the build: any x86 machine can check them."""

import platform
import re
import shutil
import subprocess

import pytest
from support import require

from shardemb import _C

# Moves, gathers, scatters, broadcasts, sums and products touch only the lanes in their mask.
# Others, such as vextractf32x4, fault on a lane that is masked off, as past a table's last row.
SAFE = re.compile(
    r"vmov(up[sd]|ap[sd]|dq[au]\d+|s[sd])|vp?(gather|scatter)\w+|vbroadcasts[sd]|v(add|mul)p[sd]"
)
MASKED_ACCESS = re.compile(r"\t(v\w+) [^\n]*\([^\n]*\{%k[1-7]\}")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has AVX-512")
def test_masked_accesses_cannot_fault_on_lanes_that_are_masked_off():
    require(None if shutil.which("objdump") else "objdump is not installed")
    command = ["objdump", "--disassemble", "--no-show-raw-insn", _C.__file__]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = set(MASKED_ACCESS.findall(code))
    assert "vmovups" in used
    assert {name for name in used if not SAFE.fullmatch(name)} == set()
