"""Autograd's streams, as torch's engine has them on a GPU.

A node runs on the stream on which it was made. The engine orders two nodes' streams only where a
gradient passes between them, and at its end the caller waits for the streams of the leaves.
"""

import contextlib

import torch

from simulated import memory
from simulated.timeline import timeline


def _edges(node):
    return [following for following, _ in node.next_functions if following is not None]


def _is_accumulator(node):
    return type(node).__name__ == "AccumulateGrad"


def _stream_of(node):
    return node.metadata["stream"] if _is_accumulator(node) else timeline.stream_of(node)


def note_accumulators(node):
    """A leaf's accumulator is made with the first node that needs it, and keeps that stream."""
    for following in filter(_is_accumulator, _edges(node)):
        following.metadata.setdefault("stream", _stream_of(node))


def _nodes(roots):
    found = list(roots)
    seen = set(found)
    for node in found:
        for following in _edges(node):
            if following not in seen:
                seen.add(following)
                found.append(following)
    return found


def _on_gpu(gradient):
    with torch._C.DisableTorchFunction():
        return gradient is not None and memory.device_of(gradient).type == "cuda"


def _pass_on(gradient, source, target):
    if source is not target:
        target.wait_stream(source)
        with torch._C.DisableTorchFunction():
            memory.block_of(gradient).recorded.add(target)


@contextlib.contextmanager
def streams_of_backward(outputs, first_gradients):
    """Around one backward pass."""
    pairs = zip(outputs, first_gradients, strict=True)
    roots = {t.grad_fn: first for t, first in pairs if getattr(t, "grad_fn", None) is not None}
    nodes = _nodes(roots)
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        note_accumulators(node)
    caller = timeline.current_stream(timeline.switched_device)
    if all(_stream_of(node) is caller for node in nodes):
        yield
        return
    leaves, given, started = set(), set(), []

    def finish():
        timeline.set_stream(caller)
        for stream in leaves - {caller}:
            caller.wait_stream(stream)

    def before(node):
        if not started:
            started.append(True)
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        timeline.set_stream(_stream_of(node))
        if _is_accumulator(node) and _on_gpu(node.variable):
            leaves.add(_stream_of(node))

    def after(node, gradients):
        for (following, _), gradient in zip(node.next_functions, gradients, strict=False):
            if following is not None and _on_gpu(gradient):
                _pass_on(gradient, _stream_of(node), _stream_of(following))
                if following in given:  # the engine now adds the two, on the receiver's stream
                    timeline.set_stream(_stream_of(following))
                given.add(following)

    with contextlib.ExitStack() as stack:
        stack.callback(timeline.set_stream, caller)
        for node in nodes:
            stack.enter_context(node.register_prehook(lambda _, node=node: before(node)))
            stack.enter_context(node.register_hook(lambda g, _, node=node: after(node, g)))
        for node, gradient in roots.items():
            if _on_gpu(gradient):
                _pass_on(gradient, caller, _stream_of(node))
        yield
