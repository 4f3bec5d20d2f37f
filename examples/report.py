"""What the examples print."""

import hashlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from launch import World
from torch import nn
from tqdm import tqdm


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


def weights_digest(model: nn.Module, world: World) -> str:
    """Collective. Under one layout, equal digests mean that all weights are equal bit for bit."""
    mine = hashlib.sha256()
    for parameter in model.parameters():
        mine.update(parameter.detach().cpu().flatten().numpy())
    return hashlib.sha256(b"".join(world.gather(mine.digest()))).hexdigest()[:16]


def largest_difference(state: Mapping[str, torch.Tensor], unsharded: nn.Module) -> float:
    weights = unsharded.state_dict()
    largest = [(state[key] - weights[key].cpu()).abs().max() for key in weights]
    return torch.stack(largest).max().item()


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a click outscores a sample without one; a tie counts half."""
    clicked, others = scores[labels == 1], scores[labels == 0].sort().values
    beaten = torch.searchsorted(others, clicked) + torch.searchsorted(others, clicked, right=True)
    return (beaten.double().mean() / (2 * len(others))).item()
