"""`topk` and `rank` over a keyed table's stored keys, against a sort of all scores."""

import math

import pytest
import torch
from keyed_oracle import KEYS
from workers import on_ranks

from shardemb import EmbeddingCollection, KeyedTable

STORED, UNKNOWN = KEYS[:20], KEYS[20:]


@pytest.mark.parametrize("sharding", ["row", "column", "table"])
@on_ranks(1, 2, 3)
def test_keys_take_the_place_of_ids(on, sharding):
    """Small whole numbers make exact scores, and many ties, of which the lower key wins."""
    tables = EmbeddingCollection([KeyedTable("t", 6)], sharding, device=on.device)
    rows = torch.randint(-1, 2, (len(STORED), 6), generator=torch.Generator().manual_seed(0))
    tables.upsert("t", torch.tensor(STORED), rows.float())
    count = (5, 3, 0)[on.rank]
    queries = torch.randint(-1, 2, (count, 6), generator=torch.Generator().manual_seed(on.rank))
    targets = [-1, UNKNOWN[0], STORED[3], STORED[2], STORED[9]][:count]
    passed = [[-1, STORED[4], UNKNOWN[1]], [0], [], STORED[1:], [STORED[5]] * 2][:count]
    longs = {"dtype": torch.int64, "device": on.device}
    offsets = [sum(map(len, passed[:n])) for n in range(count)]
    flat = torch.tensor([key for own in passed for key in own], **longs)
    query = queries.float().to(on.device)

    for exclude in (None, (flat, torch.tensor(offsets, **longs))):
        scores, keys = tables.topk("t", query, 4, exclude=exclude)
        places = tables.rank("t", query, torch.tensor(targets, **longs), exclude=exclude)
        for n, own in enumerate((queries @ rows.T).tolist()):
            order = sorted(zip(own, STORED, strict=True), key=lambda pair: (-pair[0], pair[1]))
            left_out = passed[n] if exclude else []
            best = [pair for pair in order if pair[1] not in left_out] + [(-math.inf, -1)] * 4
            assert [*zip(scores[n].tolist(), keys[n].tolist(), strict=True)] == best[:4]
            ranked = [key for _, key in order if key not in left_out or key == targets[n]]
            place = ranked.index(targets[n]) if targets[n] in STORED else len(STORED)
            assert places[n] == place + 1


@on_ranks(1, 2)
def test_an_empty_table_and_what_is_refused(on):
    tables = EmbeddingCollection([KeyedTable("t", 4)], "row", device=on.device)
    query, target = torch.ones(2, 4, device=on.device), torch.arange(2, device=on.device)
    scores, keys = tables.topk("t", query, 3)
    assert (scores.tolist(), keys.tolist()) == ([[-math.inf] * 3] * 2, [[-1] * 3] * 2)
    assert tables.rank("t", query, target).tolist() == [1, 1]
    with pytest.raises((TypeError, ValueError), match=r"\(keys, offsets\)"):
        tables.topk("t", query, 1, exclude=target[:, None])
    with pytest.raises((TypeError, ValueError), match="bias"):
        tables.topk("t", query, 1, bias=query[0])
