"""The kernels on a block of scores, with lines that take several vectors and passes."""

import math

import pytest
import torch
import torch.nn.functional as F
from op_cases import DTYPES

from shardemb import Embedding


def with_scores(scores, device):
    """A table and queries whose scores are the same line, up to its sign."""
    table = Embedding.from_pretrained(scores[:, None].to(device), False)
    return table, torch.tensor([[1.0], [-1.0]]).to(device, scores.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_softmax_of_long_lines(device, dtype):
    for rows in (1, 15, 33, 9001):
        scores = (4 * torch.randn(rows, generator=torch.Generator().manual_seed(rows))).to(dtype)
        table, query = with_scores(scores, device)
        weight, target = scores.double().clone().requires_grad_(), torch.tensor([0, rows - 1])
        expected = F.cross_entropy(torch.stack([weight, -weight]), target, label_smoothing=0.25)
        loss = table.cross_entropy(query, target.to(device), label_smoothing=0.25)
        torch.autograd.backward([loss, expected])
        error = max(1e-12, (64 if dtype.itemsize > 2 else 4) * torch.finfo(dtype).eps)
        found = [loss.cpu().double(), table.weight.grad.cpu().double()[:, 0]]
        torch.testing.assert_close(found, [expected, weight.grad], rtol=error, atol=error / 16)


@pytest.mark.parametrize(("dtype", "k"), list(zip(DTYPES, (600, 1, 10, 257), strict=True)), ids=str)
@pytest.mark.parametrize("order", ["random", "rising"])
def test_rankings_of_long_lines_with_ties_and_special_values(device, dtype, k, order):
    generator, rows = torch.Generator().manual_seed(k), 9001
    scores = torch.randint(-100, 100, (rows,), generator=generator).to(dtype)
    scores = scores.sort().values if order == "rising" else scores
    scores[[5, 8000, 17, 4100, 9000]] = scores.new_tensor([math.nan] * 2 + [math.inf] * 2 + [-0.0])
    table, query = with_scores(scores, device)
    ranked = torch.stack([scores, -scores]).double().sort(descending=True, stable=True).indices
    excluded, kept = ranked[:, 1:900:3].flip(1), torch.ones(rows, dtype=torch.bool)
    kept[1:900:3] = False
    ranked, twice = ranked[:, kept], excluded.repeat(1, 2).to(device)
    assert torch.equal(table.topk(query, k, exclude=twice)[1].cpu(), ranked[:, :k])
    for place in (0, 1, 700, ranked.shape[1] - 1):
        found = table.rank(query, ranked[:, place].to(device), exclude=twice)
        assert found.tolist() == [place + 1] * 2


def test_a_nan_score_gives_a_nan_loss(device):
    table, query = with_scores(torch.tensor([0.0] * 40 + [math.nan, 1]), device)
    target = torch.zeros(2, dtype=torch.int64, device=device)
    assert table.cross_entropy(query, target, reduction="none").isnan().all()
