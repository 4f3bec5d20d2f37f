"""Prints the tables of docs/cuda.md: `PYTHONPATH=tests python -m emulator.report`."""

from collections.abc import Iterable, Sequence

import torch

from emulator import machine_code
from emulator.workloads import Batch, Measured

MIXED = [8, 128, 16, 24, 256, 64]


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def launches(tables: int) -> list[object]:
    batch = Batch([8] * tables, bags=128)
    update = batch.update().counts
    return [
        tables,
        batch.lookup().counts.launches,
        batch.assemble().counts.launches,
        f"{update.launches} + {update.cub_calls} sort",
    ]


def traffic(widths: list[int], dtype: torch.dtype) -> list[object]:
    def cell(measured: Measured) -> str:
        sides = measured.tables, measured.rows
        efficiency = min(side.efficiency for side in sides)
        return f"{efficiency:.2f} / {min(side.active_lanes for side in sides):.2f}"

    single, pooled = Batch(widths, dtype), Batch(widths, dtype, length=8)
    measured = single.lookup(), pooled.lookup(), single.assemble(), single.update()
    name = f"{str(dtype).removeprefix('torch.')} {', '.join(map(str, widths))}"
    return [name, *map(cell, measured)]


def hot_row(ids: int) -> list[object]:
    counts = Batch([16], bags=ids, hot=0.5).update().counts
    return [f"{ids:,}", counts.launches, f"{counts.most_accesses:,}"]


def resources() -> Iterable[list[object]]:
    kernels = [kernel for kernel in machine_code.kernels() if kernel.architecture == "sm_90"]
    for name in sorted({kernel.name for kernel in kernels}):
        forms = [kernel for kernel in kernels if kernel.name == name]
        registers = sorted({kernel.registers for kernel in forms})
        yield [f"`{name}`", ", ".join(map(str, registers)), max(k.local_bytes for k in forms)]


def main() -> None:
    print_table(["Tables", "Lookup", "Tile copy", "Update"], map(launches, (1, 26, 300, 1000)))
    shapes = [([width], torch.float32) for width in (4, 8, 16, 24, 33, 64, 128, 256)]
    shapes += [(MIXED, torch.float32), ([16], torch.bfloat16), ([128], torch.bfloat16)]
    print_table(
        ["Type and widths", "Lookup, 1 id a bag", "Lookup, 8 ids a bag", "Tile copy", "Update"],
        (traffic(*shape) for shape in shapes),
    )
    print_table(
        ["Ids", "Launches", "Most accesses by one thread"], map(hot_row, (2_000, 20_000, 200_000))
    )
    if reason := machine_code.unavailable():
        print(reason)
    else:
        print_table(["Kernel", "Registers", "Local memory"], resources())


if __name__ == "__main__":
    main()
