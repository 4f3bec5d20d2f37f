"""`load` on other programs' files, and `rename`. tests/compat has what the real TorchRec writes."""

import argparse
import json
import os
import random
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference import random_sharding
from safetensors.torch import save_file
from support import peak_memory
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table, optim
from shardemb.checkpoint.foreign import stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FORMATS = ["checkpoint", "safetensors", "folder", "indexed", "pickle"]


class Model(nn.Module):
    def __init__(self, seed, rows=23):
        super().__init__()
        torch.manual_seed(seed)
        self.item, self.norm = nn.Embedding(rows, 6), nn.BatchNorm1d(6)
        self.head, self.first, self.second = (
            nn.Linear(6, rows, bias=False),
            nn.Linear(6, 6),
            nn.Linear(6, 6),
        )
        self.head.weight, self.second.weight = self.item.weight, self.first.weight

    def forward(self, ids):
        return self.head(self.second(self.first(self.item(ids)))).square().mean()


def write(kind, state, folder, rank=0):
    """Returns what to give to `load`."""
    path = folder / {"safetensors": "m.safetensors", "pickle": "m.pt"}.get(kind, "saved")
    if rank == 0:
        if kind == "checkpoint":
            dcp.save(state, checkpoint_id=path, no_dist=True)
        elif kind == "pickle":
            torch.save(state, path)
        else:
            write_safetensors(kind, {k: v.clone().contiguous() for k, v in state.items()}, path)
    if dist.is_initialized():
        dist.barrier()
    return path


