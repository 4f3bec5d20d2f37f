"""Random tables, grids and batches, and the unsharded torch model that they are held against.

Every rank draws every rank's batch from the same seed, so each can run the reference alone.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import assert_close

import shardemb


def random_cuts(rng, total, most):
    cuts = sorted(rng.randint(0, total) for _ in range(rng.randint(0, most - 1)))
    return [end - begin for begin, end in pairwise([0, *cuts, total])]


def random_sharding(rng, table, size):
    if rng.random() < 0.55:
        return rng.choice(["column", "row", "table", "replicate", "auto"])
    rows, columns = random_cuts(rng, table.rows, 4), random_cuts(rng, table.dim, 3)
    return shardemb.Grid(rows, columns, [[rng.randrange(size) for _ in columns] for _ in rows])


def random_tables(rng, dtypes=(torch.float64, torch.float64, torch.float32), **options):
    tables = []
    for number in range(rng.randint(1, 4)):
        rows = rng.choice([1, 3, 10, 40])
        drawn = {
            "pooling": rng.choice(["sum", "sum", "mean", None]),
            "features": rng.choice([None, None, [f"f{number}", f"g.{number}"]]),
            "dtype": rng.choice(dtypes),
            "padding_idx": rng.choice([None, None, rng.randrange(rows)]),
            "max_norm": rng.choice([None, None, None, 1.5]),
            "norm_type": rng.choice([2.0, 2.0, 1.0, float("inf")]),
        }
        dim = rng.choice([1, 2, 5, 8, 16, 33])
        tables.append(shardemb.Table(f"t{number}", rows, dim, **(drawn | options)))
    return tables


class Feature(NamedTuple):
    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None

    @property
    def offsets(self):
        return self.lengths.cumsum(0) - self.lengths


def random_features(rng, tables, shapes=None, singles=False):
    """One rank's batch. Given `shapes`, a random generator, the sizes are drawn from that.

    With `singles`, most features have no bag of two ids, and there are enough for ids to repeat.
    """
    shapes = shapes or rng
    bags, weighted = (
        shapes.choice([0, 9, 30, 80] if singles else [0, 1, 4, 9]),
        shapes.random() < 0.5,
    )
    features = {}
    for table in tables:
        for name in table.features:
            fixed = shapes.choice([None, None, 1, 2])
            longest = 1 if singles and shapes.random() < 0.85 else 4
            lengths = [min(fixed or shapes.randint(0, 4), longest) for _ in range(bags)]
            rng.shuffle(lengths)
            ids = [rng.randrange(table.rows) for _ in range(sum(lengths))]
            weights = None
            if weighted and table.pooling == "sum":
                weights = torch.tensor([rng.uniform(-1, 2) for _ in ids], dtype=table.dtype)
            features[name] = Feature(*(torch.tensor(t).long() for t in (ids, lengths)), weights)
    return features


def as_input(rng, features, device, learned=True):
    """The features in one of the forms that a collection takes, and the weights within that."""
    keys = rng.sample(list(features), len(features))
    integer = rng.choice([torch.int32, torch.int64])
    weights = {
        name: feature.weights.to(device, copy=True).requires_grad_(learned)
        for name, feature in features.items()
        if feature.weights is not None
    }
    even = len({len(feature.lengths) for feature in features.values()}) == 1
    if even and len(weights) in (0, len(keys)) and rng.random() < 0.5:
        ids, lengths = (
            torch.cat([features[k][n] for k in keys]).to(device, integer) for n in (0, 1)
        )
        joined = torch.cat([weights[key] for key in keys]) if weights else None
        return shardemb.Batch(keys, ids, lengths, joined), weights
    batch = {}
    for key in keys:
        ids, offsets = (t.to(device, integer) for t in (features[key].ids, features[key].offsets))
        lengths = features[key].lengths.unique().tolist()
        if key in weights:
            batch[key] = ids, offsets, weights[key]
        elif len(lengths) == 1 and rng.random() < 0.7:
            batch[key] = ids if lengths == [1] else ids.view(len(offsets), lengths[0])
        else:
            batch[key] = ids, offsets
    return batch, weights


class KeyedJagged:
    """The part of TorchRec's `KeyedJaggedTensor` that a collection reads.

    `strides` has each key's number of bags, if they may differ. `inverse` is (keys, [keys, B]
    tensor), and has for each key and each sample the bag that is that sample's.
    """

    def __init__(self, keys, ids, lengths, weights=None, strides=None, inverse=None):
        self.keys, self.values, self.lengths = lambda: keys, lambda: ids, lambda: lengths
        self.weights_or_none, self.inverse_indices_or_none = lambda: weights, lambda: inverse
        self.variable_stride_per_key = lambda: strides is not None
        self.stride_per_key = lambda: strides or [len(lengths) // len(keys)] * len(keys)


def loss_of(rows):
    """Gives each element a gradient of its own, which depends on its value."""
    flat = rows.flatten().double()
    return (flat * torch.arange(len(flat), device=flat.device).add(1).sin() + flat**2 / 8).sum()


class Reference:
    """The unsharded model, in torch's own functions, with sparse gradients."""

    def __init__(self, tables, module):
        self.tables = tables
        state = shardemb.full_state_dict(module)
        self.weights = {t.name: torch.nn.Parameter(state[f"{t.name}.weight"]) for t in tables}

    def look_up(self, batches):
        """For each rank's features: their rows, and the leaves of their per-sample weights."""
        for table in self.tables:
            ids = [batch[name].ids for batch in batches for name in table.features if name in batch]
            if table.max_norm is not None and ids:
                weight = self.weights[table.name].data
                torch.embedding_renorm_(weight, torch.cat(ids), table.max_norm, table.norm_type)
        return [self._look_up(batch) for batch in batches]

    def _look_up(self, batch):
        rows, leaves = {}, {}
        for table in self.tables:
            for name in (name for name in table.features if name in batch):
                feature, weight = batch[name], self.weights[table.name]
                options = {"padding_idx": table.padding_idx, "sparse": True}
                if table.pooling is None:
                    rows[name] = F.embedding(feature.ids, weight, **options)
                    continue
                if feature.weights is not None:
                    leaves[name] = feature.weights.to(weight.dtype, copy=True).requires_grad_()
                options |= {"mode": table.pooling, "per_sample_weights": leaves.get(name)}
                rows[name] = F.embedding_bag(feature.ids, weight, feature.offsets, **options)
        return rows, leaves

    def clip(self, max_norm, norm_type):
        gradients = [w.grad for w in self.weights.values() if w.grad is not None]
        dense = [g.to_dense().double().flatten() for g in gradients]
        norm = torch.cat([torch.zeros(1), *dense]).norm(norm_type)
        for gradient in gradients:
            gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1).item())
        return norm

    def assert_equals(self, module, dtype=None):
        state = shardemb.full_state_dict(module)
        for name, weight in self.weights.items():
            assert_close(state[f"{name}.weight"], weight, dtype)


