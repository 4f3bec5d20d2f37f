"""Code that was written for the plain model gives its result, or is refused on every rank.

Rank r looks up row r of the table [[1, 2], [3, 4]], the loss is half the sum of squares, and SGD
steps by 0.1.
"""

import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from twins import assert_same, layouts, twins
from workers import on_ranks

import shardemb
from shardemb import Grid

STEPPED = [0.95, 1.9, 2.85, 3.8]
LAYOUTS = ["row", "column", "table", "replicate", Grid([1, 1], [1, 1], [[0, 1], [1, 0]])]
REAL = ["cpu", "cuda"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor([[1.0, 2], [3, 4]]), freeze=False)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, ids):
        return (self.table(ids) * self.gain).square().sum() / 2


def optimizer_for(groups, ours):
    if not ours:
        return torch.optim.SGD(groups, lr=0.1)
    parts = [
        (shardemb.optim.SGD if p.dim() == 2 else torch.optim.SGD)([group | {"params": [p]}], lr=0.1)
        for group in groups
        for p in group["params"]
    ]
    return shardemb.optim.Combined(*parts)


def penalty_by_name(model):
    return 0.75 * sum(p.pow(2).sum() for n, p in model.named_parameters() if n.endswith("weight"))


def penalty_of_norms(model):
    return sum(p.norm() for p in model.parameters())


def decay_by_name(model):
    return [
        {"params": [p], "weight_decay": 0.0 if name == "table.weight" else 0.5}
        for name, p in model.named_parameters()
    ]


def clip_by_hand(model):
    total = sum(p.grad.data.norm(2).item() ** 2 for p in model.parameters()) ** 0.5
    for p in model.parameters():
        p.grad.data.mul_(min(1, 10 / total))


def clip_by_torch(model):
    nn.utils.clip_grad_norm_(model.parameters(), 10)


def clip_values(model):
    nn.utils.clip_grad_value_(model.parameters(), 1)


def warm_start(model):
    own, stored = model.state_dict(), {"table.weight": torch.tensor([[5.0, 6], [7, 8]])}
    kept = {k: v for k, v in stored.items() if k in own and v.shape == own[k].shape}
    model.load_state_dict(own | kept)


CLIPPED = [0.9672, 1.9344, 2.9016, 3.8688]
CASES = [
    ({"penalty": penalty_by_name}, [0.8, 1.6, 2.4, 3.2]),
    ({"penalty": penalty_of_norms}, [0.9317, 1.8635, 2.7952, 3.727]),
    ({"groups": decay_by_name}, STEPPED),
    ({"between": clip_by_hand}, CLIPPED),
    ({"between": clip_by_torch}, CLIPPED),
    ({"between": clip_values}, [0.95, 1.9, 2.9, 3.9]),
    ({"before": warm_start}, [4.75, 5.7, 6.65, 7.6]),
]


def stepped(on, sharding, ours, before=id, penalty=lambda _: 0, groups=None, between=id):
    model = shardemb.parallelize(Model().to(on.device), sharding)
    before(model)
    groups = groups(model) if groups else [{"params": list(model.parameters())}]
    optimizer, wrapped = optimizer_for(groups, ours), shardemb.data_parallel(model)
    (wrapped(torch.tensor([on.rank], device=on.device)) + penalty(model)).backward()
    between(model)
    optimizer.step()
    return model.table.full_weight().flatten().tolist()


@pytest.mark.parametrize("ours", [False, True], ids=["torch", "ours"])
@on_ranks(2)
def test_penalties_groups_clips_and_warm_starts(on, ours):
    for sharding in LAYOUTS:
        for case, expected in CASES:
            found = stepped(on, sharding, ours, **case)
            assert found == pytest.approx(expected, abs=1e-4), (sharding, case)


@on_ranks(2, kernels=REAL)
def test_a_module_that_holds_an_average_of_its_own_layers(on):
    def make():
        layers = Model()
        return nn.ModuleDict({"layers": layers, "average": swa_utils.AveragedModel(layers)})

    for sharding in (*LAYOUTS, {"layers.table": "row", "average.module.table": "column"}):
        models = twins(on, make, sharding)
        for model in models * 3:
            model.layers.table.weight.data.mul_(2)
            model.average.update_parameters(model.layers)
        assert_same(*models)


@on_ranks(2, kernels=REAL)
def test_collectives_on_a_table_are_refused(on):
    for sharding in LAYOUTS:
        plain, model = twins(on, Model, sharding)
        values = model.table.weight.data
        for collective in (
            dist.all_reduce,
            lambda x: dist.broadcast(x, 0),
            lambda x: dist.all_gather([torch.empty(2, 2, device=on.device) for _ in "ab"], x),
        ):
            with pytest.raises(RuntimeError, match="shardemb.data_parallel"):
                collective(values)
        assert_same(plain, model)


