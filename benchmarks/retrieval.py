"""`cross_entropy` and `topk` over a million rows, against plain torch: their time, and memory."""

from __future__ import annotations

import ctypes
import functools
import itertools
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Bench
from memory import resident
from report import OURS, Figure

import shardemb

ROWS, DIM, QUERIES = 1_000_000, 64, 512


def run(bench: Bench) -> None:
    """Among several ranks, plain torch scores each rank's queries against a whole table."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    rows, where = 2000 if bench.quick else ROWS, f" on {ranks} ranks" * (ranks > 1)
    names = f"cross_entropy with backward{where}", f"topk{where}"
    if any(map(bench.wants, names)):
        time_both(bench, names, rows, QUERIES // ranks)
    time_options(bench, rows // 5, QUERIES // ranks, where)
    for many in (rows, 10 * rows) if bench.on_cpu and ranks == 1 else ():
        for size in (1, 2):
            name = f"peak memory of retrieval, {many:,} rows" + " on 2 ranks" * (size > 1)
            if bench.wants(name) and not (bench.quick and (many, size) != (rows, 2)):
                with tempfile.TemporaryDirectory() as folder:
                    torch.multiprocessing.spawn(measure, (size, many, folder), size)
                    peak = max(int(Path(folder, str(rank)).read_text()) for rank in range(size))
                figure = Figure("MB per rank beyond the shard and its gradient")
                bench.record(name, {}, figure=figure, value=peak / 1e6, target=128)


def time_both(bench: Bench, names: tuple[str, str], rows: int, count: int) -> None:
    table = shardemb.Embedding(rows, DIM, sharding="row", device=bench.device, seed=0)
    weight = table.full_weight().detach().requires_grad_()
    torch.manual_seed(bench.rank)
    queries = torch.randn(64, count, DIM, device=bench.device) / 4
    targets = torch.randint(rows, (64, count), device=bench.device)

    def with_backward(loss_of):
        def call(turn: int) -> list[torch.Tensor]:
            query = queries[turn % 64].clone().requires_grad_()
            loss = loss_of(query, targets[turn % 64])
            loss.backward()
            weight.grad = table.weight.grad = None
            return [loss.detach(), query.grad]

        return call

    losses = {
        OURS: with_backward(table.cross_entropy),
        "torch": with_backward(lambda query, target: F.cross_entropy(query @ weight.T, target)),
        "linear_cross_entropy": "this torch has none",
    }
    if hasattr(F, "linear_cross_entropy") and bench.wants(names[0]):
        chunked = {"options": torch.nn.LinearCrossEntropyOptions()}
        losses["linear_cross_entropy"] = with_backward(
            lambda query, target: F.linear_cross_entropy(query, weight, target, **chunked)
        )
        # It can take a minute, so it gets no turns unless it could be the faster peer.
        plain, slow = (bench.time(losses[key], 0, 1) for key in ("torch", "linear_cross_entropy"))
        if slow > 2 * plain:
            losses["linear_cross_entropy"] = f"it gets no turns, since one call took {slow:.2g} s"
    best = {
        OURS: lambda turn: table.topk(queries[turn % 64], 10)[0],
        "torch": lambda turn: (queries[turn % 64] @ weight.detach().T).topk(10).values,
    }
    for name, contenders, target in zip(names, (losses, best), (3, 2.5), strict=True):
        if bench.wants(name):
            ours, theirs = contenders[OURS](0), contenders["torch"](0)
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
            bench.compare(name, contenders, target=target if bench.on_cpu else None)


def time_options(bench: Bench, rows: int, count: int, where: str) -> None:
    """Against the same call without them."""
    for dim, option in itertools.product((DIM, 512), ({"softcap": 30.0}, {"normalize": True})):
        if not bench.wants(name := f"cross_entropy with {next(iter(option))}, width {dim}{where}"):
            continue
        table = shardemb.Embedding(rows * DIM // dim, dim, sharding="row", device=bench.device)
        query = torch.randn(count, dim, device=bench.device).div_(dim**0.5).requires_grad_()
        target = torch.randint(table.num_embeddings, (count,), device=bench.device)

        def call(_: int, given=(table, query, target), **options) -> None:
            given[0].cross_entropy(*given[1:], **options).backward()
            given[0].zero_grad()

        calls = {OURS: functools.partial(call, **option), "plain": call}
        bench.compare(name, calls, figure=Figure("ours ÷ without it"), target=1.25)


def measure(rank: int, ranks: int, rows: int, folder: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    table = shardemb.Embedding(rows, DIM, sharding="row")
    targets = torch.randint(rows, (QUERIES // ranks,))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    for _ in range(2):
        table.zero_grad()
        queries = table(targets)
        table.cross_entropy(queries, targets).backward()
        table.topk(queries, 10), table.rank(queries, targets)
    gradient = sum(shard.values.nbytes for shard in table.local_shards())
    Path(folder, str(rank)).write_text(str(resident("VmHWM") - before - gradient))
    if ranks > 1:
        dist.destroy_process_group()