class RowwiseAdagrad(torch.optim.Optimizer):
    """Torch has none."""

    def __init__(self, params, lr, eps):
        super().__init__(params, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (w for w in group["params"] if w.grad is not None):
                g = weight.grad.to_dense()
                total = self.state[weight].get("sum", 0) + (g * g).mean(1, keepdim=True)
                self.state[weight]["sum"] = total
                weight -= group["lr"] * g / (total.sqrt() + group["eps"])


# Ours, the reference's, and their options. A large eps keeps rounding from being amplified.
OPTIMIZERS = {
    "sgd": (shardemb.optim.SGD, torch.optim.SGD, {"lr": 0.05}),
    "adagrad": (shardemb.optim.Adagrad, torch.optim.Adagrad, {"lr": 0.1, "eps": 0.05}),
    "rowwise": (shardemb.optim.RowwiseAdagrad, RowwiseAdagrad, {"lr": 0.1, "eps": 0.05}),
    "adam": (shardemb.optim.SparseAdam, torch.optim.SparseAdam, {"lr": 0.1, "eps": 0.05}),
    "torch sgd": (torch.optim.SGD, torch.optim.SGD, {"lr": 0.05}),
    "torch sparse adam": (torch.optim.SparseAdam, torch.optim.SparseAdam, {"lr": 0.1, "eps": 0.05}),
}


class TouchedRows(torch.optim.Optimizer):
    """Applies `rule(w, g, state, step, **options)`, which returns w, to the touched rows."""

    def __init__(self, rule, params, **options):
        super().__init__(params, options)
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for weight in (w for w in self.param_groups[0]["params"] if w.grad is not None):
            gradient, state = weight.grad.coalesce(), self.state[weight]
            rows, state["step"] = gradient.indices()[0], state.get("step", 0) + 1
            both = state.setdefault("both", weight.new_zeros((2, *weight.shape)))
            own = both[:, rows]
            weight[rows] = self.rule(
                weight[rows], gradient.values(), own, state["step"], **self.defaults
            )
            both[:, rows] = own


def rowwise_adam(w, g, state, step, lr, eps):
    state[0] = 0.9 * state[0] + 0.1 * g
    state[1] = 0.999 * state[1] + 0.001 * (g * g).mean(1, keepdim=True)
    return w - lr * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * state[0] / (state[1].sqrt() + eps)


def ftrl(w, g, state, step, lr, beta, l1, l2):
    z, n = state
    z += g - ((n + g * g).sqrt() - n.sqrt()) / lr * w
    n += g * g
    return -z.sign() * (z.abs() - l1).clamp(min=0) / ((beta + n.sqrt()) / lr + l2)


def started_rowwise_adagrad(w, g, state, step, lr, eps, initial_accumulator_value):
    state[0] += (g * g).mean(1, keepdim=True)
    return w - lr * g / ((initial_accumulator_value + state[0]).sqrt() + eps)


class OwnAdam(shardemb.optim.RowOptimizer):
    state_per_element, elementwise = ("mean", "square"), True

    def update(self, rows, grad, state, group):
        grad += group.get("weight_decay", 0) * rows
        state["mean"].lerp_(grad, 0.1)
        state["square"].lerp_(grad * grad, 0.001)
        rate = group["lr"] * (1 - 0.999 ** state["step"]) ** 0.5 / (1 - 0.9 ** state["step"])
        rows -= rate * state["mean"] / (state["square"].sqrt() + group["eps"])


class OwnRowwiseAdam(shardemb.optim.RowOptimizer):
    state_per_element, state_per_row = ("mean",), ("square",)

    def update(self, rows, grad, state, group):
        state["mean"].lerp_(grad, 0.1)
        state["square"] = 0.999 * state["square"] + 0.001 * grad.square().mean(1)
        rate = group["lr"] * (1 - 0.999 ** state["step"]) ** 0.5 / (1 - 0.9 ** state["step"])
        rows -= rate * state["mean"] / (state["square"].sqrt() + group["eps"])[:, None]


STARTED = {"lr": 0.1, "eps": 0.05, "initial_accumulator_value": 0.3}
# As OPTIMIZERS, but a test gets these only by name.
FURTHER_OPTIMIZERS = {
    "rowwise adam": (
        shardemb.optim.RowwiseAdam,
        partial(TouchedRows, rowwise_adam),
        {"lr": 0.1, "eps": 0.05},
    ),
    "ftrl": (
        shardemb.optim.FTRL,
        partial(TouchedRows, ftrl),
        {"lr": 0.2, "beta": 0.5, "l1": 0.3, "l2": 0.1},
    ),
    "started adagrad": (shardemb.optim.Adagrad, torch.optim.Adagrad, STARTED),
    "started rowwise": (
        shardemb.optim.RowwiseAdagrad,
        partial(TouchedRows, started_rowwise_adagrad),
        STARTED,
    ),
    "own adam": (OwnAdam, torch.optim.SparseAdam, {"lr": 0.1, "eps": 0.05}),
}


def add_weight_decay(weights, decay):
    for weight in weights:
        if weight.grad is not None:
            gradient = weight.grad.coalesce()
            gradient.values().add_(weight.detach()[gradient.indices()[0]], alpha=decay)
            weight.grad = gradient
