"""The first half of a lookup, which needs no table's values: stage a batch, and send its ids."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shardemb._C import wire
from shardemb.lookup import from_host, late_errors
from shardemb.lookup.handle import Handle
from shardemb.lookup.outputs import UNKNOWN, Outputs, Shape
from shardemb.lookup.route import Route, Routes
from shardemb.lookup.sources import (
    WEIGHTED,
    Sources,
    check_inverse,
    check_sources,
)
from shardemb.lookup.static_shapes import FirstBatch, Sizes
from shardemb.runtime import memory, ops, streams
from shardemb.runtime.exchange import (
    Exchange,
    Headers,
    bare_headers,
    have_same_tag,
)
from shardemb.runtime.profiling import phase
from shardemb.runtime.transforms import refuse_transformed
from shardemb.runtime.transport import Transfer

Parse = Callable[[Route, Any], Sources]
_EVAL_TAG = 1 << 48  # beyond any number of prefetched batches
_first = operator.itemgetter(0)


class Request:
    """Collective. A batch whose ids are on their way to their owners.

    Whatever `parse(route, batch)` or the checks raise on one rank is raised on all. `ahead` numbers
    a prefetched batch, from 1. It may be looked up with gradients, even if they are off now.
    """

    route: Route
    outputs: Outputs
    shapes: list[Shape]
    headers: Headers
    handle: Handle
    report: torch.Tensor  # what `stage` found, and the headers for the other ranks
    ids: int  # how many the batch has
    counts: list[int]  # how many each feature has

    training = True
    sources: Sources | None = None
    weights: Sequence[torch.Tensor] = ()  # the caller's, if any rank wants their gradients
    buffers: list[torch.Tensor] | None = None  # the outputs, if they have been allocated
    error: Exception | None = None  # with static shapes: what the host saw, and will raise later
    transfer: Transfer | None = None
    # For after its lookup: what starts the next prefetched batch's offloaded rows on their way.
    fetch_next: Callable[[], Callable[[], None] | None] | None = None

    def __init__(
        self,
        routes: Routes,
        names: Iterable[str] | None,
        parse: Parse,
        batch: Any,
        ahead: int = 0,
        training: bool = True,
    ) -> None:
        self.ahead, self.tag = ahead, 0
        group = routes.shards.group
        error = route = None
        with phase("shardemb.bucket"):
            try:
                route = self.route = routes.select(names)
                self.set_mode(training)
                self._stage(route, parse(route, batch))
            except Exception as caught:
                error = caught
        group.begin(self.describe)
        device = routes.shards.device
        # Other features have other sizes, which nothing else would tell the ranks in time.
        compares = routes.static and names is not None and not late_errors.defers_errors(device)
        if compares and group.size > 1:
            routes.counts.add_headers(group)
            if not (have_same_tag(group, device, self.tag, self.describe()) and route):
                group.raise_on_all(error, self.describe())
        route = route or routes.latest
        if route is not None and route.first is not None:
            group.transport.note("a lookup with static shapes")
            self._keep_first_sizes(route, route.first, error)
        elif error is None:
            self._exchange_headers()
        else:
            if group.size > 1:
                group.exchange_headers(bare_headers(group, device, 0, wire.FAILED), self.describe())
            group.raise_on_all(error, "")
        if self.route.sends_ids:
            self._send_ids()

    def set_mode(self, training: bool) -> None:
        """In eval mode the owners give zeros for ids without a slot, so ranks must agree on it."""
        self.training = training or not self.route.is_mapped
        self.tag = self.route.tag + self.ahead + (0 if self.training else _EVAL_TAG)

    def describe(self) -> str:
        batch = f"prefetched batch {self.ahead}" if self.ahead else "the lookup"
        mode = "" if self.training else ", in eval() mode"
        return f"{batch} of {self.route.label}{mode}" if self.tag else "a lookup"

    def samples(self) -> int:
        """The bags of the first pooled feature, or if there is none the ids."""
        outputs = self.outputs
        return self.shapes[outputs.places[outputs.pooled[0]][0]][0] if outputs.pooled else self.ids

    def note_status(self) -> None:
        """Once the `skip` flag on the device is final, so that the host will see it later."""
        self.route.late_errors().add(self.report, self.describe(), self.error)

    def tensors(self) -> list[torch.Tensor]:
        """All that it has made on the device, for another stream to take over."""
        first, inverse = self.route.first, self.sources and self.sources.inverse
        made = [self.handle.route, self.handle.workspace, self.handle.headers, self.report]
        made += [*(first.tensors() if first else ()), *(inverse.values() if inverse else ())]
        made += self.transfer.buffers() if self.transfer else ()
        return [tensor for tensor in made if tensor is not None and tensor.is_cuda]

    def allocate(self) -> list[torch.Tensor]:
        device = itertools.repeat(self.route.shards.device)
        return list(map(memory.empty, self.shapes, self.outputs.dtypes, device))

    def _stage(self, route: Route, sources: Sources) -> None:
        first, description, on_host = route.first, route.description, False
        if route.is_mapped:
            sources = sources.signed()
        if route.shards.is_gpu:
            if on_host := from_host.is_staged_on_host(route, sources):
                description = description[0], description[0]
            else:
                sources = from_host.moved(route, sources)
        try:
            weights = sources.weights()
            if weights:
                refuse_transformed("a lookup's per-sample weights", weights)
            wanted = bool(weights) and (self.ahead > 0 or torch.is_grad_enabled())
            self.learns = wanted and any(tensor.requires_grad for tensor in weights)
            workspace, self.report, shape = ops.stage(
                *description,
                *sources[:5],
                self.tag,
                self.learns,
                sources.inverse is not None,
                first and first.counts_on_device,
            )
        except Exception:
            check_sources(sources, route.features, description[1].device)
            raise
        if on_host:
            workspace = from_host.uploaded(workspace, route.shards.device)
        if sources.inverse:
            check_inverse(sources, route.features, route.shards.device)
        self.sources, self.weights = sources, weights
        self.handle = Handle(*route.description, shape, workspace)
        self.ids, _, _, is_separate, _ = shape.tolist()
        self.outputs = route.separate_outputs if is_separate else route.outputs
        self.shapes = self.outputs.shapes(sources)
        # Now, while running out of memory can still be told to the other ranks.
        if not self.ahead and UNKNOWN not in map(_first, self.shapes):
            self.buffers = self.allocate()

    def _exchange_headers(self) -> None:
        """This is the one read from the device in a lookup, unless the host has staged it."""
        route, report = self.route, self.report
        group, start = route.shards.group, wire.REPORT_WORDS + len(route.names)
        if streams.is_capturing(route.shards.device):
            raise RuntimeError(
                "this lookup reads its sizes from the GPU, which a CUDA graph can't capture: use a "
                "collection with static_shapes=True, and call it once before the capture"
            )
        with phase("shardemb.exchange_counts"):
            if group.size > 1 or route.sends_ids or route.static:
                incoming = report[start:]
                if group.size > 1:
                    incoming = group.exchange_headers(incoming, self.describe())
                    route.counts.add_headers(group)
                elif route.static:  # a side stream may read these while the report is written
                    incoming = incoming.clone()
                on_host = torch.cat([report, incoming]).cpu()
                self.handle, words = Handle(*self.handle[:4], on_host, incoming), on_host.tolist()
                headers = Headers(words[start : len(report)], words[len(report) :])
            else:
                words = report.tolist()
                headers = Headers(own := words[start:], own)
        self.headers = headers
        if headers.flags & wire.FAILED or headers.received(wire.TAG).count(self.tag) < group.size:
            group.raise_on_all(route.error_in(words), self.describe())
        self.learns = bool(headers.flags & wire.LEARNS_WEIGHTS)
        self.counts = counts = words[wire.REPORT_WORDS : start]
        if self.buffers is None:
            self._fill_in_shapes(counts)
        if route.static:
            self._remember_first(counts)

    def _remember_first(self, counts: list[int]) -> None:
        route = self.route
        # Without autograd, the first call can't show whether later weights will want gradients.
        unknown = bool(self.weights) and not torch.is_grad_enabled()
        self.learns = self.learns or any(route.shards.group.gather_objects(unknown))
        with torch.inference_mode(False):
            kept = self.handle, self.report, self.headers
            route.first = FirstBatch(*kept, counts, self._sizes(), (self.outputs, self.shapes))

    def _keep_first_sizes(self, route: Route, first: FirstBatch, error: Exception | None) -> None:
        """Send the batch without an exchange of headers, or a stand-in if the host refuses it."""
        if self.sources is not None:
            self._fill_in_shapes(first.counts)
            try:
                first.compare(self._sizes())
            except ValueError as caught:
                error = error or caught
        # The caller gets zeros for a refused batch, which it can read as it read the first.
        if self.sources is None or self.outputs is not first.outputs[0]:
            (self.outputs, self.shapes), self.buffers = first.outputs, None
        self.route, self.tag = route, route.tag + self.ahead
        self.headers, self.counts, self.learns = first.headers, first.counts, first.sizes.learns
        if error is None:
            self.handle = Handle(*self.handle[:4], first.faulty.host_report, first.faulty.headers)
        else:
            self.error, self.weights = error.with_traceback(None), ()
            self.handle, self.report, self.ids = first.faulty, first.faulty_report, first.sizes.ids

    def _sizes(self) -> Sizes:
        assert self.sources is not None
        features, forms = self.route.features, self.sources.forms
        pooled = (features[own[0]].spec.pooling for own in self.outputs.members)
        rows = [
            shape[0] if pools else None for shape, pools in zip(self.shapes, pooled, strict=True)
        ]
        weighted = [form >= WEIGHTED for form in forms] * (len(features) // len(forms))
        return Sizes(self.ids, rows, weighted, self.learns)

    def _fill_in_shapes(self, counts: list[int]) -> None:
        self.shapes = [
            (counts[own[0]], shape[1]) if shape[0] is UNKNOWN else shape
            for own, shape in zip(self.outputs.members, self.shapes, strict=True)
        ]

    def _send_ids(self) -> None:
        route, headers = self.route, self.headers
        with phase("shardemb.send_ids"):
            sizes = headers.sent(wire.IDS), headers.received(wire.IDS)
            exchange = Exchange(route.shards.group, route.shards.device, *sizes)
            ops.pack_ids(self.handle, self.tag, exchange.sent, exchange.received)
            self.handle = Handle(*self.handle[:6], exchange.received)
            route.counts.add_bytes(exchange.bytes_sent)
            self.transfer = exchange.start()
