"""Gloo groups that act as NCCL's do: GPU tensors only, on a stream of the group's own.

Every group is NCCL-only, as after a bare `init_process_group()` on a GPU machine, unless
`new_group` is given a backend with gloo in it.
"""

import contextlib
import functools

import torch
import torch.distributed as dist

from simulated import graphs, memory
from simulated.kernels import tensors_in
from simulated.memory import CPU, device_of
from simulated.timeline import Stream, timeline

# The calls whose handle goes to Python. Others, such as DDP's, count as waited for at once.
_WITH_HANDLES = (
    *("all_to_all_single", "all_reduce", "broadcast", "all_gather"),
    *("all_gather_into_tensor", "reduce_scatter_tensor"),
)
_CONFIGS = {"nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo"}


def _handle_in(result):
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


class Work:
    """As in torch, it keeps the tensors until `wait`, which blocks a stream and not the host."""

    def __init__(self, stream, tensors, handle, finish):
        self._device, self._done = stream.device, stream.record_event()
        self._tensors, self._handle, self._finish = tensors, handle, finish

    def wait(self, timeout=None):
        timeline.current_stream(self._device).wait_event(self._done)
        self._finish()
        self._tensors = None
        return True

    def get_future(self):
        """For DDP's hooks. C++ waits for the future unseen, so it counts as waited for now."""
        timeline.current_stream(self._device).wait_event(self._done)
        return self._handle.get_future()

    def is_completed(self):
        return self._done.query()


class Network:
    def __init__(self):
        self._backends, self._streams = {}, {}
        self._unfinished = {}  # by group: gloo's handles, and ours, which keep the tensors
        self._started = None  # a list, during a call whose handle goes to Python
        self._pretending = True

    def patches(self):
        if not dist.is_initialized():
            return
        real_types = dist.ProcessGroup._device_types

        def device_types(group):
            nccl_only = self._pretending and "cpu" not in self.config(group)
            return [torch.device("cuda")] if nccl_only else real_types.fget(group)

        yield dist.ProcessGroup, "_device_types", property(device_types)
        yield dist.ProcessGroup, "_get_sequence_number_for_group", _has_no_sequence_number
        yield dist, "destroy_process_group", functools.partial(_destroy, dist.destroy_process_group)
        yield dist, "is_nccl_available", lambda: True
        yield dist, "get_backend", self.backend
        yield dist, "get_backend_config", self.config
        yield dist, "new_group", functools.partial(self._new_group, dist.new_group)
        yield dist, "barrier", functools.partial(self._barrier, dist.barrier)
        for name in _WITH_HANDLES:
            yield dist, name, functools.partial(self._with_handle, getattr(dist, name))

    def backend(self, group=None):
        return self._backends.get((group or dist.group.WORLD).group_name, "nccl")

    def config(self, group=None):
        return _CONFIGS.get(self.backend(group), self.backend(group))

    @contextlib.contextmanager
    def _as_gloo(self):
        self._pretending = False
        try:
            with memory.unobserved():
                yield
        finally:
            self._pretending = True

    def _new_group(self, real, ranks=None, timeout=None, backend=None, **options):
        options.pop("device_id", None)
        with self._as_gloo():
            group = real(ranks, timeout, "gloo", **options)
        if isinstance(group, dist.ProcessGroup):
            self._backends[group.group_name] = str(backend or "nccl")
        return group

    def _barrier(self, real, group=None, device_ids=None):
        if "nccl" in self.config(group):
            timeline.drain(timeline.current_stream(), "a barrier")
        with self._as_gloo():
            real(group)

    def _with_handle(self, real, *args, **kwargs):
        self._started = started = []
        try:
            handle = real(*args, **kwargs)
        finally:
            self._started = None
        if not started:
            return handle
        if handle is None:
            started[0].wait()
        return handle and started[0]

    def finish(self, name=None):
        """Let gloo complete what a group, or every group, has started."""
        for key in list(self._unfinished) if name is None else [name]:
            for handle, _ in self._unfinished.pop(key, []):
                handle.wait()

    def collective(self, op, args, kwargs):
        """Run one of the c10d ops, which all write their first argument."""
        place = next(i for i, a in enumerate(op._schema.arguments) if a.name == "process_group")
        group, name = dist.ProcessGroup.unbox(args[place]), op._schema.name
        own = timeline.resolve(dist.get_rank())
        tensors, written = tensors_in(args), tensors_in(args[0])
        placed = [tensor for tensor in tensors if not memory.is_open(tensor)]
        devices = set(map(device_of, placed))
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, devices))}")
        if devices == {CPU} and "cpu" not in self.config(group):
            raise RuntimeError("No backend type associated with device type cpu")
        if devices <= {CPU}:
            memory.use_on_host(name, tensors, written)
            return op(*args, **kwargs)
        if devices != {own} and "nccl" in self.config(group):
            raise RuntimeError(
                f"Duplicate GPU detected: this rank has {own}, but used {devices.pop()}"
            )
        device = devices.pop()
        for tensor in tensors:
            memory.place(tensor.untyped_storage(), device)
        if "nccl" not in self.config(group):
            timeline.refuse_in_capture("a collective over gloo")
        if group.group_name not in self._streams:
            self._streams[group.group_name] = Stream(device)
        stream = self._streams[group.group_name]
        stream.wait_stream(timeline.current_stream(device))
        if timeline.capture is not None:
            timeline.capture.groups.add(group.group_name)
            timeline.capture.admit(stream, name, written)
            timeline.capture.record(
                functools.partial(_run_and_wait, op), args, kwargs, tensors, written
            )
        memory.use_on_stream(stream, name, tensors, written)
        result = op(*args, **kwargs)
        if self._started is None:
            timeline.current_stream(device).wait_stream(stream)
            return result
        handle = _handle_in(result)
        work = Work(stream, tensors, handle, functools.partial(self.finish, group.group_name))
        self._unfinished.setdefault(group.group_name, []).append((handle, work))
        self._started.append(work)
        return result


def _has_no_sequence_number(group):
    raise RuntimeError("not every backend counts its collectives, nor NCCL before it has connected")


def _destroy(real, group=None):
    for graph in graphs.alive:
        if graph.groups if group is None else group.group_name in graph.groups:
            timeline.report("NCCL waits for ever for a graph that outlives its process group")
    real(group)


def _run_and_wait(op, *args, **kwargs):
    _handle_in(op(*args, **kwargs)).wait()
