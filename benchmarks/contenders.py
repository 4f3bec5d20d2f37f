"""shardemb and its one-process peers behind one interface. Each gets its own form of input."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import Bench
from report import OURS
from workloads import SKEWS, Ids, Workload

import shardemb

LR, EPS = 0.01, 1e-3
Batches = Sequence[Ids]

OUR_OPTIMIZERS = {
    "SGD": shardemb.optim.SGD,
    "Adagrad": functools.partial(shardemb.optim.Adagrad, eps=EPS),
    "row-wise Adagrad": functools.partial(shardemb.optim.RowwiseAdagrad, eps=EPS),
    "SparseAdam": functools.partial(shardemb.optim.SparseAdam, eps=EPS),
}


class Unavailable(Exception):
    pass


def import_fbgemm() -> Any:
    # Without torch's symbols in the global scope, FBGEMM's CPU wheel doesn't find AVX2.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch.so"), ctypes.RTLD_GLOBAL)
    try:
        import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise Unavailable(f"{error}") from None
    return fbgemm


def local_values(tables: shardemb.EmbeddingCollection, names: Sequence[str]) -> list[torch.Tensor]:
    """This rank's shards of these tables. A lone rank has one for each, which is all of it."""
    return [shard.values for name in names for shard in tables.local_shards(name)]


class Ours:
    """`gradient` is an optimizer's name, or "dense" or "sparse" for a backward without one."""

    def __init__(
        self,
        workload: Workload,
        gradient: str | None,
        device: torch.device,
        sharding: Any = "auto",
        static_shapes: bool = False,
        offload: dict[str, str] | None = None,
    ) -> None:
        self.workload, self.device = workload, device
        tables = [
            shardemb.Table(name, rows, workload.width, sparse=gradient == "sparse")
            for name, rows in zip(workload.names, workload.rows, strict=True)
        ]
        if offload:
            tables = [dataclasses.replace(own, offload=offload.get(own.name)) for own in tables]
        self.module = shardemb.EmbeddingCollection(
            tables, sharding, device=device, seed=0, static_shapes=static_shapes
        )
        self.parameters = shardemb.table_parameters(self.module)
        self.weights = local_values(self.module, workload.names)
        kind = OUR_OPTIMIZERS.get(gradient or "")
        self.optimizer = kind(self.parameters, LR) if kind else None

    def load(self, batches: Batches, gradient: torch.Tensor) -> None:
        names = self.workload.names
        self.batches = [shardemb.Batch(names, ids, lengths.flatten()) for ids, lengths in batches]
        self.gradient = gradient

    def forward(self, turn: int) -> Any:
        return self.module(self.batches[turn % len(self.batches)]).values

    def backward(self, turn: int) -> None:
        self.forward(turn).backward(self.gradient)

    def step(self, turn: int) -> None:
        self.backward(turn)
        if self.optimizer:
            self.optimizer.step()
        (self.optimizer or self.module).zero_grad()


def stepping(
    bench: Bench,
    workload: Workload,
    skew: float = 0.0,
    optimizer: str = "row-wise Adagrad",
    **options: Any,
) -> Ours:
    """Our tables with their batches, ready for `step`."""
    ours = Ours(workload, optimizer, bench.device, **options)
    ours.load(workload.draw(skew, bench.device, bench.rank), workload.gradient(bench.device))
    return ours


class Torch(Ours):
    """`F.embedding_bag` for each table. It need not join outputs or cut the gradient."""

    def __init__(
        self, workload: Workload, gradient: str | None, weights: list[torch.Tensor]
    ) -> None:
        if gradient == "row-wise Adagrad":
            raise Unavailable("it has no row-wise Adagrad")
        self.workload, self.weights, self.sparse = workload, weights, gradient != "dense"
        self.module = torch.nn.ParameterList(weights)
        self.parameters, self.optimizer = list(self.module), None
        if gradient in OUR_OPTIMIZERS:
            options = {} if gradient == "SGD" else {"eps": EPS}
            self.optimizer = getattr(torch.optim, gradient)(self.parameters, LR, **options)

    def load(self, batches: Batches, gradient: torch.Tensor) -> None:
        self.batches = [
            [
                (ids, p, offsets)
                for (ids, offsets), p in zip(b.by_table(), self.parameters, strict=True)
            ]
            for b in batches
        ]
        self.gradient = [part.contiguous() for part in gradient.split(self.workload.width, 1)]

    def forward(self, turn: int) -> Any:
        batch, sparse = self.batches[turn % len(self.batches)], self.sparse
        return [F.embedding_bag(*table, mode="sum", sparse=sparse) for table in batch]

    def backward(self, turn: int) -> None:
        torch.autograd.backward(self.forward(turn), self.gradient)