def write_safetensors(kind, state, path):
    if kind == "safetensors":
        return save_file(state, path)
    path.mkdir()
    files = {key: f"model-{n % 2 * (kind == 'indexed')}.safetensors" for n, key in enumerate(state)}
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, path / name)
    if kind == "indexed":
        index = json.dumps({"weight_map": files})
        (path / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")


def assert_same(model, state):
    torch.testing.assert_close(shardemb.full_state_dict(model), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("kind", FORMATS)
@on_ranks(1, 3)
def test_any_file_goes_into_any_layout_cast_and_with_one_key_of_each_tie(on, kind, tmp_path):
    rng, plain = random.Random(kind), Model(0).bfloat16()
    state = {
        key: v
        for key, v in plain.state_dict().items()
        if key not in ("item.weight", "first.weight")
    }
    state["head.weight"] = torch.cat([state["head.weight"].T] * 2)[6:].T  # strided, and offset
    path = write(kind, state, tmp_path, on.rank)
    for _ in range(3):
        sharding = random_sharding(rng, Table("item", 23, 6), on.size)
        model = shardemb.parallelize(Model(1).to(on.device), sharding)
        with mock.patch.object(stored, "BAND_BYTES", 40):
            assert shardemb.load(path, model) is None
        assert_same(model, plain.float().state_dict())


@pytest.mark.parametrize("kind", ["checkpoint", "pickle"])
@on_ranks(2)
def test_named_state_of_torchs_optimizers_goes_to_those_that_are_given(on, kind, tmp_path):
    def train(model, optimizer, device):
        model(torch.arange(5, device=device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = Model(0).double()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.1)
    train(plain, optimizer, "cpu")
    state = {
        "model": plain.state_dict(),
        "optim": get_optimizer_state_dict(plain, optimizer),
        "epoch": 3,
    }
    path = write(kind, state, tmp_path, on.rank)
    model = shardemb.parallelize(Model(1).double().to(on.device), "column")
    ours = torch.optim.AdamW(model.parameters(), lr=0.1)
    with pytest.raises(KeyError, match="rename needs {'model.': ''}"):
        shardemb.load(path, model, [ours])
    with pytest.warns(UserWarning, match=r"no state of \['norm.bias', 'norm.weight'\] for AdamW"):
        shardemb.load(path, model, [ours], rename={"model.": "", "epoch": None})
    train(plain, optimizer, "cpu")
    train(model, ours, on.device)
    torch.testing.assert_close(shardemb.full_state_dict(model), dict(plain.state_dict()))


def torchrec_state(**fields):
    state = {f"optim.sparse.embedding_bags.a.weight.a.{name}": v for name, v in fields.items()}
    return state | {"sparse.embedding_bags.a.weight": torch.ones(5, 4)}


def collection(on, table, sharding="row"):
    return nn.ModuleDict({"sparse": EmbeddingCollection([table], sharding, device=on.device)})


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.RowwiseAdam])
@on_ranks(2)
def test_fused_adams_moments_arrive_in_a_table_that_has_grown(on, kind, tmp_path):
    """FBGEMM has Adam only on GPUs, so this writes its keys by hand."""
    first, is_rowwise = torch.arange(20.0).view(5, 4), kind is optim.RowwiseAdam
    second = torch.arange(10.0) if is_rowwise else first + 1
    path = write(
        "safetensors", torchrec_state(momentum1=first, momentum2=second), tmp_path, on.rank
    )
    model = collection(on, Table("a", 7, 4))
    optimizer = kind(model.parameters())
    with pytest.warns(UserWarning, match="grown from 5 to 7"):
        shardemb.load(path, model, [optimizer], strict=False)
    (state,) = optimizer.state.values()
    expected = {"exp_avg": first, "rowwise_exp_avg_sq": torch.arange(2.5, 7), "exp_avg_sq": second}
    for name in optimizer.state_names:
        whole = torch.cat([state[name]]).cpu()
        assert torch.equal(whole[:5], expected[name]) and not whole[5:].any()
    for other in (optim.Adagrad, optim.FTRL, optim.SparseAdam if is_rowwise else optim.RowwiseAdam):
        with pytest.raises(ValueError, match="the optimizer of the same rule"):
            shardemb.load(path, model, [other(model.parameters())], strict=False)


@pytest.mark.parametrize("kind", ["safetensors", "pickle"])
@on_ranks(1, 3)
def test_a_keyed_table_takes_its_own_full_state_dict(on, kind, tmp_path):
    model = collection(on, KeyedTable("a", 4, min_count=2))
    optimizer = optim.SGD(model.parameters())
    model["sparse"](
        {"a": torch.tensor([[-1, -1, 2**60, 2**60, on.rank]], device=on.device)}
    ).values.sum().backward()
    optimizer.step()
    state = shardemb.full_state_dict(model)
    other = collection(on, KeyedTable("a", 4, min_count=2), "column")
    shardemb.load(write(kind, state, tmp_path, on.rank), other)
    assert_same(other, state)
    with pytest.raises(KeyError, match="neither its keys nor the raw ids"):
        shardemb.load(write("folder", torchrec_state(), tmp_path, on.rank), other)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"norm.bias": None}, KeyError, r"lacks the keys \['norm.bias'\]"),
        ({"more": torch.ones(1)}, KeyError, r"unknown keys \['more'\]"),
        ({"head.weight": torch.ones(23, 5)}, ValueError, r"has shape \(23, 5\)"),
        ({"head.weight": torch.ones(22, 6)}, ValueError, r"has shape \(22, 6\)"),
        ({"head.weight": torch.ones(23, 6).byte()}, TypeError, "is torch.uint8"),
        ({"norm.bias": "text"}, TypeError, "not a plain, dense tensor"),
        ({"norm.bias": torch.ones(6, device="meta")}, TypeError, "with values"),
        ({"options": argparse.Namespace()}, ValueError, "argparse.Namespace, which only code"),
    ],
)
@on_ranks(2, kernels=["cpu"])
def test_what_does_not_fit_is_named_and_changes_nothing(on, change, kind, message, tmp_path):
    state = {key: v for key, v in (Model(0).state_dict() | change).items() if v is not None}
    model = shardemb.parallelize(Model(1), "row")
    with pytest.raises(kind, match=message):
        shardemb.load(write("pickle", state, tmp_path, on.rank), model)
    assert_same(model, Model(1).state_dict())


