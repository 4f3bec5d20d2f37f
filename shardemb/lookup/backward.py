"""A lookup's backward: gradients go to the owners, who keep them by bag and sum nothing yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from shardemb._C import Path, wire
from shardemb.gradient.unsummed import EarlyIds, SparseGradient, TableGradient, TableGradients
from shardemb.lookup.handle import Handle
from shardemb.lookup.request import Request
from shardemb.lookup.route import Route
from shardemb.runtime import memory, ops, private, streams, tracing
from shardemb.runtime.exchange import Exchange, Headers
from shardemb.runtime.profiling import phase
from shardemb.runtime.transport import Transfer

# What a gradient counts for beyond its buffers, when it is decided whether to merge.
_OVERHEAD_BYTES, _OVERHEAD_BYTES_PER_FEATURE = 8192, 256


class Forward(NamedTuple):
    """What the host remembers of a forward. Autograd keeps its tensors."""

    host_shape: torch.Tensor
    host_report: torch.Tensor | None
    headers: Headers
    most_entries: int
    summed_ids: int  # of this rank's batch, for the small replicated tables
    entries: Callable[[], list[int]] | None
    trained: list[bool]  # by table
    skip: torch.Tensor | None
    weights: LearnedWeights | None  # if any rank wants their gradient
    slot_versions: Sequence[int]
    ids_arrived: streams.Mark | None  # if they are to be sorted ahead


def send_gradients(
    route: Route,
    forward: Forward,
    handle: Handle,
    slots: torch.Tensor | None,
    rows: list[torch.Tensor],
    unused: list[int],
    uses: Collection[tuple[int, object]] = (),
    is_repeat: bool = False,
) -> tuple[Sequence[torch.Tensor], TableGradients]:
    """Collective. The gradients of the weights and of the tables, from those of the outputs.

    Between ranks, those of the tables travel while the rest of backward runs. `uses` and
    `is_repeat` are as in a SparseGradient.

    No collective depends on which features this rank's loss left `unused`: every message says which
    its sender used, and an owner passes over the others.
    """
    shards, headers, group = route.shards, forward.headers, route.shards.group
    group.enter_quietly(f"the backward of {route.label}")
    used: list[bool] = []  # by feature; empty if all are
    if unused or not all(forward.trained):
        # The weights of a frozen table can still have a gradient.
        used = [forward.trained[table] or forward.weights is not None for table in route.tables]
        for feature in unused:
            used[feature] = False

    transfer = (
        _start_exchange(route, headers, handle, rows, used) if route.sends_gradients else None
    )
    for_weights: Sequence[torch.Tensor] = ()
    if forward.weights:
        for_weights = forward.weights.gradients(route, headers, handle, rows, used, transfer)

    overhead = _OVERHEAD_BYTES + _OVERHEAD_BYTES_PER_FEATURE * len(route.names)
    load, skip = headers.load + overhead, forward.skip
    static = route.static and skip is not None
    early = _early_ids(handle, forward.ids_arrived) if forward.ids_arrived else None
    summed = None
    if route.has_summed:
        summed = _sum_replicas(route, forward, handle, rows, used, load, static, early)
    if not route.keeps_gradients:  # so nothing reads them again, and they can be freed
        rows = [handle.workspace[:0]] * len(rows)

    def arrive() -> list[TableGradient]:
        received = tables = flags = None
        if transfer or summed:
            with phase("shardemb.wait_for_gradients"):
                received = transfer.wait() if transfer else None
                if summed:
                    summed[1].wait()
        if used or route.reach is not None:
            tables = _trained_tables(route, forward.trained, used)
            # Only a rank that has left a table out needs to read what the others did.
            if group.size > 1 and transfer and tables != _trained_tables(route, forward.trained):
                flags = torch.empty(len(used), dtype=torch.int64, device=shards.device)
        starts = transfer.starts if transfer else ()
        jobs = ops.list_gradients(handle, rows, used, skip, received, flags, starts)
        if flags is not None:
            tables = _trained_tables(route, forward.trained, _read_flags(route, used, flags))
        if tables is not None and not tables:
            return []
        found: list[TableGradient] = []
        if route.has_segments or route.keeps_gradients:
            kept = [handle.workspace, *rows] if route.keeps_gradients else []
            kept += [] if handle.ids is None or received is None else [handle.ids, received]
            gradient = SparseGradient(
                jobs, kept, forward.most_entries, forward.entries, tables, route.dense_tables,
                load, skip, static, route.is_padded(), None, uses, is_repeat,
                slots, forward.slot_versions, early,
            )  # fmt: skip
            found.append(gradient)
        return [*found, summed[0]._replace(tables=tables)] if summed else found

    # On a GPU, `rows` have their final addresses only once the engine has settled its loans.
    return for_weights, arrive if group.size > 1 or shards.is_gpu else arrive()


def _early_ids(handle: Handle, arrived: streams.Mark) -> EarlyIds:
    saved = handle.workspace, handle.headers, handle.ids
    kept = [tensor for tensor in (handle.route, *saved) if tensor is not None]
    mark = arrived if arrived.is_for(saved) else None
    return EarlyIds(functools.partial(ops.list_ids, handle), kept, mark)


def _start_exchange(
    route: Route, headers: Headers, handle: Handle, rows: list[torch.Tensor], used: list[bool]
) -> Transfer:
    with phase("shardemb.send_gradients"):
        sizes = headers.sent(wire.GRADIENTS), headers.received(wire.GRADIENTS)
        exchange = Exchange(route.shards.group, route.shards.device, *sizes, in_place=True)
        ops.pack_gradients(handle, rows, used, exchange.sent, exchange.received)
        route.counts.add_bytes(exchange.bytes_sent)
        return exchange.start()


def _sum_replicas(
    route: Route,
    forward: Forward,
    handle: Handle,
    rows: list[torch.Tensor],
    used: list[bool],
    load: int,
    static: bool,
    early: EarlyIds | None,
) -> tuple[SparseGradient, Transfer]:
    """All ranks' gradients of the small replicated tables, once the transfer has ended."""
    shards, skip = route.shards, forward.skip
    if early:
        list_jobs = functools.partial(ops.list_replica_rows, *shards.description)
        early = EarlyIds(list_jobs, [], early.written)
    with phase("shardemb.sum_replicas"):
        sums = memory.empty((shards.grids.summed_values,), shards.sum_dtype, shards.device).zero_()
        jobs = ops.sum_replicas(
            handle, rows, used, skip, *shards.description, sums, forward.summed_ids
        )
        route.counts.add_bytes(sums.nbytes)
        entries = [
            shard.rows * (shards.paths[shard.table] == Path.SUMMED) for shard in shards.local
        ]
        about = None, route.dense_tables, load + sums.nbytes * shards.group.size, skip, static
        summed = SparseGradient(jobs, [sums], sum(entries), entries.copy, *about)._replace(
            early=early
        )
        return summed, shards.group.start_sum(sums)


