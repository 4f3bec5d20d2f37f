"""Moves that compute with Parameters and their gradients, as code for the plain model does."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from moves import move
from strategies import LAYOUTS, SEEDS, TABLES
from support import assert_close
from world import exact_gradient

import shardemb

# They are smooth, so that the rounding of a value can't change its gradient by much.
PENALTIES = {
    "squares": lambda w: (w * w).sum(dtype=torch.float64),
    "norm": lambda w: (w + 1).norm(),
    "mean": lambda w: w.double().tanh().mean(),
    "rows": lambda w: w.mean(1).sin().sum(),
    "columns": lambda w: w.square().mean(0).sum(),
    "a slice": lambda w: w[:2].pow(2).sum(),
    "a plain factor": lambda w: (w * ramp(w.shape[1], w)).sum(),
}
NORMS = {
    "norm": lambda gradient: gradient.norm().double(),
    "data": lambda gradient: gradient.data.norm(2).double(),
    "squares": lambda gradient: gradient.double().pow(2).sum().sqrt(),
}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "norm": torch.norm,
    "1-norm": lambda w, **dim: torch.linalg.vector_norm(w, 1, **dim),
    "max": lambda w, **dim: w.max(**dim).values if dim else w.max(),
    "amin": torch.amin,
    "any": lambda w, **dim: (w > 1.5).any(**dim),
    "all": lambda w, **dim: (w.abs() < 1.5).all(**dim),
    "count_nonzero": lambda w, **dim: w.relu().count_nonzero(**dim),
}


def ramp(count, like):
    """Every dtype holds these values."""
    return (torch.arange(count, device=like.device) % 5 / 4).to(like.dtype)


@move(kind=st.sampled_from(list(PENALTIES)), with_a_lookup=st.booleans(), seed=SEEDS)
def penalize(world, kind, with_a_lookup, seed):
    """Each rank weighs it differently. Its gradient is dense, so sparse tables have no penalty."""
    pairs = [(parameter, weight) for parameter, weight in world.pairs() if weight.requires_grad]
    if world.tables[0].sparse or not pairs:
        return
    penalty, on = PENALTIES[kind], world.on
    # It comes first, since max_norm writes to the table.
    lookup = world.look_up(world.batches(seed)) if with_a_lookup else None
    actual = sum(penalty(p).double() for p in world.module.parameters() if p.requires_grad)
    if lookup:
        lookup.backward(seed)
    (actual * (on.rank + 1) / 8).backward()
    # A slice is looked up, so it touches only its own rows.
    counts = [min(len(weight), 2) if kind == "a slice" else len(weight) for _, weight in pairs]
    expected = sum(
        penalty(F.embedding(torch.arange(count), weight, sparse=True))
        for count, (_, weight) in zip(counts, pairs, strict=True)
    )
    (expected * sum(range(on.size + 1)) / 8 * world.scale).backward()


@move(how=st.sampled_from(list(NORMS)), max_norm=st.sampled_from([0.5, 1000.0]))
def clip_by_hand(world, how, max_norm):
    precision = world.share_rounding()
    gradients = [p.grad for p in world.module.parameters() if p.grad is not None]
    if gradients:
        total = torch.stack([NORMS[how](gradient) for gradient in gradients]).norm()
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.data.mul_(factor.item()) if how == "data" else gradient.mul_(factor)
        assert_close(total, world.reference.clip(max_norm, 2), precision)


@move(limit=st.sampled_from([0.25, 1000.0]))
def clip_each_value(world, limit):
    weights = [weight for weight in world.weights.values() if weight.grad is not None]
    if not weights or (world.tables[0].sparse and "torch" in world.kind):
        return  # torch can't clamp a sparse tensor
    torch.nn.utils.clip_grad_value_(world.module.parameters(), limit)
    for weight in weights:
        weight.grad = weight.grad.coalesce()
        weight.grad.values().clamp_(-limit, limit)


@move()
def read_the_gradients(world):
    for name, (parameter, weight) in zip(world.weights, world.pairs(), strict=True):
        if weight.grad is not None:
            assert parameter.grad.shape == weight.shape
            assert_close(whole(parameter.grad), weight.grad, world.precision[name])


def whole(tensor):
    """Collective. A plain copy."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())


