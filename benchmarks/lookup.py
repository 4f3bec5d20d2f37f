"""Lookups, and lookups with their backward, against torch's `embedding_bag` and FBGEMM."""

from contenders import race
from harness import Bench
from workloads import WORKLOADS

RANKS = 1
TARGETS = {"onehot": 2, "multihot": 1.25, "narrow": 1.6, "tiny": 1.25}


def run(bench: Bench) -> None:
    on_cpu = bench.device.type == "cpu"
    for name, target in TARGETS.items():
        race(bench, f"lookup {name}", WORKLOADS[name], target=target if on_cpu else None)
    for name in TARGETS:
        race(bench, f"backward to sparse .grad {name}", WORKLOADS[name], "sparse")
    for name in ("onehot", "tiny"):
        race(bench, f"backward to dense .grad {name}", WORKLOADS[name], "dense")
