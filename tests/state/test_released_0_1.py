"""What release 0.1 wrote still loads, and trains on as the unsharded model does."""

import copy
import pickle
import re

import pytest
import released
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from released import (
    ALL_STEPS,
    CASES_OF,
    RECORDED_STEPS,
    another_layout,
    assert_state,
    assert_trains_on,
)
from support import ROOT
from workers import on_ranks

import shardemb
from shardemb import Grid, migrate

FORMAT = {version: released.DATA / f"format_{version}" for version in CASES_OF}
both_formats = pytest.mark.parametrize("version", FORMAT)


def test_the_keyed_samples_have_keys_that_wait_and_are_stored_later():
    saved, last = (released.expected_state("keyed_row", n) for n in (RECORDED_STEPS, ALL_STEPS))
    assert saved["user.keys"].tolist() == [-7, 0, 2**63 - 1]
    assert saved["user.waiting_keys"].tolist() == [-(2**63), 5, 11, 2**40]
    assert last["user.keys"].tolist() == [-(2**63), -7, 0, 5, 11, 13, 2**63 - 1]
    assert last["user.waiting_keys"].tolist() == [17, 19, 2**40]


@on_ranks(1, 2, kernels=["cpu"])
@both_formats
def test_pickled_modules_and_optimizers(on, version):
    runs = migrate.load(FORMAT[version] / f"modules_{on.rank}_of_{on.size}.pt")
    assert list(runs) == CASES_OF[version]
    for case, (model, optimizers) in runs.items():
        assert list(model.state_dict()) == list(released.sharded(case, on.size)[0].state_dict())
        assert_trains_on(case, model, optimizers)
        shardemb.reshard(model, another_layout(case), optimizers)
        assert_state(case, shardemb.full_state_dict(model), ALL_STEPS)
    if version == 2:
        assert isinstance(runs["subclass"][0], released.ScaledEmbedding)
        assert runs["fused"][0].weights[0] is runs["fused"][0][0].weight


@on_ranks(1, 2, kernels=["cpu"])
def test_pickled_data_parallel_wrappers(on):
    for name, (case, _) in released.WRAPPED.items():
        model, optimizers = migrate.load(FORMAT[2] / f"wrapped_{name}_{on.rank}_of_{on.size}.pt")
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel) == (on.size > 1)
        assert_trains_on(case, model, optimizers)


@on_ranks(2, kernels=["cpu"])
def test_a_pickle_with_its_own_classes_views_and_the_optimizers_first(on):
    optimizers, model = migrate.load(FORMAT[2] / f"own_classes_{on.rank}_of_2.pt")
    released.train("head", model, optimizers, range(RECORDED_STEPS, ALL_STEPS))
    optimizers, plain = released.viewing(is_sharded=False)
    released.train("head", plain, optimizers, range(ALL_STEPS))
    torch.testing.assert_close(shardemb.full_state_dict(model), plain.state_dict())


@on_ranks(2, kernels=["cpu"])
def test_a_pickle_opens_only_on_the_rank_that_wrote_it(on):
    with pytest.raises(RuntimeError, match="sharded for rank 0 of 2, but are used by rank 1 of 2"):
        migrate.load(FORMAT[2] / "modules_0_of_2.pt")
    with pytest.raises(FileNotFoundError, match="rank 1"):
        migrate.load(FORMAT[2] / ("absent.pt" if on.rank else "modules_0_of_2.pt"))


def test_a_pickle_of_this_release_opens_too(tmp_path):
    run = released.sharded("combined", 1)
    released.train("combined", *run, range(RECORDED_STEPS))
    for is_zip in (True, False):
        torch.save(run, tmp_path / "run.pt", _use_new_zipfile_serialization=is_zip)
        assert_trains_on("combined", *migrate.load(tmp_path / "run.pt"))


@on_ranks(1, 2, kernels=["cpu"])
@both_formats
def test_state_dicts(on, version):
    saved = torch.load(FORMAT[version] / f"state_dicts_{on.rank}_of_{on.size}.pt")
    assert list(saved) == CASES_OF[version]
    for case, (state, *states) in saved.items():
        for layout in (None, another_layout(case))[: on.size]:
            model, optimizers = released.sharded(case, on.size, layout)
            migrate.load_state_dicts(model, state, optimizers, copy.deepcopy(states))
            assert_trains_on(case, model, optimizers)


@on_ranks(2, kernels=["cpu"])
def test_the_state_dicts_of_one_rank_load_on_two(on):
    saved = torch.load(FORMAT[2] / "state_dicts_0_of_1.pt")
    for case in ("collection", "keyed_column", "head"):
        model, optimizers = released.sharded(case, on.size, another_layout(case))
        migrate.load_state_dicts(model, saved[case][0], optimizers, saved[case][1:])
        assert_trains_on(case, model, optimizers)


