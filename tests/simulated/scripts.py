"""TorchScript asks a tensor for its device without an op, and so would always hear "the CPU".

So scripted code runs as a copy of its graph, in which `is_cpu` and `is_cuda` are ops of ours.
"""

import torch

from simulated import memory

_library = torch.library.Library("simulated", "DEF")


def _define(kind):
    def is_on(tensor):
        with memory.unobserved():
            return memory.device_of(tensor).type == kind

    _library.define(f"is_{kind}(Tensor tensor) -> bool")
    _library.impl(f"is_{kind}", is_on, "CompositeExplicitAutograd")


_define("cpu")
_define("cuda")


def _asking_us(scripted):
    graph = scripted.inlined_graph.copy()
    for name in ("is_cpu", "is_cuda"):
        for node in graph.findAllNodes(f"prim::{name}"):
            ours = graph.create(f"simulated::{name}", list(node.inputs()))
            ours.insertBefore(node).output().setType(torch.BoolType.get())
            node.output().replaceAllUsesWith(ours.output())
            node.destroy()
    return torch._C._create_function_from_graph(scripted.name, graph)


def patches():
    call_function = torch.ScriptFunction.__call__

    def call(scripted, *args, **kwargs):
        if isinstance(scripted, torch.ScriptMethod):
            args = scripted.owner, *args
        rest = scripted.schema.arguments[len(args) :]
        args = *args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)
        return call_function(_asking_us(scripted), *args)

    return [(torch.ScriptFunction, "__call__", call), (torch.ScriptMethod, "__call__", call)]
