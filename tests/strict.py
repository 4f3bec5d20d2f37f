"""Makes gloo as unforgiving as NCCL. Every test on several ranks runs through this."""

import contextlib
import gc
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

NCCL_DTYPES = {
    *(torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
POISON = 0x7F


class Violation(AssertionError):
    pass


class Late:
    """A handle whose result arrives at `wait()` and no sooner. Until then its output is poison."""

    def __init__(self, strict, work, output, private, given):
        self._strict, self._work = strict, work
        self._output, self._private, self._given = output, private, given
        with _disable_current_modes():
            self._expected = given.clone()
            _bytes(output).fill_(POISON)
        strict.in_flight += 1

    def wait(self):
        if self._work is None:
            return True
        work, self._work = self._work, None
        self._strict.in_flight -= 1
        work.wait()
        with _disable_current_modes():
            kept = torch.equal(_bytes(self._given), _bytes(self._expected))
            if not kept or (_bytes(self._output) != POISON).any():
                raise Violation("a buffer was written to while in flight")
            self._output.copy_(self._private)
        return True

    def is_completed(self):
        return self._work is None or self._work.is_completed()


class Strict:
    def __init__(self, device):
        self.device, self.in_flight, self.log = device, 0, []

    @contextlib.contextmanager
    def enforced(self):
        real = {name: getattr(dist, name) for name in ("all_to_all_single", "all_reduce")}
        objects = ("all_gather_object", "broadcast_object_list")
        with contextlib.ExitStack() as stack:
            for name, function in real.items():
                checked = getattr(self, f"_{name}")(function)
                stack.enter_context(mock.patch.object(dist, name, checked))
            for name in objects:
                stack.enter_context(mock.patch.object(dist, name, self._logged(name)))
            yield self
            if self.in_flight:
                gc.collect()
            if self.in_flight:
                raise Violation("a handle was never waited for")

    def _note(self, group, kind, tensors=(), sent=None, received=None):
        for tensor in tensors:
            if tensor.dtype not in NCCL_DTYPES:
                raise Violation(f"NCCL has no {tensor.dtype}")
            if not tensor.is_contiguous():
                raise Violation("a buffer is strided")
            if tensor.device != self.device and self._over_nccl(group):
                raise Violation(f"a buffer is on {tensor.device}, not on {self.device}")
        ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        self.log.append((ranks, kind, sent, received))

    def _over_nccl(self, group):
        return "cpu" not in dist.get_backend_config(group)

    def _logged(self, name):
        real = getattr(dist, name)

        def logged(*args, group=None, **kwargs):
            self._note(group, name)
            return real(*args, group=group, **kwargs)

        return logged

    def _all_reduce(self, real):
        def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
            self._note(group, f"all_reduce {op} {tensor.dtype} {tensor.numel()}", [tensor])
            return real(tensor, op, group, async_op)

        return all_reduce

    def _all_to_all_single(self, real):
        def all_to_all_single(output, given, received, sent, group=None, async_op=False):
            self._note(group, f"all_to_all {given.dtype}", [output, given], sent, received)
            if given.is_cuda and torch.cuda.is_current_stream_capturing():
                return real(output, given, received, sent, group=group, async_op=async_op)
            with _disable_current_modes():
                private = torch.empty_like(output)
            work = real(private, given, received, sent, group=group, async_op=True)
            late = Late(self, work, output, private, given)
            return late if async_op else late.wait()

        return all_to_all_single


def compare_logs(logs):
    """Raise unless each group's ranks made the same collectives in order, with sizes that fit."""
    for ranks in {entry[0] for log in logs for entry in log}:
        own = [[entry[1:] for entry in logs[rank] if entry[0] == ranks] for rank in ranks]
        if len({tuple(kind for kind, *_ in log) for log in own}) > 1:
            raise Violation(f"ranks {ranks} differ in the order of their collectives")
        for number, entries in enumerate(zip(*own, strict=True)):
            _, sent, received = zip(*entries, strict=True)
            if sent[0] is not None and list(zip(*sent, strict=True)) != list(map(tuple, received)):
                raise Violation(f"ranks {ranks} differ in the sizes of collective {number}")


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor
