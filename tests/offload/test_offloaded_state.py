"""Checkpoints, exports and resharding of offloaded tables."""

from unittest import mock

import pytest
import safetensors.torch
from pairs import DIM, HOMES, ROWS, Pair, assert_same_bits, offload_for
from workers import on_ranks

import shardemb
from shardemb import Plan, Table
from shardemb.runtime import offloaded


def all_offloaded(pair):
    tables, (optimizer,) = pair.offloaded._tables, pair.optimizers[1:]
    state = [v for own in optimizer.state.values() for v in own.values() if v.is_floating_point()]
    tensors = [table.values() for table in tables] + [getattr(v, "_local", v) for v in state]
    return all(map(offloaded.is_offloaded, tensors))


@pytest.mark.parametrize("home", HOMES)
@on_ranks(1, 2)
def test_a_checkpoint_does_not_record_it(on, home, tmp_path):
    pair = Pair(on, offload_for(on, home, tmp_path), "2kB", "SparseAdam")
    pair.train(2)
    with mock.patch.object(offloaded, "BAND_BYTES", 500):
        shardemb.save(tmp_path / "plain", pair.plain, pair.optimizers[0])
        future = shardemb.async_save(tmp_path / "offloaded", pair.offloaded, pair.optimizers[1])
        before = dict(shardemb.full_state_dict(pair.plain))
        pair.train(1)
        future.result()
        for (model, optimizer), other in zip(pair, ("offloaded", "plain"), strict=True):
            shardemb.load(tmp_path / other, model, optimizer)
    assert_same_bits(dict(shardemb.full_state_dict(pair.offloaded)), before)
    pair.train(1)
    pair.assert_same()
    assert all_offloaded(pair)


@pytest.mark.parametrize("home", HOMES)
@on_ranks(2, 3)
def test_resharding_between_steps(on, home, tmp_path):
    pair = Pair(on, offload_for(on, home, tmp_path), "2kB", "RowwiseAdagrad")
    for layout in ("row", "column"):
        pair.train(1)
        with mock.patch.object(offloaded, "BAND_BYTES", 100):
            for model in pair.models:
                shardemb.reshard(model, layout)
    pair.train(1)
    pair.assert_same()
    assert all_offloaded(pair)


@pytest.mark.parametrize("home", HOMES)
@on_ranks(1, 2)
def test_exports_and_plain_copies(on, home, tmp_path):
    pair = Pair(on, offload_for(on, home, tmp_path), "2kB")
    pair.train(2)
    for name, model in zip("ab", pair.models, strict=True):
        shardemb.export(tmp_path / name, model)
    assert_same_bits(*(safetensors.torch.load_file(tmp_path / name) for name in "ab"))
    assert_same_bits(*(shardemb.unshard(model).state_dict() for model in pair.models))
    state = shardemb.full_state_dict(pair.plain)
    pair.train(1)
    shardemb.load_full_state_dict(pair.offloaded, state)
    assert_same_bits(dict(shardemb.full_state_dict(pair.offloaded)), dict(state))
    assert all_offloaded(pair)


@on_ranks(2, kernels=("simulated", "cuda"))
def test_a_plan_offloads_at_construction_and_at_a_reshard(on):
    pair = Pair(on, None, layouts={Table("a", ROWS, DIM): "row", Table("b", ROWS, DIM): "row"})
    pair.train(1)
    plan = Plan(dict(shardemb.plan_of(pair.plain)), on.size, offloaded=["b"])
    shardemb.reshard(pair.offloaded, plan)
    pair.train(2)
    pair.assert_same()
    built = shardemb.EmbeddingCollection(pair.layouts, plan, device=on.device)
    for model in (pair.offloaded, built):
        assert shardemb.plan_of(model) == plan
        assert list(model.statistics().cache_misses_by_table) == ["b"]
