"""What torch computes on the CPU, but not on a GPU."""

import functools
import re
from pathlib import Path

import torch
import torchgen

# They have a CUDA kernel, which returns `at::empty`.
STUBS = ("quantized::embedding_bag_byte_unpack", "quantized::embedding_bag_4bit_unpack")
# These libraries are for the CPU, but for the stubs and the exceptions.
_CPU_LIBRARIES = ("quantized", "_quantized", "mkldnn", "mkl", "onednn")
_EXCEPTIONS = (
    "quantized::embedding_bag_byte_rowwise_offsets",
    "quantized::embedding_bag_4bit_rowwise_offsets",
)
# cuBLAS has no integers.
_PRODUCTS = [f"aten::{n}" for n in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "vdot")]
_KEY_PREFIXES = {torch.strided: "", torch.sparse_coo: "Sparse"}


@functools.cache
def _dispatch_keys():
    """Of each of ATen's ops, from the list that torch was built from: a CPU build lacks CUDA's."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    keys, delegates = {}, {}
    for entry in path.read_text().split("\n- func: ")[1:]:
        name = "aten::" + entry.partition("(")[0]
        listed = re.findall(r"^    ([A-Z][\w, ]*):", entry, re.M)
        keys[name] = set(re.findall(r"\w+", " ".join(listed)))
        if "ufunc_inner_loop" in entry:
            keys[name] |= {"CPU", "CUDA"}
        if delegate := re.search(r"^  structured_delegate: (\S+)", entry, re.M):
            delegates[name] = "aten::" + delegate[1]
    return keys | {name: keys[name] | keys[other] for name, other in delegates.items()}


@functools.cache
def lacks_kernel(name, layout):
    """Whether an op, named with its overload, has a kernel for `layout` on the CPU alone."""
    if name.partition("::")[0] in _CPU_LIBRARIES:
        return name.partition(".")[0] not in (*STUBS, *_EXCEPTIONS)
    keys, prefix = _dispatch_keys().get(name, ()), _KEY_PREFIXES.get(layout, "SparseCsr")
    is_generic = any(key.startswith("Composite") for key in keys)
    return f"{prefix}CPU" in keys and f"{prefix}CUDA" not in keys and not is_generic


def refuse(name, tensors):
    """Raise as torch does for an op on these GPU tensors, if it has no kernel for them."""
    layout = next((t.layout for t in tensors if t.layout is not torch.strided), torch.strided)
    if lacks_kernel(name, layout):
        raise NotImplementedError(f"Could not run '{name}' with arguments from the 'CUDA' backend")
    if name.partition(".")[0].removesuffix("_") in _PRODUCTS:
        dtype = tensors[0].dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            raise NotImplementedError(f"{name} is not implemented for {dtype} on CUDA")