@move(how=st.sampled_from(["mul_", "data", "foreach", "clamp_", "rows", "columns", "whole"]))
def decay(world, how):
    world.before_writing(world.weights)
    for tensors in (list(world.module.parameters()), list(world.weights.values())):
        with torch.no_grad():
            if how == "foreach":
                torch._foreach_mul_(tensors, 0.75)
            for w in tensors:
                if how == "mul_":
                    w.mul_(0.75)
                elif how == "data":
                    w.data -= 0.25 * w.data
                elif how == "clamp_":
                    w.clamp_(-0.5, 1)
                elif how == "rows":
                    w *= ramp(len(w), w)[:, None]
                elif how == "columns":
                    w.sub_(ramp(w.shape[1], w), alpha=0.5)
                elif how == "whole":
                    w.lerp_(ramp(w.numel(), w).view(w.shape), 0.25)
    world.after_step()


@move(sharding=LAYOUTS, foreach=st.booleans())
def average_with_another_model(world, sharding, foreach):
    """The other has its own layout. Each in turn moves towards the other."""
    world.before_writing(world.weights)
    other = world.new_module(sharding, seed=2)
    plain = [values.double() for values in shardemb.full_state_dict(other).values()]
    ours = list(other.parameters()), list(world.module.parameters())
    for averages, tensors in (ours, (plain, list(world.weights.values()))):
        with torch.no_grad():
            if foreach:
                torch._foreach_lerp_(averages, tensors, 0.5)
            for average, w in zip(averages, tensors, strict=True):
                if not foreach:
                    average.mul_(0.5).add_(w, alpha=0.5)
                w.copy_(0.75 * w + 0.25 * average)
    for name, actual, expected in zip(world.weights, ours[0], plain, strict=True):
        world.assert_close(whole(actual), expected, name)
    world.after_step()


@move(name=TABLES, seed=SEEDS, plain=st.booleans(), back=st.booleans())
def rebind_data(world, name, seed, plain, back):
    """Lookups see the new values, and an earlier `.data` keeps the old ones."""
    world.before_writing(world.weights)
    both = world.module.weight(name), world.weights[name]
    earlier = [w.data for w in both]
    values = exact_gradient(both[1], torch.Generator().manual_seed(seed))
    for w in both:
        w.data = values.to(w.device, w.dtype, copy=True) if plain else -w.data
    world.look_up(world.batches(seed)).check_rows()
    assert_close(whole(earlier[0]), earlier[1], world.precision[name])
    if back:
        world.before_writing(world.weights)
        for w, old in zip(both, earlier, strict=True):
            w.data = old


@move(name=TABLES, kind=st.sampled_from(list(REDUCTIONS)), dim=st.sampled_from([None, 0, 1]))
def reduce(world, name, kind, dim):
    """Against the table's own values, since their rounding could change a comparison."""
    weight, options = world.module.weight(name), {} if dim is None else {"dim": dim}
    actual = REDUCTIONS[kind](weight, **options)
    values = world.check_whole()[name]
    expected = REDUCTIONS[kind](values.double(), **options)
    assert (type(actual), actual.device) == (torch.Tensor, weight.device)
    assert actual.dtype == REDUCTIONS[kind](values, **options).dtype
    if actual.is_floating_point():
        # A sum has the rounding of its terms, however small it is.
        size = (values.numel() / expected.numel()) ** 0.5 if kind == "sum" else 1
        assert_close(actual / size, expected.to(actual.dtype) / size)
    else:
        assert torch.equal(actual.cpu(), expected)
