"""`parallelize`, and the unsharded model's state dict."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = nn.Embedding(10, 6)
        self.norm = nn.BatchNorm1d(6)
        self.target = nn.EmbeddingBag(10, 6, mode="sum", padding_idx=3)
        self.target.weight = self.source.weight
        self.extras = nn.ModuleDict({name: nn.Embedding(4, 6) for name in "ab"})
        self.extras["b"].requires_grad_(False)
        self.again = self.extras["a"]

    def forward(self, ids):
        rows = self.source(ids) * self.extras["b"](ids % 4) + self.again(ids % 4)
        return self.norm(rows.sum(1) * self.target(ids)).sin().sum()


@pytest.mark.parametrize("kind", [torch.optim.SGD, shardemb.optim.SGD], ids=["torch", "ours"])
@on_ranks(1, 2)
def test_shared_frozen_and_repeated_modules_keep_rank_zeros_weights(on, kind):
    reference = Model().to(on.device)
    torch.manual_seed(on.rank)
    model = Model().to(on.device).eval()
    calls = []
    model.source.register_forward_hook(lambda *_: calls.append(1))
    assert shardemb.parallelize(model, {"target": "row", "extras.*": "column"}) is model
    assert model.source.weight is model.target.weight and model.again is model.extras["a"]
    assert (
        model.source.local_shards()[0].values.shape == (10 // on.size, 6)
        and not model.source.training
    )
    tables, dense = shardemb.table_parameters(model), shardemb.dense_parameters(model)
    assert [p.requires_grad for p in tables] == [True, True, False] and len(dense) == 2

    ids = torch.tensor([[3, 1], [9, 3], [0, 0]], device=on.device)
    optimizers = kind(tables, lr=0.1), torch.optim.SGD([*dense, *reference.parameters()], lr=0.1)
    (model.train()(ids) + reference(ids)).backward()
    for optimizer in optimizers:
        optimizer.step()
    state = shardemb.full_state_dict(model)
    assert list(state) == list(reference.state_dict()) and calls == [1]
    for key, value in reference.state_dict().items():
        assert_close(state[key], value, torch.float32)


@on_ranks(1, 3)
def test_a_model_on_the_meta_device_is_initialised_shard_by_shard(on):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(300, 8, padding_idx=1), nn.Embedding(300, 8))
    shardemb.parallelize(model, "row", device=on.device)
    assert model[0].local_shards()[0].values.shape == (300 // on.size, 8)
    first, second = model[0].full_weight(), model[1].full_weight()
    assert not first[1].any() and abs(first.std() - 1) < 0.1 and abs((first * second).mean()) < 0.1


@on_ranks(1, 3)
def test_a_full_state_dict_loads_from_rank_zero_alone(on):
    model = shardemb.parallelize(Model().to(on.device), "column")
    parameters, before = list(model.parameters()), shardemb.full_state_dict(model)
    wanted = Model().state_dict()
    wanted["norm.running_mean"] += 3
    broken = [
        (
            KeyError,
            "lacks the keys ..norm.bias",
            {k: v for k, v in wanted.items() if k != "norm.bias"},
        ),
        (
            ValueError,
            r"'again.weight' has shape \(4, 5\)",
            wanted | {"again.weight": torch.ones(4, 5)},
        ),
        (TypeError, "must be a dict", None),
    ]
    for error, message, state in broken:
        with pytest.raises(error, match=f"rank 0: .*{message}"):
            shardemb.load_full_state_dict(model, state if on.rank == 0 else None)
    torch.testing.assert_close(shardemb.full_state_dict(model), before, rtol=0, atol=0)

    shardemb.load_full_state_dict(shardemb.data_parallel(model), wanted if on.rank == 0 else None)
    torch.testing.assert_close(shardemb.full_state_dict(model), dict(wanted), rtol=0, atol=0)
    assert bool(shardemb.full_state_dict(model, rank0_only=True)) == (on.rank == 0)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Small(nn.Embedding):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.01)


def hooked(register):
    model = nn.Sequential(nn.Embedding(5, 3))
    register(model[0].weight, lambda _: None)
    return model


def aliased(alias):
    model = nn.Sequential(nn.Embedding(5, 3))
    model.kept = alias(model[0])
    return model


def one(**options):
    return nn.Sequential(nn.Embedding(5, 3, **options))


@pytest.mark.parametrize(
    ("model", "sharding", "error", "message"),
    [
        (hooked(torch.Tensor.register_hook), "auto", ValueError, "gradient hook"),
        (hooked(torch.Tensor.register_post_accumulate_grad_hook), "row", ValueError, "hook"),
        (aliased(lambda t: nn.Parameter(t.weight)), "auto", ValueError, "tied to 'kept'"),
        (aliased(lambda t: nn.Buffer(t.weight.data[1:])), "auto", ValueError, "tied to 'kept'"),
        (aliased(lambda t: t.from_pretrained(t.weight)), "auto", ValueError, "tied to 'kept.w"),
        (aliased(lambda t: t.register_state_dict_pre_hook(print)), "row", ValueError, "dict hook"),
        (one(scale_grad_by_freq=True, sparse=True), "auto", ValueError, "scale_grad_by_freq"),
        (aliased(lambda t: setattr(t, "_tables", 1)), "auto", TypeError, "attributes .'_tables"),
        (aliased(nn.utils.parametrizations.weight_norm), "auto", TypeError, "parametrization"),
        (one(), {"item*": "row"}, ValueError, r"'item\*', which matches no table"),
        (one(), "columns", ValueError, "not 'columns'"),
        (one(), shardemb.Grid([4], [3], [[0]]), ValueError, "is 5 x 3, but its Grid covers 4 x 3"),
        (one(), shardemb.Grid([5], [3], [[1]]), ValueError, "names rank 1, but there are 1"),
        (nn.DataParallel(one()), "auto", RuntimeError, "torchrun"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_left_as_it_was(model, sharding, error, message):
    modules = list(model.modules())
    with pytest.raises(error, match=message):
        shardemb.parallelize(model, sharding)
    assert list(model.modules()) == modules


@on_ranks(1, 2)
def test_a_module_weight_or_optimizer_from_before_the_conversion_follows(on):
    plain = one().to(on.device)
    model, ids = copy.deepcopy(plain), torch.tensor([1], device=on.device)
    kept = [(m[0], m[0].weight, torch.optim.Adagrad(m.parameters(), 1.0)) for m in (plain, model)]
    shardemb.parallelize(model, "column")
    for module, weight, optimizer in kept * 2:
        (module(ids).sum() + weight.square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(model[0].full_weight(), plain[0].weight)


def test_a_weight_that_a_live_graph_depends_on_is_refused():
    model = one()
    loss = model[0].weight.square().sum()
    with pytest.raises(ValueError, match="a loss that was computed from it"):
        shardemb.parallelize(model)
    loss.backward()
    assert type(model[0]) is nn.Embedding and model[0].weight.grad is not None


def test_a_shared_weight_is_not_untied_by_two_conversions():
    first, second = one(), one()
    second[0].weight = first[0].weight
    shardemb.parallelize(first)
    with pytest.raises(ValueError, match="Call parallelize once"):
        shardemb.parallelize(second)
    with pytest.raises(ValueError, match="use shardemb.reshard"):
        shardemb.parallelize(first, "row")
    assert torch.equal(second(torch.tensor([1])), first(torch.tensor([1])))


def test_ignored_modules_harmless_sharing_and_plain_attributes():
    values = torch.randn(5, 3)
    frozen = [nn.Embedding.from_pretrained(values) for _ in "ab"]
    model = nn.Sequential(Small(5, 3), Scaled(5, 3), *frozen)
    model[0].scale, model.taxonomy = 3.0, {}
    model.taxonomy["parent"] = model.taxonomy
    with pytest.raises(ValueError, match="'9', which matches no"):
        shardemb.parallelize(model, ignore=["1", "9"])
    shardemb.parallelize(model, ignore=["1"])
    assert list(map(type, model[1:3])) == [Scaled, shardemb.Embedding]
    assert isinstance(model[0], Small) and isinstance(model[0], shardemb.Embedding)
    assert model[0].scale == 3.0 and len(shardemb.dense_parameters(model)) == 1


def test_only_new_values_advance_the_generator():
    model, state = one(), torch.get_rng_state()
    shardemb.parallelize(model)
    shardemb.Embedding.from_pretrained(torch.ones(2, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(*(shardemb.Embedding(2, 2).full_weight() for _ in "ab"))


def test_a_launcher_without_a_process_group_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        shardemb.Embedding(3, 2)


@on_ranks(4, kernels=["cpu", "cuda"])
def test_sub_groups_train_apart(on):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][on.rank % 2]
    torch.manual_seed(on.rank % 2)
    reference = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 1)).to(on.device)
    model = shardemb.parallelize(copy.deepcopy(reference), "row", group=group)
    assert model[0].local_shards()[0].rows.start == 3 * (on.rank // 2)
    wrapped = shardemb.data_parallel(model)
    batches = torch.randint(6, (2, 5), device=on.device)
    (wrapped(batches[on.rank // 2]).mean() + reference(batches).mean()).backward()
    norms = [
        clip(m.parameters(), 0.1)
        for clip, m in ((shardemb.clip_grad_norm_, model), (nn.utils.clip_grad_norm_, reference))
    ]
    assert_close(*norms)
    torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=1.0).step()
    torch.testing.assert_close(
        shardemb.full_state_dict(wrapped), dict(reference.cpu().state_dict())
    )
