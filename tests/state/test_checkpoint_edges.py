"""State that is easy to lose on the way through a checkpoint."""

import numpy as np
import pytest
import torch
from torch import nn
from workers import on_ranks

import shardemb


class Migrating(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if (metadata.get("version") or 1) < 2:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] + 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_only_state_of_an_older_module_version_is_migrated(tmp_path):
    model = nn.Sequential(shardemb.Embedding(4, 2), Migrating(2, 1))
    model[1].bias.data.zero_()
    shardemb.save(tmp_path, model)
    shardemb.load(tmp_path, model)
    state = shardemb.full_state_dict(model)
    for given in (state, dict(state)):
        shardemb.load_full_state_dict(model, given)
        assert model[1].bias == 0
    state._metadata["1"]["version"] = 1
    shardemb.load_full_state_dict(model, state)
    assert model[1].bias == 1


def test_a_lost_or_altered_index_is_neither_loaded_nor_overwritten(tmp_path):
    model, index = shardemb.Embedding(4, 2), tmp_path / ".metadata"
    shardemb.save(tmp_path, model)
    index.write_bytes(index.read_bytes().replace(b"weight", b"height"))
    with pytest.raises(ValueError, match="checksum"):
        shardemb.load(tmp_path, model)
    index.unlink()
    for call in (shardemb.load, shardemb.save):
        with pytest.raises(ValueError, match=".metadata is missing"):
            call(tmp_path, model)
    assert list(tmp_path.glob("*/*.distcp"))


def test_numpy_scalars_are_saved_and_state_without_a_parameter_is_refused(tmp_path):
    model = shardemb.Embedding(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(0.25))
    shardemb.save(tmp_path, model, [optimizer], extra={"rates": [np.float32(0.5)]})
    optimizer.param_groups[0]["lr"] = 1.0
    assert shardemb.load(tmp_path, model, [optimizer]) == {"rates": [0.5]}
    assert optimizer.param_groups[0]["lr"] == 0.25
    optimizer.state["count"] = 3
    with pytest.raises(ValueError, match="belongs to no Parameter"):
        shardemb.save(tmp_path, model, [optimizer])


def test_a_full_state_dict_is_not_loaded_into_meta_tensors():
    with pytest.raises(ValueError, match="to_empty"):
        shardemb.load_full_state_dict(
            shardemb.Embedding(4, 2, device="meta"), {"weight": torch.ones(4, 2)}
        )


@on_ranks(2, kernels=["cpu"])
def test_whole_state_of_a_torch_optimizer_is_sharded_by_a_load(on, tmp_path):
    model = shardemb.Embedding(2, 1, sharding="row")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = torch.tensor([[0.0], [1.0]])
    shardemb.save(tmp_path, model, [optimizer])
    with pytest.raises(ValueError, match="ranks differ in the path"):
        shardemb.load(tmp_path / "absent" if on.rank else tmp_path, model)
    shardemb.load(tmp_path, model, [optimizer])
    assert optimizer.state[model.weight]["momentum_buffer"]._local == on.rank
    shardemb.reshard(model, shardemb.Grid([1, 1], [1], [[1], [0]]))
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[0], [1]]


@on_ranks(1, 2, kernels=["cpu"])
def test_rowwise_state_reaches_every_block_of_a_row(on, tmp_path):
    def make(sharding):
        model = shardemb.Embedding(6, 6, sharding=sharding, seed=0)
        return model, shardemb.optim.RowwiseAdagrad(model.parameters(), 1.0)

    def step(model, optimizer):
        model(torch.arange(6)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = make("row"), make(shardemb.Grid([6], [3, 3], [[0, 0]]))
    step(*first)
    shardemb.save(tmp_path, *first)
    shardemb.load(tmp_path, *second)
    state = second[1].state_dict()["state"][0]["rowwise_sum"]
    assert state.tolist() == [1] * 6
    assert state._local.tolist() == ([1] * 12 if on.rank == 0 else [])
    for run in (first, second):
        step(*run)
    torch.testing.assert_close(second[0].full_weight(), first[0].full_weight())


@pytest.mark.parametrize("write", [shardemb.save, shardemb.async_save, shardemb.export])
@on_ranks(2, kernels=["cpu"])
def test_dense_layers_that_have_drifted_apart_are_refused_before_any_write(on, tmp_path, write):
    def written():
        torch.distributed.barrier()
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    torch.manual_seed(0)
    model = nn.Sequential(shardemb.Embedding(4, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[2].running_mean += on.rank  # buffers may differ
    model[1].weight.data *= 1 + on.rank * 2**-23  # and Parameters by rounding
    if pending := write(tmp_path / "old", model):
        pending.result()
    before = written()
    for layer in model[1:]:
        layer.bias.data[0] += on.rank * 1e-4
    for name in ("old", "new"):
        with pytest.raises(ValueError, match="rank 1: the Parameter '1.bias'.*data_parallel"):
            write(tmp_path / name, model)
    assert written() == before
