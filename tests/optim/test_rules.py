"""RowwiseAdam, FTRL, a first value for Adagrad's sums, and rules of a user's own."""

import copy
from unittest import mock

import pytest
import torch
from reference import FURTHER_OPTIMIZERS, OwnAdam, OwnRowwiseAdam, loss_of
from support import assert_close
from training import Training
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table, optim
from shardemb.optim import rows as row_optimizer

ADAM = {"lr": 0.1, "eps": 0.05}


def in_small_chunks():
    return mock.patch.dict(row_optimizer._MOST_BYTES, cpu=200, cuda=200)


def step(module, optimizer, ids):
    loss_of(module({"a": ids, "b": ids.flip(0)}).values).backward()
    optimizer.step()
    optimizer.zero_grad()


def ids_of(on, seed, rows=40):
    generator = torch.Generator().manual_seed(seed * 10 + on.rank)
    return torch.randint(rows, (9, 2), generator=generator).to(on.device)


@pytest.mark.parametrize("kind", FURTHER_OPTIMIZERS)
@on_ranks(1, 3)
def test_random_models_train_as_the_reference_does(on, kind):
    with in_small_chunks():
        for seed in range(3):
            training = Training(on, seed + len(kind), kind)
            training.step()
            training.step()


@pytest.mark.parametrize("where", ["dense", "keyed", "offloaded"])
@on_ranks(2)
def test_own_rules_are_the_built_in_ones_through_reshard_save_and_load(on, where, tmp_path):
    def build():
        options = {"dtype": torch.float64, "offload": tmp_path if where == "offloaded" else None}
        a = (
            KeyedTable("a", 8, min_count=2, **options)
            if where == "keyed"
            else Table("a", 40, 8, **options)
        )
        return EmbeddingCollection(
            [a, Table("b", 40, 8, **options)], "row", device=on.device, seed=1
        )

    for kinds, layout in (
        ((OwnAdam, optim.SparseAdam), "column"),
        ((OwnRowwiseAdam, optim.RowwiseAdam), "table"),
    ):
        results = []
        for kind in kinds:
            module = build()
            optimizer = kind(module.parameters(), **ADAM)
            with in_small_chunks():
                step(module, optimizer, ids_of(on, 0))
                shardemb.reshard(module, layout)
                step(module, optimizer, ids_of(on, 1))
            shardemb.save(tmp_path / "saved", module, [optimizer])
            module = build()
            optimizer = kind(module.parameters(), lr=9.0)
            shardemb.load(tmp_path / "saved", module, [optimizer])
            step(module, optimizer, ids_of(on, 2))
            results.append(shardemb.full_state_dict(module))
        torch.testing.assert_close(*results)


