"""Makes gloo as unforgiving as NCCL. Every test on several ranks runs through this."""

import contextlib
import gc
from collections import deque
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

NCCL_DTYPES = {
    *(torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
POISON = 0x7F
_count_of = dist.ProcessGroup._get_sequence_number_for_group  # the simulated device hides it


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


class Collective(NamedTuple):
    group: tuple[str, tuple[int, ...]]  # its name and its ranks
    kind: str
    sent: list[int] | None = None
    received: list[int] | None = None


class Strict:
    """Logs every collective. Over gloo it also holds back each all-to-all's result until `wait`.

    That takes copies and waits on the host, which would hide the races that NCCL and the simulated
    device can show; for them, give `only_logs`.
    """

    def __init__(self, only_logs=False):
        self.only_logs, self.in_flight, self.log = only_logs, 0, []
        self._counts = _counts()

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
            self._note_others()
            if self.in_flight:
                gc.collect()
            if self.in_flight:
                raise Violation("a handle was never waited for")

    def _note_others(self):
        """Collectives that passed no wrapper, such as DDP's, show in their groups' counts."""
        before, self._counts = self._counts, _counts()
        for group, count in sorted(self._counts.items()):
            self.log += [Collective(group, "another")] * (count - before.get(group, 0))

    @contextlib.contextmanager
    def _noted(self, group, kind, tensors=(), sent=None, received=None):
        for tensor in tensors:
            if tensor.dtype not in NCCL_DTYPES:
                raise Violation(f"NCCL has no {tensor.dtype}")
            if not tensor.is_contiguous():
                raise Violation("a buffer is strided")
        self._note_others()
        self.log.append(Collective(_key(group or dist.group.WORLD), kind, sent, received))
        try:
            yield
        finally:
            self._counts = _counts()

    def _logged(self, name):
        real = getattr(dist, name)

        def logged(*args, group=None, **kwargs):
            with self._noted(group, name):
                return real(*args, group=group, **kwargs)

        return logged

    def _all_reduce(self, real):
        def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
            with self._noted(group, f"all_reduce {op} {tensor.dtype} {tensor.numel()}", [tensor]):
                return real(tensor, op, group, async_op)

        return all_reduce

    def _all_to_all_single(self, real):
        def all_to_all_single(output, given, received=None, sent=None, group=None, async_op=False):
            with self._noted(group, f"all_to_all {given.dtype}", [output, given], sent, received):
                if self.only_logs:
                    return real(output, given, received, sent, group=group, async_op=async_op)
                with _disable_current_modes():
                    private = torch.empty_like(output)
                work = real(private, given, received, sent, group=group, async_op=True)
            late = Late(self, work, output, private, given)
            return late if async_op else late.wait()

        return all_to_all_single


def _key(group):
    return group.group_name, tuple(dist.get_process_group_ranks(group))


def _counts():
    """How many collectives this rank has made in each group. Only gloo is sure to count them."""
    groups = dist.distributed_c10d._world.pg_map.items()
    return {_key(group): _count_of(group) for group, (backend, _) in groups if backend == "gloo"}


def compare_logs(logs):
    """Raise unless the ranks made the same collectives in one order, with sizes that fit."""
    for group in {entry.group for log in logs for entry in log}:
        ranks = group[1]
        own = [[entry for entry in logs[rank] if entry.group == group] for rank in ranks]
        if len({tuple(entry.kind for entry in log) for log in own}) > 1:
            raise Violation(f"ranks {ranks} differ in the order of their collectives")
        for number, entries in enumerate(zip(*own, strict=True)):
            *_, sent, received = zip(*entries, strict=True)
            if sent[0] and list(zip(*sent, strict=True)) != list(map(tuple, received)):
                raise Violation(f"ranks {ranks} differ in the sizes of collective {number}")
    _compare_across_groups(logs)


def _compare_across_groups(logs):
    """Play the logs as a GPU may: a collective blocks its rank until the whole group is in it."""
    queues = [deque(entry.group for entry in log) for log in logs]
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        ready = {head for head in heads if head and all(heads[rank] == head for rank in head[1])}
        if not ready:
            waits = [f"rank {rank} in group {head}" for rank, head in enumerate(heads) if head]
            raise Violation(
                "ranks differ in the order of their collectives across groups, so NCCL may "
                f"deadlock with {', '.join(waits)}"
            )
        for _, ranks in ready:
            for rank in ranks:
                queues[rank].popleft()


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor
