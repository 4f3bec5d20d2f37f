"""Reads what the kernels did: the structs of counters.h."""

import ctypes
from collections.abc import Callable

from emulator import library


class Counts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("launches", "cub_calls", "most_accesses"))


class Traffic(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("requests", "lanes", "bytes", "sectors"))

    @property
    def efficiency(self) -> float:
        """The share of the sectors' bytes that the requests asked for."""
        return self.bytes / (32 * self.sectors)

    @property
    def active_lanes(self) -> float:
        """The share of a warp that takes part in a request."""
        return self.lanes / (32 * self.requests)


def measure(run: Callable[[], object], *tensors) -> tuple[Counts, list[Traffic]]:
    """Counts what `run` does on the counting variant, and its traffic with each tensor."""
    counting = ctypes.CDLL(str(library("counting")))
    counting.emulator_watch.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    counting.emulator_counts.restype = Counts
    counting.emulator_traffic.restype = Traffic
    counting.emulator_reset()
    for tensor in tensors:
        counting.emulator_watch(tensor.data_ptr(), tensor.nbytes)
    run()
    return counting.emulator_counts(), [counting.emulator_traffic(i) for i in range(len(tensors))]
