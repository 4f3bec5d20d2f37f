"""Rank 0's own time in a large job, with collectives that cost nothing."""

import time

from harness import OURS, Bench, Row, Timing
from pretend import build, pretend_ranks

RANKS = 1


def run(bench: Bench) -> None:
    sizes = [(4, 10)] if bench.quick else [(64, 1000), (1024, 100), (1024, 1000)]
    for sharding in ("auto", "row") if bench.device.type == "cpu" else ():
        for ranks, tables in sizes:
            name, variant = f"rank 0 of many, {sharding}", f"{ranks} ranks, {tables} tables"
            if not bench.wants(name):
                continue
            with pretend_ranks(ranks):
                start = time.perf_counter()
                step = build(tables, sharding)
                step(0)
                once = {OURS: Timing(time.perf_counter() - start, 0.0, None)}
            bench.rows.append(
                Row(
                    f"{name}: build and first step",
                    variant,
                    once,
                    {},
                    None,
                    None,
                    bench.copy_bandwidth,
                )
            )
            with pretend_ranks(ranks):
                bench.compare(f"{name}: step", {OURS: step}, variant=variant, seconds=1)