@on_ranks(1, 2)
def test_data_is_rebound_as_in_torch(on):
    def make():
        return nn.ModuleList([nn.Embedding(12, 6), nn.Embedding(12, 6)])

    ids = torch.arange(12, device=on.device)
    for sharding in layouts(on):
        results = []
        for first, second in twins(on, make, {"0": sharding, "1": "row"}):
            a, b = first.weight, second.weight
            old = a.data
            a.data = a.data + 1
            raised = first(ids)
            a.data = old
            a.data, b.data = b.data, a.data
            b.data = b.data.double()
            results.append([raised, first(ids), second(ids)])
        torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:To copy construct")
@on_ranks(1, 2, kernels=["cpu"])
def test_what_reads_a_tensors_memory_is_right_or_refused(on):
    plain, model = twins(on, Model)
    assert torch.tensor(model.table.weight.data).tolist() == plain.table.weight.tolist()
    with pytest.raises(RuntimeError, match="local_shards"):
        model.table.weight.data.apply_(abs)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(model.table.weight.data)
    head = nn.Linear(2, 2)
    for values in (model.table.weight.data, model.table.weight.data.clone().T):
        with pytest.raises(RuntimeError, match="shardemb .* assign the Parameter itself"):
            head.weight.data = values
    head.weight.data.copy_(model.table.weight)
    assert torch.equal(head.weight, plain.table.weight)


@on_ranks(1, 2, kernels=REAL)
def test_jagged_ids_and_a_tied_head(on):
    values, offsets = (torch.tensor(v, device=on.device) for v in ([4, 1, 1, 0, 3], [0, 2, 5]))
    nested = torch.nested.nested_tensor_from_jagged(values, offsets)
    for sharding in layouts(on):
        results = []
        for table in twins(on, lambda: nn.Embedding(12, 6), sharding):
            w = table.weight
            scores = [
                F.linear(x, w).values() for x in (F.embedding(nested, w), table(nested) + w[0])
            ]
            sum(part.sin().sum() for part in scores).backward()
            results.append([*scores, torch.cat([w.grad])])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_read_on_one_rank_alone_is_refused(on):
    for sharding in ("row", "column", "table"):
        table = twins(on, Model, sharding)[1].table
        with pytest.raises(RuntimeError, match="rank 0 is in the norm .* rank 1 is in .*lookup"):
            if on.rank == 0:
                table.weight.detach().norm()
            table(torch.tensor([0], device=on.device)).sum().item()


@on_ranks(2)
def test_reads_of_two_tables_in_opposite_orders_are_refused(on):
    specs = [*(shardemb.Table(n, 4, 2) for n in "ab"), *(shardemb.KeyedTable(n, 2) for n in "cd")]
    tables = shardemb.EmbeddingCollection(specs, "row", device=on.device)
    name, keyed = "ab"[on.rank], "cd"[on.rank]
    for read in (
        lambda: tables.weight(name).norm(),
        lambda: tables.weight(name).detach().sum(1),
        lambda: tables.full_weight(name),
        lambda: tables.scores(name, torch.ones(2, device=on.device)),
        lambda: tables.num_keys(keyed),
    ):
        with pytest.raises(RuntimeError, match="rank 0 is in .*'[ac]'.* rank 1 is in .*'[bd]'"):
            read()


@on_ranks(2)
def test_ranks_may_score_against_different_rows(on):
    query = torch.randn(3, 6, device=on.device)
    for sharding in layouts(on):
        plain, table = twins(on, lambda: nn.Embedding(12, 6), sharding)
        torch.testing.assert_close(*(query @ t.weight[: 3 + on.rank].T for t in (plain, table)))


@on_ranks(2, kernels=REAL)
def test_one_ranks_file_of_a_state_dict_is_refused(on):
    model = twins(on, Model)[1]
    if on.rank == 0:
        with pytest.raises(RuntimeError, match=r"shardemb\.save.*full_state_dict"):
            torch.save(model.state_dict(), io.BytesIO())


def keyed(on):
    specs = [shardemb.KeyedTable("t", 2, init_std=0.0)]
    tables = shardemb.EmbeddingCollection(specs, "row", device=on.device)
    return tables, shardemb.optim.SGD(tables.parameters(), lr=0.1)


@on_ranks(1, 2)
def test_torchs_clipping_of_a_keyed_table(on):
    ids = torch.tensor([7, -9], device=on.device)
    gradient = torch.tensor([[0.5, 2], [-3, 1]], device=on.device)
    tables, optimizer = keyed(on)
    tables({"t": ids})["t"].backward(gradient)
    nn.utils.clip_grad_value_(tables.parameters(), 1)
    norm = nn.utils.clip_grad_norm_(tables.parameters(), 1)
    assert norm.item() == pytest.approx(3.25**0.5)
    optimizer.step()
    torch.testing.assert_close(tables({"t": ids})["t"], -0.1 * gradient.clamp(-1, 1) / norm)


@on_ranks(1, 2, kernels=REAL)
def test_an_average_of_a_keyed_table_is_refused(on):
    for ours, theirs in zip(*(keyed(on)[0].parameters() for _ in "ab"), strict=True):
        with pytest.raises(RuntimeError, match="keyed table.*shardemb.optim"):
            ours.data.lerp_(theirs.data, 0.5)
