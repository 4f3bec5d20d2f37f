"""Ranks build their shards together: each with the same plan, or none of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from shardemb.layout.sharding import Sharding, resolve, with_offload
from shardemb.layout.table import Table
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import Origin, ShardedTable

Device = torch.device | str | int | None

# Rank 0 numbers the modules, so that ranks can tell when they are in different ones.
_constructions = itertools.count(1)


class Config(NamedTuple):
    """What a module needs built, from its validated arguments."""

    specs: Sequence[Table]
    sharding: Sharding
    devices: Sequence[Device]
    options: Mapping[str, object]  # whatever else the ranks must agree on
    random: bool = True  # some table needs initial values


def build_tables(
    validate: Callable[[], Config],
    group: Group,
    seed: int | None,
    grad_reduction: str,
    device: Device = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Sequence[Table], list[ShardedTable]]:
    """Tables of zeros. Whatever `validate` raises on one rank, every rank raises.

    `device` is the caller's argument: over NCCL, a rank needs its GPU even to report an error.
    """
    error, facts = None, dict[str, object]()
    try:
        if device is not None:
            group.use_device(torch.device(device))
        specs, sharding, given, options, random = validate()
        devices = [torch.get_default_device() if d is None else torch.device(d) for d in given]
        for place in devices:
            group.use_device(place)
        if grad_reduction not in ("mean", "sum"):
            raise ValueError(f'grad_reduction must be "mean" or "sum", not {grad_reduction!r}')
        if output_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(
                f"output_dtype must be bfloat16, float16 or float32, not {output_dtype}"
            )
        grids = resolve(sharding, specs, group.size, None, bool(options.get("static_shapes")))
        specs = [with_offload(spec, sharding) for spec in specs]
        facts |= {f"table {spec.name!r}": spec for spec in specs}
        facts |= {f"the offloading of table {spec.name!r}": _home(spec) for spec in specs}
        facts |= {f"the layout of table {name!r}": grid for name, grid in grids.items()}
        facts |= {"the tables' order": list(grids), "seed": seed, "grad_reduction": grad_reduction}
        facts |= {**options, "output_dtype": output_dtype}
        seed = _new_seed(advance=random) if seed is None else operator.index(seed)
    except Exception as caught:
        error = caught
    group.enter("the construction of sharded tables")
    common_seed, number = group.agree(error, (seed or 0, next(_constructions)), same=facts)[0]
    origin = Origin(number)

    tables = []

    def allocate() -> None:
        for spec, device in zip(specs, devices, strict=True):
            mean = grad_reduction == "mean"
            kind = ShardedTable.class_for(spec)
            tables.append(kind(spec, grids[spec.name], group, device, common_seed, mean, origin))
            tables[-1].output_dtype = output_dtype

    try:
        group.together(allocate)
    except BaseException:
        tables.clear()  # or the traceback would hold their memory, and their room on a disk
        raise
    return specs, tables


def _home(spec: Table) -> str:
    """Each rank may have a folder of its own."""
    return "none" if spec.offload is None else "cpu" if spec.offload == "cpu" else "a folder"


def _new_seed(advance: bool) -> int:
    """Converting given weights leaves the generator alone, so that dropout is as without it."""
    generator = torch.default_generator if advance else torch.default_generator.clone_state()
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
