"""Runs shardemb's kernels on tensors that lie against a protected page.

A sanitizer can't see a masked vector access that reaches past its tensor. The processor can.

Jobs and sorted entries hold the addresses of tensors that earlier ops were given, so a storage
keeps one protected copy for as long as it lives.
"""

import ctypes
import mmap
import weakref

import torch
from op_cases import Intercepted, native_ops, run_op
from torch.utils._pytree import tree_leaves, tree_map_only

from shardemb.runtime.offloaded import is_offloaded

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_PROT_NONE = 0


def kernel_ops():
    """All but `carve`, which only makes views, and those that only a GPU's modules call."""
    return native_ops() - {"carve", "list_ids", "list_replica_rows", "sort_ahead"}


class Fenced:
    """Whole pages of memory, between two that can't be read or written."""

    def __init__(self, pages):
        self.pages, self.map = pages, mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))
        for page in (0, pages + 1):
            assert _mprotect(self.address + page * mmap.PAGESIZE, mmap.PAGESIZE, _PROT_NONE) == 0


class AgainstProtectedPages(Intercepted):
    """Each storage that a kernel is given ends at a protected page, or else starts after one."""

    def __init__(self, at_end):
        super().__init__(self._run)
        self.at_end, self.reached = at_end, set()
        self._copies, self._idle = {}, {}

    def _run(self, name, arguments):
        if name not in kernel_ops():
            return run_op(name, arguments)
        self.reached.add(name)
        result = run_op(name, tree_map_only(torch.Tensor, self._copy_of, arguments))
        for argument in getattr(torch.ops.shardemb, name).default._schema.arguments:
            for tensor in tree_leaves(arguments[argument.name]) if argument.is_write else ():
                if tensor is not None and tensor.numel() and not is_offloaded(tensor):
                    storage, (memory, offset) = tensor.untyped_storage(), self._place(tensor)
                    ctypes.memmove(storage.data_ptr(), memory.address + offset, storage.nbytes())
        return result

    def _copy_of(self, tensor):
        if not tensor.numel() or is_offloaded(tensor):
            return tensor
        storage, (memory, offset) = tensor.untyped_storage(), self._place(tensor)
        ctypes.memmove(memory.address + offset, storage.data_ptr(), storage.nbytes())
        count = storage.nbytes() // tensor.itemsize
        flat = torch.frombuffer(memory.map, dtype=tensor.dtype, offset=offset, count=count)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _place(self, tensor):
        """The memory that has the copy of a tensor's storage, and where in it that starts."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._copies:
            # The bindings ask that buffers of bytes be aligned to 16.
            size = storage.nbytes() + (-storage.nbytes() % 16 if tensor.dtype == torch.uint8 else 0)
            pages = -(-size // mmap.PAGESIZE)
            idle = self._idle.setdefault(pages, [])
            offset = (pages + 1) * mmap.PAGESIZE - size if self.at_end else mmap.PAGESIZE
            self._copies[id(storage)] = idle.pop() if idle else Fenced(pages), offset
            weakref.finalize(storage, self._release, id(storage))
        return self._copies[id(storage)]

    def _release(self, key):
        memory, _ = self._copies.pop(key)
        self._idle[memory.pages].append(memory)
