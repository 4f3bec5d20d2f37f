"""A server that applies deltas has what a whole export has, bit for bit."""

import copy
import pickle
import random
import threading

import pytest
import safetensors.torch
import torch
from days import DIM, ROWS, Days
from gpu_training import Run, warm_up
from workers import GPUS, on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table

CPU = ["cpu"]


def tracked(on, folder, *arguments, **options):
    days = Days(on, folder, *arguments, **options)
    days.train(2)
    shardemb.track_changes(days.model)
    days.serve()
    return days


@pytest.mark.parametrize(
    ("sharding", "quantize"), [("row", None), ("column", "int4"), ("table", "float16")]
)
@on_ranks(1, 2)
def test_a_delta_has_the_changed_rows_and_no_others(on, sharding, quantize, tmp_path):
    days = tracked(on, tmp_path, sharding, quantize)
    days.model(torch.tensor([5, 5, 390 - on.rank] * 2, device=on.device)).sum().backward()
    days.optimizer.step()
    days.model.zero_grad()
    delta, ids = days.follow(), sorted({5, 390, 391 - on.size})
    for table in ("tables.item", "tables.half", "words"):
        assert delta[f"{table}.weight/ids"].tolist() == ids
    assert delta["tables.user.weight/ids"].tolist() == [n * 2**40 - 1 for n in ids]

    went = days.model.tables.evict("user", keep=2)
    delta = days.follow()
    assert len(delta["tables.user.weight/removed"]) == went > 0
    assert all(len(values) == 0 for key, values in delta.items() if key.endswith("/rows"))


def _write(days, kind, number):
    tables, weight = days.model.tables, days.model.tables.weight("item")
    keys = torch.arange(number, ROWS, 37) * 2**40 - 1
    with torch.no_grad():
        if kind == "evict":
            tables.evict("user", keep=number % 9, keys=keys)
        elif kind == "upsert":
            tables.upsert("user", keys, torch.full((len(keys), DIM), float(days.on.rank)))
        elif kind == "reshard":
            shardemb.reshard(days.model, ("row", "column", "table")[number % 3])
        elif kind == "scale":
            weight.mul_(0.5)
        elif kind == "assign":
            weight[number] = 7.0
        elif kind == "data":
            weight.data.add_(1)
        elif kind == "init":
            torch.nn.init.normal_(days.model.words.weight)
        elif kind == "renorm":
            days.model.words(torch.tensor([number], device=days.on.device))
        elif kind == "reset":
            tables.reset_parameters()
        elif kind == "shards":
            for shard in tables.local_shards("item"):
                shard.values.add_(1)
        else:
            shardemb.save(days.folder / "checkpoint", days.model)


WRITES = "evict upsert reshard scale assign data init renorm reset shards save".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@on_ranks(1, 2, 3, kernels=CPU)
def test_any_writes_between_deltas_reach_the_server(on, seed, tmp_path):
    days, draw = tracked(on, tmp_path, quantize=(None, "int8")[seed]), random.Random(seed)
    for kind in draw.sample(WRITES, len(WRITES)):
        days.train(draw.randrange(2))
        _write(days, kind, draw.randrange(30))
        if seed:
            days.train(draw.randrange(2))
            _write(days, draw.choice(WRITES[:3]), draw.randrange(30))
        days.follow()


@pytest.mark.parametrize("rule", [torch.optim.SGD, torch.optim.Adam])
@on_ranks(2, kernels=CPU)
def test_torchs_optimizers_and_a_softmax_change_every_row(on, rule, tmp_path):
    words = shardemb.Embedding(30, 4, sharding="row")
    shardemb.track_changes(words)
    for optimizer in (rule(words.parameters(), 0.1), shardemb.optim.SGD(words.parameters(), 0.1)):
        plain = shardemb.unshard(words)
        shardemb.export(tmp_path / "base", words)
        words.cross_entropy(torch.ones(2, 4), torch.tensor([1, 2])).backward()
        optimizer.step()
        optimizer.zero_grad()
        shardemb.export(tmp_path / "delta", words, since=tmp_path / "base")
        shardemb.apply_delta(plain, tmp_path / "delta")
        assert torch.equal(plain.weight, words.full_weight())