class Descent(optim.RowOptimizer):
    state_per_element, state_per_row, elementwise = ("a", "b"), ("seen",), True

    def update(self, rows, grad, state, group):
        state["seen"] += 1
        state["b"] += 2
        rows -= grad * group["lr"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@on_ranks(2)
def test_an_own_rule_rounds_and_tracks_changes_as_a_built_in_one(on, dtype, tmp_path):
    results = []
    for kind in (optim.SGD, Descent):
        tables = [Table("a", 40, 19, dtype=dtype), Table("b", 40, 300, dtype=dtype)]
        module = EmbeddingCollection(tables, {"a": "column", "b": "row"}, device=on.device, seed=1)
        optimizer = kind(module.parameters(), lr=2**-7)
        shardemb.track_changes(module)
        shardemb.export(tmp_path / "base", module)
        for seed in range(2):
            step(module, optimizer, ids_of(on, seed))
        shardemb.export(tmp_path / "delta", module, since=tmp_path / "base")
        results.append((shardemb.full_state_dict(module), (tmp_path / "delta").stat().st_size))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    state = optimizer.state[shardemb.table_parameters(module)[0]]
    seen = torch.cat([state["seen"]])
    assert state["step"] == 2 and seen.max() == 2 and not state["a"].any()
    assert torch.equal(torch.cat([state["b"]])[:, 18], 2 * seen)


@on_ranks(2, kernels=["cpu"])
def test_a_rule_of_whole_rows_refuses_columns_and_changes_nothing(on):
    table = shardemb.Embedding(6, 4, sharding="column")
    with pytest.raises(ValueError, match="cut by column, and OwnRowwiseAdam needs whole rows"):
        OwnRowwiseAdam(table.parameters(), **ADAM)
    shardemb.reshard(table, "row")
    optimizer = OwnRowwiseAdam(table.parameters(), **ADAM)
    with pytest.raises(ValueError, match="cut by column"):
        shardemb.reshard(table, "column")
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert table.local_shards()[0].values.shape == (3, 4)


@pytest.mark.parametrize(
    ("members", "kind", "message"),
    [
        ({"update": optim.RowOptimizer.update}, TypeError, "must define update"),
        ({"state_per_element": "momentum"}, TypeError, "tuples"),
        ({"state_per_row": ("step",)}, ValueError, "distinct names"),
        ({"update": lambda self, rows, grad, *_: rows - grad}, TypeError, "in place"),
        ({"update": lambda self, r, g, state, _: state.update(c=g)}, KeyError, "neither"),
        ({"update": lambda self, rows, *_: rows.zero_() / "x"}, TypeError, "str"),
    ],
)
def test_a_faulty_rule_is_named_and_leaves_the_table_as_it_was(members, kind, message):
    table = shardemb.Embedding(6, 4)
    before = table.full_weight()
    with pytest.raises(kind, match=message):
        optimizer = type("Faulty", (Descent,), members)(table.parameters(), lr=0.1)
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
    assert torch.equal(table.full_weight(), before)


def test_an_offloaded_table_takes_two_tensors_of_state(tmp_path):
    tables = EmbeddingCollection([Table("a", 9, 4, offload=tmp_path)])
    with pytest.raises(ValueError, match="allows 2 tensors of state, but Descent has 3"):
        Descent(tables.parameters(), lr=0.1)


def test_an_own_rule_has_schedulers_scalers_copies_and_any_options():
    table = shardemb.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False)
    optimizer = Descent(table.parameters(), 1.0, momentum=0.9, mode="any")
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        scaler.scale(table(torch.tensor([1])).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
    table, optimizer = copy.deepcopy((table, optimizer))
    optimizer.load_state_dict(optimizer.state_dict())
    assert table.weight[1].tolist() == [-1.25] * 2 and optimizer.state[table.weight]["seen"][1] == 2


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.RowwiseAdagrad])
@on_ranks(2)
def test_every_new_row_starts_at_the_initial_accumulator_value(on, kind):
    tables = [KeyedTable("a", 2, init_std=0.0), Table("b", 9, 2, init_std=0.0)]
    module = EmbeddingCollection(tables, "row", device=on.device)
    optimizer = kind(module.parameters(), lr=1.0, eps=0, initial_accumulator_value=3.0)
    (sums,) = (v for v in optimizer.state[shardemb.table_parameters(module)[1]].values() if v.dim())
    assert (torch.cat([sums]) == 3).all()
    ids = torch.tensor([[7], [8]], device=on.device)
    module.upsert("a", ids[0], torch.zeros(1, 2, device=on.device))
    module({"a": ids, "b": ids}).values.sum().backward()
    optimizer.step()
    assert module({"a": ids, "b": ids}).values.tolist() == [[-0.5] * 4] * 2


@on_ranks(1)
def test_ftrl_gives_zeros_and_no_nan_at_its_edges(on):
    table = shardemb.Embedding.from_pretrained(torch.ones(2, 3, device=on.device), freeze=False)
    optimizer = optim.FTRL(table.parameters(), lr=0.0, beta=0.0, l1=1.5)
    for rate, expected in ((0.0, [1, 1, 1]), (2.0, [0, 0, 2.25])):
        optimizer.param_groups[0]["lr"] = rate
        gradient = torch.tensor([[0.0, 1.0, -4.0]], device=on.device)
        table(torch.tensor([0], device=on.device)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        assert_close(table.full_weight(), torch.tensor([expected, [1, 1, 1]]).float())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: optim.FTRL(p, l1=-1), "l1 must be"),
        (lambda p: optim.FTRL([{"params": p, "weight_decay": 0.1}]), "FTRL doesn't support weight"),
        (
            lambda p: optim.Adagrad(p, initial_accumulator_value=-1),
            "initial_accumulator_value must",
        ),
        (lambda p: optim.RowwiseAdam([{"params": p, "initial_accumulator_value": 1}]), "doesn't"),
    ],
)
def test_bad_options_are_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build(list(shardemb.Embedding(4, 2).parameters()))
