"""The private parts of torch that shardemb relies on, under plain names.

A new release of torch may change any of them, so no module outside `runtime` names one.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import operator
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.library import Library
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    _foreach_supported_types,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils import _foreach_utils, _pytree

_torch: Any = torch
_COMPOSITE, _CPU = _torch._C.DispatchKey.CompositeImplicitAutograd, _torch._C.DispatchKey.CPU

Op = _torch._ops.OpOverload  # such as `torch.ops.aten.add.Tensor`
any_requires_grad = _torch._C._any_requires_grad
below_autograd = _torch._C._AutoDispatchBelowAutograd
check_when_run = _torch._check
copy_on_write = _torch._lazy_clone
# As `torch.compiler.disable`, which would import the compiler and so take a second.
not_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = _torch._disable_dynamo
process_group_named = _torch.distributed.distributed_c10d._resolve_process_group
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
# Within it, tensors of any subclass are used as plain ones, and at the same cost.
no_overrides = _torch._C.DisableTorchFunctionSubclass
check_and_unscale = _torch._amp_foreach_non_finite_check_and_unscale_
# False under `backward(inputs=...)` and `autograd.grad`.
backward_reaches_all_leaves = _torch.autograd._is_checkpoint_valid
is_transformed = _torch._C._are_functorch_transforms_active
tree_map_only = _pytree.tree_map_only
no_torch_function = _torch._C._disabled_torch_function_impl


class dispatcher(classmethod):  # type: ignore[type-arg]
    """Declares a `__torch_dispatch__` that instances have, and their class seems to lack.

    Torch's ops ask the instance. The compiler asks the class, and follows `__torch_function__`
    only where it finds none: otherwise it wants the tensor's values as inputs of the graph.
    """

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        if tensor is None:
            return _torch.Tensor.__torch_dispatch__
        return MethodType(self.__func__, kind)


class _Wrapper(torch.Tensor):
    """Torch makes a tensor without memory only of a class that shows its `__torch_dispatch__`."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def wrapper(
    kind: type[Any],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
    offset: Any = None,
) -> Any:
    """A tensor without memory, whose class has a `dispatcher`."""
    make = _torch.Tensor._make_wrapper_subclass
    tensor = make(_Wrapper, shape, strides, offset, dtype=dtype, device=device)
    _torch._C._set_throw_on_mutable_data_ptr(tensor)  # or DLPack would export a null pointer
    tensor.__class__ = kind
    return tensor


def take_form(tensor: torch.Tensor, model: torch.Tensor) -> None:
    """Give a `wrapper` the dtype and device of another. It stays the same object."""
    if tensor.is_meta == model.is_meta:
        tensor.data = model
    else:  # torch can't rebind to or from there
        _torch._C._swap_tensor_impl(tensor, model.requires_grad_(tensor.requires_grad))


