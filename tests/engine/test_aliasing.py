"""What the caller does to a tensor after giving it to us, or getting it, changes no update."""

import copy

import pytest
import torch
from small import LAYOUTS, REFUSAL, counting, filled, ids, zeros
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb


def placements():
    """On one rank nothing travels, so nothing forces a copy."""
    alone, _ = torch.distributed.new_subgroups(1)
    return [{"group": alone}, *({"sharding": sharding} for sharding in LAYOUTS)]


@on_ranks(2)
def test_a_hook_may_keep_the_gradient_and_change_it(on):
    for placement in placements():
        module, kept = filled(on, {"a": 0, "b": 0}, 4, 2, **placement), []
        optimizer = shardemb.optim.SGD(module.parameters(), lr=1.0)
        out = module({"a": ids(on, 0), "b": ids(on, 3)})
        out.values.register_hook(kept.append)
        (out["a"].sum() + out["b"].sum()).backward()
        kept[0].mul_(7)
        optimizer.step()
        assert module.full_weight("a")[:, 0].tolist() == [-1, 0, 0, 0]
        assert module.full_weight("b")[:, 1].tolist() == [0, 0, 0, -1]


@on_ranks(2, kernels=["cpu"])
def test_a_large_gradient_may_be_refilled_through_dlpack(on):
    for placement in placements():
        table = zeros(on, 2, 256, **placement)
        optimizer = shardemb.optim.SGD(table.parameters(), lr=1.0)
        gradient = torch.ones(1024, 256, device=on.device)
        exported = torch.from_dlpack(gradient)
        table(ids(on, 1).repeat(1024)).backward(gradient)
        exported.fill_(5)
        optimizer.step()
        assert table.full_weight().tolist() == [[0] * 256, [-1024] * 256]


def at_an_odd_address(tensor):
    """As safetensors can map one."""
    memory = bytearray(1) + tensor.detach().numpy().tobytes()
    odd = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert odd.data_ptr() % 2
    return odd


@on_ranks(1, 2, kernels=["cpu"])
def test_batches_and_gradients_may_lie_at_odd_addresses(on):
    def run(place, sharding, kind):
        bag = counting(on, 8, 3, shardemb.EmbeddingBag, mode="sum", sharding=sharding)
        optimizer = kind(bag.parameters(), lr=place(torch.tensor(0.5)))
        weights = place(torch.tensor([1.0, 2.0, 3.0])).requires_grad_()
        rows = bag(place(ids(on, 0, 7, 5)), place(ids(on, 0, 2)), weights)
        rows.backward(place(torch.arange(6.0).view(2, 3)))
        scores = bag.scores(place(torch.ones(2, 3)))
        scores.backward(place(torch.ones(2, 8)))
        bag.full_weight().backward(place(torch.ones(8, 3)))
        optimizer.step()
        module = filled(on, {"a": torch.arange(8)[:, None]}, 8, 3, sharding)
        batch = shardemb.Batch(["a"], place(ids(on, 0, 7, 5).int()), place(ids(on, 2, 1)))
        return rows, scores, weights.grad, bag.full_weight(), module(module.prefetch(batch)).values

    for sharding in LAYOUTS:
        for kind in (torch.optim.SGD, shardemb.optim.SGD):
            actual = run(at_an_odd_address if on.rank == 0 else torch.clone, sharding, kind)
            torch.testing.assert_close(actual, run(torch.clone, sharding, kind), rtol=0, atol=0)


@on_ranks(1, 2, kernels=["cpu"])
def test_a_tables_values_may_lie_at_an_odd_address(on):
    values = at_an_odd_address(torch.arange(24.0).view(8, 3))
    for sharding in LAYOUTS:
        loaded = zeros(on, 8, 3, sharding=sharding)
        shardemb.load_full_state_dict(loaded, {"weight": values})
        built = shardemb.Embedding.from_pretrained(values, sharding=sharding)
        converted = shardemb.parallelize(nn.Embedding.from_pretrained(values), sharding)
        for table in (loaded, built, converted):
            assert table(ids(on, 7, 0)).tolist() == [[21, 22, 23], [0, 1, 2]]