@on_ranks(2, 3)
def test_a_job_in_another_layout_goes_on_from_the_export_beside_its_checkpoint(on, tmp_path):
    days = Days(on, tmp_path, "column")
    days.train(2)
    days.serve()
    for sharding, offload in (("row", tmp_path), ("table", None)):
        shardemb.save(tmp_path / "run", days.model, days.optimizer)
        days.start(sharding, offload=offload)
        shardemb.load(tmp_path / "run", days.model, days.optimizer)
        shardemb.track_changes(days.model)
        days.train()
        assert 0 < len(days.follow()["tables.item.weight/ids"]) <= 6 * on.size


@on_ranks(1, 2, kernels=CPU)
def test_the_files_of_a_run_that_was_rolled_back_are_no_bases(on, tmp_path):
    days = tracked(on, tmp_path)
    earlier = days.last
    days.train()
    shardemb.save(tmp_path / "run", days.model, days.optimizer)
    beside = days.export()
    days.train()
    days.follow()
    shardemb.load(tmp_path / "run", days.model, days.optimizer)
    days.train()
    for file in (earlier, days.last):
        with pytest.raises(ValueError, match="are not known, so export it whole"):
            days.export(since=file)
    delta = days.export(since=beside)
    with pytest.raises(ValueError, match="out of order"):
        shardemb.apply_delta(days.copy, delta)
    state = safetensors.torch.load_file(beside)
    shardemb.apply_delta(state, delta, onto=beside)
    days.dict, days.copy = state, shardemb.unshard(days.model)
    days.assert_served(safetensors.torch.load_file(days.export()))


@on_ranks(1, kernels=CPU)
def test_each_of_the_last_eight_exports_is_a_base(on, tmp_path):
    days = tracked(on, tmp_path)
    for number in range(8):
        days.train()
        days.model.tables.evict("user", keep=10 + number)
        days.export()
    base = days.files[1]
    with pytest.raises(ValueError, match="last 8 exports"):
        days.export(since=days.files[0])
    days.train()
    days.copy = copy.deepcopy(days.copy)
    days.dict = safetensors.torch.load_file(base)
    days.copy.load_state_dict(days.dict)
    delta = days.export(since=base)
    with pytest.raises(ValueError, match="with onto="):
        shardemb.apply_delta(days.copy, delta)
    for target in (days.copy, days.dict):
        shardemb.apply_delta(target, delta, onto=base)
    days.assert_served(safetensors.torch.load_file(days.export()))


@on_ranks(2, kernels=CPU)
def test_a_base_that_does_not_fit_is_refused_on_every_rank(on, tmp_path):
    days = Days(on, tmp_path)
    base = days.export()
    days.train()
    with pytest.raises(ValueError, match="call shardemb.track_changes"):
        days.export(since=base)
    shardemb.track_changes(days.model)
    with pytest.raises(ValueError, match="are not known"):
        days.export(since=base)
    base = days.export()
    with pytest.raises(ValueError, match="quantize=None, not 'int8'"):
        shardemb.export(tmp_path / "delta", days.model, since=base, quantize="int8")
    with pytest.raises(ValueError, match="another model"):
        shardemb.export(tmp_path / "delta", days.model.tables, since=base)
    with pytest.raises(FileNotFoundError, match="missing"):
        days.export(since=tmp_path / "missing")
    if on.rank == 0:
        safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "foreign")
    with pytest.raises(ValueError, match="another program's file"):
        days.export(since=tmp_path / "foreign")
    assert not (tmp_path / "delta").exists()