@on_ranks(2, kernels=["cpu"])
def test_state_dicts_that_are_not_the_whole_model_change_nothing(on):
    by_rank = [torch.load(FORMAT[2] / f"state_dicts_{rank}_of_2.pt") for rank in range(2)]
    for case in ("head", "keyed_row"):
        (state, *states), first = by_rank[on.rank][case], by_rank[0][case]
        model, optimizers = released.sharded(case, on.size)
        before = shardemb.full_state_dict(model)
        for error, message, *given in (
            (ValueError, "parts of table .* don't make up", first[0], states),
            (ValueError, "parts of .*optimizer's state .* don't make up", state, first[1:]),
            (ValueError, "1 optimizers, but 0 states", state, []),
            (
                KeyError,
                r"rank 1: .*\['other'\]",
                state | {"other": 1} if on.rank else state,
                states,
            ),
            (KeyError, "not the state dict that shardemb 0.1 made", before, states),
        ):
            with pytest.raises(error, match=message):
                migrate.load_state_dicts(model, given[0], optimizers, given[1])
        torch.testing.assert_close(shardemb.full_state_dict(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("strict", [True, False])
@both_formats
def test_load_state_dict_refuses_the_old_keys(version, strict):
    for case, (state, *_) in torch.load(FORMAT[version] / "state_dicts_0_of_1.pt").items():
        with pytest.raises(RuntimeError, match="shardemb.migrate.load_state_dicts"):
            released.sharded(case, 1)[0].load_state_dict(state, strict=strict)


def test_our_optimizers_refuse_one_ranks_old_state():
    _, state = torch.load(FORMAT[2] / "state_dicts_0_of_2.pt")["bag"]
    with pytest.raises(RuntimeError, match="shardemb.migrate.load_state_dicts"):
        released.sharded("bag", 1)[1][0].load_state_dict(state)


@on_ranks(2, kernels=["cpu"])
def test_state_dicts_in_the_layout_that_the_released_planner_chose(on):
    state, *states = torch.load(FORMAT[1] / f"planned_{on.rank}_of_2.pt")
    resumed, unbroken = released.planned(), released.planned()
    migrate.load_state_dicts(resumed[0], state, resumed[1:], states)
    released.train_planned(*resumed, range(RECORDED_STEPS, ALL_STEPS))
    released.train_planned(*unbroken, range(ALL_STEPS))
    torch.testing.assert_close(*(shardemb.full_state_dict(run[0]) for run in (resumed, unbroken)))


@on_ranks(1, 2, 3, kernels=["cpu"])
def test_folders_of_dcp_save(on):
    for size, case in ((size, c) for size, cases in released.DCP_FOLDERS.items() for c in cases):
        model, optimizers = released.sharded(case, on.size, another_layout(case))
        folder = FORMAT[2] / f"dcp_{case}_of_{size}"
        states = [folder / "optimizer"]
        if case == "keyed_row":
            # The release kept only one rank's optimizer state for a keyed table in such a folder.
            with pytest.raises(
                ValueError, match="only one rank's optimizer state for table 'user'"
            ):
                migrate.load_state_dicts(model, folder / "model", optimizers, states)
            if on.size < size:
                migrate.load_state_dicts(model, folder / "model")
                assert_state(case, shardemb.full_state_dict(model), RECORDED_STEPS)
                continue
            _, *states = torch.load(FORMAT[2] / f"state_dicts_{on.rank % size}_of_{size}.pt")[case]
        migrate.load_state_dicts(model, folder / "model", optimizers, states)
        assert_trains_on(case, model, optimizers)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_entries_of_one_folder_of_dcp_save(tmp_path):
    state, adam = torch.load(FORMAT[2] / "state_dicts_0_of_1.pt")["static"]
    dcp.save({"model": state, "optimizers": [adam]}, checkpoint_id=tmp_path)
    model, [optimizer] = released.sharded("static", 1, "row")
    with pytest.raises(KeyError, match=r"no entry 'net', but has \['model', 'optimizers'\]"):
        migrate.load_state_dicts(model, tmp_path / "net")
    migrate.load_state_dicts(model, tmp_path / "model", optimizer, f"{tmp_path}/optimizers/0")
    assert_trains_on("static", model, [optimizer])


@on_ranks(1, 2, kernels=["cpu"])
@both_formats
def test_checkpoints(on, version):
    folders = {f"checkpoint_{case}": case for case in CASES_OF[version]}
    if version == 2:
        folders |= {f"one_rank_checkpoint_{case}": case for case in released.ONE_RANK_CHECKPOINTS}
    for folder, case in folders.items():
        model, optimizers = released.sharded(case, on.size, another_layout(case))
        assert shardemb.load(FORMAT[version] / folder, model, optimizers) == {"case": case}
        assert_trains_on(case, model, optimizers)


def tolerance_of(form):
    """Int8 is off by up to 1/510 of a row's range, and an output sums a few values."""
    return {"rtol": 0, "atol": 0.02 if form else 1e-5}


@pytest.mark.parametrize("size", [1, 2])
def test_exports(size):
    for case, form in released.SERVED:
        name = f"export_{case}_{form or 'float'}_of_{size}.safetensors"
        state = safetensors.torch.load_file(FORMAT[2] / name)
        packed = [key for key, value in state.items() if value.dtype == torch.uint8]
        assert bool(packed) == (form == "int8")
        state |= {key: torch.ops.quantized.embedding_bag_byte_unpack(state[key]) for key in packed}
        expected = released.expected_state(case, RECORDED_STEPS)
        torch.testing.assert_close(state, expected, **tolerance_of(form))
        if not packed:
            model = released.sharded(case, 1)[0]
            shardemb.load_full_state_dict(model, state)
            assert_state(case, shardemb.full_state_dict(model), RECORDED_STEPS)


def served_batch_and_outputs(case):
    ids = released.ids_of(0)
    if case == "keyed_row":
        state = released.expected_state(case, RECORDED_STEPS)
        # The last key is only waiting, so it reads as zeros.
        keys = torch.cat([state["user.keys"], state["user.waiting_keys"][:1]])
        rows = torch.cat([state["user.weight"], torch.zeros(1, 4)])
        return {"user": keys, "a": torch.arange(4)}, {"user": rows, "a": state["a.weight"][:4]}
    batch = {"a": ids, "b-c": ids} if case == "collection" else ids
    return batch, released.unsharded(case, RECORDED_STEPS)(batch)


@pytest.mark.parametrize("size", [1, 2])
def test_pickled_plain_copies(size):
    copies = migrate.load(FORMAT[2] / f"plain_copies_of_{size}.pt")
    assert list(copies) == released.SERVED
    for (case, form), plain in copies.items():
        batch, expected = served_batch_and_outputs(case)
        outputs = dict(plain(batch).items()) if isinstance(batch, dict) else plain(batch)
        torch.testing.assert_close(outputs, expected, **tolerance_of(form))


def test_a_plan_file():
    plan = shardemb.Plan.load(FORMAT[2] / "plan.json")
    grids = {
        "a": Grid([7], [4], None),
        "b": Grid([5000], [8], [[0]]),
        "user": Grid([2048], [4], [[1]]),
    }
    assert plan == shardemb.Plan(grids, 2)


@on_ranks(1, 2, kernels=["cpu"])
def test_a_seed_gives_the_same_initial_values(on):
    expected = torch.load(FORMAT[1] / "initial_values.pt")
    torch.testing.assert_close(released.initial_values("column"), expected, rtol=0, atol=0)


@both_formats
def test_other_pickled_objects(version):
    objects = migrate.load(FORMAT[version] / "objects.pickle")
    assert objects["values"] == released.values()
    assert str(shardemb.Plan.from_json(objects["plan"].to_json())) == str(objects["plan"])
    assert objects["statistics"].ids_by_table == {"embedding": [12]}
    expected = released.expected_state("embedding", RECORDED_STEPS)["weight"]
    torch.testing.assert_close(objects["shards"][0].values, expected)
    assert objects["scaler"].scale(torch.tensor(1.0)) == 4
    tables = shardemb.EmbeddingCollection([shardemb.Table("a", 7, 4)])
    weight = tables.full_weight("a")
    expected = torch.stack([weight[6], weight[0] + weight[2]])
    torch.testing.assert_close(tables(objects["batch"])["a"], expected)
    if version == 2:
        assert objects["tables"] == released.planned_tables()
        assert objects["keyed statistics"].keys_by_table == {"user": [3]}


def test_only_migrate_knows_the_old_paths(tmp_path):
    (path := tmp_path / "class.pickle").write_bytes(b"cshardemb.ops.pack_layout\nPackLayout\n.")
    assert migrate.load(path) is shardemb.PackLayout
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(path.read_bytes())
    sources = (p for p in ROOT.glob("shardemb/**/*.py") if p.parent.name != "migrate")
    importing = re.compile(r"^\s*(from|import) .*\bmigrate\b", re.MULTILINE)
    assert [p for p in sources if importing.search(p.read_text())] == []
