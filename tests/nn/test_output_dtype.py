"""`output_dtype`, and output layers that become tables."""

import copy
import random

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from reference import Reference, as_input, random_features, random_sharding, random_tables
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@on_ranks(1, 3)
def test_rows_are_rounded_once_and_the_gradient_is_the_tables(on, dtype):
    for seed in range(3):
        rng = random.Random(f"{dtype}{seed}")
        kinds = (
            (torch.float32, torch.float64)
            if dtype != torch.float32
            else (torch.float64, torch.bfloat16)
        )
        tables = random_tables(rng, kinds, max_norm=None)
        sharding = {table.name: random_sharding(rng, table, on.size) for table in tables}
        module = shardemb.EmbeddingCollection(
            tables, sharding, device=on.device, output_dtype=dtype
        )
        reference = Reference(tables, module)
        reference.weights = {n: nn.Parameter(w.double()) for n, w in reference.weights.items()}
        batches = [random_features(rng, tables, singles=seed == 0) for _ in range(on.size)]
        out = module(as_input(random.Random(seed), batches[on.rank], on.device, False)[0])
        results = reference.look_up(batches)

        def loss_of(rows):
            """Its gradient is exact in any dtype."""
            return (
                rows.flatten().double() * (torch.arange(rows.numel(), device=rows.device) % 5)
            ).sum()

        for name, rows in results[on.rank][0].items():
            assert out[name].dtype == dtype
            assert_close(out[name].flatten(0, -2), rows)
        sum(map(loss_of, out.to_dict().values())).backward()
        sum(loss_of(rows) for own, _ in results for rows in own.values()).backward()
        for table in tables:
            gradient = torch.cat([module.weight(table.name).grad])
            assert gradient.dtype == table.dtype
            expected = reference.weights[table.name].grad / on.size
            assert_close(
                gradient, expected, min(table.dtype, torch.float32, key=lambda d: d.itemsize)
            )


@pytest.mark.parametrize("fuse", [False, True])
@on_ranks(2)
def test_a_converted_model_gives_it_in_lookups_and_products_but_not_in_indexing(on, fuse):
    torch.manual_seed(0)
    plain = nn.ModuleList([nn.Embedding(9, 4), nn.EmbeddingBag(9, 4, mode="max")]).to(on.device)
    short, ids = copy.deepcopy(plain).bfloat16(), torch.tensor([[1, 8]], device=on.device)
    model = shardemb.parallelize(
        copy.deepcopy(plain), "row", fuse=fuse, output_dtype=torch.bfloat16
    )
    table = copy.deepcopy(model)[0]
    for ours, theirs in zip(model, short, strict=True):
        torch.testing.assert_close(ours(ids) + 0, theirs(ids), rtol=0, atol=0)
    rows = F.embedding(ids, table.weight)
    torch.testing.assert_close(
        F.linear(rows, table.weight), F.linear(short[0](ids), short[0].weight)
    )
    assert table.cross_entropy(rows, ids).dtype == torch.float32
    assert torch.equal(table.weight[ids], plain[0].weight[ids])
    assert torch.equal(table.full_weight(), plain[0].weight)
    with pytest.raises(TypeError, match="output_dtype must be"):
        shardemb.Embedding(3, 2, output_dtype=torch.int8)


class Scaled(nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


@pytest.mark.parametrize("kind", [nn.Linear, Scaled])
@on_ranks(1, 2)
def test_a_linear_layer_that_a_dict_names_becomes_a_table(on, kind, tmp_path):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), kind(4, 11)).to(on.device)
    model = shardemb.parallelize(copy.deepcopy(plain), {"2": "row", "*": "column"})
    assert isinstance(model[2], kind) and len(shardemb.table_parameters(model)) == 2
    assert model[2].local_shards()[0].columns == range(4) and "out_features=11" in repr(model)
    ids = torch.arange(5, device=on.device)
    for own in (plain, model):
        F.cross_entropy(own(ids), ids).backward()
        torch.optim.SGD(own.parameters(), lr=0.5).step()
    expected = {key: values.cpu() for key, values in plain.state_dict().items()}
    torch.testing.assert_close(shardemb.full_state_dict(model), expected)
    for quantize in (None, "int8"):
        head = shardemb.unshard(model, quantize=quantize)[2]
        assert type(head) is kind and vars(head).keys() >= vars(plain[2]).keys()
        torch.testing.assert_close(head.state_dict(), copy.deepcopy(plain[2]).cpu().state_dict())
    shardemb.export(tmp_path / "model", model, quantize="int8")
    assert_close(safetensors.torch.load_file(tmp_path / "model")["2.weight"], expected["2.weight"])


@on_ranks(2, kernels=["cpu"])
def test_a_tied_head_names_its_table_and_one_on_meta_is_drawn_as_a_linear_layer(on):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(40, 100), nn.Linear(100, 40), nn.Linear(100, 60))
    model[1].weight = model[0].weight
    shardemb.parallelize(model, {"1": "column", "2": "row"})
    assert type(model[1]) is nn.Linear and len(model[0].local_shards()[0].columns) == 50
    assert 0.09 < model[2].full_weight().abs().max() <= 0.1
