"""Lookups, their gradients, and initial values."""

import numpy as np
import pytest
import torch
from op_cases import DTYPES, WIDTHS, Case, grid, unaligned, whole
from support import assert_close

from shardemb import _C, Embedding, EmbeddingBag, EmbeddingCollection, Table, optim


def test_lookups_and_gradients_equal_torch(device):
    for seed in range(40):
        Case(seed, device, sparse=seed % 2 == 0).check()


@pytest.mark.parametrize("comm_dtype", DTYPES[:3], ids=str)
def test_rows_that_travel_in_another_dtype(device, comm_dtype):
    for seed in range(100, 108):
        Case(seed, device, comm_dtype=comm_dtype, dtype=DTYPES[seed % 4]).check()


def test_weights_and_their_gradients_at_every_width(device):
    for seed, width in enumerate(WIDTHS):
        Case(seed, device, tables=2, width=width, pooling="sum").check(bags=7, weighted=True)


def test_static_shapes_leave_room_in_the_messages(device):
    for seed in range(200, 210):
        Case(seed, device, static=True).check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_wide_rows_and_many_bags(device, dtype):
    options = {"tables": 1, "dtype": dtype, "pooling": "sum", "features": ["f"]}
    for cuts in ((1, 1), (2, 2)):
        Case(1, device, rows=5, width=4100, cuts=cuts, **options).check(bags=3, weighted=True)
    Case(2, device, rows=500, width=8, cuts=(3, 1), **options).check(bags=2200, longest=2)


@pytest.mark.parametrize("rows", [[9], [4, 5]], ids=["whole", "cut"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_that_are_unaligned_or_strided(device, rows, dtype):
    module = Embedding(9, 16, dtype=dtype, sharding=grid(rows, [16]), device=device)
    ids, gradient = torch.randperm(9, device=device), torch.randn(9, 16, device=device).to(dtype)
    for given in (unaligned(gradient), gradient.T.contiguous().T):
        module.zero_grad()
        module(ids).backward(given)
        assert torch.equal(module.weight.grad.view(9, 16)[ids], gradient)


@pytest.mark.parametrize(("rows", "width"), [(0, 4), (4, 0)])
def test_empty_tables_beside_others(device, rows, width):
    tables = [Table("empty", rows, width), Table("other", 5, 3)]
    grids = {"empty": grid([rows], [width]), "other": grid([2, 3], [3])}
    module = EmbeddingCollection(tables, grids, device=device)
    ids = torch.tensor([[1], [3]], device=device)
    values = module({"empty": ids[:, : min(rows, 1)], "other": ids}).values
    values.sum().backward()
    assert not values[:, :width].any()
    assert_close(values[:, width:], whole(module, "other")[[1, 3]])
    assert module.weight("other").grad.view(5, 3).sum(1).tolist() == [0, 3, 0, 3, 0]


@pytest.mark.parametrize("rows", [[2], [1, 1]], ids=["whole", "cut"])
def test_half_tables_are_summed_in_float(device, rows):
    table = torch.tensor([[256.0], [1.0]], dtype=torch.bfloat16, device=device)
    module = EmbeddingBag.from_pretrained(table, mode="sum", sharding=grid(rows, [1]))
    assert module(torch.tensor([[0] + [1] * 256], device=device)).item() == 512


def test_rows_past_2_to_the_31_and_keys_past_2_to_the_32(device):
    """Ids then travel in 64 bits, and a GPU sorts twice. The tables' memory is never touched."""
    rows = 2**31 + 5
    grids = {"whole": grid([rows], [1]), "cut": grid([2**31 + 2, 3], [1])}
    tables = [Table(name, rows, 1, dtype=torch.bfloat16) for name in grids]
    module = EmbeddingCollection(tables, grids, device="meta").to_empty(device=device)
    optimizer = optim.SGD(module.parameters(), lr=1.0)
    # The second table's last row and the first table's row 9 share the low 32 bits of their keys.
    places = torch.tensor([0, 9, 2**31 - 1, 2**31, rows - 3, rows - 1], device=device)
    for parameter in module.parameters():
        parameter._local.view(-1)[places] = torch.arange(6.0, device=device).bfloat16()
    out = module(dict.fromkeys(grids, places[torch.tensor([[5, 0], [3, 5], [2, 4], [1, 5]])]))
    assert out.values.tolist() == [[5, 5], [8, 8], [6, 6], [6, 6]]
    out.values.backward(torch.tensor([[1.0, 2.0]], device=device).expand(4, 2))
    optimizer.step()
    first, second = (p._local.view(-1)[places].tolist() for p in module.parameters())
    assert (first, second) == ([-1, 0, 1, 2, 3, 2], [-2, -1, 0, 1, 2, -1])


def initial_values(device, dtype, rows, columns, seed=3):
    table = Table("t", sum(rows), sum(columns), dtype=dtype, init_std=0.5)
    return whole(EmbeddingCollection([table], grid(rows, columns), device=device, seed=seed), "t")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_initial_values_depend_on_place_and_seed_alone(device, dtype):
    values = initial_values(device, dtype, [40], [37])
    assert torch.equal(initial_values(device, dtype, [7, 23, 10], [3, 16, 18]), values)
    assert not torch.equal(initial_values(device, dtype, [40], [37], seed=4), values)
    assert torch.equal(values, initial_values(device, DTYPES[0], [40], [37]).to(dtype).double())


def test_initial_values_are_normal_and_independent(device):
    values = initial_values(device, torch.float32, [2000], [64]) / 0.5
    cumulative = torch.special.ndtr(values.flatten().sort().values)
    assert (cumulative - torch.linspace(0, 1, values.numel())).abs().max() < 0.005
    for matrix, limit in ((values.T, 0.11), (values[:64], 0.55)):
        assert np.abs(np.corrcoef(matrix.numpy()) - np.eye(64)).max() < limit


@pytest.mark.parametrize("columns", [[64], [200], [256, 16]], ids=str)
def test_outputs_too_large_for_the_caches(device, columns):
    """The CPU streams those whose rows are whole cache lines."""
    if "emulator" in _C.kernels_in_use():
        pytest.skip("too large for the emulator")
    width = sum(columns)
    module = Embedding(50, width, sharding=grid([50], columns), device=device).requires_grad_(False)
    ids = torch.randint(50, ((17 << 18) // width,), device=device)
    assert torch.equal(module(ids), module.full_weight()[ids])
