"""Sharded tables beside DDP, FSDP2, activation checkpointing, autocast and loss scaling."""

import contextlib
import copy

import pytest
import torch
from support import assert_close
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from workers import needs_nccl, on_ranks

import shardemb


class Model(nn.Module):
    reentrant = None

    def __init__(self):
        super().__init__()
        self.items, self.tags = nn.Embedding(12, 4), nn.EmbeddingBag(8, 4)
        self.bottom, self.top = nn.Linear(2, 4), nn.Linear(4, 2)

    def forward(self, ids):
        hidden = self.bottom(ids.float())
        if self.reentrant is None:
            return self.block(ids, hidden)
        return checkpoint(self.block, ids, hidden, use_reentrant=self.reentrant)

    def block(self, ids, hidden):
        return (
            self.top((self.items(ids).sum(1) * self.tags(ids) + hidden).tanh())
            .float()
            .square()
            .mean()
        )


def pair(on):
    reference = Model().to(on.device)
    return shardemb.parallelize(
        copy.deepcopy(reference), {"items": "column", "tags": "row"}
    ), reference


def optimizers_of(model):
    tables = shardemb.optim.SGD(shardemb.table_parameters(model), lr=0.5)
    return tables, torch.optim.SGD(shardemb.dense_parameters(model), lr=0.5)


def assert_same_state(model, reference, dtype=None):
    state = shardemb.full_state_dict(model)
    assert list(state) == list(reference.state_dict())
    for key, value in reference.state_dict().items():
        assert_close(state[key], value, dtype)


@pytest.mark.parametrize("how", ["ddp", "fsdp", "checkpoint", "reentrant checkpoint"])
@on_ranks(2)
def test_accumulated_and_clipped_steps_equal_the_unsharded_model(on, how):
    model, reference = pair(on)
    if how == "fsdp":
        needs_nccl(on)
        mesh = init_device_mesh(on.device.type, (on.size,))
        fully_shard(model.top, mesh=mesh)
        wrapped = fully_shard(
            model, mesh=mesh, ignored_params=set(shardemb.table_parameters(model))
        )
    else:
        model.reentrant = {"checkpoint": False, "reentrant checkpoint": True}.get(how)
        wrapped = shardemb.data_parallel(model)
    optimizers = *optimizers_of(model), torch.optim.SGD(reference.parameters(), lr=0.5)
    for _ in range(3):
        for last in (False, True):
            batches = torch.randint(8, (on.size, 5, 2)).to(on.device)
            with contextlib.nullcontext() if last or how == "fsdp" else wrapped.no_sync():
                wrapped(batches[on.rank]).backward()
            reference(batches.flatten(0, 1)).backward()
        norm = shardemb.clip_grad_norm_(model.parameters(), 0.3)
        assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.3))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(wrapped, reference)
    fresh = Model()
    shardemb.load_full_state_dict(wrapped, fresh.state_dict())
    assert_same_state(wrapped, fresh)


@on_ranks(2)
def test_wrappers_that_would_manage_the_shards_are_refused(on):
    mesh = init_device_mesh(on.device.type, (on.size,))
    for wrap, remedy in (
        (DistributedDataParallel, "shardemb.data_parallel"),
        (lambda model: model.items._replicate_for_data_parallel(), "torchrun"),
        (lambda model: fully_shard(model, mesh=mesh), "ignored_params"),
    ):
        model, reference = pair(on)
        with pytest.raises(RuntimeError, match=remedy):
            wrap(model)
        assert torch.equal(model.items.full_weight(), reference.items.weight)
    summed = shardemb.parallelize(Model().to(on.device), "row", grad_reduction="sum")
    with pytest.raises(ValueError, match="grad_reduction"):
        shardemb.data_parallel(summed)


@on_ranks(1, 2)
def test_data_parallel_takes_a_model_that_is_all_tables(on):
    table = shardemb.Embedding(4, 2, sharding="row", device=on.device)
    wrapped = shardemb.data_parallel(table)
    with wrapped.no_sync():
        wrapped(torch.arange(4, device=on.device)).sum().backward()
    assert (table.weight.grad == 1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@on_ranks(1, 2)
def test_autocast_acts_as_on_torchs_modules(on, dtype):
    reference = Model().to(on.device, dtype)
    model = shardemb.parallelize(copy.deepcopy(reference), "column")
    ids = torch.randint(8, (5, 2)).to(on.device)
    query = torch.randn(3, 4, device=on.device, dtype=torch.promote_types(dtype, torch.float32))
    with torch.autocast(on.device.type, torch.bfloat16):
        ours = model.items(ids), model.tags(ids), model.items.scores(query)
        theirs = reference.items(ids), reference.tags(ids), query @ reference.items.weight.T
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)
    sum(out.sum() for out in (*ours, *theirs)).backward()
    assert_close(model.items.weight.grad, reference.items.weight.grad, torch.bfloat16)


@pytest.mark.parametrize("compact", [True, False], ids=["compact", "dense"])
@on_ranks(1, 2)
def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all(on, compact):
    table = shardemb.Embedding(4, 2, sharding="row", device=on.device)
    optimizer = (shardemb.optim.SGD if compact else torch.optim.SGD)(table.parameters(), lr=1.0)
    scaler = shardemb.GradScaler(on.device, init_scale=1024.0)
    before, ids = table.full_weight().detach(), torch.tensor([0, 3], device=on.device)
    for last, scale in ((torch.inf, 512), (torch.nan, 256), (4.0, 256)):
        assert torch.equal(table.full_weight(), before)
        optimizer.zero_grad()
        gains = torch.tensor([[3.0], [last]], device=on.device)
        scaler.scale((table(ids) * gains)[:, 0].sum()).backward()
        scaler.unscale_(optimizer)
        norm = shardemb.clip_grad_norm_(table.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale
    assert norm.item() == pytest.approx(5)
    assert_close((before - table.full_weight())[:, 0], torch.tensor([0.6, 0, 0, 0.8]))


@on_ranks(2)
def test_a_scaled_mixed_precision_model_equals_the_unsharded_one(on):
    model, reference = pair(on)
    wrapped, optimizers = shardemb.data_parallel(model), optimizers_of(model)
    theirs = torch.optim.SGD(reference.parameters(), lr=0.5)
    runs = [
        (wrapped, optimizers, shardemb.GradScaler(on.device, init_scale=64.0)),
        (reference, [theirs], torch.amp.GradScaler(on.device.type, init_scale=64.0)),
    ]
    for _ in range(3):
        ids = torch.randint(8, (5, 2)).to(on.device)
        for module, own, scaler in runs:
            with torch.autocast(on.device.type, torch.float16):
                loss = module(ids)
            scaler.scale(loss).backward()
            for optimizer in own:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
    assert_same_state(model, reference, torch.float16)