class Fbgemm:
    """`SplitTableBatchedEmbeddingBagsCodegen`, which updates its tables in backward."""

    def __init__(
        self, workload: Workload, gradient: str | None, weights: list[torch.Tensor]
    ) -> None:
        fbgemm, self.workload, self.device = import_fbgemm(), workload, weights[0].device
        rules = {None: "EXACT_SGD", "SGD": "EXACT_SGD", "Adagrad": "EXACT_ADAGRAD"}
        rules["row-wise Adagrad"] = "EXACT_ROWWISE_ADAGRAD"
        if gradient not in rules:
            raise Unavailable("it has neither `.grad` nor SparseAdam")
        if workload.width % 4:
            raise Unavailable("it needs widths that 4 divides")
        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        if self.device.type == "cuda":
            if not hasattr(torch.ops.fbgemm, "split_embedding_codegen_forward_unweighted_cuda"):
                raise Unavailable("its CPU build is installed")
            place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, workload.width, *place) for rows in workload.rows],
            optimizer=getattr(fbgemm.OptimType, rules[gradient]),
            learning_rate=LR,
            eps=EPS,
            device=self.device,
        )
        self.weights = self.module.split_embedding_weights()
        torch._foreach_copy_(self.weights, weights)

    def load(self, batches: Batches, gradient: torch.Tensor) -> None:
        self.batches = [
            (ids, F.pad(lengths.flatten().cumsum(0), (1, 0))) for ids, lengths in batches
        ]
        self.gradient = gradient

    def forward(self, turn: int) -> Any:
        return self.module(*self.batches[turn % len(self.batches)])

    def step(self, turn: int) -> None:
        self.forward(turn).backward(self.gradient)


def race(
    bench: Bench,
    name: str,
    workload: Workload,
    gradient: str | None = None,
    target: float | None = None,
    skews: dict[str, float] = SKEWS,
    seconds: float = 3.0,
) -> None:
    """Time a lookup, or given `gradient` a whole step, once the contenders are found to agree."""
    if not bench.wants(name):
        return
    workload = bench.sized(workload)
    ours = Ours(workload, gradient, bench.device)
    players: dict[str, Any] = {OURS: ours}
    absent = {}
    for peer, kind in (("FBGEMM", Fbgemm), ("torch", Torch)):
        # The peers share one copy of the tables, since three would not fit.
        shared = players["FBGEMM"].weights if "FBGEMM" in players else None
        try:
            copies = shared or (
                ours.weights if kind is Fbgemm else [w.clone() for w in ours.weights]
            )
            players[peer] = kind(workload, gradient, copies)
        except Unavailable as reason:
            absent[peer] = str(reason)
    output_gradient = workload.gradient(bench.device)
    for number, (variant, skew) in enumerate(skews.items()):
        batches = workload.draw(skew, bench.device)
        for player in players.values():
            player.load(batches, output_gradient)
        if number == 0:
            results = [_result(player, gradient, batches[0]) for player in players.values()]
            for theirs in results[1:]:
                torch.testing.assert_close(results[0], theirs, rtol=1e-3, atol=1e-3)
        calls = {who: p.step if gradient else p.forward for who, p in players.items()}
        moved = workload.row_bytes + workload.output_bytes
        with torch.set_grad_enabled(gradient is not None):
            bench.compare(
                name,
                calls | absent,
                variant=variant,
                target=target,
                bytes_moved=moved + (moved + workload.row_bytes if gradient else 0),
                seconds=seconds,
            )


def _result(player: Any, gradient: str | None, batch: Ids) -> torch.Tensor:
    """The outputs, or the gradient or change of the rows looked up. The tables are restored."""
    ids = [own for own, _ in batch.by_table()]

    def rows(tables: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [table.to_dense()[own] for table, own in zip(tables, ids, strict=True)]

    if gradient is None:
        out = player.forward(0)
        return (torch.cat(out, 1) if isinstance(out, list) else out).detach()
    if gradient not in OUR_OPTIMIZERS:
        player.backward(0)
        result = torch.cat(
            [p.grad.to_dense()[own] for p, own in zip(player.parameters, ids, strict=True)]
        )
        player.module.zero_grad()
        return result
    before = rows(player.weights)
    if isinstance(player, Torch):
        # Its SGD would round a hot row once for each id. Only this check sums them first.
        player.backward(0)
        for parameter in player.parameters:
            parameter.grad = parameter.grad.coalesce()
        player.optimizer.step()
        player.optimizer.zero_grad()
    else:
        player.step(0)
    change = torch.cat(rows(player.weights)) - torch.cat(before)
    for table, own, old in zip(player.weights, ids, before, strict=True):
        table[own] = old
    return change / LR
