"""A batch whose ids were sent ahead of its lookup."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from shardemb.lookup.engine import Engine
from shardemb.lookup.ragged import Ragged, ragged_in
from shardemb.lookup.request import Parse, Request
from shardemb.lookup.route import Route, Routes
from shardemb.lookup.sources import Sources
from shardemb.runtime import ops, streams, tracing


class Prefetched:
    """What `prefetch` returns: pass it to the module in place of the batch."""

    def __init__(
        self,
        engine: Engine,
        routes: Routes,
        features: Iterable[str] | None,
        parse: Parse,
        batch: Any,
    ) -> None:
        self.sent = SentAhead(engine, routes, features, parse, batch)
        # What compiled code reads.
        request = self.sent.request
        self.handle, self.shapes = tracing.new_handle(self.sent), list(request.shapes)
        self.weights = list(request.weights)
        self.features = None if request.route.is_whole else tuple(request.route.names)
        self.separate = request.outputs is not request.route.outputs
        self.inverse = request.sources.inverse if request.sources else None
        self.ragged: dict[str, Ragged] = {}
        if request.outputs.unpooled and request.error is None:
            # From the caller's tensors, since the request's may be under way on another stream.
            found = ragged_in(parse(request.route, batch), request.outputs.unpooled)
            self.ragged = {name: own.copied() for name, own in found.items()}

    def to(self, *_: Any, **__: Any) -> Prefetched:
        """It is on the tables' device already, so a loop that moves its batches can stay."""
        return self


class SentAhead:
    def __init__(
        self,
        engine: Engine,
        routes: Routes,
        features: Iterable[str] | None,
        parse: Parse,
        batch: Any,
    ) -> None:
        self._routes, self._ready, self._is_used = routes, None, False
        device, number = routes.shards.device, engine.prefetched + 1
        if streams.is_capturing(device):
            raise RuntimeError(
                "prefetch can't be captured in a CUDA graph, since its exchange would outlive the "
                "capture: give the module the batch itself"
            )
        shared: list[torch.Tensor] = []
        # The batch may be trained on later, whatever mode is on now.
        with torch.inference_mode(False), torch.enable_grad():
            if device.type != "cuda":
                self.request = Request(routes, features, parse, batch, number)
            else:
                # On a stream of its own, the copy from the host waits for no earlier kernel.
                main, side = torch.cuda.current_stream(device), streams.side(device, "prefetch")

                def parse_and_wait(route: Route, batch: Any) -> Sources:
                    # Taking a batch apart may launch kernels, which belong on the caller's stream.
                    with torch.cuda.stream(main):
                        sources = parse(route, batch)
                    if on_gpu := _tensors_on(device, sources):
                        shared.extend(on_gpu)
                        streams.take_over(main, on_gpu)
                    return sources

                with torch.cuda.stream(side):
                    self.request = Request(routes, features, parse_and_wait, batch, number)
                    self.request.handle.route.record_stream(side)  # an earlier lookup's, perhaps
                    self._ready = side.record_event()
        engine.prefetched = number
        # The caller may write to a batch on the GPU, and later lookups read what a route's first
        # static batch has left. Otherwise the caller's stream needn't wait until the lookup.
        self._hand_over(waits=bool(shared) or routes.static)
        if self.request.route.offloaded:
            # The cache serves one call at a time, so these rows must not hold up an earlier batch.
            earlier, engine.last_prefetched = engine.last_prefetched(), weakref.ref(self)
            if earlier is None or earlier._is_used or earlier._routes is not routes:
                self._fetch_rows()
            else:
                earlier.request.fetch_next = weakref.WeakMethod(self._fetch_rows)

    def _fetch_rows(self) -> None:
        """Start the offloaded rows on their way, beside whatever the caller's stream does next."""
        request, shards = self.request, self._routes.shards
        if self._is_used:
            return
        # The caller's stream may change a mapped table's slots at any time, or replay a graph.
        caches = (shards.offloaded[table].cache() for table in request.route.offloaded)
        is_aside = shards.is_gpu and not shards.mapped and not any(c.is_captured for c in caches)
        with streams.on(streams.side(shards.device, "fetch") if is_aside else None):
            self._hand_over(waits=True)
            if request.transfer is not None:
                request.transfer.wait()
            _, *keyed = shards.for_lookup(request.ids + request.headers.entries, False)
            if listed := request.route.caches():
                ops.fetch_ahead(request.handle, *keyed, listed)
            if self._ready is not None:  # the wait for the ids is now this stream's alone
                self._ready = torch.cuda.current_stream(shards.device).record_event()

    def request_for(
        self, routes: Routes, features: Iterable[str] | None, training: bool
    ) -> Request:
        if routes is not self._routes:
            raise ValueError(
                "this batch was prefetched by another module, or before the tables were moved or "
                "resharded: prefetch it again"
            )
        if streams.is_capturing(routes.shards.device):
            raise RuntimeError(
                "a prefetched batch can't be looked up in a CUDA graph's capture, since replays "
                "would never see another: give the module the batch itself"
            )
        names = self.request.route.names
        if features is not None and routes.names_of(features) != names:
            raise ValueError(f"this batch was prefetched for {names}, not {features}")
        self._hand_over(waits=True)
        self.request.set_mode(training)
        self._is_used = True
        return self.request

    def _hand_over(self, waits: bool) -> None:
        """Order the current stream after the staging, and the buffers' reuse after that stream."""
        if self._ready is not None:
            stream = torch.cuda.current_stream(self._routes.shards.device)
            if waits:
                stream.wait_event(self._ready)
            for tensor in self.request.tensors():
                tensor.record_stream(stream)


def _tensors_on(device: torch.device, sources: Sources) -> list[torch.Tensor]:
    given = *sources.tensors, *(sources.inverse or {}).values()
    return [t for t in given if isinstance(t, torch.Tensor) and t.device == device]
