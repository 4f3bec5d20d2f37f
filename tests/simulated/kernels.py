"""The dispatcher's side: runs each op, checks its devices, and puts it on the timeline."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from shardemb import _C
from shardemb.lookup.handle import Handle
from shardemb.tensor.sharded import Sharded
from simulated import memory, missing
from simulated.memory import CPU, device_of, storages
from simulated.timeline import timeline

aten = torch.ops.aten

# Arguments and results of our ops stay on the host if their names start with "host_". So do
# the tensors at these places in a handle.
HOST_PARTS = {
    "lookup": [at for at, name in enumerate(Handle._fields) if name.startswith("host_")],
    "sum": [0, 2],
}
HOST_RESULTS = ("shardemb::pack_and_measure",)
_COUNTERS = ("ids_served",)  # the arguments that our kernels only add to, atomically
_CHANGE_ROWS = ("shardemb::update", "shardemb::renorm")
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_WITHOUT_HOST_SCALARS = ("aten::cat", "aten::stack")
# They read a size back, but have no tag that says so.
_UNTAGGED_READS = ("aten::_coalesce", "aten::_to_sparse", "aten::embedding_renorm_")
_POISON, _MOST_POISONED_BYTES = 0x7F, 1 << 20


class Placement(NamedTuple):
    """Where the torch function that is running puts new tensors."""

    device: torch.device
    explicit: bool = False  # else only ops without inputs follow it
    pinned: bool = False


class Signature:
    """What an op's schema and tags say about it."""

    def __init__(self, op):
        schema = op._schema
        self.name, self.ours = schema.name, op.namespace == "shardemb"
        self.overload = op.name()
        self.inputs, self.outputs, self.on_host = [], [], []
        self.host_parts = HOST_PARTS.get(schema.arguments[0].name, []) if self.ours else []
        for place, argument in enumerate(schema.arguments):
            if "Tensor" not in str(argument.type):
                continue
            if self.ours and argument.name.startswith("host_"):
                self.on_host.append((place, argument.name))
            written = argument.alias_info is not None and argument.alias_info.is_write
            (self.outputs if written else self.inputs).append((place, argument.name))
        # Offloaded rows are on the host too. Kernels use those that are pinned, and the op waits
        # for the GPU if any are not.
        self.offloaded = [pair for pair in self.outputs if self.ours and pair[1] == "offloaded"]
        self.counters = [(at, name) for at, name in self.outputs if name in _COUNTERS]
        self.host_results = [
            result.name.startswith("host_") or self.name in HOST_RESULTS
            for result in schema.returns
        ]
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        known = torch._C._dispatch_has_kernel(op.name())
        # These arrive whole in inference mode alone.
        self.composite = (
            known
            and has_kernel(DispatchKey.CompositeImplicitAutograd)
            and not has_kernel(DispatchKey.CPU)
        )
        short = self.name.partition("::")[2]
        self.is_view = op.is_view and not self.outputs
        self.allocates = short.startswith(("empty", "new_empty"))
        self.launches = not (
            self.allocates
            or torch.Tag.inplace_view in op.tags
            or short.startswith(("sym_", "is_", "_unsafe_view", "_sparse_coo_tensor"))
        )
        self.is_uninitialised = self.allocates or self.name in missing.STUBS
        self.takes_only_options = short.startswith("new_") or short.endswith("_like")
        reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.reads_back = bool(reading & {*op.tags}) or self.name in _UNTAGGED_READS


signature_of = functools.cache(Signature)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def _given(arguments, args, kwargs):
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in arguments])


def _storages_by_id(tensors):
    return {id(storage): storage for tensor in tensors for storage in storages(tensor)}


def _has_own_dispatch(kind):
    """A sharded tensor's class hides its `__torch_dispatch__`."""
    disabled = torch._C._disabled_torch_dispatch_impl
    return issubclass(kind, Sharded) or kind.__torch_dispatch__ is not disabled


def _mixed(name, devices):
    found = " and ".join(sorted(map(str, devices)))
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")


def _out_of_memory(signature):
    """What torch raises, or else what csrc/bindings/call.cpp does."""
    if signature.ours:
        return MemoryError("out of memory: torch's allocator has failed")
    return torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate for {signature.name}.")