@on_ranks(1, 2)
def test_lookups_and_steps_follow_new_data_of_the_parameter(on):
    for sharding in LAYOUTS:
        table = counting(on, 4, 2, sharding=sharding)
        optimizer = shardemb.optim.SGD(table.parameters(), lr=1.0)
        for expected in (3, 5, 9):
            rows = table(ids(on, 3))
            assert rows.tolist() == [[expected] * 2]
            rows.sum().backward()
            old = table.weight.data
            table.weight.data = old * 2
            before = old.clone()
            optimizer.step()
            optimizer.zero_grad()
            assert torch.equal(old, before)


@on_ranks(1, 2)
def test_data_of_another_dtype_is_followed_or_refused(on):
    table = counting(on, 4, 2, sharding="row").bfloat16()
    table(ids(on, 3))
    try:
        table.weight.data = table.weight.data.float() + 2**-12
        rows = table(ids(on, 0, 3))
    except (TypeError, *REFUSAL) as error:
        assert "embedding" in str(error) and "float32" in str(error)
    else:
        assert rows.dtype == torch.float32 and rows[:, 0].tolist() == [2**-12, 3 + 2**-12]


@on_ranks(1, 2)
def test_max_norm_on_one_table_leaves_anothers_weight_gradients_alone(on):
    tables = [shardemb.Table("a", 4, 2, max_norm=1.0), shardemb.Table("b", 4, 2)]
    values = torch.arange(4.0)[:, None].expand(4, 2)
    for sharding in LAYOUTS:
        module = shardemb.EmbeddingCollection(tables, sharding, device=on.device)
        shardemb.load_full_state_dict(module, {"a.weight": values, "b.weight": values})
        weights = torch.ones(2, device=on.device, requires_grad=True)
        b = ids(on, 1, 3), ids(on, 0), weights
        sum(module({"a": ids(on, row), "b": b}).values.sum() for row in (2, 3)).backward()
        assert weights.grad.tolist() == [4, 12]
        assert_close(module.full_weight("a")[:, 0], torch.tensor([0, 1, 0.5**0.5, 0.5**0.5]))


@on_ranks(1, 2)
def test_a_batch_prefetched_under_inference_mode_can_be_trained_on(on):
    for sharding in LAYOUTS:
        module = filled(on, {"a": 1}, 4, 2, sharding)
        optimizer = shardemb.optim.SGD(module.parameters(), lr=1.0)
        weights = torch.tensor([1.0, 2.0], device=on.device, requires_grad=True)
        with torch.inference_mode():
            ahead = module.prefetch({"a": (ids(on, 0, 3), ids(on, 0), weights)})
        module(ahead).values.sum().backward()
        optimizer.step()
        assert module.full_weight("a")[:, 0].tolist() == [0, 1, 1, -1]
        assert weights.grad.tolist() == [2, 2]


@pytest.mark.parametrize("sharding", ["column", "row"])
@on_ranks(2, kernels=["cpu"])
def test_the_largest_of_a_bag_with_nan_is_torchs(on, sharding):
    values = torch.tensor([[1.0, 2.0], [torch.nan, 0.0], [3.0, torch.nan], [-torch.inf, 5.0]])
    reference = nn.EmbeddingBag.from_pretrained(values, freeze=False, mode="max")
    bag = shardemb.parallelize(copy.deepcopy(reference), sharding)
    bags = torch.cartesian_prod(*[torch.arange(4)] * 3)
    rows, expected = bag(bags), reference(bags)
    torch.testing.assert_close(rows, expected, equal_nan=True)
    torch.autograd.backward([rows.sum(), expected.sum()])
    assert_close(bag.weight.grad, reference.weight.grad)
