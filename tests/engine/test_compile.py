"""Whole models under Inductor with fullgraph=True, against the unsharded model in eager mode."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from reference import Feature, Reference
from support import assert_close
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import Training
from workers import on_ranks

import shardemb
from shardemb import Table
from shardemb.runtime import tracing

pytestmark = pytest.mark.slow

# The emulator runs the same ops, which the compiler can't see into.
REAL = ("cpu", "cuda")


def compiled(model, backend="inductor"):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(model, backend=counter, fullgraph=True), counter


@contextlib.contextmanager
def watching_handles():
    """Gives weak references to the objects for which handles are made."""
    values, new_handle = [], tracing.new_handle

    def watched(value):
        values.append(weakref.ref(value))
        return new_handle(value)

    with mock.patch.object(tracing, "new_handle", watched):
        yield values


class Converted(nn.Module):
    """Several modules, one of them used twice with the same ids, and every kind of call."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(30, 6, padding_idx=0)
        self.tags = nn.EmbeddingBag(20, 6, mode="sum", sparse=True)
        self.words = nn.EmbeddingBag(9, 6, mode="max")
        self.mix = nn.Linear(6, 6)

    def forward(self, ids, offsets, gains):
        bags = self.tags(ids % 20, offsets, gains) + self.tags(ids % 20, offsets)
        query = self.mix(bags + self.words(ids % 9, offsets)).tanh()
        sharded = hasattr(self.items, "scores")
        scores = self.items.scores(query) if sharded else query @ self.items.weight.T
        whole = self.items.full_weight() if sharded else self.items.weight
        return (
            scores.logsumexp(1).sum() + (self.items(ids) * self.items(ids)).sum() + whole[3].sum()
        )


def converted_batch(step, rank, count):
    generator = torch.Generator().manual_seed(step * 10 + rank)
    ids = torch.randint(30, (count + rank,), generator=generator)
    gains = torch.rand(len(ids), generator=generator).requires_grad_()
    return ids, torch.arange(0, len(ids), 2), gains


@on_ranks(1, 2, kernels=REAL)
def test_a_converted_model_inside_data_parallel_stops_recompiling(on):
    reference = Converted()
    sharding = {"items": "column", "tags": "row", "words": "replicate"}
    model = shardemb.parallelize(copy.deepcopy(reference).to(on.device), sharding)
    # The order of wrapping matters to Dynamo alone, so one of the two can do without Inductor.
    if on.size == 1:
        step_fn, counter = compiled(shardemb.data_parallel(model), "aot_eager")
    else:
        step_fn, counter = compiled(model)
        step_fn = shardemb.data_parallel(step_fn)
    optimizers = [torch.optim.SGD(m.parameters(), 0.01) for m in (model, reference)]
    for step, count in enumerate([5, 9, 17, 30, 12]):
        batches = [converted_batch(step, rank, count) for rank in range(on.size)]
        ids, offsets, gains = (t.detach().to(on.device) for t in batches[on.rank])
        loss = step_fn(ids, offsets, gains.requires_grad_())
        expected = [reference(*batch) for batch in batches]
        loss.backward()
        (sum(expected) / on.size).backward()
        assert_close(loss, expected[on.rank])
        assert_close(gains.grad, batches[on.rank][2].grad * on.size)
        assert model.tags.weight.grad.is_sparse
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
            optimizer.step()
            optimizer.zero_grad()
    assert counter.frame_count == 2
    for key, value in shardemb.full_state_dict(model).items():
        assert_close(value, reference.state_dict()[key])


TABLES = [
    Table("column", 40, 7, features=["a", "b"]),
    Table("row", 40, 4, pooling="mean", padding_idx=1),
    Table("table", 9, 5, max_norm=1.0),
    Table("replicate", 5, 3),
    Table("grid", 30, 6, pooling=None),
]


def collection_features(step, rank, bags):
    generator = torch.Generator().manual_seed(step * 10 + rank)
    features = {}
    for table in TABLES:
        for name in table.features:
            lengths = torch.randint(1, 4, (bags,), generator=generator)
            ids = torch.randint(table.rows, (int(lengths.sum()),), generator=generator)
            features[name] = Feature(ids, lengths, None)
    return features


