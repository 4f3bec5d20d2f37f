"""Rank 0 of a large job, alone in one process, on torch's fake process group."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardemb


@contextlib.contextmanager
def pretend_ranks(size: int) -> Iterator[None]:
    """Every other rank is taken to say and send what this one does to itself."""

    def all_to_all(output, given, received, sent, **_):  # type: ignore[no-untyped-def]
        if len(output) == size * sent[0]:
            output.view(size, sent[0]).copy_(given[: sent[0]])
        else:
            output.zero_()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        with (
            mock.patch.object(dist, "all_to_all_single", all_to_all),
            mock.patch.object(dist, "all_gather_object"),
        ):
            yield
    finally:
        dist.destroy_process_group()


def build(count: int, sharding: str, rows: int = 100_000) -> Callable[[int], None]:
    """A collection of `count` tables, and its training step on ragged batches of 4 samples."""
    tables = [shardemb.Table(f"t{n}", rows, 16) for n in range(count)]
    module = shardemb.EmbeddingCollection(tables, sharding)
    optimizer = shardemb.optim.RowwiseAdagrad(module.parameters())
    names = [table.name for table in tables]

    def step(_: int) -> None:
        lengths = torch.randint(1, 3, (4 * count,))
        batch = shardemb.Batch(names, torch.randint(rows, (int(lengths.sum()),)), lengths)
        module(batch).values.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
