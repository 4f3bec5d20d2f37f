"""`shardemb.prefetch` of a loader."""

import collections
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table

Named = collections.namedtuple("Named", ["dense", "sparse"])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    dense: list
    sparse: dict


def batches(on, count):
    ids = [(torch.arange(4) * (step + 1) + on.rank) % 9 for step in range(count)]
    return [{"a": own, "b": own} for own in ids]


def test_two_collections_take_two_parts_of_a_named_tuple_that_the_loop_moves():
    first, second = (EmbeddingCollection([Table(name, 9, 4)]) for name in "ab")
    batch = dict.fromkeys("ab", torch.arange(3))
    items = shardemb.prefetch([Named(batch, batch)], first, key=0, features=["a"])
    (item,) = shardemb.prefetch(items, second, key="sparse", features=["b"])
    assert torch.equal(first(item.dense.to("cpu"))["a"], first.weight("a")[:3])
    assert torch.equal(second(item.sparse)["b"], second.weight("b")[:3])


@pytest.mark.parametrize("depth", [0, 1, 5])
@on_ranks(1, 2)
def test_it_trains_as_the_bare_loader_does(on, depth):
    states, taken = [], []

    def loader():
        for batch in batches(on, 4):
            taken.append(batch)
            yield batch

    for ahead in (False, True):
        specs = [Table("a", 9, 4), KeyedTable("b", 4)]
        tables = EmbeddingCollection(specs, "row", seed=0, device=on.device)
        optimizer = shardemb.optim.Adagrad(tables.parameters(), 0.1)
        items = shardemb.prefetch(loader(), tables, depth=depth) if ahead else batches(on, 4)
        for step, batch in enumerate(items):
            assert len(taken) == ahead * min(4, step + 1 + depth)
            tables(batch).values.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        states.append(shardemb.full_state_dict(tables))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@on_ranks(1)
def test_an_item_is_copied_with_its_tensors_on_the_device(on):
    tables = EmbeddingCollection([Table("a", 9, 4)], device=on.device)
    (sparse,), dense = batches(on, 1), [torch.ones(2), "text"]
    expected = tables(sparse, ["a"]).values
    for kind in (dict, collections.OrderedDict, Named, Frozen, SimpleNamespace, tuple):
        item = (dense, sparse) if kind is tuple else kind(dense=dense, sparse=sparse)
        key = 1 if kind is tuple else "sparse"
        (given,) = shardemb.prefetch([item], tables, key=key, features=["a"])

        def parts(own):
            names = "dense", "sparse"
            if isinstance(own, dict | tuple):
                return list(own.values() if isinstance(own, dict) else own)
            return [getattr(own, name) for name in names]

        (numbers, text), sent = parts(given)
        assert (type(given), numbers.device, text) == (kind, on.device, "text")
        assert torch.equal(tables(sent).values, expected) and parts(item)[1] is sparse


@pytest.mark.parametrize("static", [False, True])
@on_ranks(2)
def test_a_loader_that_ends_early_or_raises_stops_every_rank(on, static):
    specs = [Table(name, 9, 4) for name in "ab"]
    tables = EmbeddingCollection(specs, "row", device=on.device, static_shapes=static)

    def run(loader, **options):
        return len([tables(item).values for item in shardemb.prefetch(loader, tables, **options)])

    def broken():
        yield from batches(on, 2 - on.rank)
        if on.rank:
            raise OSError("the file is gone")

    with pytest.raises(RuntimeError, match="shardemb.lockstep"):
        run(batches(on, 2 + on.rank))
    with pytest.raises(OSError if on.rank else RuntimeError, match="the file is gone"):
        run(broken())
    with pytest.raises(KeyError, match=r"has the parts \['a', 'b'\], and no 'c'"):
        run(batches(on, 1), key="c")
    assert run(shardemb.lockstep(batches(on, 2 + on.rank), batches(on, 1)[0])) == 3
    with pytest.raises(ValueError, match="depth"):
        shardemb.prefetch([], tables, depth=-1)
    with pytest.raises(TypeError, match="not a Linear"):
        shardemb.prefetch([], torch.nn.Linear(1, 1))
