"""A lookup from the moment that its ids have been sent: owners serve them, and rows come back."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardemb._C import wire
from shardemb.gradient.anchor import reach_of
from shardemb.gradient.sums import GradientSum
from shardemb.gradient.unsummed import SparseGradient, TableGradient, TableGradients
from shardemb.lookup import late_errors
from shardemb.lookup.backward import Forward, LearnedWeights, send_gradients
from shardemb.lookup.calls import Call, Gradients, Keep
from shardemb.lookup.engine import Engine
from shardemb.lookup.handle import Handle
from shardemb.lookup.late_errors import HostCopy
from shardemb.lookup.request import Request
from shardemb.runtime import memory, ops, private, streams
from shardemb.runtime.exchange import Exchange, have_same_tag
from shardemb.runtime.profiling import phase

_requires_grad = operator.attrgetter("requires_grad")
# For a smaller gradient on each rank, the host's work for a side stream costs more than the sort.
_LEAST_BYTES_SORTED_AHEAD = 4 << 20


class Lookup(Call):
    """The one kind of lookup: eager, compiled, prefetched or static."""

    _skip: torch.Tensor | None = None  # only where errors are raised late
    _entries: Callable[[], list[int]] | None = None  # the most of each shard, if they are needed
    _token: object = None  # stands for it, from its first backward on
    # Compiled code gives zeros for the gradients that eager mode leaves out.
    zeros_mean_unused = False
    # If the rows were left on their way: the engine's way to finish, and the lookup's stream.
    _finish: weakref.ref[Callable[[], None]] | None = None
    _stream: streams.Stream = None

    def __init__(self, engine: Engine, request: Request) -> None:
        self.engine, self.route, self.outputs = engine, request.route, request.outputs
        self._request: Request | None = request
        self._learns = request.learns
        with private.no_overrides():
            self._trained = list(map(_requires_grad, self.route.shards.parameters))
        self.reach = self.trained = self.route.reach
        if not all(self._trained):
            trained = (table for table in self.route.tables if self._trained[table])
            self.trained = reach_of(trained, len(self._trained))
        # The entries of this rank's shards: the ids that it was sent, and those that stayed here.
        route, counts = self.route, request.counts
        self._most_entries = request.headers.entries + sum(itertools.compress(counts, route.local))
        self._summed_ids = sum(itertools.compress(counts, route.summed)) if route.has_summed else 0
        self._has_equal_bags = not request.headers.flags & wire.UNEVEN_BAGS
        # For an output that was split into features: its gradient, and the features that have none.
        self.joined: dict[int, tuple[torch.Tensor, list[int]]] = {}
        # The outputs that the caller has had whole, so that a hook may hold even that gradient.
        self.shown: set[int] = set()

    def inputs(self) -> Sequence[torch.Tensor]:
        assert self._request is not None
        return self._request.weights if self._learns else ()

    def is_differentiable(self) -> bool:
        return self._learns or self.trained != ()

    def require_equal_bags(self) -> None:
        if not self._has_equal_bags:
            raise ValueError(
                "the pooled features differ in their number of bags, on this rank or another, so "
                "they can't stand side by side: read them by name"
            )

    def constant_outputs(self) -> Sequence[int]:
        if self._learns or all(self._trained):
            return ()
        trained = [self._trained[table] for table in self.route.tables]
        return [n for n, own in enumerate(self.outputs.members) if not any(trained[f] for f in own)]

    def forward(self) -> tuple[list[torch.Tensor], Gradients]:
        request, self._request = self._request, None
        assert request is not None
        route = self.route
        self.engine.finish_lookup()
        if self.engine.pending.total.gradients:
            with private.no_overrides():
                self.engine.pending.release_cleared()
        if request.transfer is not None:
            with phase("shardemb.wait_for_ids"):
                request.transfer.wait()
        if route.static or request.ahead:
            self._check_ranks(request)
        arrived = self._mark_arrival(request) if route.shards.is_gpu else None
        if route.max_norms:
            with phase("shardemb.max_norm"), private.no_overrides():
                self._renorm(request)
        (outputs, slots), handle = self._serve(request), request.handle
        if request.fetch_next is not None and (fetch := request.fetch_next()) is not None:
            fetch()
        weights = LearnedWeights(request) if self._learns else None
        self._forward = Forward(
            handle.host_shape, handle.host_report, request.headers, self._most_entries,
            self._summed_ids, self._entries, self._trained, self._skip, weights,
            () if slots is None else route.shards.slot_versions(), arrived,
        )  # fmt: skip
        return outputs, (handle.workspace, handle.headers, handle.ids, slots)

    def wait(self) -> None:
        if self._finish is not None and self._finish() is not None:
            if streams.is_capturing(self.route.shards.device):
                raise RuntimeError(
                    "a lookup was made before a CUDA graph's capture, but its result is first read "
                    "inside. Read it before the capture begins, or capture the lookup too."
                )
            self.engine.finish_lookup()
        streams.take_over(self._stream)

    def backward(
        self, saved: Sequence[Any], gradients: Gradients, keep: Keep
    ) -> tuple[Gradients, TableGradients]:
        if not self.engine.is_current(self.route.shards):
            raise RuntimeError("the tables were moved or resharded between forward and backward")
        if not self.is_differentiable():
            return (), []
        self.engine.finish_lookup()
        route, rows = self.route, []
        unused: list[int] = []
        doubtful: list[int] = []
        for number, gradient in enumerate(gradients):
            joined, left_out = self.joined.pop(number, (None, []))
            if gradient is None:
                unused += self.outputs.members[number]
                gradient = torch.empty(0, device=self.route.shards.device)
            elif gradient is joined:
                # Whoever has had the whole output may have written to its gradient.
                is_checked = number in self.shown and gradient.numel()
                is_checked = is_checked and not streams.is_capturing(gradient.device)
                (doubtful if is_checked else unused).extend(left_out)
            is_private = gradient is joined and number not in self.shown
            if keep is not None and self.route.keeps_gradients and not is_private:
                gradient = keep(gradient.to_dense())
            elif not memory.is_plain(gradient):
                gradient = memory.copy(gradient.to_dense())
            rows.append(gradient)
        if self.zeros_mean_unused:
            doubtful += [n for n, table in enumerate(route.tables) if table in route.shards.mapped]
        if doubtful:
            unused += self._without_gradient(rows, doubtful)
        forward, (workspace, headers, ids, slots) = self._forward, saved
        on_host = forward.host_shape, forward.host_report
        handle = Handle(*route.description, on_host[0], workspace, on_host[1], headers, ids)
        if route.counted:
            return self._send_counted(handle, slots, rows, unused)
        return send_gradients(route, forward, handle, slots, rows, unused)

    def _without_gradient(self, rows: Sequence[torch.Tensor], features: list[int]) -> list[int]:
        """Those of the features whose gradients are all zeros. This reads from the device."""
        outputs, flags = self.outputs, {}
        for own, widths, values in zip(outputs.members, outputs.widths, rows, strict=True):
            for feature, part in zip(
                own, values.split(widths, -1) if values.numel() else (), strict=False
            ):
                if feature in features:
                    flags[feature] = part.any()
        found = torch.stack(list(flags.values())).tolist() if flags else []
        return [feature for feature, is_used in zip(flags, found, strict=True) if not is_used]

    def _send_counted(
        self,
        handle: Handle,
        slots: torch.Tensor | None,
        rows: list[torch.Tensor],
        unused: list[int],
    ) -> tuple[Gradients, TableGradients]:
        """An id's use counts once, however many backward passes bring gradients for it.

        So from the second on, the features whose uses have been counted travel apart.
        """
        route, is_first, self._token = self.route, self._token is None, self._token or object()
        uses = {n: (route.tables[n], (self._token, n)) for n in route.counted if n not in unused}
        with private.no_overrides():
            repeats = [n for n, use in uses.items() if self.engine.pending.has_use(use)]
        given = route, self._forward, handle, slots, rows
        weights, tables = send_gradients(*given, unused + repeats, uses=list(uses.values()))
        if is_first:
            return weights, tables
        others = [n for n in range(len(route.tables)) if n not in repeats]
        more_weights, more = send_gradients(*given, others, is_repeat=True)

        def arrive() -> list[TableGradient]:
            return [own for part in (tables, more) for own in (part() if callable(part) else part)]

        return list(map(torch.add, weights, more_weights)), arrive

    def _mark_arrival(self, request: Request) -> streams.Mark | None:
        """If the ids are worth sorting beside the dense layers. Keys have no slots to sort yet."""
        shards, handle = self.route.shards, request.handle
        is_large = request.headers.load >= _LEAST_BYTES_SORTED_AHEAD * shards.group.size
        if not is_large or shards.mapped or self.trained == ():
            return None
        return streams.Mark(shards.device, (handle.workspace, handle.headers, handle.ids))

    def _check_ranks(self, request: Request) -> None:
        """For a batch whose headers didn't just travel: make sure that all ranks are in it."""
        route, group, device = self.route, self.route.shards.group, self.route.shards.device
        is_late = late_errors.defers_errors(device)
        if request.ahead:
            group.begin(lambda: f"the lookup with {request.describe()}")
            if group.size > 1 and not is_late:
                route.counts.add_headers(group)
                if not have_same_tag(group, device, request.tag, request.describe()):
                    group.raise_on_all(None, request.describe())
        if is_late and (route.static or (route.sends_ids and group.size > 1)):
            route.late_errors().raise_old()
            self._skip = request.report[:1]

    def _receive(self, request: Request, op: Callable[..., Any], *arguments: Any) -> Any:
        """Call an op that reads the received ids. The first to do so also counts each shard's."""
        route, shards, first, counts = self.route, self.route.shards, self.route.first, None
        if first is not None and first.entries is not None:
            self._entries = first.entries.copy
        elif route.counts_entries and self._entries is None:
            counts = torch.zeros(len(shards.local), dtype=torch.int64, device=shards.device)
        report = request.report if route.static or self._skip is not None else None
        result = op(request.handle, request.tag, report, counts, *arguments)
        if route.static and self._skip is None and request.report[0]:
            error = request.error or route.error_in(request.report.tolist())
            shards.group.raise_on_all(error, request.describe())
        if counts is not None:
            self._entries = (
                HostCopy(counts) if first is None else first.keep_entries(counts, shards)
            )
        return result

    def _renorm(self, request: Request) -> None:
        """Scale the rows that any rank asks for down to `max_norm`, as torch does."""
        shards, handle = self.route.shards, request.handle
        widest = max((shard.width for shard in shards.local), default=0)
        zeros = torch.zeros(widest, dtype=torch.float32, device=shards.device)
        jobs, entries = self._receive(request, ops.list_looked_up, zeros), self._entries
        if late_errors.defers_errors(shards.device) and not self.route.static:
            # The exact counts would take a second wait. No shard gets more ids than there are.
            entries = ([sum(request.headers.received(wire.ALL_IDS))] * len(shards.local)).copy
        kept = [tensor for tensor in (handle.workspace, handle.ids, zeros) if tensor is not None]
        looked_up = jobs, kept, self._most_entries + self._summed_ids, entries
        rows = GradientSum(shards, [SparseGradient(*looked_up, padded=self.route.is_padded())])
        with shards.group.metering(self.route.counts.add_bytes):
            for (limit, power), tables in self.route.max_norms.items():
                rows.renorm(tables, limit, power)

    def _serve(self, request: Request) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """Look up what all ranks asked for: the outputs, complete after `wait`, and keys' slots."""
        route, shards, is_late = self.route, self.route.shards, self._skip is not None
        outputs, request.buffers = request.buffers or request.allocate(), None
        tables = shards.for_lookup(request.ids + request.headers.entries, request.training)
        # On a GPU a prefetched batch's tag travels with the rows, even if there are none.
        checks_tags = is_late and request.ahead > 0 and route.sends_ids
        rows = None
        if route.is_answered or checks_tags:
            sizes = request.headers.received(wire.ROWS), request.headers.sent(wire.ROWS)
            rows = Exchange(shards.group, shards.device, *sizes, in_place=True)
        with phase("shardemb.lookup"):
            buffers = (rows.sent, rows.received) if rows else (None, None)
            results = outputs, route.counts.ids_served, *buffers
            slots = self._receive(request, ops.serve, *tables, *results, route.caches())
        route.counts.samples += request.samples()
        if rows is None:
            if is_late:
                request.note_status()
            return outputs, slots

        with phase("shardemb.send_rows"):
            route.counts.add_bytes(rows.bytes_sent)
            transfer = rows.start()
        targets = [output.detach() for output in outputs] if route.is_answered else []

        def assemble() -> None:
            with phase("shardemb.assemble"):
                report, arrived = request.report if checks_tags else None, transfer.wait()
                ops.assemble(request.handle, request.tag, report, arrived, targets, transfer.starts)
            if is_late:
                request.note_status()

        # A capture may end before the result is read, and must have waited for the rows by then.
        if shards.group.size == 1 or streams.is_capturing(shards.device):
            assemble()
            return outputs, slots

        def finish() -> None:
            with streams.on(stream):
                assemble()
            streams.take_over(stream)

        self._stream = stream = streams.current(shards.device)
        self.engine.unfinished, self._finish = finish, weakref.ref(finish)
        return outputs, slots
