"""Ways to reach Python objects from a compiled graph, which passes only tensors and constants."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")


def new_handle(value: object) -> torch.Tensor:
    """A small tensor that stands for `value`, and keeps it alive as long as its memory is."""
    handle = torch.empty(1, dtype=torch.uint8, device="cpu")
    handle.untyped_storage().shardemb_value = value  # type: ignore[attr-defined]
    return handle


def value_of(handle: torch.Tensor) -> Any:
    try:
        return handle.untyped_storage().shardemb_value  # type: ignore[attr-defined]
    except AttributeError:
        raise RuntimeError(
            "the state of a compiled shardemb call is gone. Hooks that copy saved tensors, such "
            "as save_on_cpu, can't be used around a compiled sharded module."
        ) from None


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def graph_may_break() -> bool:
    """While the compiler traces: whether it may leave a call to eager code."""
    from torch._dynamo import symbolic_convert, utils

    is_one_graph = symbolic_convert.InstructionTranslator.current_tx().one_graph
    return not is_one_graph and not utils._get_error_on_graph_break()


def never_compiled_alone(function: Function) -> Function:
    """Compiled code may inline it. Called from eager code, it and its callees run eagerly.

    A `__torch_function__` that the compiler took as a frame of its own would not be guarded on
    the function that it was given, and so would give one operation's result for another's.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows whenever `tensor` is changed in place."""
    return tensor._version


def version_or_zero(tensor: torch.Tensor) -> int:
    """For a tensor that may come from inference mode, in which torch counts no changes."""
    return 0 if tensor.is_inference() else version_of(tensor)


class _Items(list[Item]):
    def __call__(self) -> None:
        """Being a callback of a backward pass makes that pass the list's owner."""


class PerBackward(Generic[Item]):
    """A list for each backward pass. It is freed when the pass ends, even by an error."""

    def __init__(self) -> None:
        # Not a WeakValueDictionary: its callback, being Python, could swallow a Ctrl-C.
        self._lists: dict[int, weakref.ref[_Items[Item]]] = {}

    def current(self) -> list[Item]:
        number = torch._C._current_graph_task_id()
        items = self._lists[number]() if number in self._lists else None
        if items is None:
            for ended, known in self._lists.copy().items():
                if known() is None:
                    self._lists.pop(ended, None)
            items = _Items()
            self._lists[number] = weakref.ref(items)
            torch.autograd.Variable._execution_engine.queue_callback(items)
        return items

    def take(self) -> list[Item]:
        """Remove the running pass's list."""
        known = self._lists.pop(torch._C._current_graph_task_id(), None)
        items = (known and known()) or _Items()
        # The pass keeps its list, and autograd would copy a gradient that is still held there.
        taken = items.copy()
        items.clear()
        return taken
