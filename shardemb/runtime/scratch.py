"""The memory of an offloaded tensor: a file without a name, on a disk or in pinned host memory.

The system deletes such a file with its last mapping, so not even a killed job leaves one behind.
All its room is reserved before it is mapped, since a write to a hole in a full disk is a SIGBUS.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Protocol

import torch

from shardemb import _C
from shardemb.layout.table import Offload
from shardemb.layout.units import format_bytes

_RESERVED_AT_ONCE = 1 << 30


class Cache(Protocol):
    def write_back(self, forget: bool) -> None:
        """Bring the host's memory up to date, and wait for that. `forget` comes before a write."""

    def release(self) -> None:
        """Write it back, for good."""


class Scratch:
    """It starts as zeros. Only memory that `grows` keeps its file open."""

    cache: Cache | None = None  # it may have newer values
    pinned: _C.Mapping | None = None

    def __init__(self, offload: Offload, size: int, device: torch.device, grows: bool) -> None:
        self.offload, self.device = offload, device
        self.bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._file = _open(offload.folder)
        close = weakref.finalize(self, os.close, self._file)
        try:
            self.grow(size)
        except BaseException:
            close()  # or the traceback would hold what has been reserved
            raise
        if not grows:
            close()
        self.grows = grows

    def grow(self, size: int) -> None:
        """Map more of the file. Nothing is copied, and after an error all is as it was."""
        before, folder = len(self.bytes), self.offload.folder
        if size <= before:
            return
        if self.cache is not None:
            self.cache.release()
        try:
            # In steps, since other ranks may be taking from the same disk or memory.
            for at in range(before, size, _RESERVED_AT_ONCE):
                _check_room(folder, size - at)
                os.posix_fallocate(self._file, at, min(_RESERVED_AT_ONCE, size - at))
            mapped = torch.frombuffer(_C.Mapping(self._file, size), dtype=torch.uint8)
            pinned = None if folder else _pinned(self._file, size, self.device)
        except BaseException as error:
            os.ftruncate(self._file, before)
            if isinstance(error, OSError):
                problem = f"{format_bytes(size - before)} can't be reserved"
                raise _naming(error, problem, folder) from None
            raise
        self.bytes, self.pinned = mapped, pinned


def _open(folder: str | None) -> int:
    try:
        if folder is None:
            return os.memfd_create("shardemb.offload")
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.dup(file.fileno())
    except OSError as error:
        raise _naming(error, "no scratch file can be made", folder) from None


def _pinned(file: int, size: int, device: torch.device) -> _C.Mapping:
    """A second mapping, for kernels alone: it is pinned in chunks, which no copy may span."""
    mapping = _C.Mapping(file, size)
    try:
        with torch.cuda.device(device):
            _C.pin(mapping, device.index)
    except RuntimeError as error:
        raise MemoryError(f"can't pin {format_bytes(size)} of host memory: {error}") from None
    return mapping


def _check_room(folder: str | None, size: int) -> None:
    """Asking for too much would fill the disk for a moment, or wake the out-of-memory killer."""
    if folder is not None:
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(errno.ENOSPC, f"the disk has only {format_bytes(free)} free")
    elif size > (free := _available_memory()):
        sizes = f"{format_bytes(size)} of host memory, since only {format_bytes(free)} are free"
        raise MemoryError(f"can't pin {sizes}")


def _available_memory() -> int:
    return 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])


def _naming(error: OSError, problem: str, folder: str | None) -> OSError:
    where = "host memory" if folder is None else repr(folder)
    return type(error)(error.errno, f"{problem} for offloading in {where}: {error.strerror}")
