"""One key of a batch in several tables, and ragged rows as nested tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from reference import KeyedJagged
from workers import on_ranks

import shardemb
from shardemb import Batch, EmbeddingCollection, KeyedTable, Table

TABLES = [
    Table("wide", 20, 4, features=["item", "user"]),
    Table("deep", 20, 8, features=["item"]),
    Table("third", 20, 4, features=["user", "item"]),
]
USES = {f"{key}@{table.name}": (key, table.name) for table in TABLES for key in table.features}


def drawn(on, keys=("user", "item")):
    generator = torch.Generator().manual_seed(on.rank)
    lengths = torch.randint(4, (len(keys), 3 + on.rank), generator=generator)
    ids = torch.randint(20, (int(lengths.sum()),), generator=generator)
    return list(keys), ids, lengths, torch.rand(len(ids), generator=generator)


def by_key(keys, ids, lengths, *weights):
    own = [values.split(lengths.sum(1).tolist()) for values in (ids, *weights)]
    offsets = lengths.cumsum(1) - lengths
    return {key: (own[0][n], offsets[n], *(w[n] for w in own[1:])) for n, key in enumerate(keys)}


def in_form(form, device, keys, ids, lengths, *weights):
    if form == "dict":
        entries = by_key(keys, ids, lengths, *weights).items()
        return {key: tuple(t.to(device) for t in entry) for key, entry in entries}
    return Batch(keys, ids, lengths.flatten(), *weights).to(device)


@pytest.mark.parametrize(
    ("form", "how"),
    [("dict", "eager"), ("Batch", "eager"), ("Batch", "prefetch"), ("Batch", "static")],
)
@on_ranks(1, 2)
def test_a_shared_key_is_looked_up_and_trained_in_each_table(on, form, how):
    sharding = {"wide": "row", "deep": "column", "third": "table"}
    tables = EmbeddingCollection(TABLES, sharding, device=on.device, static_shapes=how == "static")
    assert tables.features == list(USES)
    plain = {t.name: tables.full_weight(t.name).detach().cpu().requires_grad_() for t in TABLES}
    *bags, values = drawn(on)
    for _ in range(1 + (how == "static")):
        ours, theirs = (values.clone().requires_grad_() for _ in range(2))
        batch = in_form(form, on.device, *bags, ours)
        out, entries = (
            tables(tables.prefetch(batch) if how == "prefetch" else batch),
            by_key(*bags, theirs),
        )
        expected = [
            F.embedding_bag(
                entries[key][0],
                plain[table],
                entries[key][1],
                mode="sum",
                per_sample_weights=entries[key][2],
            )
            for key, table in USES.values()
        ]
        torch.testing.assert_close([out[name].cpu() for name in USES], expected)
        for rows in (out.values, torch.cat(expected, 1)):
            rows.sin().sum().backward()
        torch.testing.assert_close(ours.grad, theirs.grad)
    for name, weight in plain.items():
        gradient = weight.grad.to(on.device)
        if on.size > 1:
            dist.all_reduce(gradient)
        torch.testing.assert_close(tables.weight(name).grad[:].cpu(), gradient.cpu() / on.size)


@on_ranks(2, kernels=["cpu"])
def test_shared_keys_in_a_choice_of_features_a_graph_and_a_plain_copy(on):
    tables = EmbeddingCollection(TABLES, "row")
    keys, ids, lengths, _ = drawn(on)
    batch, entries = in_form("Batch", "cpu", keys, ids, lengths), by_key(keys, ids, lengths)
    expected, plain = tables(entries).to_dict(), shardemb.unshard(tables)
    compiled = torch.compile(lambda *a: tables(*a).to_dict(), backend="aot_eager", fullgraph=True)
    for names, chosen in (
        (None, USES),
        (["user", "item@deep"], ["user@wide", "item@deep", "user@third"]),
    ):
        results = [compiled(given, names) for given in (batch, entries)]
        results += [plain(batch, names).to_dict(), torch.jit.script(plain)(entries, names)]
        traced = torch.compile(lambda *a: plain(*a).to_dict(), backend="eager", fullgraph=True)
        results.append(traced(entries, names))
        results.append(tables(tables.prefetch(batch, names), names).to_dict())
        torch.testing.assert_close(results, [{name: expected[name] for name in chosen}] * 6)

    samples, strides = torch.tensor([[0, 2, 2, 1]] * 2), [lengths.shape[1]] * 2
    out = tables(KeyedJagged(keys, ids, lengths.flatten(), None, strides, (keys, samples)))
    torch.testing.assert_close(out.values, torch.cat([*expected.values()], 1)[samples[0]])
    with pytest.raises(KeyError, match="lacks features 'item'.?$"):
        tables({"user": ids})
    with pytest.raises(KeyError, match="unknown features 'age'.*features=tables.features"):
        tables(entries | {"age": ids})
    assert tables(entries | {"age": ids}, tables.features).keys() == list(USES)
    with pytest.raises(ValueError, match="not the number of ids"):
        tables(Batch(keys, ids[1:], lengths.flatten()))
    with pytest.raises(ValueError, match="2 features are named 'item@deep'"):
        EmbeddingCollection([*TABLES, Table("item@deep", 4, 4)])


def sequences(on):
    specs = [Table("user", 20, 4), KeyedTable("item", 4, features={"seen": None, "item": "mean"})]
    tables = EmbeddingCollection(specs, "row", device=on.device)
    tables.upsert("item", torch.arange(20), rows := torch.arange(80.0).view(20, 4))
    keys, ids, lengths, _ = drawn(on, ("user", "seen", "item"))
    expected = rows[by_key(keys, ids, lengths)["seen"][0]].split(lengths[1].tolist())
    return tables, (keys, ids, lengths), list(expected)


def samples_of(nested):
    return list(nested.values().cpu().split(nested.offsets().diff().tolist()))


@on_ranks(1, 2, kernels=["cpu", "cuda"])
def test_jagged_nests_the_rows_without_a_copy(on):
    tables, bags, expected = sequences(on)
    optimizer = shardemb.optim.SGD(tables.parameters(), lr=1.0)
    batch, entries = (in_form(form, on.device, *bags) for form in ("Batch", "dict"))
    ids, offsets = entries["seen"]
    nested = torch.nested.nested_tensor_from_jagged(ids, F.pad(offsets, (0, 1), value=len(ids)))
    plain = shardemb.unshard(tables).to(on.device)
    for given in (batch, entries, entries | {"seen": nested}):
        for out in (tables(given), tables(tables.prefetch(given)), plain(given)):
            torch.testing.assert_close(samples_of(out.jagged("seen")), expected)
            assert out.jagged("seen").values().data_ptr() == out["seen"].data_ptr()
    out = tables(entries | {"seen": nested})
    assert out.jagged("seen").shape[:2] == nested.shape
    (2 * out.jagged("seen")).values().sum().backward()
    optimizer.step()
    assert (tables(batch)["seen"] < torch.cat(expected).to(on.device)).all()
    for name in ("item", "seen"):
        with pytest.raises(ValueError, match="is pooled, or its ids were not ragged"):
            tables(entries | {"seen": ids}).jagged(name)


@on_ranks(1, kernels=["cpu"])
def test_jagged_in_a_graph_and_with_a_batch_that_is_used_again(on):
    tables, bags, expected = sequences(on)
    batch = in_form("Batch", "cpu", *bags)
    compiled = torch.compile(
        lambda b: tables(b).jagged("seen"), backend="aot_eager", fullgraph=True
    )
    with torch.no_grad():
        for given in (batch, in_form("dict", "cpu", *bags), tables.prefetch(batch)):
            torch.testing.assert_close(samples_of(compiled(given)), expected)
    out, coming = tables(batch), tables.prefetch(batch)
    batch.lengths.zero_()
    torch.testing.assert_close(samples_of(tables(coming).jagged("seen")), expected)
    with pytest.raises(RuntimeError, match="have been written to"):
        out.jagged("seen")
