"""Looking up some of a collection's features, and features with batch sizes of their own."""

import pytest
import torch
from reference import KeyedJagged
from small import LAYOUTS, REFUSAL, filled, ids
from workers import on_ranks

import shardemb
from shardemb import Batch, Table


def collection(on, sharding):
    """Row i holds i in the users' table, 10 i in the items' and 100 i in the words'."""
    tables = [
        Table("user", 8, 2),
        Table("item", 8, 1, "mean", ["seen", "bought"]),
        Table("word", 8, 1, None),
    ]
    module = shardemb.EmbeddingCollection(tables, sharding, device=on.device)
    rows = torch.arange(8.0)[:, None]
    state = {f"{t.name}.weight": rows.expand(8, t.dim) * 10**n for n, t in enumerate(tables)}
    shardemb.load_full_state_dict(module, state)
    return module


def first_columns(out):
    return {name: rows[..., 0].tolist() for name, rows in out.to_dict().items()}


def change_of(module, table, unit):
    return (module.full_weight(table)[:, 0].cpu() - torch.arange(8) * unit).tolist()


@on_ranks(1, 2, kernels=["cpu"])
def test_features_shards_and_results_by_name(on):
    module = collection(on, "row")
    assert list(module.features) == ["user", "seen", "bought", "word"]
    shards = [module.weight(name) for name in ("user", "item", "word")]
    assert list(map(id, shards)) == list(map(id, module.parameters()))
    with pytest.raises(KeyError, match="no table 'seen'"):
        module.weight("seen")
    out = module(dict.fromkeys(module.features, ids(on, 7)))
    assert type(out.to_dict()) is dict and list(out.to_dict()) == list(module.features)
    assert first_columns(out) == {"user": [7], "seen": [70], "bought": [70], "word": [700]}
    out.to_dict()["seen"].sum().backward()
    assert [shard.grad is None for shard in shards] == [True, False, True]


@pytest.mark.parametrize("ahead", [False, True], ids=["direct", "prefetched"])
@on_ranks(1, 2)
def test_only_the_named_features_are_read_and_trained(on, ahead):
    keys, wanted = ["age", "bought", "seen", "user"], ["bought", "user"]
    # The ids of the other keys are out of range, and no table has the first.
    ragged = Batch(keys, ids(on, 99, 1, 3, 7, -1, 0, 6), ids(on, 1, 0, 2, 1, 0, 1, 1, 1))
    named = {"age": None, "bought": (ids(on, 1, 3, 7), ids(on, 0, 2)), "user": ids(on, 0, 6)}
    for sharding in LAYOUTS:
        module = collection(on, sharding)
        optimizer = shardemb.optim.SGD(module.parameters(), lr=1.0)
        for batch in (ragged, named):
            if ahead:
                out = module(module.prefetch(batch, features=wanted))
            else:
                out = module(batch, features=wanted)
            assert sorted(out.keys()) == wanted and "seen" not in out
            assert out.values.tolist() == [[0, 0, 20], [6, 6, 70]]
            out.values.sum().backward()
        assert module.weight("word").grad is None
        optimizer.step()
        assert change_of(module, "user", 1) == [-2, 0, 0, 0, 0, 0, -2, 0]
        assert change_of(module, "item", 10) == [0, -1, 0, -1, 0, 0, 0, -2]


@on_ranks(1, 2, kernels=["cpu"])
def test_bad_features_on_one_rank_are_refused_on_all(on):
    module, last = collection(on, "column"), on.size - 1
    batch = {"user": ids(on, 1), "seen": ids(on, 2)}
    cases = [
        (KeyError, f"rank {last}: .*'age'", ["user", "age"]),
        (KeyError, f"rank {last}: .*'word'", ["user", "word"]),
        ((TypeError, KeyError), f"rank {last}: .*'user'", "user"),
    ]
    if on.size > 1:
        cases.append((REFUSAL, "(?s)user.*seen|seen.*user", ["seen"]))
    for error, message, bad in cases:
        for call in (module, module.prefetch):
            with pytest.raises(error, match=message):
                call(batch, features=bad if on.rank == last else ["user"])
    assert first_columns(module(batch, features=["user"])) == {"user": [1]}


@on_ranks(1, 2)
def test_pooled_features_may_differ_in_their_number_of_bags(on):
    """They do on the last rank alone, yet no rank gets `values`."""
    seen = [1, 2, 3] if on.rank == on.size - 1 else [1]
    batch = {"user": ids(on, 7), "seen": ids(on, *seen), "bought": ids(on, 4), "word": ids(on)}
    for sharding in LAYOUTS:
        module = collection(on, sharding)
        optimizer = shardemb.optim.SGD(module.parameters(), lr=on.size)
        out = module(batch)
        with pytest.raises(ValueError, match="bags"):
            _ = out.values
        expected = {"user": [7], "seen": [10 * row for row in seen], "bought": [40], "word": []}
        assert first_columns(out) == expected
        (out["seen"].sum() + out["bought"].sum()).backward()
        optimizer.step()
        assert change_of(module, "item", 10) == [0, -on.size, -1, -1, -on.size, 0, 0, 0]


