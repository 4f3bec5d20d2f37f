import os
import tempfile

import pytest
import torch
from support import backends, kernels_of

from shardemb import _C

# Inductor's vector code for the dense layers is not under test, and takes most of its compile time.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# A graph from an earlier run's cache comes with further guards, which would count as recompiles.
_compiler_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compiler_cache.name


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitize: also runs on the emulator under ASan and UBSan")


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.sanitize] if name == "emulator" else [])
        for name in backends(every_instruction_set=True)
    ]
)
def device(request):
    """Runs a test on each set of kernels that this machine has."""
    _C.use_kernels(kernels_of(request.param))
    torch.manual_seed(0)
    yield torch.device("cuda:0" if request.param == "cuda" else "cpu")
    _C.use_kernels(_C.instruction_sets()[0])
