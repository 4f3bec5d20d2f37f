"""A batch whose ids were sent ahead of its lookup."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardemb.engine import tickets
from shardemb.engine.lookup import Engine, Request
from shardemb.engine.staging import Source
from shardemb.nn.batch import sources_of


class Prefetched:
    """What `prefetch` returns: pass it to the module in place of the batch."""

    def __init__(self, engine: Engine, batch: Any) -> None:
        self._sent = SentAhead(engine, batch)
        # What compiled code reads.
        self._ticket = tickets.issue(self._sent)
        request = self._sent.request
        self._shapes = list(request.shapes)
        self._weights = [s.weights for s in request.sources if s.weights is not None]


class SentAhead:
    def __init__(self, engine: Engine, batch: Any) -> None:
        self._ready = None
        if engine.device.type != "cuda":
            self.request = engine.request(_sources, batch, ahead=True)
            return
        # On a stream of its own, the copy and the read of the counts wait for no earlier kernel.
        engine.settle()
        main, side = torch.cuda.current_stream(engine.device), _side_stream(engine.device)
        with torch.cuda.stream(side):
            arguments = batch, engine.device, main, side
            self.request = engine.request(_moved_sources, *arguments, ahead=True)
            self._ready = side.record_event()

    def claim(self, engine: Engine) -> Request:
        request = self.request
        if request.engine is not engine:
            raise ValueError(
                "this batch was prefetched by another module, or before the tables were moved or "
                "resharded: prefetch it again"
            )
        if self._ready is not None:
            main = torch.cuda.current_stream(engine.device)
            main.wait_event(self._ready)
            # They belong to the side stream, which would reuse them without waiting for this one.
            buffers = () if request.transfer is None else request.transfer.buffers()
            verdict = request.verdict
            for tensor in (*request.staged[1:], verdict.flag, verdict.fault, *buffers):
                if tensor is not None:
                    tensor.record_stream(main)
        return request


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


_sources = torch.enable_grad()(sources_of)


@torch.enable_grad()
def _moved_sources(
    batch: Any, device: torch.device, main: torch.cuda.Stream, side: torch.cuda.Stream
) -> list[Source]:
    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cuda:
            side.wait_stream(main)
            value.record_stream(side)
        return value.to(device, non_blocking=True)

    # Taking a batch apart may launch kernels, which belong on the caller's stream.
    with torch.cuda.stream(main):
        sources = sources_of(batch)
    return [Source(*map(move, source)) for source in sources]
