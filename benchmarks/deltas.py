"""What tracking changes costs a step, and a delta against a whole export."""

import tempfile
from pathlib import Path

import safetensors.torch
import torch
from contenders import stepping
from harness import Bench
from report import OURS, Figure, Timing
from workloads import WORKLOADS

import shardemb


def run(bench: Bench) -> None:
    for case in ("onehot",) if bench.quick else ("tiny", "onehot", "narrow", "multihot"):
        if bench.wants(name := f"step {case} with track_changes"):
            tracking(bench, name, case)
    for kind in ("Table", "KeyedTable"):
        if bench.wants(name := f"a delta of 0.1% of a {kind}'s rows"):
            with tempfile.TemporaryDirectory() as folder:
                delta(bench, name, kind == "KeyedTable", Path(folder))


def tracking(bench: Bench, name: str, case: str) -> None:
    players = {who: stepping(bench, bench.sized(WORKLOADS[case])) for who in (OURS, "untracked")}
    players[OURS].gradient = players["untracked"].gradient
    shardemb.track_changes(players[OURS].module)
    steps = {who: own.step for who, own in players.items()}
    bench.compare(name, steps, figure=Figure("ours ÷ untracked"), target=1.05, seconds=6)


def delta(bench: Bench, name: str, keyed: bool, folder: Path) -> None:
    """Four tables of 2 GB in all."""
    rows, names = 2000 if bench.quick else 2_000_000, list("abcd")
    specs = [shardemb.KeyedTable(n, 64) if keyed else shardemb.Table(n, rows, 64) for n in names]
    tables = shardemb.EmbeddingCollection(specs, device=bench.device)
    optimizer = shardemb.optim.SGD(tables.parameters(), 0.1)
    for table in names if keyed else ():
        tables.upsert(table, torch.arange(rows), torch.randn(rows, 64))
    shardemb.track_changes(tables)
    plain, whole, part = shardemb.unshard(tables), folder / "whole", folder / "delta"
    times: dict[str, list[float]] = {"whole": [], OURS: [], "apply": []}
    for _ in range(2 if bench.quick else 3):
        times["whole"].append(bench.time(lambda _: shardemb.export(whole, tables), 0, 1))
        ids = torch.randperm(rows, device=bench.device)[: rows // 1000]
        tables(dict.fromkeys(names, ids)).values.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        times[OURS].append(bench.time(lambda _: shardemb.export(part, tables, since=whole), 0, 1))
        times["apply"].append(bench.time(lambda _: shardemb.apply_delta(plain, part), 0, 1))
    batch = dict.fromkeys(names, ids.cpu())
    assert torch.equal(plain(batch).values, tables(batch).values.cpu())
    reload = lambda _: plain.load_state_dict(safetensors.torch.load_file(whole))  # noqa: E731
    times["load"] = [bench.time(reload, 0, 1) for _ in range(2)]

    timed, share = {who: Timing.of(own) for who, own in times.items()}, Figure("ours ÷ whole")
    writing = {who: timed[who] for who in (OURS, "whole")}
    bench.record(f"{name}, export", writing, figure=share, target=0.02)
    size = part.stat().st_size / whole.stat().st_size
    bench.record(f"{name}, bytes", {}, figure=share, value=size, target=0.02)
    bench.record(f"{name}, apply", {OURS: timed["apply"], "whole": timed["load"]}, figure=share)
