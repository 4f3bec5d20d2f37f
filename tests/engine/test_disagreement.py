"""Ranks that do different things get the unsharded model's result, or an error on every rank."""

import contextlib
import datetime
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from small import LAYOUTS, REFUSAL, counting, filled, ids, zeros
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb
from shardemb.runtime import memory, ops

# On a GPU some of these errors come later, so that the host needn't wait.
CPU = ["cpu"]
BOTH_TABLES = "(?s)ones.*twos|twos.*ones"


def in_my_order(on, *things):
    return things if on.rank == 0 else things[::-1]


@on_ranks(2, kernels=CPU)
def test_modules_called_in_opposite_orders_are_refused(on):
    for sharding in LAYOUTS:
        values = {"ones": 1.0, "twos": 2.0}
        plain = {k: nn.Embedding.from_pretrained(torch.full((8, 4), v)) for k, v in values.items()}
        model = shardemb.parallelize(nn.ModuleDict(plain), sharding)
        with pytest.raises(REFUSAL, match=BOTH_TABLES):
            in_my_order(on, model.ones, model.twos)[0](ids(on, 0, 7))
        assert model.twos(ids(on, 0, 7)).tolist() == [[2] * 4] * 2


@on_ranks(2, kernels=CPU)
def test_modules_that_differ_only_in_their_values_are_told_apart(on):
    first, second = zeros(on, 8, 4, sharding="column"), counting(on, 8, 4, sharding="column")
    with pytest.raises(REFUSAL, match="embedding"):
        in_my_order(on, first, second)[0](ids(on, 0, 7))
    assert second(ids(on, 7)).tolist() == [[7] * 4]


@pytest.mark.parametrize("static", [False, True], ids=["ragged", "static"])
@on_ranks(2, kernels=CPU)
def test_prefetched_batches_used_in_opposite_orders_are_refused(on, static):
    module = filled(on, {"a": torch.arange(8)[:, None]}, 8, 4, "column", static_shapes=static)
    ahead = [module.prefetch({"a": ids(on, row)}) for row in (1, 6)]
    with pytest.raises(REFUSAL, match="prefetch"):
        module(in_my_order(on, *ahead)[0])["a"]
    assert module({"a": ids(on, 3)})["a"].tolist() == [[3] * 4]


@pytest.mark.parametrize("kind", [torch.optim.SGD, shardemb.optim.SGD], ids=["torch", "ours"])
@on_ranks(2)
def test_the_ranks_losses_may_use_different_features(on, kind):
    # The second size of replica is too large for its whole gradient to be summed.
    for sharding, rows in [*((sharding, 8) for sharding in LAYOUTS), ("replicate", 10_000)]:
        module = filled(on, {"a": 0, "b": 0, "unused": 0}, rows, 2, sharding)
        optimizer = kind(module.parameters(), lr=1.0)
        out = module(dict.fromkeys(["a", "b", "unused"], ids(on, 0, 7)))
        out["ab"[on.rank]].sum().backward()
        assert [p.grad is None for p in module.parameters()] == [False, False, True]
        optimizer.step()
        expected = torch.zeros(rows, 2)
        expected[[0, 7]] = -0.5
        for name in "ab":
            for shard in module.local_shards(name):
                assert_close(shard.values, expected[shard.rows][:, shard.columns])


@on_ranks(2)
def test_the_ranks_may_list_the_parameters_in_opposite_orders(on):
    for grouped in (False, True):
        module = filled(on, {"a": 0, "b": 0}, 2, 2, "column")
        parameters = in_my_order(on, *module.parameters())
        groups = [{"params": [parameter]} for parameter in parameters]
        optimizer = shardemb.optim.RowwiseAdagrad(groups if grouped else parameters, lr=1.0)
        out = module({"a": ids(on, 0), "b": ids(on, 0)})
        (out["a"].sum() + 7 * out["b"].sum()).backward()
        assert shardemb.clip_grad_norm_(parameters, 100.0).item() == pytest.approx(10)
        optimizer.step()
        for name in "ab":
            assert_close(module.full_weight(name), torch.tensor([[-1, -1], [0, 0]]))


@pytest.mark.parametrize(
    "kind", [shardemb.optim.Adagrad, torch.optim.Adagrad], ids=["ours", "torch"]
)
@on_ranks(2, kernels=CPU)
def test_one_ranks_file_of_an_optimizers_state_is_refused(on, kind):
    table = zeros(on, 8, 4, sharding="row")
    optimizer = kind(table.parameters(), lr=1.0)
    table(ids(on, 0, 7)).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"shardemb\.save"):
        torch.save(optimizer.state_dict(), io.BytesIO())


@on_ranks(2, kernels=CPU)
def test_one_rank_that_cannot_allocate_fails_all(on):
    batch = {"a": ids(on, 0, 7).repeat(1, 150_000)}
    for sharding in LAYOUTS:
        module = filled(on, {"a": 1}, 8, 2, sharding)
        # A lookup allocates its outputs before the headers travel, and both stage their ids.
        for call, *allocator in ((module, memory, "empty"), (module.prefetch, ops, "stage")):
            full = mock.patch.object(*allocator, side_effect=MemoryError("no room"))
            failing = full if on.rank == 1 else contextlib.nullcontext()
            with failing, pytest.raises(MemoryError, match="rank 1.*no room"):
                call(batch)
        assert module(batch).values.tolist() == [[300_000] * 2]


@contextlib.contextmanager
def group_in_detail():
    """A process group as TORCH_DISTRIBUTED_DEBUG=DETAIL makes it."""
    level = dist.get_debug_level()
    try:
        with mock.patch.dict(os.environ, TORCH_DISTRIBUTED_DEBUG="DETAIL"):
            dist.set_debug_level_from_env()
            yield dist.new_group(timeout=datetime.timedelta(seconds=60))
    finally:
        dist.set_debug_level(level)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("skips backward", "backward"),
        ("skips the step", "step"),
        ("skips clipping", "clip"),
        ("evaluates alone", "lookup"),
        ("has another rate", r"\blr\b"),
    ],
)
@on_ranks(2, kernels=CPU)
def test_in_detail_a_rank_that_goes_its_own_way_is_refused(on, difference, message):
    batch = {"a": ids(on, 0, 7)}

    def train(module, optimizer, odd):
        loss = module(batch).values.sum()
        if odd == "evaluates alone":
            with torch.no_grad():
                module(batch).values.sum()
        if odd != "skips backward":
            loss.backward()
        if odd != "skips clipping":
            shardemb.clip_grad_norm_(module.parameters(), 100.0)
        optimizer.param_groups[0]["lr"] = 2.0 if odd == "has another rate" else 1.0
        if odd != "skips the step":
            optimizer.step()
        optimizer.zero_grad()
        module(batch).values.sum()

    with group_in_detail() as group:
        for sharding in ("row", "replicate"):
            module = filled(on, {"a": 0}, 8, 2, sharding, group=group)
            optimizer = shardemb.optim.SGD(module.parameters())
            train(module, optimizer, None)
            with pytest.raises(REFUSAL, match=message):
                train(module, optimizer, difference if on.rank == 1 else None)
            assert module.full_weight("a")[:, 0].tolist() == [-1, 0, 0, 0, 0, 0, 0, -1]