def is_composite(op: Any) -> bool:
    """Whether torch implements the op only by calling other ops."""
    return _torch._C._dispatch_has_kernel(op.name()) and (
        op.has_kernel_for_dispatch_key(_COMPOSITE) and not op.has_kernel_for_dispatch_key(_CPU)
    )


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@functools.cache
def mutable_of(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that it writes to."""
    arguments = enumerate(op._schema.arguments)
    return [(at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write]


@functools.cache
def allow_foreach(*kinds: Any) -> None:
    """Add to the classes for which torch's optimizers and clipping use `foreach` ops."""
    _foreach_supported_types.extend(kinds)
    _foreach_utils._foreach_supported_types.extend(kinds)


@functools.cache
def guard_data_setter() -> object:
    """Have `plain.data = tensor` raise for a class without memory, which has a `refusal_as_data`.

    Otherwise the assignment succeeds, and the next use of `plain` crashes the process. Torch asks
    neither tensor's class, but it does call an op to check that the two are compatible. This kernel
    for that op runs only if a subclass or a mode is involved, and gives all others torch's answer.
    """
    op, library = torch.ops.aten._has_compatible_shallow_copy_type.default, Library("aten", "IMPL")

    def is_compatible(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        message = getattr(type(data), "refusal_as_data", None)
        if message and not hasattr(type(tensor), "refusal_as_data"):
            raise RuntimeError(message)
        with no_overrides():
            return decompose(op, tensor, data)

    library.impl(op, is_compatible, "PythonTLSSnapshot")
    return library  # which the cache keeps alive, and with it the kernel


def will_accumulate(leaf: Any) -> bool | None:
    """Whether this backward pass adds to a leaf's `.grad`. None if `autograd.grad` asks for it."""
    try:
        return leaf is not None and _torch._C._will_engine_execute_node(leaf)
    except RuntimeError:
        return None


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The dense tensors that hold its memory."""
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def timeout_of(group: Any) -> float:
    """That of a gloo group, in seconds."""
    backend = group._get_backend(torch.device("cpu"))
    return getattr(backend, "wrapped_pg", backend).options._timeout.total_seconds()


def before_thread_pools_end(call: Callable[[], object]) -> None:
    """At exit. The last to be registered runs first, and importing the pools registers theirs."""
    importlib.import_module("concurrent.futures.thread")
    with contextlib.suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(call)  # type: ignore[attr-defined]


def is_in_backward() -> bool:
    return bool(_torch._C._current_graph_task_id() != -1)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its pass over the arguments, which only torch.func needs."""
    native = super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]
    return lambda *args: (function.apply if is_transformed() else native)(*args)


def parameters_by_name(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own Parameters."""
    return module._parameters


def is_registry(name: str) -> bool:
    """Whether this attribute of a module is a dict of its members."""
    return name in ("_parameters", "_buffers", "_modules")


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return [*(_hooks_of(tensor) or {}).values(), *(_late_hooks_of(tensor) or {}).values()]


def attach_hooks(tensor: Any) -> None:
    """`swap_tensors` leaves the object its dicts of hooks, which autograd then no longer calls."""
    tensor._backward_hooks = _hooks_of(tensor)
    tensor._post_accumulate_grad_hooks = _late_hooks_of(tensor)


def any_gradient_hooks(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(_hooks_of, tensors)) or any(map(_late_hooks_of, tensors))


_hooks_of = operator.attrgetter("_backward_hooks")
_late_hooks_of = operator.attrgetter("_post_accumulate_grad_hooks")


def has_state_dict_hooks(module: nn.Module) -> bool:
    saving = module._state_dict_hooks or module._state_dict_pre_hooks
    return bool(saving or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    """Those that follow its forward."""
    return bool(module._forward_hooks)


def copy_forward_hooks(source: nn.Module, target: nn.Module, memo: dict[int, Any]) -> None:
    for name, hooks in vars(source).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            vars(target)[name] = copy.deepcopy(hooks, memo)


def load_without_values(file: Any) -> Any:
    """`torch.load`, which runs no code, and leaves the tensors' values in the file."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        return torch.load(file, map_location="cpu", weights_only=True)


def offset_in_file(tensor: torch.Tensor) -> int | None:
    """Of the storage of such a tensor. None unless that is plain and dense, and had values."""
    if type(tensor).__name__ != "FakeTensor" or tensor.layout is not torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def has_load_post_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def children_by_name(module: nn.Module) -> dict[str, nn.Module]:
    """As `named_children`, but a module that has two names comes twice."""
    return {name: child for name, child in module._modules.items() if child is not None}


def version_of(module: nn.Module) -> int:
    """The version of the module's state, by which it can tell an older state dict."""
    return module._version


def versions_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state dict notes beside its keys: `{"version": n}` for each module's name."""
    return dict(getattr(state, "_metadata", {}))


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    versioned: Any = OrderedDict(state)
    versioned._metadata = versions
    return versioned


def step_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the profiler runs or a step has hooks."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )


def is_traced() -> bool:
    """By `torch.jit.trace` or by `torch.fx`."""
    return _torch._C._is_tracing() or _torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def carries_derivatives(values: Any) -> bool:
    """Whether `torch.func` or forward-mode autograd follows any tensor among `values`."""
    if not is_transformed() and forward_ad._current_level < 0:
        return False
    return any(
        _torch._C._functorch.is_functorch_wrapped_tensor(value)
        or forward_ad.unpack_dual(value).tangent is not None
        for value in tree_leaves(values)
        if isinstance(value, torch.Tensor)
    )


def hide_from_ddp(model: Any, names: Iterable[str]) -> None:
    """Have DistributedDataParallel leave out the Parameters with these names."""
    hidden = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for name in names:
        # DDP spells the names of the root module's own Parameters in two ways.
        hidden += [name] if "." in name else [name, f".{name}"]
    model._ddp_params_and_buffers_to_ignore = list(dict.fromkeys(hidden))


def forward_pre_hooks(module: nn.Module) -> list[object]:
    return list(module._forward_pre_hooks.values())


def is_joining(wrapper: DistributedDataParallel) -> bool:
    return wrapper._join_config.enable


def may_rebuild_buckets(wrapper: DistributedDataParallel) -> bool:
    """DDP does that once, in the forward after its first whole backward, with a broadcast."""
    ever = wrapper.static_graph or not wrapper.find_unused_parameters
    return ever and not wrapper._has_rebuilt_buckets and torch.is_grad_enabled()


def shadows_finished_ranks(wrapper: DistributedDataParallel) -> bool:
    """Whether it is in a `join` that lets some ranks go on after others have finished."""
    join = wrapper._join_config
    return join.enable and not join.throw_on_early_termination


class WrappingDDP(DistributedDataParallel):
    """A subclass's `wrap_forward` runs around the module, before DDP looks at the output."""

    wrap_forward: Callable[[Callable[[], Any]], Any]

    def _run_ddp_forward(self, *args: Any, **kwargs: Any) -> Any:
        run: Any = super()._run_ddp_forward
        return self.wrap_forward(lambda: run(*args, **kwargs))


def may_manage_graph_memory() -> bool:
    """Whether the compiler's CUDA graphs may be in use. They reuse their outputs' memory."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def is_held_natively(tensor: torch.Tensor) -> bool:
    """Whether anything but Python variables may hold its memory, as autograd's accumulator asks.

    An export, such as a DLPack capsule or a NumPy array, keeps the memory alive by a C++ reference
    to the tensor or to its storage. So there is none if all those references are accounted for.
    """
    base = tensor._base
    # Each object is held by its Python object. A view holds its base, and both hold the storage.
    expected = [(tensor, 1)] if base is None else [(tensor, 1), (base, 2)]
    storage = tensor.untyped_storage()
    return _torch._C._storage_Use_Count(storage._cdata) > 1 + len(expected) or any(
        held._use_count() > count  # type: ignore[attr-defined]
        for held, count in expected
    )
