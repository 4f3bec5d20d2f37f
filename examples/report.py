"""What the examples print."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from launch import World
from torch import nn
from tqdm import tqdm

import shardemb


def progress(items: Iterable, world: World, **options: Any) -> tqdm:
    """A bar on rank 0. In a log file it is redrawn less often."""
    interval = 0.1 if sys.stderr.isatty() else 5
    return tqdm(items, disable=world.rank != 0, mininterval=interval, **options)


def print_layout(local_shards: Mapping[str, Sequence[Any]], world: World) -> None:
    """Collective. The [rows, columns] that each rank holds of each table."""
    backend = f" over {dist.get_backend()}" if world.size > 1 else ""
    world.print(f"Layout on {world.size} x {world.device.type}{backend}, as [rows, columns]:")
    width = max(map(len, local_shards))
    for name, shards in local_shards.items():
        mine = " ".join(
            f"[{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]"
            for rows, columns, _ in shards
        )
        held = world.gather(mine)
        places = [f"rank {rank} {part}" for rank, part in enumerate(held) if part]
        if world.size > 1 and len(set(held)) == 1:
            places = [f"every rank {mine}"]
        world.print(f"  {name:{width}}  {'  '.join(places)}")


def print_keys(tables: shardemb.EmbeddingCollection, world: World) -> None:
    """Collective. Equal digests mean equal keys, under any layout."""
    memory = tables.statistics().memory_by_table.values()
    state = shardemb.full_state_dict(tables, rank0_only=True)
    keys = [values for name, values in state.items() if name.endswith(".keys")]
    digest = hashlib.sha256(b"".join(own.numpy().tobytes() for own in keys)).hexdigest()[:16]
    megabytes = ", ".join(f"{sum(own) / 1e6:.2f}" for own in zip(*memory, strict=True))
    world.print(f"Stored keys: {sum(map(len, keys)):,} (MB by rank: {megabytes})")
    world.print(f"Keys digest: {digest}")


def weights_digest(
    model: nn.Module, local_shards: Mapping[str, Sequence[Any]], world: World
) -> str:
    """Collective. Under one layout, equal digests mean that all weights are equal bit for bit.

    Each rank reads just its `local_shards`. Keyed tables have none, so rank 0 gathers the model.
    """
    tensors = [shard.values for shards in local_shards.values() for shard in shards]
    tensors += shardemb.dense_parameters(model)
    if not local_shards:
        tensors += shardemb.full_state_dict(model, rank0_only=True).values()
    mine = hashlib.sha256()
    for values in tensors:
        mine.update(values.detach().cpu().flatten().numpy())
    return hashlib.sha256(b"".join(world.gather(mine.digest()))).hexdigest()[:16]


def largest_difference(state: Mapping[str, torch.Tensor], unsharded: nn.Module) -> float:
    weights = unsharded.state_dict()
    largest = [(state[key] - weights[key].cpu()).abs().max() for key in weights]
    return torch.stack(largest).max().item()


def print_waits(events: Iterable[Any], steps: int, world: World) -> None:
    """From a profile of whole steps: how long the host waited for the other ranks."""
    spent = Counter[str]()
    for event in events:
        if event.device_type == torch.autograd.DeviceType.CPU:
            spent[event.name] += event.time_range.elapsed_us()
    phases = {"ids": "wait_for_ids", "rows": "assemble", "gradients": "wait_for_gradients"}
    for what, phase in phases.items():
        milliseconds = spent[f"shardemb.{phase}"] / steps / 1000
        world.print(f"Wait for the {what}, in ms per step: {milliseconds:.3f}")
