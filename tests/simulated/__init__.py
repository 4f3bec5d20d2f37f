"""A simulated CUDA device, on which the package's CUDA paths run without a GPU.

Its tensors are CPU tensors that say they are on a GPU, and our ops on them run the emulator's build
of the CUDA kernels. docs/contributing.md says what it catches.

    with simulated.cuda(emulator.library()) as device:
        module = shardemb.Embedding(10, 4, device=device)
"""

import contextlib
import ctypes
import functools
from unittest import mock

import torch
from torch.nn.utils import clip_grad
from torch.utils import checkpoint

from shardemb import _C
from shardemb.gradient.compact import CompactGradient
from shardemb.lookup import engine, forward
from shardemb.lookup.fusion import FusedLookup
from shardemb.runtime import deferred, private
from shardemb.runtime.offloaded import OffloadedTensor
from shardemb.runtime.scratch import Scratch
from shardemb.tensor.sharded import Sharded, whole_behind
from simulated import autograd, graphs, memory, runtime, scripts
from simulated.kernels import Kernels
from simulated.nccl import Network
from simulated.tensors import Tensors, resolve
from simulated.timeline import DEVICE_COUNT, Event, Stream, timeline


class Hazard(AssertionError):
    """What a GPU would let pass without an error, and get wrong now and then."""


def is_active():
    return torch.cuda.Stream is Stream


@contextlib.contextmanager
def cuda(emulator, index=0):
    """Simulate GPUs, with number `index` current. Raises `Hazard` at the end if there was any."""
    _before_patching()
    network = Network()
    kernels = Kernels(str(emulator), network)
    tensors = Tensors(kernels)
    timeline.reset(index)
    hazards = timeline.hazards
    patches = [*_cuda_patches(network), *_torch_patches(tensors), *network.patches()]
    patches += [*runtime.patches(), *scripts.patches(), *_package_patches(kernels)]
    try:
        with contextlib.ExitStack() as stack:
            for owner, name, value in patches:
                stack.enter_context(mock.patch.object(owner, name, value))
            with tensors, kernels:
                yield timeline.resolve()
        network.finish()
        timeline.learn(None)
    except AssertionError as error:
        # A hazard is the likely cause of a wrong value.
        if not hazards:
            raise
        raise Hazard("\n".join(dict.fromkeys(hazards))) from error
    finally:
        timeline.reset(index)
    if hazards:
        raise Hazard("\n".join(dict.fromkeys(hazards)))


@contextlib.contextmanager
def host_waits():
    """Gives a list that, at the end, has a `HostWait` for each time the host waited for the GPU."""
    waits, first = [], len(timeline.host_waits)
    yield waits
    waits += timeline.host_waits[first:]


@functools.cache
def _before_patching():
    """Torch imports its compiler on demand, and that keeps what it then finds in `torch.cuda`."""
    from torch._dynamo import trace_rules

    trace_rules.get_torch_obj_rule_map()


def _package_patches(kernels):
    """Calls to CUDA that are no ops, and the sizes from which a GPU's paths differ."""
    map_memory = functools.partial(kernels.emulate, _C.map_device_memory)

    def map_if_it_fits(*args):
        limit = ctypes.CDLL(kernels.emulator).emulator_limit_pieces
        limit(ctypes.c_int64(min(memory.room(), 2**62)))
        return map_memory(*args)

    def grow(own, size, grow=Scratch.grow):
        grow(own, size)
        if own.pinned:
            with memory.unobserved():
                memory.place(own.bytes.untyped_storage(), memory.CPU)

    return [
        (_C, "map_device_memory", map_if_it_fits),
        (_C, "pin", functools.partial(kernels.emulate, _C.pin)),
        (Scratch, "grow", grow),
        (_C, "capture_id", functools.partial(kernels.emulate, _C.capture_id)),
        # The bare emulator's tests have the sort that isn't made ahead.
        (forward, "_LEAST_BYTES_SORTED_AHEAD", 0),
        # Compiled code doesn't run here, though an earlier test may have imported the compiler.
        (private, "may_manage_graph_memory", lambda: False),
    ]


def _cuda_patches(network):
    def synchronize(device=None):
        timeline.wait(None, "torch.cuda.synchronize")
        network.finish()

    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: DEVICE_COUNT,
        "current_device": lambda: timeline.device_index,
        "get_device_name": lambda device=None: "Simulated GPU",
        "set_device": timeline.set_device,
        "device": timeline.on_device,
        "Stream": Stream,
        "Event": Event,
        "current_stream": timeline.current_stream,
        "default_stream": timeline.default_stream,
        "set_stream": timeline.set_stream,
        "stream": timeline.on_stream,
        "synchronize": synchronize,
        "set_sync_debug_mode": functools.partial(setattr, timeline, "sync_debug_mode"),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "is_current_stream_capturing": lambda: timeline.current_stream().is_capturing(),
        # The simulated device draws from the CPU's generator.
        "manual_seed": lambda seed: None,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    return [(torch.cuda, name, value) for name, value in replacements.items()]