@on_ranks(1, kernels=CPU)
def test_a_delta_out_of_order_or_damaged_changes_nothing(on, tmp_path):
    days = tracked(on, tmp_path)
    before, base = copy.deepcopy(days.dict), days.last
    days.train()
    first = days.export(since=base)
    days.train()
    second, data = days.export(since=first), first.read_bytes()

    def refused(path, match):
        for target, onto in ((days.copy, None), (days.dict, base)):
            with pytest.raises(ValueError, match=match):
                shardemb.apply_delta(target, path, onto=onto)

    refused(second, "out of order")
    refused(base, "a whole export")
    draw, bad = random.Random(0), tmp_path / "bad"
    for length in (0, 5, 8, 100, len(data) - 1, len(data) + 1):
        bad.write_bytes((data + b"x")[:length])
        refused(bad, "bad is (damaged|truncated|no)")
    header = 8 + int.from_bytes(data[:8], "little")
    named = data.index(b'"state"')
    for at in (*draw.sample(range(header, len(data)), 20), named + 12, data.index(b'"base"') + 12):
        bad.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        refused(bad, "damaged")
    bad.write_bytes(data.replace(b"delta 1", b"delta 9"))
    refused(bad, "upgrade shardemb")
    with pytest.raises(ValueError, match="with onto="):
        shardemb.apply_delta(days.dict, first)
    with pytest.raises(ValueError, match="other dense values"):
        shardemb.apply_delta(days.dict, second, onto=first)
    with pytest.raises(TypeError, match="not a sharded Model"):
        shardemb.apply_delta(days.model, first)
    days.assert_served(before)

    for path, onto in ((first, base), (second, first)):
        days.copy = pickle.loads(pickle.dumps(days.copy))
        shardemb.apply_delta(days.copy, path)
        shardemb.apply_delta(days.dict, path, onto=onto)
    with pytest.raises(ValueError, match="applied already"):
        shardemb.apply_delta(days.copy, second)
    days.assert_served(safetensors.torch.load_file(days.export()))


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_copy_tells_its_own_lookups_and_moves_from_other_values(max_norm, tmp_path):
    words, ids = shardemb.Embedding(40, 6, max_norm=max_norm), torch.arange(40)
    optimizer = shardemb.optim.SGD(words.parameters(), 0.1)
    shardemb.track_changes(words)
    copies = [shardemb.unshard(words) for _ in range(5)]
    shardemb.export(tmp_path / "0", words)
    for day in (1, 2):
        words(ids[:3]).sum().backward()
        optimizer.step()
        shardemb.export(tmp_path / f"{day}", words, since=tmp_path / f"{day - 1}")
    copies[0].load_state_dict({"weight": torch.randn(40, 6)})
    copies[1].weight.data = torch.randn(40, 6)
    copies[2].load_state_dict({"weight": torch.randn(40, 6)})
    for changed in (*copies[:2], copy.deepcopy(copies[2])):
        with pytest.raises(ValueError, match="with onto="):
            shardemb.apply_delta(changed, tmp_path / "1")
    with pytest.raises(TypeError, match="scripted"):
        shardemb.apply_delta(torch.jit.script(copies[3]), tmp_path / "1")
    for day in (1, 2):
        copies[4].double().float()(ids)
        shardemb.apply_delta(torch.compile(copies[4]), tmp_path / f"{day}")
    torch.testing.assert_close(copies[4](ids), words(ids))


@on_ranks(1, 2, kernels=GPUS)
def test_the_steps_of_a_cuda_graph_are_noted(on, tmp_path):
    run = Run(on, "Adagrad")
    shardemb.track_changes(run.module)
    warm_up(on, run.step, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run.step()
    plain = shardemb.unshard(run.module)
    shardemb.export(tmp_path / "0", run.module)
    for day in (1, 2):
        run.refill()
        graph.replay()
        shardemb.export(tmp_path / f"{day}", run.module, since=tmp_path / f"{day - 1}")
        shardemb.apply_delta(plain, tmp_path / f"{day}")
        expected = dict(shardemb.full_state_dict(run.module))
        torch.testing.assert_close(dict(plain.state_dict()), expected, rtol=0, atol=0)


def test_a_reader_never_sees_half_a_row(tmp_path):
    tables = EmbeddingCollection([Table("a", 3000, 64), KeyedTable("b", 64)])
    shardemb.track_changes(tables)
    ids = torch.arange(3000)
    for day in range(8):
        torch.nn.init.constant_(tables.weight("a"), day)
        tables.upsert("b", ids - day, torch.full((3000, 64), float(day)))
        since = tmp_path / f"{day - 1}" if day else None
        shardemb.export(tmp_path / f"{day}", tables, since=since)
        plain = plain if day else shardemb.unshard(tables)  # noqa: F821
    seen, looked, done = [], threading.Semaphore(0), threading.Event()

    def serve():
        while not done.is_set():
            with torch.no_grad():
                seen.append(plain({"a": ids[:2900], "b": ids[:2900]}).values.unique().tolist())
            looked.release()

    (reader := threading.Thread(target=serve)).start()
    try:
        for day in range(1, 8):
            assert looked.acquire(timeout=60)
            shardemb.apply_delta(plain, tmp_path / f"{day}")
    finally:
        done.set()
        reader.join()
    assert all(len(values) == 1 for values in seen)
