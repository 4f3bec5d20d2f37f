"""Checkpoints that the real TorchRec writes, after which our next step must equal its next."""

import contextlib
import functools
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import ROOT
from torch import nn
from workers import on_ranks

import shardemb

OPTIONS = {"lr": 0.1, "eps": 0.01}
CPU, META = torch.device("cpu"), torch.device("meta")
# TorchRec's exchanges are not held to the rules of tests/strict.py.
unchecked = mock.patch.object(dist, "all_to_all_single", dist.distributed_c10d.all_to_all_single)


def sharded(module, sharder, layouts, on):
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    sizes = {"local_size": on.size, "world_size": on.size, "device_type": "cpu"}
    plan = sharding_plan.construct_module_sharding_plan(module, layouts, sharder=sharder, **sizes)
    plans = ShardingPlan({"sparse": plan})
    return DistributedModelParallel(
        nn.ModuleDict({"sparse": module}), device=CPU, plan=plans, sharders=[sharder]
    )


def fuse_optimizer(module, rule):
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim import RowWiseAdagrad

    kind = {"RowwiseAdagrad": RowWiseAdagrad, "Adagrad": torch.optim.Adagrad}[rule]
    _apply_optimizer_in_backward(kind, module.parameters(), dict(OPTIONS))


def batch(on, step, keys, ids=None):
    from torchrec import KeyedJaggedTensor

    generator = torch.Generator().manual_seed(10 * step + on.rank)
    ids = torch.arange(11) if ids is None else ids
    drawn = ids[torch.randint(len(ids), (12 * len(keys),), generator=generator)]
    return KeyedJaggedTensor(list(keys), drawn, lengths=torch.tensor([1, 3, 2] * 2 * len(keys)))


def each_backward(features):
    """One backward pass, with a loss for each feature by itself."""
    sum(
        (rows * rows.new_tensor(range(rows.shape[1])).cos()).sum(1).square().mean()
        for rows in features.values()
    ).backward()
    return {name: rows.detach() for name, rows in features.items()}


def ours_like(path, tables, rule, sharding):
    model = nn.ModuleDict({"sparse": shardemb.EmbeddingCollection(tables, sharding)})
    optimizer = getattr(shardemb.optim, rule)(model.parameters(), **OPTIONS)
    assert shardemb.load(path, model, [optimizer], rename={"model.": ""}) is None
    return model["sparse"], optimizer


def save(theirs, path):
    dcp.save(
        {"model": theirs.state_dict(), "optim": theirs.fused_optimizer.state_dict()},
        checkpoint_id=path,
    )


@pytest.mark.parametrize("rule", ["RowwiseAdagrad", "Adagrad"])
@on_ranks(2, kernels=["cpu"])
@unchecked
def test_each_layout_of_bags(on, rule, tmp_path):
    import torchrec
    from torchrec.distributed import sharding_plan as plans
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    layouts = {
        "table": plans.table_wise(rank=1),
        "row": plans.row_wise(),
        "table_row": plans.table_row_wise(host_index=0),
        "grid": plans.grid_shard(host_indexes=[0]),
        "column": plans.column_wise(size_per_rank=[4, 12]),
    }
    configs = [torchrec.EmbeddingBagConfig(11, 16, name, feature_names=[name]) for name in layouts]
    bags = torchrec.EmbeddingBagCollection(configs, device=META)
    fuse_optimizer(bags, rule)
    theirs = sharded(bags, EmbeddingBagCollectionSharder(), layouts, on)

    def their_step(step):
        out = theirs.module["sparse"](batch(on, step, layouts)).wait()
        return each_backward(out.to_dict())

    their_step(0), their_step(1)
    save(theirs, tmp_path)
    tables, optimizer = ours_like(
        tmp_path, [shardemb.Table(n, 11, 16) for n in layouts], rule, "column"
    )
    if rule == "RowwiseAdagrad":
        saved = {
            "optim.state.sparse.embedding_bags.column.weight.column.momentum1": torch.zeros(22)
        }
        dcp.load(saved, checkpoint_id=tmp_path)
        first, second = next(iter(saved.values())).split(11)
        state = optimizer.state[tables.weight("column")]["rowwise_sum"]
        assert first.any() and not torch.allclose(first, second)
        torch.testing.assert_close(torch.cat([state]), 0.25 * first + 0.75 * second)
    for step in (2, 3):
        ours, expected = each_backward(tables(batch(on, step, layouts)).to_dict()), their_step(step)
        optimizer.step()
        optimizer.zero_grad()
        if rule == "RowwiseAdagrad" and step == 3:  # TorchRec's update depends on its columns
            del ours["column"], expected["column"]
        torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("pooling", [None, "sum"])
