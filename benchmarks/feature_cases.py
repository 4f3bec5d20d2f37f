"""What the `features` suite times. A case builds a call, once for shardemb and once for torch.

Both calls must return the same values the first time. On several ranks the tables are cut by row,
while plain torch has whole ones on each rank, and averages their gradients as DDP would.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import shardemb

Call = Callable[[int], Any]  # it is given a rising number
BATCHES, TABLES, LR = 16, 8, 0.01


class Shape(NamedTuple):
    rows: int
    width: int
    bags: int
    length: int  # of a bag
    queries: int


class Side:
    """One contender's models and inputs."""

    def __init__(self, is_ours: bool, shape: Shape, device: torch.device, folder: Path) -> None:
        self.is_ours, self.shape, self.device, self.folder = is_ours, shape, device, folder
        self.rank, self.ranks = 0, 1
        if dist.is_initialized():
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(1 + self.rank)
        self.ids = self._cycle(torch.randint(shape.rows, (BATCHES, shape.bags, shape.length)))
        self.queries = self._cycle(torch.randn(BATCHES, shape.queries, shape.width) / 4)
        self.targets = self._cycle(torch.randint(shape.rows, (BATCHES, shape.queries)))
        torch.manual_seed(0)

    def _cycle(self, batches: Tensor) -> Callable[[int], Tensor]:
        listed = [batch.clone() for batch in batches.to(self.device)]
        return lambda turn: listed[turn % BATCHES]

    def plain(self, kind: type[nn.Module] = nn.Embedding, **options: Any) -> Any:
        return kind(self.shape.rows, self.shape.width, **options).to(self.device)

    def convert(self, model: nn.Module, **options: Any) -> Any:
        return shardemb.parallelize(model, "row", **options) if self.is_ours else model

    def table(self, kind: type[nn.Module] = nn.Embedding, **options: Any) -> Any:
        return self.convert(self.plain(kind, **options))

    def backward(self, loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
        loss.backward()
        for parameter in parameters if self.ranks > 1 and not self.is_ours else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.ranks
        return loss.detach()

    def differentiating(self, table: Any, loss_of: Call) -> Call:
        def call(turn: int) -> Tensor:
            table.weight.grad = None
            return self.backward(loss_of(turn), [table.weight])

        return call

    def stepping(
        self, model: nn.Module, kind: Any, loss_of: Call, clip: Callable[..., Any] | None = None
    ) -> Call:
        """Its first call has been made, so that the next one's loss shows the update."""
        parameters = list(model.parameters())
        optimizer = kind(parameters, lr=LR)

        def step(turn: int) -> Tensor:
            loss = self.backward(loss_of(turn), parameters)
            if clip:
                clip(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step(0)
        return step


class Case(NamedTuple):
    build: Callable[[Side], Call]
    target: float = 1.0  # if it is below that of the size
    tolerance: float = 1e-3
    is_collective: bool = True
    compiles: bool = False


CASES: dict[str, Case] = {}


def case(title: str, *arguments: Any, **options: Any) -> Callable[[Any], Any]:
    def register(build: Any) -> Any:
        CASES[title] = Case(lambda side: build(side, *arguments), **options)
        return build

    return register


def _loss(rows: Tensor) -> Tensor:
    return (rows * rows).mean()


@case("Embedding", nn.Embedding, {})
@case("Embedding with max_norm", nn.Embedding, {"max_norm": 1.0})
@case("EmbeddingBag, sum", nn.EmbeddingBag, {"mode": "sum"})
@case("EmbeddingBag, mean with padding", nn.EmbeddingBag, {"padding_idx": 0})
@case("EmbeddingBag, max", nn.EmbeddingBag, {"mode": "max"})
def lookup(side: Side, kind: type[nn.Module], options: dict[str, Any]) -> Call:
    table = side.table(kind, **options).requires_grad_(False)
    return lambda turn: table(side.ids(turn))


@case("weight[ids]", lambda weight, ids: weight[ids])
@case("F.embedding", lambda weight, ids: F.embedding(ids, weight))
@case("weight.norm()", lambda weight, _: weight.norm())
@case("weight.sum(0)", lambda weight, _: weight.sum(0) / weight.shape[0])
def read(side: Side, function: Callable[[Tensor, Tensor], Tensor]) -> Call:
    table = side.table().requires_grad_(False)
    return lambda turn: function(table.weight, side.ids(turn))


@case("Embedding with backward", nn.Embedding, {})
@case("Embedding with scale_grad_by_freq", nn.Embedding, {"scale_grad_by_freq": True})
@case("EmbeddingBag with backward, sum", nn.EmbeddingBag, {"mode": "sum"})
@case("EmbeddingBag with backward, max", nn.EmbeddingBag, {"mode": "max"})
def with_backward(side: Side, kind: type[nn.Module], options: dict[str, Any]) -> Call:
    table = side.table(kind, **options)
    return side.differentiating(table, lambda turn: _loss(table(side.ids(turn))))


@case("EmbeddingBag with learned weights")
def learned_weights(side: Side) -> Call:
    table = side.table(nn.EmbeddingBag, mode="sum")
    weights = torch.rand(side.ids(0).shape, device=side.device, requires_grad=True)
    return side.differentiating(table, lambda turn: _loss(table(side.ids(turn), None, weights)))


@case("weight.pow(2).sum() with backward")
def penalty(side: Side) -> Call:
    table = side.table()
    return side.differentiating(table, lambda _: table.weight.pow(2).sum())


@case("query @ weight.T with backward")
def scores(side: Side) -> Call:
    table = side.table()
    return side.differentiating(
        table, lambda turn: _loss(side.queries(turn).requires_grad_() @ table.weight.T)
    )


@case("cross_entropy with backward")
def cross_entropy(side: Side) -> Call:
    table = side.table()

    def plain(query: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(query @ table.weight.T, target)

    loss = table.cross_entropy if side.is_ours else plain
    return side.differentiating(
        table, lambda turn: loss(side.queries(turn).requires_grad_(), side.targets(turn))
    )


@case("topk, 10", 10, None)
@case("topk, 500", 500, None)
@case("topk, one query", 10, 1)
def topk(side: Side, k: int, queries: int | None) -> Call:
    table = side.table().requires_grad_(False)
    best = table.topk if side.is_ours else lambda query, k: (query @ table.weight.T).topk(k)
    return lambda turn: best(side.queries(turn)[:queries], k)[0]


@case("a step, torch's Adam", torch.optim.Adam, False)
@case("a step, torch's fused Adam", functools.partial(torch.optim.Adam, fused=True), False)
@case("a step, torch's SparseAdam", torch.optim.SparseAdam, True)
@case("a step, torch's SGD and clip", torch.optim.SGD, False, nn.utils.clip_grad_norm_)
def step(side: Side, kind: Any, sparse: bool, clip: Any = None) -> Call:
    table = side.table(nn.EmbeddingBag, mode="sum", sparse=sparse)
    return side.stepping(table, kind, lambda turn: _loss(table(side.ids(turn))), clip)


@case("a step, our SGD", "SGD")
@case("a step, our Adagrad", "Adagrad")
@case("a step, our SparseAdam", "SparseAdam")
def own_step(side: Side, name: str) -> Call:
    return step(side, getattr(shardemb.optim if side.is_ours else torch.optim, name), True)


class Many(nn.Module):
    def __init__(self, side: Side) -> None:
        super().__init__()
        options = {"mode": "sum", "sparse": True}
        self.tables = nn.ModuleList(side.plain(nn.EmbeddingBag, **options) for _ in range(TABLES))

    def forward(self, ids: Tensor) -> Tensor:
        return _loss(torch.cat([table(ids) for table in self.tables], 1))


@case("a step of 8 modules", False, False)
@case("a step of 8 modules, fused", True, False)
@case("a step of 8 modules, fused and compiled", True, True, compiles=True)
def many_modules(side: Side, fuse: bool, compiled: bool) -> Call:
    """Torch can't compile sparse gradients, so its model stays eager."""
    model = side.convert(Many(side), fuse=fuse)
    run = torch.compile(model) if compiled and side.is_ours else model
    kind = shardemb.optim.SGD if side.is_ours else torch.optim.SGD
    return side.stepping(model, kind, lambda turn: run(side.ids(turn)))


@case("a step of a collection of 8", False)
@case("a step of a collection of 8, compiled", True, compiles=True)
def collection(side: Side, compiled: bool) -> Call:
    if not side.is_ours:
        return many_modules(side, False, False)
    names, plain = [f"t{number}" for number in range(TABLES)], Many(side).tables
    specs = [shardemb.Table(name, side.shape.rows, side.shape.width) for name in names]
    tables = shardemb.EmbeddingCollection(specs, "row", device=side.device)
    tables.load_state_dict({f"{n}.weight": t.weight for n, t in zip(names, plain, strict=True)})

    def loss_of(ids: Tensor) -> Tensor:
        return _loss(tables(dict.fromkeys(names, ids)).values)

    run = torch.compile(loss_of) if compiled else loss_of
    return side.stepping(tables, shardemb.optim.SGD, lambda turn: run(side.ids(turn)))


@case("a step with a shared feature and jagged rows", False)
@case("a step with a shared feature and jagged rows, from a loader", True)
def shared_and_jagged(side: Side, prefetches: bool) -> Call:
    rows, width, bags, length, _ = side.shape
    offsets = torch.arange(bags + 1, device=side.device) * length
    wide, deep = side.plain(nn.EmbeddingBag, sparse=True), side.plain(sparse=True)
    if not side.is_ours:

        def plain_loss(turn: int) -> Tensor:
            ids = side.ids(turn)
            seen = torch.nested.nested_tensor_from_jagged(deep(ids.view(-1)), offsets)
            return _loss(wide(ids)) + _loss(seen.values())

        return side.stepping(nn.ModuleList([wide, deep]), torch.optim.SGD, plain_loss)
    specs = [
        shardemb.Table(name, rows, width, features={"seen": pooling})
        for name, pooling in (("wide", "mean"), ("deep", None))
    ]
    tables = shardemb.EmbeddingCollection(specs, "row", device=side.device)
    tables.load_state_dict({"wide.weight": wide.weight, "deep.weight": deep.weight})
    # The first call is repeated, as on the other side.
    turns = itertools.chain([0], itertools.count())
    batches = ({"seen": (side.ids(turn).view(-1), offsets[:-1])} for turn in turns)
    batches = shardemb.prefetch(batches, tables) if prefetches else batches

    def loss_of(_: int) -> Tensor:
        out = tables(next(batches))
        return _loss(out["seen@wide"]) + _loss(out.jagged("seen@deep").values())

    return side.stepping(tables, shardemb.optim.SGD, loss_of)


@case("the int8 copy, rows", "int8", nn.Embedding, tolerance=0.05, is_collective=False)
@case("the int8 copy, bags", "int8", nn.EmbeddingBag, tolerance=0.05, is_collective=False)
@case("the int4 copy, rows", "int4", nn.Embedding, tolerance=0.4, is_collective=False)
@case("the int4 copy, bags", "int4", nn.EmbeddingBag, tolerance=0.4, is_collective=False)
@case("the float16 copy, bags", "float16", nn.EmbeddingBag, tolerance=0.01, is_collective=False)
def quantized_copy(side: Side, quantize: str, kind: type[nn.Module]) -> Call:
    table = side.table(kind).requires_grad_(False)
    if side.is_ours:
        table = shardemb.unshard(table, quantize=quantize).to(side.device)
    return lambda turn: table(side.ids(turn))


@case("the keyed copy, bags", is_collective=False)
def keyed_copy(side: Side) -> Call:
    table, spread = side.plain(nn.EmbeddingBag, mode="sum").requires_grad_(False), 0x2545F4914F6C
    if not side.is_ours:
        return lambda turn: table(side.ids(turn))
    plain = shardemb.unshard(
        shardemb.EmbeddingCollection([shardemb.KeyedTable("t", side.shape.width)])
    )
    plain.load_state_dict(
        {"t.keys": torch.arange(side.shape.rows) * spread, "t.weight": table.weight}
    )
    plain = plain.to(side.device).requires_grad_(False)
    batches = [{"t": side.ids(turn) * spread} for turn in range(BATCHES)]
    return lambda turn: plain(batches[turn % BATCHES])["t"]


def _save_whole(side: Side, table: nn.Module, write: Callable[[Any, Path], None]) -> None:
    """As durably as ours, so that both wait for the disk."""
    if side.rank == 0:
        write(table.state_dict(), side.folder / "plain")
        with open(side.folder / "plain") as file:
            os.fsync(file.fileno())


@case("save")
def save(side: Side) -> Call:
    table = side.table()
    if side.is_ours:
        return lambda _: shardemb.save(side.folder / "ours", table)
    return lambda _: _save_whole(side, table, torch.save)


@case("export")
def export(side: Side) -> Call:
    table = side.table()
    if side.is_ours:
        return lambda _: shardemb.export(side.folder / "ours", table)
    return lambda _: _save_whole(side, table, safetensors.torch.save_file)


@case("load", target=0.5)  # since it checks what it reads
def load(side: Side) -> Call:
    save(side)(0)
    table = side.table()
    if side.ranks > 1:
        dist.barrier()

    def call(_: int) -> Tensor:
        if side.is_ours:
            shardemb.load(side.folder / "ours", table)
        else:
            table.load_state_dict(torch.load(side.folder / "plain"))
        return table(side.ids(0)[:1]).detach()

    return call
