"""Tables and batches for the lookup and training benchmarks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardemb import Table

# MLPerf's DLRM-DCNv2: rows, and ids a bag.
DCNV2_ROWS = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)
DCNV2_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
DCNV2 = [
    Table(f"t{number}", rows, 128, ids_per_sample=length)
    for number, (rows, length) in enumerate(zip(DCNV2_ROWS, DCNV2_LENGTHS, strict=True))
]
SKEWS = {"uniform": 0.0, "zipf": 1.05}
BATCHES = 8


@dataclass(frozen=True)
class Workload:
    rows: Sequence[int]
    width: int
    batch: int
    lengths: Sequence[int]

    def shrunk(self, rows: int = 1, batch: int = 1) -> Workload:
        fewer = [max(count // rows, min(count, 200)) for count in self.rows]
        return dataclasses.replace(self, rows=fewer, batch=max(self.batch // batch, 8))

    @property
    def names(self) -> list[str]:
        return [f"t{number}" for number in range(len(self.rows))]

    @property
    def row_bytes(self) -> int:
        """Of a batch's table rows, one for each id."""
        return self.batch * sum(self.lengths) * self.width * 4

    @property
    def output_bytes(self) -> int:
        return self.batch * len(self.rows) * self.width * 4

    def draw(self, skew: float, device: torch.device, seed: int = 0) -> list[list[torch.Tensor]]:
        """For each of the batches, each table's ids: by Zipf's law over shuffled rows."""
        generator, same_on_all_ranks = torch.Generator().manual_seed(seed), torch.Generator()
        tables = []
        for rows, length in zip(self.rows, self.lengths, strict=True):
            shape = BATCHES, self.batch * length
            if skew:
                mass = torch.arange(1, rows + 1, dtype=torch.float64).pow(-skew).cumsum(0)
                draws = torch.rand(shape, dtype=torch.float64, generator=generator) * mass[-1]
                ids = torch.randperm(rows, generator=same_on_all_ranks)[
                    torch.searchsorted(mass, draws)
                ]
            else:
                ids = torch.randint(rows, shape, generator=generator)
            tables.append(ids.to(device))
        return [list(batch) for batch in zip(*tables, strict=True)]


def alike(tables: int, rows: int, width: int, batch: int, length: int) -> Workload:
    return Workload([rows] * tables, width, batch, [length] * tables)


WORKLOADS = {
    "onehot": alike(26, 200_000, 64, 4096, 1),
    "multihot": alike(8, 1_000_000, 128, 2048, 20),
    "narrow": alike(26, 1_000_000, 16, 4096, 5),
    "tiny": Workload([135, 46], 32, 256, [1, 1]),
    "dcnv2": Workload([min(rows, 1_000_000) for rows in DCNV2_ROWS], 128, 2048, DCNV2_LENGTHS),
}