@on_ranks(2, kernels=["cpu"])
@unchecked
def test_sequences_and_a_replica_whose_state_is_in_the_dense_optimizer(on, pooling, tmp_path):
    import torchrec
    from torchrec.distributed import embedding, embeddingbag
    from torchrec.distributed import sharding_plan as plans
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad

    layouts = {
        "a": plans.table_wise(rank=0),
        "b": plans.data_parallel() if pooling else plans.row_wise(),
    }
    kind = "EmbeddingBag" if pooling else "Embedding"
    configs = [getattr(torchrec, f"{kind}Config")(11, 8, n, feature_names=[n]) for n in layouts]
    rows = getattr(torchrec, f"{kind}Collection")(configs, device=META)
    fuse_optimizer(rows.embedding_bags["a"] if pooling else rows, "RowwiseAdagrad")
    sharder = getattr(embeddingbag if pooling else embedding, f"{kind}CollectionSharder")()
    theirs = sharded(rows, sharder, layouts, on)
    replica = {key: p for key, p in theirs.named_parameters() if ".b." in key}
    rule = functools.partial(RowWiseAdagrad, **OPTIONS)
    dense = [KeyedOptimizerWrapper(replica, rule)] if pooling else []
    both = CombinedOptimizer([theirs.fused_optimizer, *dense])

    def their_step(step):
        out = theirs.module["sparse"](batch(on, step, layouts)).wait()
        found = each_backward(out.to_dict() if pooling else {n: v.values() for n, v in out.items()})
        both.step(), both.zero_grad()
        return found

    their_step(0)
    dcp.save({"model": theirs.state_dict(), "optim": both.state_dict()}, checkpoint_id=tmp_path)
    specs = [shardemb.Table(name, 11, 8, pooling=pooling) for name in layouts]
    tables, optimizer = ours_like(tmp_path, specs, "RowwiseAdagrad", "row")
    for step in (1, 2):
        torch.testing.assert_close(
            each_backward(tables(batch(on, step, layouts)).to_dict()), their_step(step)
        )
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["sorted", "hashed"])
@on_ranks(2, kernels=["cpu"])
@unchecked
def test_managed_collisions_become_a_keyed_table(on, kind, tmp_path):
    import torchrec
    from torchrec.distributed import sharding_plan as plans
    from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
    from torchrec.modules import mc_modules as mc
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

    configs = [torchrec.EmbeddingBagConfig(64, 8, "user", feature_names=["user"])]
    if kind == "sorted":
        mapper = mc.MCHManagedCollisionModule(
            64, META, mc.LFU_EvictionPolicy(), 1, input_hash_size=2**40
        )
    else:
        mapper = HashZchManagedCollisionModule(64, META, 2, input_hash_size=2**40)
    bags = torchrec.EmbeddingBagCollection(configs, device=META)
    fuse_optimizer(bags, "RowwiseAdagrad")
    module = ManagedCollisionEmbeddingBagCollection(
        bags, mc.ManagedCollisionCollection({"user": mapper}, configs)
    )
    theirs = sharded(
        module, ManagedCollisionEmbeddingBagCollectionSharder(), {"user": plans.row_wise()}, on
    )
    # It would reset the rows that ids take over, with a kernel that FBGEMM has only for GPUs.
    theirs.module["sparse"]._evict = lambda _: None
    ids = torch.tensor([3, 77, 10**9, 2**39 + 5, 2**40 - 2])

    def their_step(step):
        out = theirs.module["sparse"](batch(on, step, ["user"], ids))[0]
        return each_backward(out.wait().to_dict())

    if kind == "sorted":
        their_step(0), their_step(1), their_step(2)
    else:  # FBGEMM inserts ids only on GPUs. On the CPU it finds them, in a map with no gaps.
        ids = torch.arange(64) * 2**34 + 7
        (mapper,) = (m for m in theirs.modules() if isinstance(m, HashZchManagedCollisionModule))
        mapper.eval()._hash_zch_identities.data.copy_(ids.view(2, 32, 1)[on.rank].flip(0))
    save(theirs, tmp_path)
    tables, optimizer = ours_like(
        tmp_path, [shardemb.KeyedTable("user", 8)], "RowwiseAdagrad", "row"
    )
    assert torch.equal(tables.keys("user"), ids)
    for step in (3, 4):
        torch.testing.assert_close(
            each_backward(tables(batch(on, step, ["user"], ids)).to_dict()), their_step(step)
        )
        optimizer.step()
        optimizer.zero_grad()
    torch.save(theirs.state_dict(), own := tmp_path / f"{on.rank}.pt")
    dist.barrier()
    with pytest.raises(ValueError, match="one rank's part of sharded tensors"):
        shardemb.load(own.with_stem("0"), tables)


@on_ranks(2, kernels=["cpu"])
@unchecked
def test_the_steps_of_the_migration_page(on, tmp_path):
    names = {"device": on.device, "rank": on.rank, "__name__": "page"}
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/torchrec.md").read_text(), re.S)
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(tmp_path)
        for block in blocks:
            exec(compile(block, "docs/torchrec.md", "exec"), names)
    assert len(names["losses"]) == 3 and names["losses"] == pytest.approx(names["expected"], 1e-5)
