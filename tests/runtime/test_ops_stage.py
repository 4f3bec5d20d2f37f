"""The kernels that check a batch and sort it into buckets."""

import pytest
import torch
import torch.nn.functional as F
from op_cases import grid, whole
from support import assert_close

from shardemb import Batch, EmbeddingBag, EmbeddingCollection, Table

ROW_BLOCKS = pytest.mark.parametrize("rows", [[8], [3, 0, 1, 4]], ids=["whole", "cut"])


@ROW_BLOCKS
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_every_form_of_bags(device, rows, mode):
    options = {"mode": mode, "padding_idx": 2}
    ours, ours_with_last = (
        EmbeddingBag(
            8, 4, include_last_offset=last, sharding=grid(rows, [4]), device=device, **options
        )
        for last in (False, True)
    )
    ids, bounds = torch.randint(8, (3, 300)), torch.tensor([0, 0, 5, 6, 899, 900, 900])
    flat = ids.flatten()

    def check(module, given, *theirs):
        actual = module(*(tensor.to(device) for tensor in given))
        weight = module.full_weight().cpu()
        assert_close(actual, F.embedding_bag(theirs[0], weight, *theirs[1:], **options))

    for matrix in (ids, ids.T, ids[:, :1], ids[:0]):
        check(ours, [matrix], matrix)
    check(ours, [flat, bounds[:-1]], flat, bounds[:-1])
    check(ours_with_last, [flat, bounds], flat, bounds[:-1])
    # Ids past the last offset are not even checked.
    check(ours_with_last, [F.pad(flat, (0, 3), value=99), bounds], flat, bounds[:-1])
    check(ours, [torch.nested.nested_tensor_from_jagged(flat, bounds)], flat, bounds[:-1])


@ROW_BLOCKS
@pytest.mark.parametrize(
    ("ids", "lengths", "error", "message"),
    [
        ([0, 1, 8, 2, 3], [2, 3], IndexError, "'b'.*id 8 is out"),
        ([0, -1, 7, 9, 3], [2, 3], IndexError, "'a'.*id -1 is out"),
        ([0, 1, 7, 11, 9], [2, 3], IndexError, "'b'.*id 11 is out"),
        ([2**32, 1, 7, 2, 3], [2, 3], IndexError, f"'a'.*id {2**32} is out"),
        ([0] * 5, [3, -1, 1, 2], ValueError, "'a'.*offset 2 follows 3"),
        ([0] * 5, [1, 2, -1, 3], ValueError, "'b'.*offset 2 follows 3"),
        ([0] * 5, [2, 2], ValueError, "'b'.*reach 4"),
        ([0] * 5, [2, 4], ValueError, "'b'.*reach 6"),
        # Bad lengths put good ids in the wrong feature, so they are reported first.
        ([9, 0, 0, 0, 0], [2, 4], ValueError, "'b'.*reach 6"),
    ],
)
def test_the_first_fault_is_reported(device, rows, ids, lengths, error, message):
    module = EmbeddingCollection([Table(n, 8, 2) for n in "ab"], grid(rows, [2]), device=device)
    with pytest.raises(error, match=message):
        module(Batch(["a", "b"], torch.tensor(ids), torch.tensor(lengths)).to(device))


@ROW_BLOCKS
@pytest.mark.parametrize(
    ("last", "offsets", "message"),
    [
        (False, [1, 3], "first offset is 1"),
        (False, [0, 3, 2, 1], "offset 2 follows 3"),
        (False, [0, 6], "reach 6"),
        (True, [0, 2, 6], "reach 6"),
    ],
)
def test_bad_offsets_are_reported(device, rows, last, offsets, message):
    module = EmbeddingBag(8, 2, include_last_offset=last, sharding=grid(rows, [2]), device=device)
    with pytest.raises(ValueError, match=message):
        module(torch.arange(5, device=device), torch.tensor(offsets, device=device))


@ROW_BLOCKS
def test_the_first_of_many_faults_is_reported_whichever_thread_finds_it(device, rows):
    module = EmbeddingBag(8, 2, sharding=grid(rows, [2]), device=device)
    ids = torch.arange(6000, device=device)
    ids[:2500] = 0
    with pytest.raises(IndexError, match="id 2500 is out"):
        module(ids.view(-1, 3))


def test_wild_offsets_and_lengths_are_reported_and_harmless(device):
    wild = torch.tensor([-(2**63), -1, 0, 3, 9, 2**31, 2**63 - 1])
    grids = {"a": grid([8], [2]), "b": grid([2, 3, 3], [2]), "c": grid([5, 3], [1, 1])}
    module = EmbeddingCollection([Table(n, 8, 2, "mean") for n in grids], grids, device=device)
    for _ in range(15):
        ids, bounds = torch.randint(8, (20,)), wild[torch.randint(len(wild), (3, 4))]
        ids, bounds = ids.to(device), bounds.to(device)
        by_name = {name: (ids, own) for name, own in zip(grids, bounds, strict=True)}
        for batch in (by_name, Batch(list(grids), ids, bounds.flatten())):
            with pytest.raises(ValueError, match="offset"):
                module(batch)


def test_thousands_of_features_and_of_shards(device):
    """Above 2,048 items a GPU's prefix sum has several tiles, and above 256 jobs a block needs two
    rounds to find its own."""
    count = 2100
    names = [f"f{number}" for number in range(count)]
    tables = [Table("many", 50, 2, features=names), Table("cut", count, 3, None, sparse=True)]
    grids = {"many": grid([50], [2]), "cut": grid([1] * count, [3])}
    module = EmbeddingCollection(tables, grids, device=device)
    weights = [whole(module, table.name).requires_grad_() for table in tables]
    pairs, rows = torch.randint(50, (count, 2)), torch.randperm(count)[:-20]
    lengths = torch.tensor([2] * count + [len(rows)])
    out = module(Batch([*names, "cut"], torch.cat([pairs.flatten(), rows]), lengths).to(device))
    ours, theirs = (
        [out.values, out["cut"]],
        [weights[0][pairs].sum(1).view(1, -1), weights[1][rows]],
    )
    for side in (ours, theirs):
        sum(part.square().sum() for part in side).backward()
    for table, weight, actual, expected in zip(tables, weights, ours, theirs, strict=True):
        assert_close(actual, expected)
        gradient = whole(module, table.name, module.weight(table.name).grad)
        assert_close(gradient, weight.grad, torch.float32)
