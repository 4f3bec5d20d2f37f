"""`unshard` and `export` give the model's outputs and state to programs without shardemb."""

import copy
import errno
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
from keyed_oracle import KEYS
from safetensors.torch import load_file
from torch import nn
from twins import layouts, twins
from workers import on_ranks

import shardemb
from shardemb import Batch, EmbeddingCollection, KeyedTable, Table
from shardemb.checkpoint import folder
from shardemb.table import storage

# The largest error of a value from 0 to 4 in size.
ERRORS = {None: 1e-6, "float16": 0.002, "bfloat16": 0.016, "int8": 0.016, "int4": 0.27}


class Model(nn.Module):
    def __init__(self, sharding="row", device="cpu"):
        super().__init__()
        tables = [
            Table("sums", 12, 6, features=["a", "b"], padding_idx=1),
            Table("odd. name", 12, 6, "mean", ["c"], padding_idx=2, max_norm=2.0),
            KeyedTable("user", 6, pooling="mean", features=["d"], min_count=2),
            Table("training", 12, 6, None, ["e"]),
            KeyedTable("empty", 2, features=["f"], min_count=99),
        ]
        choices = {
            "user": "column" if sharding == "column" else "row",
            "empty": "table",
            "*": sharding,
        }
        self.tables = EmbeddingCollection(tables, choices, device=device, seed=0)
        words = [
            nn.Embedding(12, 6),
            nn.EmbeddingBag(12, 6, mode="max", padding_idx=3),
            nn.Linear(6, 12),
        ]
        words[2].weight = words[0].weight
        self.words, self.bags, self.head = shardemb.parallelize(
            nn.ModuleList(words).to(device), sharding
        )

    def forward(self, ids: torch.Tensor, keys: torch.Tensor, offsets: torch.Tensor):
        batch = {
            "a": (ids, offsets),
            "b": (ids, offsets),
            "c": (ids, offsets),
            "d": (keys, offsets),
        }
        batch["e"], batch["f"] = (ids, offsets), (keys, offsets)
        out = self.tables(batch)
        return (
            out.values,
            out["e"],
            self.bags(ids, offsets),
            self.words(ids),
            self.head(out["a"] * 0 + 1),
        )