class Kernels(TorchDispatchMode):
    def __init__(self, emulator, network):
        super().__init__()
        self.emulator, self._network = emulator, network
        self.placement = None  # None while C++ calls ops by itself

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        signature, kwargs = signature_of(op), kwargs or {}
        # DTensor works out shapes on fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs)
        if any(map(_has_own_dispatch, types)):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            if signature.composite:
                with self:
                    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if signature.is_view or op.namespace == "simulated":
                return op(*args, **kwargs)
            if op is aten._local_scalar_dense.default or op is aten.equal.default:
                # A trace's constants reach a mode as numbers, which these two ops don't take.
                args = [arg if torch.is_tensor(arg) else torch.tensor(arg) for arg in args]
            if op.namespace == "c10d":
                return self._network.collective(op, args, kwargs)
            if op.namespace == "_c10d_functional":
                self._check_group(args)
            if op is aten._lazy_clone.default and device_of(args[0]).type == "cuda":
                return self._lazy_clone(args[0])
            if op is aten.copy_.default or op is aten._to_copy.default:
                return self._copy(op, signature, args, kwargs)
            if op is aten._foreach_copy_.default:
                for pair in zip(*args[:2], strict=True):
                    copy = aten.copy_.default
                    self._copy(copy, signature_of(copy), (*pair, *args[2:]), kwargs)
                return None
            return self._compute(op, signature, args, kwargs)

    def _lazy_clone(self, tensor):
        if timeline.capture is not None:  # a graph's pool holds memory by its storage
            return self._compute(
                aten.clone.default, signature_of(aten.clone.default), (tensor,), {}
            )
        clone = aten._lazy_clone.default(tensor)
        clone.untyped_storage().block = memory.block_of(tensor)
        return clone

    def _check_group(self, args):
        """DTensor's collectives name their group last, and call it from C++, which no mode sees."""
        on_cpu = any(device_of(t) == CPU and not memory.is_open(t) for t in tensors_in(args))
        if on_cpu and isinstance(args[-1], str):
            group = dist.distributed_c10d._resolve_process_group(args[-1])
            if "cpu" not in self._network.config(group):
                raise RuntimeError("No backend type associated with device type cpu")

    def _compute(self, op, signature, args, kwargs):
        read = _given(signature.inputs, args, kwargs)
        written = _given(signature.outputs, args, kwargs)
        placement = self.placement
        far = [t for t in _given(signature.offloaded, args, kwargs) if device_of(t) == CPU]
        written = [tensor for tensor in written if all(tensor is not other for other in far)]
        device = self._common_device(signature, args, kwargs, read, written)
        if placement and (placement.explicit or device is None):
            device = placement.device
        if device is None or device.type != "cuda":
            return self._on_host(op, signature, args, kwargs, read, written)
        missing.refuse(signature.overload, read + written)
        if signature.takes_only_options:
            read = []
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        is_on_disk = not all(map(memory.is_pinned, far[1:]))
        if reason := "rows on a disk" if is_on_disk else _reason_to_wait(signature, args, kwargs):
            timeline.refuse_in_capture(reason)
        on_host = [tensor for tensor in read + written if device_of(tensor) == CPU]
        if on_host:
            memory.use_on_host(signature.name, on_host, [t for t in written if device_of(t) == CPU])
            read, written = ([t for t in ts if device_of(t) != CPU] for ts in (read, written))
        (written if signature.name in _CHANGE_ROWS else read).extend(filter(memory.is_pinned, far))
        run, kept = functools.partial(self.emulate, op) if signature.ours else op, on_host + far
        result = self._launch(run, signature, args, kwargs, device, read, written, kept)
        if reason:
            timeline.drain(timeline.current_stream(device), reason)
        return result

    def _on_host(self, op, signature, args, kwargs, read, written):
        if signature.launches and not signature.takes_only_options:
            memory.use_on_host(signature.name, read, written)
        placement = self.placement
        if placement.pinned if placement else all(map(memory.is_open, read + written)):
            known = _storages_by_id(read + written)
            result = op(*args, **kwargs)
            for key, storage in _storages_by_id(tensors_in(result)).items():
                if key not in known:
                    memory.place(storage, CPU) if placement else memory.leave_open(storage)
            return result
        return op(*args, **kwargs)

    def _common_device(self, signature, args, kwargs, read, written):
        """The device of an op's tensors, or None if it has none. Raises as torch and our ops do."""
        tensors = [tensor for tensor in read + written if not tensor.is_meta]
        devices = set(map(device_of, tensors))
        gpu = next((device for device in devices if device != CPU), None)
        if gpu is None:
            return CPU if tensors else None
        if signature.ours:
            on_host = _given(signature.on_host, args, kwargs)
            on_host += tensors_in([args[0][at] for at in signature.host_parts])
            if any(device_of(tensor) != CPU for tensor in on_host):
                raise ValueError(f"{signature.name} got a host argument that is on {gpu}")
            if any(device_of(t) != gpu and all(t is not h for h in on_host) for t in tensors):
                raise ValueError("a tensor is not on the same device as the call's other tensors")
        elif len(devices) > 1 and not signature.takes_only_options:
            allowed = tensors_in(args[1]) if signature.name in _INDEXING else []
            if signature.name not in _WITHOUT_HOST_SCALARS:
                allowed += [tensor for tensor in read if not tensor.dim()]
            for tensor in tensors:
                if memory.is_open(tensor):
                    memory.place(tensor.untyped_storage(), gpu)
                elif (own := device_of(tensor)) != gpu and (
                    own != CPU or all(tensor is not other for other in allowed)
                ):
                    raise _mixed(signature.name, devices)
        return gpu

    def _launch(self, run, signature, args, kwargs, device, read, written, kept=(), target=None):
        """Run an op on `device`. New results go to `target`, by default the same device."""
        stream = timeline.current_stream(device)
        capture = timeline.capture if signature.launches else None
        if capture is not None:
            capture.admit(stream, signature.name, written)
        known = _storages_by_id([*read, *written, *kept])
        try:
            result = run(*args, **kwargs)
        except RuntimeError as error:
            if "DefaultCPUAllocator" not in str(error):
                raise
            raise _out_of_memory(signature) from None
        results = result if len(signature.host_results) > 1 else [result]
        ours = [r for r, host in zip(results, signature.host_results, strict=False) if not host]
        new = []
        # An op may also give new storages to a sparse tensor that it writes.
        for tensor in tensors_in(ours) + written:
            for storage in storages(tensor):
                if id(storage) not in known:
                    if (target or device) != CPU and not memory.fits(storage):
                        raise _out_of_memory(signature)
                    new.append(tensor)
                    memory.place(storage, target or device)
                    if signature.is_uninitialised and 0 < storage.nbytes() <= _MOST_POISONED_BYTES:
                        storage.fill_(_POISON)
        if signature.launches:
            added = _given(signature.counters, args, kwargs)
            memory.use_on_stream(stream, signature.name, read, written + new, added)
        if capture is not None:
            capture.record(run, args, kwargs, read, written, result, new)
        return result

    def emulate(self, op, *args, **kwargs):
        before = _C.kernels_in_use()
        _C.use_kernels(self.emulator)
        try:
            return op(*args, **kwargs)
        finally:
            _C.use_kernels(before)

    def _copy(self, op, signature, args, kwargs):
        in_place, placement = op is aten.copy_.default, self.placement
        source, written = (args[1], [args[0]]) if in_place else (args[0], [])
        if not isinstance(source, torch.Tensor) or any(t.is_meta for t in (source, *written)):
            return self._compute(op, signature, args, kwargs)
        if in_place:
            to, non_blocking = device_of(args[0]), args[2:] == (True,) or kwargs.get("non_blocking")
        else:
            to = placement.device if placement and placement.explicit else device_of(source)
            non_blocking = kwargs.get("non_blocking")
        origin = device_of(source)
        if to == origin or to.type == "meta" or any(map(memory.is_open, (source, *written))):
            return self._compute(op, signature, args, kwargs)
        if CPU not in (origin, to):
            here, there = timeline.current_stream(origin), timeline.current_stream(to)
            there.wait_stream(here)
            result = self._launch(op, signature, args, kwargs, to, [source], written)
            here.wait_stream(there)
            return result

        upload = origin == CPU
        gpu, name = (to, "a copy to the GPU") if upload else (origin, "a copy to the host")
        stream = timeline.current_stream(gpu)
        # Torch pins the result of a non-blocking `to("cpu")`.
        pinned = memory.is_pinned(args[0] if in_place and not upload else source)
        if non_blocking and (pinned or not (upload or in_place)):
            result = self._launch(op, signature, args, kwargs, gpu, [source], written, target=to)
            if upload and timeline.capture is None:
                memory.watch_upload(source, stream)
            return result
        if not source.numel():
            return self._launch(op, signature, args, kwargs, gpu, [], [], [source, *written], to)
        timeline.refuse_in_capture(f"{name} that blocks or is not from pinned memory")
        if upload:
            result = self._launch(op, signature, args, kwargs, gpu, [source], written)
        else:
            memory.use_on_stream(stream, name, [source], written)
            result = op(*args, **kwargs)
        # The driver copies pageable memory aside before it returns from an upload.
        if not (upload and non_blocking):
            timeline.drain(stream, name)
        return result


def _reason_to_wait(signature, args, kwargs):
    """Why the host must wait for the GPU in this op, if it must."""
    if signature.name in _INDEXING:
        indices = tensors_in(args[1])
        if any(device_of(index) == CPU and index.dim() for index in indices):
            return "an index that is on the host"
        # Torch turns `x[mask] = number` into masked_fill.
        filling = len(indices) == 1 and len(args) > 2 and device_of(args[2]) == CPU
        masked = any(index.dtype == torch.bool for index in indices)
        return "an index that is a mask" if masked and not filling else None
    if signature.reads_back and kwargs.get("output_size") is None:
        return signature.name
    return None
