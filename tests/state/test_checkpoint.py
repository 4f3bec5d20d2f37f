"""Saving and loading across layouts and world sizes, against the unsharded model."""

import copy
import os
import random
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import ROOT, assert_close
from torch import nn
from training import Training
from workers import Rank, needs_nccl, on_ranks

import shardemb
from shardemb.checkpoint import chunks

SEEDS = int(os.environ.get("SHARDEMB_TEST_SEEDS", "20")) // 3
CPU = ("cpu", "simulated", "cuda")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def restarted(training, on, group):
    """The same training with a new model and optimizer, on other ranks and in another layout."""
    again = copy.copy(training)
    again.on, mean = on, training.module.held_tables()[0].table.mean
    again.scale = 1 / on.size if mean else 1
    again.model = again.module = shardemb.EmbeddingCollection(
        training.tables,
        again.random_sharding(),
        group=group,
        device=on.device,
        grad_reduction="mean" if mean else "sum",
    )
    for new, weight in zip(again.module.parameters(), training.weights, strict=True):
        new.requires_grad_(weight.requires_grad)
    again.optimizer = type(training.optimizer)(again.module.parameters(), lr=7.0)
    return again


@on_ranks(3, kernels=["cpu", "cuda"])
def test_training_goes_on_at_another_world_size(on, tmp_path):
    groups = {size: dist.new_group(range(size)) for size in (1, 2)}
    for seed in range(SEEDS):
        # Chunks this small cut even these tables into bands.
        with mock.patch.object(chunks, "_CHUNK_BYTES", 300):
            try:
                first = Training(on, seed)
                first.step()
                shardemb.reshard(first.module, first.random_sharding(), [first.optimizer])
                shardemb.save(tmp_path, first.module, [first.optimizer])
                size, training = 1 + seed % 2, first
                if on.rank < size:
                    training = restarted(first, Rank(on.rank, size, on.device), groups[size])
                    shardemb.load(tmp_path, training.module, [training.optimizer])
                    training.step()
                    shardemb.save(tmp_path, training.module, [training.optimizer])
                # The ranks that sat out catch up with the reference.
                box = [(first.rng, first.reference, first.weights, first.reference_optimizer)]
                dist.broadcast_object_list(box)
                first.rng, first.reference, first.weights, first.reference_optimizer = box[0]
                training = restarted(first, on, None)
                shardemb.load(tmp_path, training.module, [training.optimizer])
                training.step()
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error


class Net(nn.Module):
    def __init__(self, rows=13):
        super().__init__()
        self.items, self.again = nn.Embedding(rows, 6), nn.Embedding(rows, 6)
        self.again.weight = self.items.weight
        self.tags, self.head = nn.EmbeddingBag(4, 6), nn.Linear(6, 3)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.tensor(0))
        self.seen = []

    def forward(self, ids):
        self.calls += 1
        self.seen = [*self.seen, 1]
        rows = self.items(ids[:, 0]) * self.again(ids[:, 1]) + self.tags(ids % 4)
        return (self.head(rows) * self.gain - self.calls).pow(2).mean()

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def build(device, sharding, wrap=lambda model: model, rows=13):
    model = wrap(shardemb.parallelize(Net(rows).to(device), sharding))
    return model, [
        shardemb.optim.RowwiseAdagrad(shardemb.table_parameters(model), 0.1),
        torch.optim.Adam(shardemb.dense_parameters(model), 0.05),
    ]


