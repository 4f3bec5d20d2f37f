"""Tables that leave their GPU: with a gradient, and while the group has only NCCL."""

import copy

import pytest
import torch
from support import assert_close
from workers import GPUS, needs_nccl, on_ranks

import shardemb
from shardemb import KeyedTable, Table


def backward(tables, device):
    keys = torch.arange(12, device=device)
    tables({"user": (keys % 8) << 40, "item": keys}).values.square().sum().backward()


def trained(device, sharding="row"):
    """After one step, whose gradients are still there."""
    specs = [KeyedTable("user", 4, min_count=2), Table("item", 12, 4)]
    tables = shardemb.EmbeddingCollection(specs, sharding, device=device, seed=0)
    optimizer = shardemb.optim.Adagrad(tables.parameters(), lr=0.1)
    backward(tables, device)
    optimizer.step()
    return tables, optimizer


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_close(actual[key], expected[key])


CHANGES = {
    "there and back": lambda tables, device: tables.cpu().to(device),
    "cast": lambda tables, device: tables.double(),
    "cast twice": lambda tables, device: tables.double().float(),
    "cast through data": lambda tables, device: [
        setattr(parameter, "data", parameter.data.double()) for parameter in tables.parameters()
    ],
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("change", CHANGES)
@on_ranks(1, 2, kernels=GPUS)
def test_a_keyed_tables_gradient_is_dropped_but_never_unnoticed(on, change, set_to_none):
    (tables, optimizer), (twin, twins_optimizer) = trained(on.device), trained(on.device)
    CHANGES[change](tables, on.device)
    for use in (optimizer.step, lambda: shardemb.clip_grad_norm_(tables.parameters(), 1.0)):
        with pytest.raises(RuntimeError, match="'user' was lost when the table was moved or cast"):
            use()
    with pytest.raises(RuntimeError, match="'user' was lost"):
        backward(tables, on.device)
    for own, own_optimizer in ((tables, optimizer), (twin, twins_optimizer)):
        own_optimizer.zero_grad(set_to_none)
        backward(own, on.device)
        own_optimizer.step()
    assert_same_state(shardemb.full_state_dict(tables.float()), shardemb.full_state_dict(twin))


@on_ranks(1, 2, kernels=GPUS)
def test_the_other_tables_keep_their_gradients(on):
    (tables, optimizer), (twin, twins_optimizer) = trained(on.device), trained(on.device)
    tables.cpu().to(on.device)
    for own, own_optimizer in ((tables, optimizer), (twin, twins_optimizer)):
        shardemb.table_parameters(own)[0].grad = None
        own_optimizer.step()
    assert_same_state(shardemb.full_state_dict(tables), shardemb.full_state_dict(twin))


@pytest.mark.parametrize("sharding", ["row", "column"])
@on_ranks(2, kernels=GPUS)
def test_tables_on_the_cpu_are_counted_and_saved_over_nccl(on, sharding, tmp_path):
    needs_nccl(on)
    tables, optimizer = trained(on.device, sharding)
    expected, keys = shardemb.full_state_dict(tables), tables.statistics().keys_by_table
    shardemb.export(tmp_path / "gpu", tables, quantize="int8")
    tables.cpu()
    assert tables.num_keys("user") == len(expected["user.keys"]) == 8
    assert tables.statistics().keys_by_table == keys
    shardemb.export(tmp_path / "cpu", tables, quantize="int8")
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "gpu").read_bytes()
    assert_same_state(shardemb.unshard(tables).state_dict(), expected)
    shardemb.save(tmp_path / "saved", tables, [optimizer])
    shardemb.async_save(tmp_path / "later", tables, [optimizer]).result()
    optimizer.zero_grad()
    for restore in (
        lambda: shardemb.load(tmp_path / "saved", tables, [optimizer]),
        lambda: shardemb.load(tmp_path / "later", tables, [optimizer]),
        lambda: shardemb.load_full_state_dict(tables, expected),
    ):
        assert tables.evict("user", keep=3) == 5
        shardemb.reshard(tables, "table", [optimizer])
        restore()
        assert_same_state(shardemb.full_state_dict(tables), expected)
    assert_same_state(shardemb.full_state_dict(copy.deepcopy(tables)), expected)
    with pytest.raises(RuntimeError, match="Move the model"):
        backward(tables, "cpu")


@pytest.mark.parametrize("spec", [KeyedTable("t", 4), Table("t", 12, 4)], ids=["keyed", "dense"])
@on_ranks(2, kernels=GPUS)
def test_tables_on_meta_name_the_remedy(on, spec, tmp_path):
    needs_nccl(on)
    tables = shardemb.EmbeddingCollection([spec], "row", device="meta")
    for call in (
        tables.statistics,
        lambda: shardemb.save(tmp_path, tables),
        lambda: shardemb.export(tmp_path / "file", tables),
        lambda: shardemb.unshard(tables),
        lambda: shardemb.full_state_dict(tables),
        lambda: shardemb.load_full_state_dict(tables, {}),
        *([lambda: tables.num_keys("t")] if isinstance(spec, KeyedTable) else []),
    ):
        with pytest.raises((RuntimeError, ValueError), match="to_empty"):
            call()


@on_ranks(2, kernels=GPUS)
def test_shards_that_fsdp2_has_offloaded_are_gathered_over_nccl(on, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    needs_nccl(on)
    model = torch.nn.Linear(4, 4)
    expected, mesh = copy.deepcopy(model.state_dict()), init_device_mesh("cuda", (on.size,))
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
    assert model.weight.to_local().is_cpu
    assert_same_state(shardemb.full_state_dict(model), expected)
    assert_same_state(shardemb.unshard(model).state_dict(), expected)
    shardemb.export(tmp_path / "model", model)
    assert expected["weight"].numpy().tobytes() in (tmp_path / "model").read_bytes()