def inputs(count, bags, device="cpu"):
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(12, (count,), generator=generator)
    keys = torch.tensor(KEYS)[torch.randint(len(KEYS), (count,), generator=generator)]
    return tuple(t.to(device) for t in (ids, keys, torch.arange(bags) * count // max(bags, 1)))


def trained(on, sharding="row"):
    torch.manual_seed(0)
    model = Model(sharding, on.device)
    optimizer = shardemb.optim.SGD(shardemb.table_parameters(model), lr=0.01)
    sum(part.sum() for part in model(*inputs(15 + on.rank, 3, on.device))).backward()
    optimizer.step()
    model.zero_grad()
    return model.eval()


def assert_outputs(actual, expected, quantize):
    expected = [part.cpu() for part in expected]
    torch.testing.assert_close(list(actual), expected, rtol=1e-5, atol=3 * ERRORS[quantize])


@pytest.mark.slow
@on_ranks(1, 2)
def test_the_plain_copy_and_the_file_have_the_models_outputs_and_state(on, tmp_path):
    for sharding, quantize in zip(layouts(on), ERRORS, strict=True):
        model = trained(on, sharding)
        state = shardemb.full_state_dict(model)
        with mock.patch.object(storage, "BAND_BYTES", 130):
            plain = shardemb.unshard(model, quantize=quantize)
            shardemb.export(tmp_path / "new/model", model, quantize=quantize)
        written = load_file(tmp_path / "new/model")
        torch.testing.assert_close(written, dict(plain.state_dict()), rtol=0, atol=0)
        torch.testing.assert_close(shardemb.full_state_dict(model), state, rtol=0, atol=0)
        assert written.keys() == state.keys() and len(state["tables.user.keys"]) > 0
        for key, values in written.items():
            if key.endswith("weight") and values.dtype == torch.uint8 and len(values):
                kind = "byte" if quantize == "int8" else "4bit"
                values = getattr(torch.ops.quantized, f"embedding_bag_{kind}_unpack")(values)
                assert not torch.equal(values, state[key])
            if len(state[key].shape) < 2 or len(values):
                error = ERRORS[quantize] if key.startswith(("tables", "words", "bags")) else 0
                torch.testing.assert_close(values.to(state[key]), state[key], rtol=0, atol=error)
        plain.load_state_dict(written)
        for sizes in ((9, 4), (0, 2), (1, 1)):
            assert_outputs(plain(*inputs(*sizes)), model(*inputs(*sizes, on.device)), quantize)
        first = shardemb.unshard(model, quantize=quantize, rank0_only=True)
        assert first is None if on.rank else first.state_dict().keys() == written.keys()


def test_a_plain_collection_takes_every_form_of_batch():
    specs = [Table("a", 12, 4), KeyedTable("b", 2, init_std=0), Table("c", 12, 2, None)]
    tables = EmbeddingCollection(specs)
    plain, (ids, _, offsets) = pickle.loads(pickle.dumps(shardemb.unshard(tables))), inputs(6, 3)
    nested = torch.nested.nested_tensor_from_jagged(ids, torch.tensor([0, 1, 1, 6]))
    for batch, features in [
        ({"a": ids.view(3, 2).int(), "b": ids[:3], "c": ids.view(1, 2, 3)}, None),
        ({"a": (ids, offsets, ids / 3), "b": nested, "other": ids}, ["b", "a"]),
        (Batch(["c", "b", "a"], ids, torch.tensor([1, 0, 0, 2, 2, 1])), None),
        (Batch(["b", "a"], ids, torch.tensor([3, 0, 2, 1]), ids / 2), ["a"]),
    ]:
        ours, theirs = plain(batch, features), tables(batch, features)
        torch.testing.assert_close([ours.to_dict(), ours.values], [theirs.to_dict(), theirs.values])
        assert list(ours) == ours.keys() == theirs.keys()
    with pytest.raises(KeyError, match="lacks features 'b', 'c'"):
        plain({"a": ids})


WITHOUT_SHARDEMB = """
import sys, torch
sys.modules["shardemb"] = None
for name, cases in torch.load(f"{sys.argv[1]}/cases").items():
    path = f"{sys.argv[1]}/{name}"
    program = torch.export.load(path).module() if name.endswith("pt2") else torch.jit.load(path)
    for given, expected in cases:
        torch.testing.assert_close(program(*given), expected)
    print(name)
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@on_ranks(1, kernels=["cpu"])
def test_saved_programs_take_any_sizes_without_shardemb(on, tmp_path):
    model, cases, dynamic = trained(on), {}, torch.export.Dim.DYNAMIC
    for quantize in (None, "int8", "int4"):
        plain = shardemb.unshard(model, quantize=quantize).requires_grad_(False)
        torch.jit.script(plain).save(tmp_path / f"{quantize}.pt")
        program = torch.export.export(plain, inputs(9, 4), dynamic_shapes=[{0: dynamic}] * 3)
        torch.export.save(program, tmp_path / f"{quantize}.pt2")
        own = [(inputs(*sizes), plain(*inputs(*sizes))) for sizes in ((30, 7), (1, 1), (0, 2))]
        cases |= {f"{quantize}.pt": own, f"{quantize}.pt2": own}

    def batch(count):
        ids, keys, offsets = inputs(count, count)
        return {
            "a": ids,
            "b": (ids, offsets, ids / 2),
            "c": (ids, offsets),
            "d": keys,
            "e": ids,
            "f": keys,
        }

    alone = shardemb.unshard(model.tables, quantize="float16")
    torch.jit.script(alone).save(tmp_path / "alone.pt")
    shapes = torch.utils._pytree.tree_map(lambda _: {0: dynamic}, (batch(5),))
    torch.export.save(
        torch.export.export(alone, (batch(5),), dynamic_shapes=shapes), tmp_path / "alone.pt2"
    )
    cases |= dict.fromkeys(["alone.pt", "alone.pt2"], [((batch(8),), alone(batch(8)).to_dict())])  # noqa: RUF024
    torch.save(cases, tmp_path / "cases")
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_SHARDEMB, tmp_path], capture_output=True, text=True
    )
    assert run.stdout.split() == list(cases), run.stderr


@on_ranks(2)
def test_wrappers_are_left_out(on, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def make():
        return nn.Sequential(nn.Embedding(12, 6), nn.Linear(6, 4), nn.Sequential(nn.Linear(4, 3)))

    ids = torch.arange(3, device=on.device)
    for wrapper in ("DDP", "FSDP2") if on.device.type == "cpu" else ("DDP",):
        expected, model = twins(on, make)
        if wrapper == "DDP":
            wrapped = shardemb.data_parallel(model)
        else:
            options = {"mesh": init_device_mesh("cpu", (on.size,))}
            fully_shard(model[1], **options)
            wrapped = fully_shard(
                model, ignored_params=set(shardemb.table_parameters(model)), **options
            )
        wrapped(ids).sum().backward()
        with torch.no_grad():
            wrapped(ids)
        model[2] = torch.compile(model[2], backend="eager")
        plain = shardemb.unshard(torch.compile(wrapped))
        shardemb.export(tmp_path / "model", wrapped)
        assert list(map(type, plain.modules())) == list(map(type, expected.modules()))
        assert b"shardemb" not in pickle.dumps(plain) and b"fsdp" not in pickle.dumps(plain)
        torch.testing.assert_close(plain(ids.cpu()), expected(ids).cpu())
        torch.testing.assert_close(load_file(tmp_path / "model"), dict(expected.cpu().state_dict()))


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(12, 8), nn.EmbeddingBag(12, 8)

    def forward(self, ids):
        return (self.words(ids) + self.words.weight[ids]).mean(1) @ self.bags.weight.T / 32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("quantize", ["float16", "int8", "int4"])
def test_a_quantized_module_has_the_tables_values_and_takes_torchs_inputs(quantize):
    torch.manual_seed(0)
    model, ids = shardemb.parallelize(Reading()), torch.arange(6).view(2, 3)
    plain = shardemb.unshard(model, quantize=quantize)
    for program in (plain, torch.jit.script(plain), torch.export.export(plain, (ids,)).module()):
        assert_outputs([program(ids)], [model(ids)], quantize)
    nested = torch.nested.nested_tensor_from_jagged(ids.flatten(), torch.tensor([0, 1, 1, 6]))
    outputs = [(own.bags(nested), own.words(nested).values()) for own in (plain, model)]
    assert_outputs(*outputs, quantize)
    with pytest.raises(TypeError, match="must be int64"):
        plain.bags(ids.float())
    with pytest.raises(ValueError, match="1-D ids with their offsets"):
        plain.bags(ids[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_packed_bags_equal_those_of_the_expanded_table(quantize, mode, has_last):
    table = shardemb.EmbeddingBag(20, 6, mode=mode, include_last_offset=has_last, seed=0)
    plain, random = shardemb.unshard(table, quantize=quantize), torch.Generator().manual_seed(0)
    expanded = nn.EmbeddingBag.from_pretrained(
        plain.weight, mode=mode, include_last_offset=has_last
    )
    for program in (plain, torch.jit.script(plain)):
        for count, dtype in [(0, torch.int64), (1, torch.int32), (40, torch.int64)]:
            ids = torch.randint(20, (2 * count,), generator=random, dtype=dtype)[::2]
            offsets = torch.randint(count + 1, (9,), generator=random, dtype=dtype).sort().values
            offsets[0], offsets[-1] = 0, count
            weights = torch.rand(count, generator=random) if mode == "sum" else None
            for batch in [(ids, offsets, weights), (ids.repeat(3, 1),)][: 1 + (count > 0)]:
                torch.testing.assert_close(program(*batch), expanded(*batch))
    assert plain(torch.zeros(2, 0, dtype=torch.int64)).tolist() == [[0] * 6] * 2
    for offsets in ([1, 3], [0, 2, 1, 3], [0, 9]):
        with pytest.raises(ValueError, match="offset"):
            plain(torch.arange(3), torch.tensor(offsets))
    with pytest.raises(RuntimeError, match="out of bounds"):
        plain(torch.tensor([[20]]))


@pytest.mark.parametrize("quantize", ["float16", "int8"])
def test_a_quantized_weight_can_be_read_but_not_written(quantize):
    plain = shardemb.unshard(shardemb.EmbeddingBag(4, 2, padding_idx=0), quantize=quantize)
    for write in (
        lambda weight: weight.data[1].zero_(),
        lambda weight: nn.init.normal_(weight),
        lambda weight: nn.init.zeros_(weight.T),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: weight.__imul__(2),
        lambda weight: setattr(weight, "data", torch.ones(4, 2)),
        lambda weight: torch.ones(4, 2, out=weight),
    ):
        with pytest.raises(RuntimeError, match="a write would be lost"):
            write(plain.weight)
    weight, ids = plain.weight, torch.tensor([1, 2])
    for own in (weight.clone(), weight[ids], copy.deepcopy(weight), weight.T.reshape(-1)):
        assert type(own) is torch.Tensor and not own.zero_().any()
    torch.testing.assert_close(torch.zeros(2, 2).copy_(weight[1:3]), plain(ids[:, None]))
    with pytest.raises(ValueError, match="weights need sum pooling"):
        plain(ids[None], None, torch.ones(1, 2))


WRAPS = {
    "compile": lambda model: setattr(
        model, "forward", torch.compile(model.forward, backend="eager")
    ),
    "compile()": lambda model: model.words.compile(backend="eager"),
    "no_grad": lambda model: setattr(model, "forward", torch.no_grad()(model.forward)),
    "list": lambda model: setattr(model, "forward", lambda ids, own=[model.words]: own[0](ids)),
    "activation": lambda model: setattr(model, "last", [model.words(torch.tensor([1])) * 2]),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_copy_never_reaches_the_sharded_model(wrap):
    model, ids = shardemb.parallelize(Reading()), torch.arange(6).view(2, 3)
    WRAPS[wrap](model)
    expected, plain = model(ids), shardemb.unshard(model)
    nn.init.zeros_(model.words.weight)
    torch.testing.assert_close(plain(ids), expected)
    assert not model(ids).any()


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@on_ranks(2, kernels=["cpu"])
def test_errors_reach_every_rank_and_leave_the_old_file_whole(on, tmp_path):
    path, odd = tmp_path / "model", shardemb.parallelize(nn.Sequential(Scaled(4, 3)), "row")
    shardemb.export(path, odd)
    before, large = path.read_bytes(), shardemb.Embedding.from_pretrained(torch.full((2, 2), 1e5))
    bare = copy.deepcopy(large)
    large.register_buffer("indices", torch.zeros(2))
    sparse = nn.Sequential(large)
    sparse.register_buffer("graph", torch.eye(2).to_sparse())
    for error, message, attempt in [
        (ValueError, "quantize must be", lambda: shardemb.export(path, odd, quantize="int2")),
        (ValueError, "has the width 3", lambda: shardemb.export(path, odd, quantize="int4")),
        (ValueError, "has the width 3", lambda: shardemb.unshard(odd, quantize="int4")),
        (
            ValueError,
            "differ in quantize",
            lambda: shardemb.export(path, odd, quantize=[None, "int8"][on.rank]),
        ),
        (
            ValueError,
            "100000.0, which float16",
            lambda: shardemb.export(path, large, quantize="float16"),
        ),
        (
            ValueError,
            "which int4",
            lambda: shardemb.unshard(bare, quantize="int4", rank0_only=True),
        ),
        (TypeError, "Scaled has a forward", lambda: shardemb.unshard(odd, quantize="int8")),
        (TypeError, r"has \['indices'\] beside", lambda: shardemb.unshard(large, quantize="int8")),
        (TypeError, "must be an nn.Module", lambda: shardemb.export(odd, path)),
        (ValueError, "must name a file", lambda: shardemb.export(f"{tmp_path}/new/", odd)),
        (KeyError, "doesn't match the model", lambda: shardemb.load(path, sparse)),
        (TypeError, "not 'graph'", lambda: shardemb.export(path, sparse)),
        (IsADirectoryError, "it is a folder", lambda: shardemb.export(tmp_path, odd)),
        (OSError, "can't export to", lambda: shardemb.export(path / "below a file", odd)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    for step in ("start_sync", "sync"):
        full = mock.patch.object(folder, step, side_effect=OSError(errno.ENOSPC, "No space left"))
        with full, pytest.raises(OSError, match="No space left"):
            shardemb.export(path, large)
    torch.distributed.barrier()
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@on_ranks(2, kernels=["cpu"])
def test_export_keeps_a_files_permissions(on, tmp_path):
    (path := tmp_path / "model").touch(0o600)
    shardemb.export(path, shardemb.Embedding(4, 2))
    assert path.stat().st_size and path.stat().st_mode & 0o777 == 0o600
