"""A keyed table as a Python dict of rows, in float64."""

import math
from collections import Counter

import torch

import shardemb

EDGES = [0, -1, -(2**63), 2**63 - 1]
KEYS = [*EDGES, 1, 2, 3, 2**32, 2**33, -(2**32), *(n * 0x1F3A5C7E9B1D3 for n in range(-9, 9) if n)]
LR, EPS, BETAS = 0.1, 1e-3, (0.9, 0.999)
RULES = "SGD", "Adagrad", "RowwiseAdagrad", "SparseAdam"


def optimizer_for(rule, parameters, decay=0.0):
    options = {} if rule == "SGD" else {"eps": EPS}
    return getattr(shardemb.optim, rule)(parameters, lr=LR, weight_decay=decay, **options)


def initial_rows(module, spec):
    """Of all `KEYS`. `module` must have stored none. Other tests check these against a Table's."""
    keys = torch.tensor(KEYS, device=module.weight(spec.name).device)
    feature = spec.features[0]
    with torch.no_grad():
        rows = module({feature: keys}, features=[feature])[feature]
    return dict(zip(KEYS, rows.cpu().double(), strict=True))


class Oracle:
    def __init__(self, spec, initial, rule, decay=0.0):
        self.spec, self.initial, self.rule, self.decay = spec, initial, rule, decay
        self.rows, self.states, self.last, self.counts, self.steps = {}, {}, {}, {}, 0
        self.zero_grad()

    def zero_grad(self):
        self.gradients, self.uses, self.has_gradient = {}, Counter(), False

    def row(self, key, training=True):
        return self.rows.get(key, self.initial[key] * training)

    def factors(self, bag, weights):
        return weights or [1 / len(bag) if self.spec.pooling == "mean" else 1 for _ in bag]

    def look_up(self, bag, weights=None, training=True):
        terms = zip(bag, self.factors(bag, weights), strict=True)
        zeros = torch.zeros(self.spec.dim, dtype=torch.float64)
        return sum((factor * self.row(key, training) for key, factor in terms), zeros)

    def add_gradient(self, bag, weights, gradient):
        for key, factor in zip(bag, self.factors(bag, weights), strict=True):
            self.gradients[key] = self.gradients.get(key, 0) + factor * gradient
            self.uses[key] += 1

    def step(self):
        self.steps += self.has_gradient
        for key, gradient in self.gradients.items():
            self.last[key] = self.steps
            if key not in self.rows:
                self.counts[key] = self.counts.get(key, 0) + self.uses[key]
                if self.counts[key] < self.spec.min_count:
                    continue
                del self.counts[key]
            row = self.row(key)
            self.rows[key] = row - LR * self._direction(key, gradient + self.decay * row)

    def _direction(self, key, gradient):
        first, second = self.states.get(key, (0, 0))
        if self.rule == "SGD":
            return gradient
        if self.rule == "SparseAdam":
            first = BETAS[0] * first + (1 - BETAS[0]) * gradient
            second = BETAS[1] * second + (1 - BETAS[1]) * gradient**2
            gradient = first * math.sqrt(1 - BETAS[1] ** self.steps) / (1 - BETAS[0] ** self.steps)
        else:
            second = second + (gradient**2 if self.rule == "Adagrad" else (gradient**2).mean())
        self.states[key] = first, second
        return gradient / (second.sqrt() + EPS)

    def evict(self, idle_steps=None, keep=None):
        oldest = -math.inf if idle_steps is None else self.steps - idle_steps + 1
        order = sorted(self.rows, key=lambda key: (-self.last[key], key))
        kept = [key for key in order[:keep] if self.last[key] >= oldest]
        self.rows = {key: self.rows[key] for key in kept}
        self.states = {key: state for key, state in self.states.items() if key in kept}
        self.counts = {key: n for key, n in self.counts.items() if self.last[key] >= oldest}
        return len(order) - len(kept)

    def check(self, state, tolerance=1e-9):
        """Against a full state dict."""
        name, keys, waiting = self.spec.name, sorted(self.rows), sorted(self.counts)
        assert state[f"{name}.keys"].tolist() == keys
        assert state[f"{name}.last_steps"].tolist() == [self.last[key] for key in keys]
        assert state[f"{name}.waiting_keys"].tolist() == waiting
        assert state[f"{name}.waiting_counts"].tolist() == [self.counts[key] for key in waiting]
        rows = torch.stack([self.initial[0], *(self.rows[key] for key in keys)])[1:]
        actual = state[f"{name}.weight"].double()
        torch.testing.assert_close(actual, rows, rtol=tolerance, atol=tolerance)