@pytest.mark.parametrize("kind", ["checkpoint", "pickle"])
def test_a_damaged_byte_is_refused_or_harmless(kind, tmp_path):
    state, rng, refused = Model(0).state_dict(), random.Random(0), 0
    path = write(kind, state, tmp_path)
    (file,) = [path] if path.is_file() else path.glob("*.distcp")
    data = file.read_bytes()
    places = [data.index(state["item.weight"].numpy().tobytes()), *rng.sample(range(len(data)), 25)]
    for at in places:
        file.write_bytes(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        model = shardemb.parallelize(Model(1))
        try:
            shardemb.load(path, model)
        except ValueError as error:
            assert "damaged" in str(error)
            assert_same(model, Model(1).state_dict())
            refused += 1
        else:
            assert_same(model, state)
    assert refused > 5


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_or_missing_file_is_named(kind, tmp_path):
    path, model = write(kind, Model(0).state_dict(), tmp_path), shardemb.parallelize(Model(1))
    file = path if path.is_file() else next(path.glob("*0.[ds]*"))
    os.truncate(file, file.stat().st_size - 9)
    with pytest.raises(ValueError, match=f"{file.name} is .*truncated"):
        shardemb.load(path, model)
    if kind in ("checkpoint", "indexed"):
        file.unlink()
        with pytest.raises(ValueError, match=f"{file.name}.* missing"):
            shardemb.load(path, model)
    assert_same(model, Model(1).state_dict())


def test_files_that_cannot_be_read_in_parts_say_why(tmp_path):
    state, model = Model(0).state_dict(), shardemb.parallelize(Model(1))
    torch.save(state, tmp_path / "old", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="from before 1.6"):
        shardemb.load(tmp_path / "old", model)
    with (
        zipfile.ZipFile(write("pickle", state, tmp_path)) as old,
        zipfile.ZipFile(tmp_path / "new", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(ValueError, match="not as torch.save writes"):
        shardemb.load(tmp_path / "new", model)
    (write("checkpoint", state, tmp_path) / ".metadata").unlink()
    with pytest.raises(ValueError, match=".metadata is missing"):
        shardemb.load(tmp_path / "saved", model)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_url_is_read_as_a_path_is(kind, tmp_path):
    import fsspec

    path, model = write(kind, Model(0).state_dict(), tmp_path), shardemb.parallelize(Model(1))
    fsspec.filesystem("memory").put(str(path), str(path), recursive=True)
    shardemb.load(f"memory://{path}", model)
    assert_same(model, Model(0).state_dict())


@pytest.mark.parametrize("by_function", [False, True])
@on_ranks(2)
def test_rename_serves_our_own_checkpoints_with_keys_and_state(on, by_function, tmp_path):
    def build(*names):
        tables = [
            KeyedTable(names[0], 4, features=["a"], min_count=2),
            *(Table(n, 9, 4) for n in names[1:]),
        ]
        module = EmbeddingCollection(tables, "row", device=on.device, seed=len(names))
        return module, optim.RowwiseAdam(module.parameters(), lr=0.1)

    def step(module, optimizer):
        ids = torch.tensor([[1, 2, 2 + on.rank]], device=on.device)
        module(dict.fromkeys(module.features, ids)).values.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    old, new = build("a", "b", "c"), build("user", "c")
    step(*old)
    shardemb.save(tmp_path, old[0], old[1:], extra={"day": 1})
    names = {"a.": "user.", "b.": "c.", "c.": None}
    rename = (lambda key: names[key[:2]] and names[key[:2]] + key[2:]) if by_function else names
    assert shardemb.load(tmp_path, new[0], new[1:], rename=rename) == {"day": 1}
    step(*old)
    step(*new)
    state = shardemb.full_state_dict(old[0])
    assert_same(new[0], {names[k[:2]] + k[2:]: v for k, v in state.items() if names[k[:2]]})
    with pytest.raises(ValueError, match="both 'b.weight' and 'c.weight' would be loaded as"):
        shardemb.load(tmp_path, new[0], rename={"a.": "user.", "b.": "c."})


@pytest.mark.parametrize("kind", ["checkpoint", "safetensors", "pickle"])
def test_a_large_table_is_read_in_parts(kind, tmp_path):
    """It is cast, so it passes through buffers. Mapped pages of the file would count too."""
    path = write(kind, {"weight": torch.ones(400_000, 64)}, tmp_path)
    table = shardemb.Embedding(400_000, 64, dtype=torch.bfloat16)
    shardemb.load(path, table)  # so that all is imported
    table.weight.data.zero_()
    with peak_memory() as peak:
        shardemb.load(path, table)
    assert peak() < 40e6 and table.weight.min() == 1


def test_state_goes_only_to_its_own_rule_and_past_a_copy_that_is_left_out(tmp_path):
    plain = nn.Sequential(nn.Embedding(5, 2))
    optimizer = torch.optim.Adam(plain.parameters())
    plain(torch.tensor([1])).sum().backward()
    optimizer.step()
    state = {"optim": get_optimizer_state_dict(plain, optimizer)}
    path = write("pickle", state | dict.fromkeys(("model", "ema"), plain.state_dict()), tmp_path)
    parameters = list(shardemb.parallelize(plain).parameters())

    def load(optimizer):
        shardemb.load(path, plain, optimizer, rename={"model.": "", "ema.": None})
        return optimizer.state[parameters[0]]

    assert load(optim.SparseAdam(parameters))["exp_avg"][1].tolist() == pytest.approx([0.1] * 2)
    for kind, options in [("SGD", {"momentum": 0.9}), ("Adam", {"amsgrad": True}), ("NAdam", {})]:
        with pytest.raises(ValueError, match=f"not that of {kind}"):
            load(getattr(torch.optim, kind)(parameters, **options))
    with pytest.warns(UserWarning, match="left out, since shardemb.optim.SGD keeps none"):
        load(optim.SGD(parameters))
    torch.save({"model": plain.state_dict(), "optim": optimizer.state_dict()}, path)
    with pytest.raises(KeyError, match="numbers its Parameters"):
        load([])