@on_ranks(1, 2)
def test_variable_stride_batches(on):
    keys, strides = ["word", "bought", "user", "seen"], [1, 2, 1, 3]
    fields = keys, ids(on, 5, 6, 1, 3, 7, 2, 4, 0), ids(on, 2, 2, 1, 1, 1, 0, 1), None, strides
    # As in TorchRec, these have an order of their own, and act on pooled features.
    order = ["user", "seen", "bought", "word"]
    inverse = order, ids(on, 0, 0, 0, 0, 2, 1, 0, 0, 1, 0, 1, 1, 0, 0, 0, 0).view(4, 4)
    for sharding in LAYOUTS:
        module = collection(on, sharding)
        optimizer = shardemb.optim.SGD(module.parameters(), lr=1.0)
        expected = {"user": [2], "seen": [40, 0, 0], "bought": [20, 70], "word": [500, 600]}
        assert first_columns(module(KeyedJagged(*fields))) == expected
        for send in (lambda batch: batch, module.prefetch):
            out = module(send(KeyedJagged(*fields, inverse)))
            assert out.values[:, 1:].tolist() == [[2, 0, 70], [2, 0, 20], [2, 40, 70], [2, 40, 70]]
            assert out["bought"].flatten().tolist() == [70, 20, 70, 70]
            assert out["word"].flatten().tolist() == [500, 600]
        out.values.sum().backward()
        optimizer.step()
        assert change_of(module, "user", 1) == [0, 0, -4, 0, 0, 0, 0, 0]
        assert change_of(module, "item", 10) == [-1, -0.5, 0, -0.5, -2, 0, 0, -3]


@on_ranks(1, 2, kernels=["cpu"])
def test_a_bad_variable_stride_batch_on_one_rank_is_refused_on_all(on):
    module, keys, last = collection(on, "row"), ["user", "seen"], on.size - 1

    def batch(strides=(1, 2), order=keys, inverse=((0, 0), (1, 0))):
        inverse = order, torch.tensor(inverse)
        return KeyedJagged(keys, ids(on, 1, 2, 3), ids(on, 1, 1, 1), None, list(strides), inverse)

    for bad in (
        batch(strides=(2, 2)),
        batch(strides=(4, -1)),
        batch(strides=(3,)),
        batch(order=["user", "age"]),
        batch(inverse=((0, 1), (1, 0))),
        batch(inverse=((0, 0), (-1, 0))),
    ):
        with pytest.raises((ValueError, IndexError, KeyError), match=f"rank {last}: "):
            module(bad if on.rank == last else batch(), features=keys)
    assert first_columns(module(batch(), features=keys)) == {"user": [1, 1], "seen": [30, 20]}


@on_ranks(2, kernels=["cpu"])
def test_static_shapes_with_features_in_another_order_or_misspelt(on):
    module = filled(on, {"a": 1.0, "b": 2.0, "c": 3.0}, 8, 1, "row", static_shapes=True)
    batch = {"a": ids(on, 0), "b": ids(on, 7), "c": ids(on, *[1] * 50)}
    for names in (["a", "b"], ["b", "a"]):
        assert module(batch, features=names if on.rank else ["a", "b"]).values.tolist() == [[1, 2]]
    module(batch, features=["c"])
    with pytest.raises(KeyError, match="no features 'typo'"):
        module(batch, features=["a", "typo"] if on.rank else ["a", "b"])
    with pytest.raises(REFUSAL, match="differ in their calls.*with the features"):
        module(batch, features=["c"] if on.rank else ["a", "b"])
    assert module(batch, features=["a", "b"]).values.tolist() == [[1, 2]]


@on_ranks(2, kernels=["cpu"])
def test_compiled_code_refuses_what_eager_code_does(on):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    module = filled(on, {"a": 1.0, "b": 2.0}, 8, 1, "row")
    batch = {"a": ids(on, 0, 1), "b": ids(on, 7, 2)}
    with pytest.raises(ValueError, match=r"prefetched for \['a', 'b'\]"):
        compiled(lambda ahead: module(ahead, features=["b"]).values)(module.prefetch(batch))
    values = compiled(lambda batch: module(batch).values)
    with pytest.raises(ValueError, match="differ in their number of bags"):
        values(batch | {"a": ids(on, 0)} if on.rank else batch)
    assert values(batch).tolist() == [[1, 2]] * 2


@on_ranks(1, kernels=["cpu"])
def test_a_compiled_batch_may_read_its_keys_bags_from_a_tensor(on):
    """As TorchRec's does, so the compiler knows nothing about them."""
    module = filled(on, {"a": 1.0, "b": 2.0}, 8, 1, "row")

    def sums(values, strides, joined):
        lengths = torch.ones_like(values)
        out = module(KeyedJagged(["a", "b"], values, lengths, strides=strides.tolist()))
        return out.values.sum(0) if joined else torch.cat([out["a"].sum(0), out["b"].sum(0)])

    torch.compiler.reset()
    compiled = torch.compile(sums, backend="aot_eager", fullgraph=True)
    for a, b in [(2, 3), (4, 1), (3, 3)]:
        result = compiled(torch.arange(a + b), torch.tensor([a, b]), a == b)
        result.sum().backward()
        assert result.tolist() == [a, 2 * b]