def _torch_patches(tensors):
    """The parts of torch that neither mode sees."""
    run_backward = torch.autograd._engine_run_backward
    make_wrapper = torch.Tensor._make_wrapper_subclass
    make_anchor = engine.new_anchor
    offloaded_dispatch = OffloadedTensor.__torch_dispatch__.__func__
    start_autocast = torch.autocast.__init__

    def backward(outputs, gradients, *args, **kwargs):
        # A function mode is off while it handles a call, and backward() is one.
        with tensors, autograd.streams_of_backward(outputs, gradients):
            return run_backward(outputs, gradients, *args, **kwargs)

    def new_anchor(*args):
        # It may hold the Parameters' accumulators without ever being part of a backward pass.
        anchor = make_anchor(*args)
        if anchor.grad_fn is not None:
            autograd.note_accumulators(anchor.grad_fn)
        return anchor

    def with_devices(function):
        # So is an op on a sharded tensor, or on a fused lookup's result.
        def call(*args):
            is_on = tensors in torch.overrides._get_current_function_mode_stack()
            with contextlib.nullcontext() if is_on else tensors:
                return function(*args)

        return call

    def dispatch_with_devices(kind):
        # Asked by name, the class says that it has none.
        own = vars(kind)["__torch_dispatch__"].__func__
        return kind, "__torch_dispatch__", private.dispatcher(with_devices(own))

    def wrapper_subclass(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            device = resolve(kwargs.get("device") or "cpu")
            if device.type == "cuda":
                kwargs["device"] = memory.CPU
            # A nested tensor gives its device by position, and is wherever its values are.
            args = [memory.CPU if getattr(a, "type", None) == "cuda" else a for a in args]
            wrapper = make_wrapper(*args, **kwargs)
            if device.type == "cuda":
                memory.place(wrapper.untyped_storage(), device)
            return wrapper

    def record_stream(tensor, stream):
        if isinstance(tensor, Sharded):
            tensor = whole_behind(tensor)._local
        with torch._C.DisableTorchFunction():
            if memory.device_of(tensor).type != "cuda":
                raise NotImplementedError("Could not run 'aten::record_stream' on the CPU backend")
            if not torch._C._is_cow_tensor(tensor):  # torch's allocator passes over those
                memory.block_of(tensor).recorded.add(stream)

    def autocast(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    def as_on_cpu(query):
        return lambda device_type="cuda": query("cpu" if device_type == "cuda" else device_type)

    def saved_location(storage):
        block = memory.block_on(storage)
        if isinstance(block, memory.DeviceBlock):
            stream = timeline.current_stream(block.device)
            memory.use_blocks(stream, "torch.save", {block: None}, {})
            timeline.drain(stream, "torch.save")
            return str(block.device)
        return None

    def restore(storage, location):
        if not location.startswith("cuda"):
            return None
        memory.place(storage, resolve(location))
        return storage

    def without_device(tensor):
        # Checkpointing describes a tensor once inside a torch function and once outside.
        return {"shape": tensor.shape, "dtype": tensor.dtype}

    def by_device_and_dtype(lists):
        # Torch's own is in C++, and would have clipping send its factor to the CPU.
        (tensors,), groups = lists, {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype), ([[]], []))[0][0].append(tensor)
        return groups

    checks = checkpoint._allowed_determinism_checks_to_fns | {"default": without_device}
    locations = [(0, saved_location, restore), *torch.serialization._package_registry]
    return [
        (torch.autograd, "_engine_run_backward", backward),
        # Adam asks for it where torch was built with CUDA. Dynamo needs a distinct function.
        (torch.accelerator, "current_stream", lambda device=None: timeline.current_stream(device)),
        (engine, "new_anchor", new_anchor),
        (FusedLookup, "send", with_devices(FusedLookup.send)),
        *map(dispatch_with_devices, (Sharded, CompactGradient)),
        (OffloadedTensor, "__torch_dispatch__", classmethod(with_devices(offloaded_dispatch))),
        (deferred, "_derive", with_devices(deferred._derive)),
        (torch.Tensor, "_make_wrapper_subclass", staticmethod(wrapper_subclass)),
        (torch.Tensor, "record_stream", record_stream),
        (torch.cuda.nccl, "version", lambda: (0, 0, 0)),
        (torch.autocast, "__init__", autocast),
        (torch, "is_autocast_enabled", as_on_cpu(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", as_on_cpu(torch.get_autocast_dtype)),
        (torch.serialization, "_package_registry", locations),
        (clip_grad, "_group_tensors_by_device_and_dtype", by_device_and_dtype),
        (checkpoint, "_allowed_determinism_checks_to_fns", checks),
    ]