@on_ranks(1, 3, kernels=REAL)
def test_a_collection_in_every_layout(on):
    last = on.size - 1
    sharding = {table.name: table.name for table in TABLES}
    sharding["grid"] = shardemb.Grid([10, 20], [2, 4], [[0, last], [last, last // 2]])
    tables = shardemb.EmbeddingCollection(TABLES, sharding, device=on.device)
    reference = Reference(TABLES, tables)
    optimizer = shardemb.optim.Adagrad(tables.parameters(), 0.1, eps=0.05)
    theirs = torch.optim.Adagrad(reference.weights.values(), 0.1, eps=0.05)

    def model(batch):
        out = tables(batch)
        return out.values.sin().sum() + (out["a"] * 2).sum() + out["grid"].square().sum()

    step_fn, counter = compiled(model)
    for step, bags in enumerate([5, 9, 17, 4, 0, 6, 11, 3]):
        batches = [
            collection_features(step, r, bags if r == 0 else bags + 2) for r in range(on.size)
        ]
        mine = batches[on.rank]
        ids, lengths = (torch.cat([feature[n] for feature in mine.values()]) for n in (0, 1))
        batch = shardemb.Batch(list(mine), ids, lengths).to(on.device)
        if step == 3:
            shardemb.reshard(tables, {"column": "row", "grid": "column"}, [optimizer])
        if step == 4:
            assert counter.frame_count == 2
        loss = step_fn(tables.prefetch(batch) if step >= 5 else batch)
        loss.backward()
        expected = []
        for rows, _ in reference.look_up(batches):
            pooled = torch.cat([value for name, value in rows.items() if name != "grid"], 1)
            expected.append(pooled.sin().sum() + rows["a"].sum() * 2 + rows["grid"].square().sum())
        (sum(expected) / on.size).backward()
        assert_close(loss, expected[on.rank])
        for own in (optimizer, theirs):
            own.step()
            own.zero_grad()
    assert counter.frame_count <= 5
    reference.assert_equals(tables)

    # A bad id raises on every rank, and forwards that get no backward leave nothing behind.
    if on.rank == last:
        batch.ids[0] = 40
    with pytest.raises(IndexError, match=f"rank {last}: feature 'a'.* id 40 "):
        step_fn(batch)
    batch.ids[0] = 0
    with watching_handles() as handles:
        step_fn(batch)
    assert [value() for value in handles] == [None]


@on_ranks(1, 2, kernels=REAL)
def test_random_models_train_through_the_compiled_ops(on):
    """Traced, but not lowered, so that many shapes of model are affordable."""
    for seed in range(4):
        training = Training(on, seed + 50, static=True)
        training.model, _ = compiled(training.module, "aot_eager")
        with torch._dynamo.config.patch(recompile_limit=64):
            training.step(every_output=True)


@on_ranks(1, kernels=REAL)
def test_compiled_gradients_go_where_autograd_is_told_and_no_table_is_copied(on):
    table = shardemb.Embedding(1000, 8, device=on.device).requires_grad_(False)
    gain = torch.ones(8, device=on.device, requires_grad=True)
    ids = torch.tensor([1, 1, 2], device=on.device)
    step_fn, counter = compiled(lambda: (table(ids) * gain).sum(), "aot_eager")
    step_fn().backward()
    assert table.weight.grad is None
    table.requires_grad_(True)
    step_fn().backward(inputs=[gain])
    assert table.weight.grad is None
    (gradient,) = torch.autograd.grad(step_fn(), [table.weight])
    step_fn().backward(inputs=[table.weight])
    assert gradient[:3, 0].tolist() == table.weight.grad[:3, 0].tolist() == [0, 2, 1]
    (graph,) = counter.graphs
    examples = [node.meta.get("example_value") for node in graph.graph.nodes]
    assert max(value.numel() for value in examples if isinstance(value, torch.Tensor)) == 24


@on_ranks(1, kernels=REAL)
def test_a_frozen_table_is_not_trained_through_its_full_weight(on):
    table = shardemb.Embedding(4, 2, device=on.device).requires_grad_(False)
    optimizer = shardemb.optim.SGD(table.parameters(), 1.0)
    before = table.full_weight()
    compiled(lambda: table.full_weight().sum(), "aot_eager")[0]().backward()
    optimizer.step()
    assert torch.equal(table.full_weight(), before)


@on_ranks(1, 2, kernels=REAL)
def test_activation_checkpointing_around_a_lookup(on):
    reference = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Tanh()).to(on.device)
    model = shardemb.parallelize(copy.deepcopy(reference), "row")

    def block(ids):
        return shardemb.all_gather(model(ids), sizes=[3] * on.size).square().sum() / on.size

    step_fn, _ = compiled(lambda ids: checkpoint(block, ids, use_reentrant=False), "aot_eager")
    ids = torch.tensor([1, 8, 1], device=on.device)
    (step_fn(ids) + reference(ids).square().sum()).backward()
    assert_close(model[1].weight.grad, reference[1].weight.grad)
    assert_close(model[0].weight.grad, reference[0].weight.grad)


@on_ranks(1, kernels=REAL)
def test_a_result_may_be_read_after_its_graph(on):
    tables = shardemb.EmbeddingCollection([Table("item", 5, 2)], device=on.device)
    ids = torch.tensor([[1, 1], [4, 1]], device=on.device)
    result = compiled(lambda: tables({"item": ids}), "aot_eager")[0]()
    assert_close(result["item"], tables.full_weight("item")[ids].sum(1))
    result["item"].sum().backward()
    assert tables.weight("item").grad.to_dense()[:, 0].tolist() == [0, 3, 0, 0, 1]


@on_ranks(1, kernels=REAL)
def test_like_models_share_compiled_code_and_a_dropped_one_is_freed(on):
    step_fn, counter = compiled(lambda model, ids: model(ids).sum(), "aot_eager")
    ids = torch.tensor([1, 2], device=on.device)
    for _ in range(2):
        model = shardemb.Embedding(5, 2).to(on.device, torch.float64)
        step_fn(model, ids).backward()
        model.zero_grad()
        shardemb.reshard(model, "column")
        step_fn(model, ids).backward()
        assert model.weight.grad[:, 0].tolist() == [0, 1, 1, 0, 0]
        dropped = weakref.ref(model), weakref.ref(model.weight)
        del model
        gc.collect()
        assert [reference() for reference in dropped] == [None, None]
    assert counter.frame_count == 1