def _trained_tables(route: Route, trained: list[bool], used: Sequence[int] = ()) -> set[int]:
    """Those of the features that are `used`, by default all."""
    return {
        table for n, table in enumerate(route.tables) if trained[table] and (not used or used[n])
    }


def _read_flags(route: Route, used: list[bool], flags: torch.Tensor) -> list[int]:
    """A graph's replays do on every rank what its warm-up did, so a capture reads nothing."""
    key, known = tuple(used), route.first.used if route.first else {}
    if key not in known or not streams.is_capturing(flags.device):
        known[key] = flags.tolist()
    return known[key]


class LearnedWeights:
    """Per-id weights that need a gradient: the dot product of each id's row with its bag's."""

    def __init__(self, request: Request) -> None:
        self._options = request.ids + request.headers.entries, request.training
        route, sources = request.route, request.sources if request.weights else None
        with private.no_overrides():
            self._versions = list(map(tracing.version_of, route.shards.parameters))
        self._ids = request.ids
        # For each tensor of weights: its first place among the batch's ids, its shape and dtype.
        self._places: list[tuple[int, torch.Size, torch.dtype]] = []
        self._tables: set[int] = set()
        at = 0
        for number, (_, ids, _, weights) in enumerate(sources.each() if sources else ()):
            if weights is not None:
                self._places.append((at, weights.shape, weights.dtype))
            if sources and weights is not None and weights.requires_grad:
                self._tables.update(route.tables if sources.places else [route.tables[number]])
            at += ids.numel()

    def gradients(
        self,
        route: Route,
        headers: Headers,
        handle: Handle,
        rows: list[torch.Tensor],
        used: list[bool],
        transfer: Transfer | None,
    ) -> list[torch.Tensor]:
        """Collective. Owners take the products, and the requester adds those of a row's columns."""
        shards, given = route.shards, (rows, used, transfer and transfer.wait())
        starts = transfer.starts if transfer else ()
        versions = list(map(tracing.version_of, shards.parameters))
        if versions != self._versions:
            changed = [
                shards.tables[t].name for t in self._tables if versions[t] != self._versions[t]
            ]
            problem = "was modified by an inplace operation, but the weights' gradient needs it"
            shards.group.agree(RuntimeError(f"table {changed[0]!r} {problem}") if changed else None)
        with phase("shardemb.weight_gradients"):
            flat = torch.zeros(self._ids, dtype=shards.sum_dtype, device=shards.device)
            tables = shards.for_lookup(*self._options)
            if route.has_segments:
                entries = headers.received(wire.ENTRIES), headers.sent(wire.ENTRIES)
                sent, received = ([count * flat.itemsize for count in own] for own in entries)
                dots = Exchange(shards.group, shards.device, sent, received)
                buffers = dots.sent.zero_(), dots.received.zero_()
                ops.serve_dots(handle, *given, *tables, *buffers, flat, starts, route.caches())
                route.counts.add_bytes(dots.bytes_sent)
                ops.assemble_dots(handle, dots.start().wait(), flat)
            else:
                ops.serve_dots(handle, *given, *tables, None, None, flat, starts, route.caches())
        return [
            flat[at : at + shape.numel()].view(shape).to(dtype) for at, shape, dtype in self._places
        ]
