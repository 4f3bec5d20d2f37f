"""Keyed tables: what tests/stateful/test_keyed_sequences.py doesn't draw."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from keyed_oracle import KEYS, RULES, Oracle, initial_rows, optimizer_for
from torch import nn
from workers import on_ranks

import shardemb
from shardemb import _C, EmbeddingCollection, Grid, KeyedTable, Table
from shardemb.keyed.key_map import KeyMap, positions_of
from shardemb.runtime import growing, memory

REAL = ["cpu", "cuda"]


def keyed(on, sharding="row", dim=4, **options):
    tables = EmbeddingCollection(
        [KeyedTable("t", dim, **options)], sharding, seed=1, device=on.device
    )
    return tables, shardemb.optim.Adagrad(tables.parameters(), lr=0.1)


def train(tables, optimizer, keys):
    tables({"t": torch.as_tensor(keys).to(tables.weight("t").device)})["t"].sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on_ranks(1, 2)
def test_keys_within_a_tables_rows_train_as_that_table_does(on, dtype):
    """Bit for bit, so initial rows and rounding noise go by the key, and not by its slot."""
    for sharding, rule in zip(("row", "column", "table", "column"), RULES, strict=True):
        specs = (
            Table("t", 40, 19, dtype=dtype, init_std=0.5),
            KeyedTable("t", 19, dtype=dtype, init_std=0.5),
        )
        pair = [EmbeddingCollection([spec], sharding, seed=3, device=on.device) for spec in specs]
        optimizers = [optimizer_for(rule, tables.parameters(), 0.1) for tables in pair]
        for step in range(3):
            ids = ((torch.arange(9 + on.rank) * (step + 7)) % 40).int().to(on.device)
            outputs = [tables({"t": ids})["t"] for tables in pair]
            assert torch.equal(*outputs)
            for rows, optimizer in zip(outputs, optimizers, strict=True):
                rows.backward((ids[:, None] / 4).expand_as(rows).to(dtype))
                optimizer.step()
                optimizer.zero_grad()
        fixed, state = map(shardemb.full_state_dict, pair)
        assert torch.equal(state["t.weight"], fixed["t.weight"][state["t.keys"]])


@on_ranks(2)
def test_initial_rows_depend_on_no_layout_and_a_lookup_stores_nothing(on):
    spec = KeyedTable("t", 40)
    found = []
    for sharding in ("row", "column", "table"):
        tables = EmbeddingCollection([spec], sharding, seed=0, device=on.device)
        found.append(torch.stack(list(initial_rows(tables, spec).values())))
        assert tables.num_keys("t") == 0
    assert all(torch.equal(rows, found[0]) for rows in found)
    assert len(found[0].unique()) == found[0].numel() and 0.9 < found[0].std() < 1.1


@pytest.mark.parametrize("comm_dtype", [None, torch.float16], ids=str)
@on_ranks(2)
def test_repeats_travel_once_and_only_those_that_reach_the_loss_count(on, comm_dtype):
    spec = KeyedTable("t", 16, features=["a", "b"], min_count=500)
    tables = EmbeddingCollection([spec], "row", device=on.device, comm_dtype=comm_dtype)
    optimizer = optimizer_for("SGD", tables.parameters())
    oracle = Oracle(spec, initial_rows(tables, spec), "SGD")
    tables.statistics(reset=True)
    keys = KEYS[:4] * 100 + [-1] * 150
    out = tables(dict.fromkeys("ab", torch.tensor(keys, device=on.device)))
    (out["a"] * out["b"].detach().sign()).sum().backward()
    optimizer.step()
    assert max(tables.statistics().bytes_sent) < 1200
    for key in keys:
        for _ in range(2):
            oracle.add_gradient([key], None, oracle.row(key).sign() / 2)
    oracle.has_gradient = True
    oracle.step()
    oracle.check(shardemb.full_state_dict(tables), 1e-3)
    assert list(oracle.rows) == [-1]


@on_ranks(2)
def test_keys_that_share_a_position_stay_apart(on):
    candidates = torch.arange(40_000)
    positions, order = positions_of(candidates).sort()
    at = int((positions[1:] == positions[:-1]).nonzero()[0])
    pair = order[at : at + 2].sort().values
    tables, _ = keyed(on, min_count=999)
    train(tables, optimizer_for("SGD", tables.parameters()), pair[[0] * 30 + [1] * 20 + [0] * 10])
    state = shardemb.full_state_dict(tables)
    assert torch.equal(state["t.waiting_keys"], pair) and state["t.waiting_counts"].tolist() == [
        80,
        40,
    ]


@on_ranks(2)
def test_long_accumulation_keeps_the_counts(on):
    tables, optimizer = keyed(on, "column", min_count=25)
    with mock.patch("shardemb.gradient.pending._LEAST_MERGED_BYTES", 0):
        for turn in range(20):
            keys = torch.tensor([-1, turn % 2, 7 + turn], device=on.device)
            tables({"t": keys})["t"].sum().backward()
    assert len(tables._engine.pending.total.gradients) < 8
    optimizer.step()
    state = shardemb.full_state_dict(tables)
    assert state["t.keys"].tolist() == [-1]
    assert state["t.waiting_counts"].tolist() == [20, 20] + [2] * 20


@on_ranks(2, kernels=REAL)
def test_a_step_that_the_scaler_skips_stores_and_counts_nothing(on):
    (tables, optimizer), scaler = keyed(on, min_count=3), shardemb.GradScaler(on.device.type, 4.0)
    for factor, counts in ((torch.inf, []), (1.0, [2])):
        rows = tables({"t": torch.tensor([5, 6, 6], device=on.device)})["t"]
        scaler.scale(rows.sum() * (factor if on.rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        state = shardemb.full_state_dict(tables)
        assert state["t.waiting_counts"].tolist() == counts
        assert len(state["t.keys"]) == int(state["t.steps"]) == len(counts)


@on_ranks(2, kernels=["simulated", "cuda"])
def test_a_prefetched_batch_that_ranks_disagree_on_stores_nothing(on):
    tables, optimizer = keyed(on, "column")
    batches = [tables.prefetch({"t": torch.tensor([key], device=on.device)}) for key in (1, 2)]
    tables(batches[on.rank])["t"].sum().backward()
    optimizer.step()
    assert tables.num_keys("t") == 0
    with pytest.raises(ValueError, match="ranks differ"):
        tables.check()


@on_ranks(2, kernels=REAL)
def test_compiled_code_follows_growth_and_passes_over_unused_features(on):
    def loss(batch):
        out = tables(batch)
        return (out["a"] * out["b"].detach()).sum(), out["c"].sum()

    torch.compiler.reset()
    specs = [KeyedTable("t", 4, features=["a", "b"]), KeyedTable("c", 4)]
    tables = EmbeddingCollection(specs, "row", device=on.device)
    eager, compiled = (
        copy.deepcopy(tables),
        torch.compile(loss, fullgraph=True, backend="aot_eager"),
    )
    optimizers = [optimizer_for("Adagrad", own.parameters()) for own in (tables, eager)]
    for step in range(4):
        keys = torch.arange(30, device=on.device) - 20 * step + on.rank
        batch = {"a": keys, "b": keys + 1000, "c": keys}
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled(batch)[0].backward()
        out = eager(batch)
        (out["a"] * out["b"].detach()).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*map(shardemb.full_state_dict, (tables, eager)), rtol=0, atol=0)
    assert (tables.num_keys("t"), tables.num_keys("c")) == (91, 0)
    tables.eval()
    assert compiled(batch)[1] == 0


@on_ranks(2)
def test_a_table_that_cannot_grow_on_one_rank_raises_on_all_and_changes_nothing(on):
    specs = [Table("fixed", 4, 4), KeyedTable("t", 4)]
    tables = EmbeddingCollection(specs, "row", device=on.device)
    twin = copy.deepcopy(tables)
    optimizers = [optimizer_for("SparseAdam", own.parameters()) for own in (tables, twin)]
    for own, optimizer in zip((tables, twin), optimizers, strict=True):
        for count in (9, 200):
            optimizer.step()
            optimizer.zero_grad()
            keys = torch.arange(count, device=on.device)
            own({"fixed": keys % 4, "t": keys}).values.sum().backward()
    before, zeros = shardemb.full_state_dict(tables), memory.zeros
    for failing in (0, 1, 1, 1, 1):  # each allocation in turn, since the earlier ones are kept

        def allocate(*arguments, calls=iter(range(99))):  # noqa: B008
            if on.rank == 1 and next(calls) == failing:  # noqa: B023
                raise torch.OutOfMemoryError("out of memory")
            return zeros(*arguments)

        with (
            mock.patch.object(memory, "zeros", allocate),
            pytest.raises(MemoryError, match="rank 1"),
        ):
            optimizers[0].step()
        torch.testing.assert_close(shardemb.full_state_dict(tables), before, rtol=0, atol=0)
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(*map(shardemb.full_state_dict, (tables, twin)), rtol=0, atol=0)


@on_ranks(1)
def test_a_large_tensor_grows_in_place_and_leaves_a_view_its_values(on):
    values = torch.arange(3 << 20, dtype=torch.float32).view(-1, 64).to(on.device)
    tensor = memory.zeros(values.shape, values.dtype, on.device).copy_(values)
    growing.grow(tensor, 2 * len(values), len(values))
    view = tensor[:-1]
    growing.grow(tensor, 3 * len(values), len(values))
    for grown in (tensor, view):
        assert torch.equal(grown[: len(values)], values) and not grown[len(values) :].any()
    allocator = (memory, "zeros") if tensor.is_cpu else (_C, "map_device_memory")
    with mock.patch.object(*allocator, side_effect=MemoryError), pytest.raises(MemoryError):
        growing.grow(tensor, 4 * len(values), len(values))
    assert len(tensor) == 3 * len(values) and torch.equal(tensor[: len(values)], values)


@pytest.mark.parametrize("stride", [1, 2**32, -(2**50)])
def test_the_map_finds_its_keys_as_it_grows_and_shrinks(device, stride):
    keys = (torch.arange(3000) * stride).to(device)
    known = KeyMap({"keys": keys[:0].clone()})
    for part in keys.split(700):
        known.reserve(len(part))
        known.columns["keys"][known.size :][: len(part)] = part
        known.add(len(part))
    assert known.find(keys).tolist() == list(range(3000))
    taken = (known.entries[:, 1] > 0).cpu()
    assert (~taken).nonzero()[:, 0].diff().max() < 200  # no long run of probes
    with known.removing() as (unwanted, _):
        unwanted[::3] = True
    slots = known.find(keys).view(-1, 3)
    assert (slots[:, 0] == -1).all() and known.size == 2000
    assert torch.equal(known.columns["keys"][slots[:, 1:]], keys.view(-1, 3)[:, 1:])


@on_ranks(2)
def test_freed_slots_are_used_again_and_statistics_show_each_ranks_keys(on):
    tables, optimizer = keyed(on, "column")
    sizes = []
    for step in range(4):
        train(tables, optimizer, torch.arange(100) + 100 * step)
        statistics = tables.statistics()
        sizes.append(statistics.memory_by_table["t"])
        assert statistics.keys_by_table == {"t": [100, 100]}
        assert tables.evict("t", keep=0) == 100
    assert sizes[0] == sizes[-1] and sizes[0][0] > 100 * (8 + 8 + 16)


@on_ranks(3)
def test_a_checkpoint_loads_on_another_number_of_ranks(on, tmp_path):
    (tables, optimizer), (group, _) = keyed(on, min_count=4), dist.new_subgroups(1)
    train(tables, optimizer, KEYS + KEYS[::2])
    shardemb.save(tmp_path, tables, optimizer)
    alone = EmbeddingCollection(
        [KeyedTable("t", 4, min_count=4, expected_keys=5)], group=group, device=on.device
    )
    shardemb.load(tmp_path, alone, loaded := shardemb.optim.Adagrad(alone.parameters()))
    train(tables, optimizer, [*KEYS, 99, 99, 99, 99])
    train(alone, loaded, [*KEYS, 99, 99, 99, 99])
    torch.testing.assert_close(*map(shardemb.full_state_dict, (alone, tables)))
    with pytest.raises(ValueError, match="keyed in only one"):
        shardemb.load(tmp_path, EmbeddingCollection([Table("t", 9, 4)], device=on.device))


@on_ranks(2)
def test_casts_and_the_meta_device(on):
    tables = EmbeddingCollection([KeyedTable("t", 4)], "row", device="meta").to_empty(
        device=on.device
    )
    optimizer = optimizer_for("Adagrad", tables.parameters())
    train(tables, optimizer, KEYS)
    before = shardemb.full_state_dict(tables)["t.weight"]
    tables({"t": torch.tensor([1], device=on.device)})["t"].sum().backward()
    tables.double()
    with pytest.raises(RuntimeError, match="'t' was lost when the table was moved or cast"):
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    train(tables.double(), optimizer, [77])
    state = shardemb.full_state_dict(tables)
    assert torch.equal(state["t.weight"][state["t.keys"] != 77], before.double())


@on_ranks(2, kernels=["cpu"])
def test_what_is_not_supported_is_refused_by_name(on):
    tables, optimizer = keyed(on)
    train(tables, optimizer, KEYS)
    before, specs, ids = shardemb.full_state_dict(tables), [KeyedTable("t", 4)], torch.tensor([1])
    twice = before | {"t.keys": before["t.keys"].clamp(max=0)}
    averaged = torch.optim.swa_utils.AveragedModel(tables)
    for error, message, attempt in [
        (ValueError, "'t' is keyed", lambda: EmbeddingCollection(specs, "replicate")),
        (
            ValueError,
            "one of its cells",
            lambda: shardemb.reshard(tables, Grid([10**6], [2, 2], [[0, 0]])),
        ),
        (ValueError, "can't be static", lambda: EmbeddingCollection(specs, static_shapes=True)),
        (RuntimeError, "keyed table", lambda: torch.optim.Adagrad(tables.parameters())),
        (TypeError, "no matrix", lambda: tables.full_weight("t")),
        (RuntimeError, "keyed table", lambda: tables.weight("t").norm()),
        (TypeError, "no matrix", lambda: tables.scores("t", torch.ones(4))),
        (RuntimeError, "keyed table", lambda: nn.init.normal_(tables.weight("t"))),
        (RuntimeError, "keyed table", lambda: nn.utils.parameters_to_vector(tables.parameters())),
        (RuntimeError, "keyed table", lambda: averaged.update_parameters(tables)),
        (
            RuntimeError,
            "autograd.grad",
            lambda: torch.autograd.grad(tables({"t": ids})["t"].sum(), tables.weight("t")),
        ),
        (ValueError, "idle_steps, keep or keys", lambda: tables.evict("t")),
        (
            ValueError,
            "rank 1: evict: keep must be at least 0",
            lambda: tables.evict("t", keep=-on.rank),
        ),
        (ValueError, "ranks differ in keep", lambda: tables.evict("t", keep=on.rank)),
        (
            TypeError,
            "not a KeyedTable",
            lambda: EmbeddingCollection([Table("t", 4, 4)]).num_keys("t"),
        ),
        (ValueError, "has a key twice", lambda: shardemb.load_full_state_dict(tables, twice)),
        (
            KeyError,
            "t.keys",
            lambda: shardemb.load_full_state_dict(tables, {"t.weight": before["t.weight"]}),
        ),
        (ValueError, "min_count must be from 1", lambda: KeyedTable("t", min_count=0)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    torch.testing.assert_close(shardemb.full_state_dict(tables), before, rtol=0, atol=0)
    shardemb.load_full_state_dict(tables, {"t.keys": ids, "t.weight": torch.ones(1, 4).half()})
    assert tables({"t": ids})["t"].tolist() == [[1] * 4] and tables.num_keys("t") == 1


def test_the_planner_gives_keyed_tables_room_and_never_replicates_them():
    from shardemb.cli.table_file import read_tables

    tables, _ = read_tables(
        b"name,rows,dim,keyed\nuser,40M,64,Yes\ncountry,200,64,true\nday,7,64,\n"
    )
    assert (
        tables[0] == KeyedTable("user", 64, expected_keys=40_000_000) and type(tables[2]) is Table
    )
    plan = shardemb.make_plan(tables, 4, batch_size=8192, memory="4GB")
    assert plan["country"].owners is not None and plan["day"].owners is None
    assert shardemb.Plan.from_json(plan.to_json()) == plan
    with pytest.raises(ValueError, match="don't fit"):
        shardemb.make_plan(tables, 4, batch_size=8192, memory="3GB")


@on_ranks(1, 2)
def test_a_lookup_counts_once_however_many_backward_passes_go_through_it(on):
    tables, optimizer = keyed(on, features=["a", "b"], min_count=9 * on.size)
    twin = copy.deepcopy(tables)
    keys, offsets = torch.tensor([5, 5, 7, 5], device=on.device), torch.arange(4, device=on.device)

    def losses(module):
        weights = torch.ones(4, device=on.device, requires_grad=True)
        out = module({"a": keys, "b": (keys, offsets, weights)})
        return weights, [out["a"].sum(), (out["a"] * out["b"]).sum(), out["b"].square().sum()]

    def counts():
        return [n // on.size for n in shardemb.full_state_dict(tables)["t.waiting_counts"].tolist()]

    other = shardemb.optim.Adagrad(twin.parameters(), lr=0.1)
    for merges in (False, True):
        (weights, apart), (expected, together) = losses(tables), losses(twin)
        apart[1].backward(retain_graph=True)
        optimizer.zero_grad()  # so that this pass has counted nothing
        weights.grad = None
        for loss in apart:
            loss.backward(retain_graph=True)
            if merges:
                shardemb.clip_grad_norm_(tables.parameters(), 1e9)
        sum(together).backward()
        torch.testing.assert_close(weights.grad, expected.grad)
        for own in (optimizer, other):
            own.step()
            own.zero_grad()
        assert counts() == ([4] if merges else [6, 2])
    torch.testing.assert_close(*map(shardemb.full_state_dict, (tables, twin)))


@on_ranks(1, 2)
def test_steps_that_leave_a_table_out_make_none_of_its_keys_idle(on):
    specs = [KeyedTable("t", 4), KeyedTable("other", 4)]
    tables = EmbeddingCollection(specs, "row", device=on.device)
    optimizer = shardemb.optim.Adagrad(tables.parameters())
    batch = dict.fromkeys(["t", "other"], torch.arange(5, device=on.device))
    for features in (None, ["other"], ["other"], ["other"]):
        tables(batch, features).values.sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert tables.evict("t", idle_steps=2) == 0


@on_ranks(2)
def test_ranks_that_differ_in_their_mode_are_refused(on):
    (tables, _), batch = keyed(on, "column"), {"t": torch.tensor([3], device=on.device)}
    ahead = tables.prefetch(batch)
    tables.train(on.rank == 0)
    for given in (batch, ahead):
        with pytest.raises(RuntimeError, match=r"rank 1 is in .* in eval\(\) mode"):
            tables(given)["t"]
            tables.check()
    assert not tables.eval()(batch)["t"].any()


@on_ranks(1, 2)
def test_a_step_takes_the_lookups_slots_unless_the_table_has_changed(on):
    keys, runs = torch.arange(40, device=on.device), []
    for between in ("nothing", "no map", "evict", "evict first"):
        tables, optimizer = keyed(on, "row")
        for old in (keys[:20], keys[20:]):
            train(tables, optimizer, old)
        if between == "evict first":
            tables.evict("t", keep=20)
        tables({"t": keys[15:]})["t"].sum().backward()
        if between == "evict":  # the keys that stay move into the first slots
            tables.evict("t", keep=20)
        if between == "no map":  # a second search would take every key for a new one
            tables._tables[0].stored.entries.zero_()
        optimizer.step()
        runs.append(dict(shardemb.full_state_dict(tables)))
    torch.testing.assert_close(runs[::2], runs[1::2], rtol=0, atol=0)