def step(device, model, optimizers):
    loss = model(torch.tensor([[1, 12], [7, 7], [0, 3]], device=device))
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(model.gain.device.type, (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, ignored_params=set(shardemb.table_parameters(model)))


def compiled(model):
    return torch.compile(shardemb.data_parallel(model), backend="eager")


@on_ranks(2, kernels=CPU)
def test_dense_state_moves_between_ddp_fsdp_and_compile(on, tmp_path):
    needs_nccl(on)
    model, optimizers = build(on.device, "column", shardemb.data_parallel)
    for sharding, wrap in (
        ("row", fully_sharded),
        ("replicate", fully_sharded),
        ("table", compiled),
    ):
        step(on.device, model, optimizers)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.5
        shardemb.save(tmp_path, model, optimizers, extra={"rank": on.rank})
        resumed = build(on.device, sharding, wrap)
        assert shardemb.load(tmp_path, *resumed) == {"rank": 0}
        assert_same(shardemb.full_state_dict(resumed[0]), shardemb.full_state_dict(model))
        with torch.compiler.set_stance("force_eager"):
            for _ in range(2):
                assert_close(step(on.device, *resumed), step(on.device, model, optimizers))
        model, optimizers = resumed


@on_ranks(2, kernels=CPU)
def test_the_rounding_stream_and_a_tensor_learning_rate_resume(on, tmp_path):
    def make(sharding, seed, lr):
        module = shardemb.Embedding(
            50, 16, device=on.device, dtype=torch.bfloat16, sharding=sharding, seed=seed
        )
        lr = torch.tensor(lr, device=on.device)
        return module, shardemb.optim.SparseAdam(module.parameters(), lr)

    def train(module, optimizer):
        module(torch.arange(50, device=on.device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = make("column", 1, 0.001), make("row", 2, 0.5)
    for run in (first, first, second):
        train(*run)
    shardemb.save(tmp_path, *first)
    lr = second[1].param_groups[0]["lr"]
    assert shardemb.load(tmp_path, *second) == {}
    for run in (first, second):
        train(*run)
    assert_same(second[0].full_weight(), first[0].full_weight())
    assert second[1].param_groups[0]["lr"] is lr


@on_ranks(3, kernels=CPU)
def test_torch_state_may_be_sparse_absent_or_empty(on, tmp_path):
    def make(sharding):
        tables = [shardemb.Table("t", 2, 2, sparse=True), shardemb.Table("none", 0, 3)]
        module = shardemb.EmbeddingCollection(tables, sharding, device=on.device)
        return module, torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, nesterov=True)

    def train(module, optimizer):
        ids = torch.tensor([[1]], device=on.device)
        module({"t": ids, "none": ids[:, :0]}).values.pow(2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = make("column"), make("row")
    for _ in range(2):  # the first time, the saved optimizer has no state but the loading one has
        train(*second)
        shardemb.save(tmp_path, *first)
        shardemb.load(tmp_path, *second)
        for run in (first, second):
            train(*run)
        assert_close(second[0].full_weight("t"), first[0].full_weight("t"))


@on_ranks(2, kernels=CPU)
def test_each_rank_writes_its_own_and_the_unsharded_model_reads_all(on, tmp_path):
    model, optimizers = build(on.device, {"items": "row", "tags": "replicate"}, rows=20_000)
    shardemb.save(tmp_path, model, optimizers)
    half = 10_000 * (6 + 1) * 4
    sizes = [file.stat().st_size for file in tmp_path.glob("*/*.distcp")]
    assert len(sizes) == 2 and all(half < size < half * 1.1 for size in sizes)
    state = Net(20_000).state_dict()
    dcp.load(state, checkpoint_id=tmp_path)
    assert_same(state, shardemb.full_state_dict(model))
    assert str(tmp_path).encode() not in (tmp_path / ".metadata").read_bytes()


def shorten(file):
    file.write_bytes(file.read_bytes()[:-100])


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"\x00\x00\xf6\x42" * 3)] ^= 1  # 123.0
    file.write_bytes(data)


def own_values(model, optimizers):
    """Comparing sharded tensors is collective, and the ranks may have different optimizers."""
    states = [
        model.state_dict(),
        *(s for o in optimizers for s in o.state_dict()["state"].values()),
    ]
    return [{key: getattr(v, "_local", v) for key, v in state.items()} for state in states]


@on_ranks(2, kernels=CPU)
def test_a_damaged_or_mismatched_checkpoint_changes_nothing(on, tmp_path):
    good, path = tmp_path / "good", tmp_path / "bad"
    saved = build(on.device, "column")
    step(on.device, *saved)
    saved[0].tags.local_shards()[0].values.fill_(123)
    shardemb.save(good, *saved)

    def refused(error, message, model, optimizers, path=good):
        before = copy.deepcopy(own_values(model, optimizers))
        with pytest.raises(error, match=message):
            shardemb.load(path, model, optimizers)
        assert_same(own_values(model, optimizers), before)

    model, optimizers = build(on.device, "row")
    refused(FileNotFoundError, "no checkpoint at .*bad", model, optimizers, path)
    refused(ValueError, "ranks differ in the path", model, optimizers, path if on.rank else good)
    for pattern, damage, message in (
        ("*/__1_0.distcp", shorten, "__1_0.distcp is truncated"),
        ("*/__1_0.distcp", os.remove, "__1_0.distcp is missing"),
        ("*/__1_0.distcp", flip_a_bit, "__1_0.distcp is damaged"),
        (".metadata", shorten, ".metadata is damaged"),
    ):
        dist.barrier()
        if on.rank == 0:
            shutil.copytree(good, path, dirs_exist_ok=True)
            damage(next(path.glob(pattern)))
        dist.barrier()
        refused(ValueError, message, model, optimizers, path)

    refused(ValueError, r"'items.weight' has shape \(13, 6\)", *build(on.device, "row", rows=14))
    refused(TypeError, "is torch.float32", *build(on.device, "row", nn.Module.double))
    refused(KeyError, "unknown keys .*'tags.weight'", model.items, [])
    refused(ValueError, "but 1 are given", model, optimizers[:1])
    refused(ValueError, "optimizer 0 is Adam", model, optimizers[::-1])
    fewer = torch.optim.Adam(model.head.parameters())
    refused(KeyError, "optimizer 1 .*'gain'", model, [optimizers[0], fewer])
    refused(ValueError, "differ in the number", model, optimizers if on.rank else [])
    with mock.patch("shardemb.checkpoint.chunks.VERSION", 2):
        refused(ValueError, "format version 3", model, optimizers)
    shardemb.load(good, model)
    assert_same(shardemb.full_state_dict(model), shardemb.full_state_dict(saved[0]))


@on_ranks(2, kernels=CPU)
def test_what_could_not_be_loaded_is_not_saved(on, tmp_path):
    model, optimizers = build(on.device, "column")
    stranger = torch.optim.SGD([nn.Parameter(torch.zeros(2))])
    for error, message, bad in (
        (TypeError, "rank 1: extra may hold only", {"extra": {"rng": random.Random()}}),
        (ValueError, "rank 1: SGD holds a Parameter", {"optimizers": stranger}),
        (ValueError, "differ in optimizer 0", {"optimizers": optimizers[::-1]}),
        (ValueError, "differ in the path", {"path": tmp_path / "other"}),
        (ValueError, "rank 1: can't use store://bucket", {"path": "store://bucket"}),
    ):
        arguments = {"path": tmp_path / "run", "model": model, "optimizers": optimizers}
        with pytest.raises(error, match=message):
            shardemb.save(**arguments | (bad if on.rank else {}))
    other = torch.optim.SGD(model.parameters())
    for state, message in (
        ([torch.zeros_like(model.items.weight)], "SGD's state for table 'items.weight'.*'history'"),
        (torch.tensor(float(on.rank)), "differ in the state of 'items.weight' in SGD"),
    ):
        other.state[model.items.weight]["history"] = state
        with pytest.raises(ValueError, match=message):
            shardemb.save(tmp_path, model, other)
    assert not list(tmp_path.iterdir())


@on_ranks(1, 3, kernels=CPU)
def test_a_checkpoint_of_version_1_still_loads(on):
    """Two ranks saved it by column, after one step; `extra` has that run's next step."""
    model, optimizers = build(on.device, "row")
    extra = shardemb.load(ROOT / "tests/data/checkpoint_v1", model, optimizers)
    step(on.device, model, optimizers)
    torch.testing.assert_close(shardemb.full_state_dict(model), extra["next"])


def test_an_optimizer_that_was_saved_under_its_wrappers_name_still_loads(tmp_path):
    class AcceleratedOptimizer(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer, self.state = optimizer, optimizer.state

    table = shardemb.Embedding(4, 2)
    with mock.patch("shardemb.checkpoint.optimizers.name_of", return_value="AcceleratedOptimizer"):
        shardemb.save(tmp_path, table, torch.optim.SGD(table.parameters(), lr=0.5))
    optimizer = torch.optim.SGD(table.parameters())
    shardemb.load(tmp_path, table, AcceleratedOptimizer(optimizer))
    assert optimizer.param_groups[0]["lr"] == 0.5
