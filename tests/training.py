"""A random sharded model that trains in step with its reference."""

import random

import torch
from reference import (
    FURTHER_OPTIMIZERS,
    OPTIMIZERS,
    Reference,
    add_weight_decay,
    as_input,
    loss_of,
    random_features,
    random_sharding,
    random_tables,
)
from support import assert_close

import shardemb


class Training:
    def __init__(self, on, seed, optimizer=None, static=False, singles=False, **table_options):
        self.on, self.rng, self.seed, self.static = on, random.Random(seed), seed, static
        # Weights that need a gradient keep their features from being deduplicated.
        self.singles, self.learns = singles, not singles or seed % 4 == 3
        rng = self.rng
        kind = optimizer or rng.choice(list(OPTIMIZERS))
        ours, theirs, options = (OPTIMIZERS | FURTHER_OPTIMIZERS)[kind]
        self.tables = random_tables(rng, sparse="sparse" in kind, **table_options)
        self.dtype = min((t.dtype for t in self.tables), key=lambda dtype: dtype.itemsize)
        reduction = rng.choice(["mean", "mean", "sum"])
        self.scale = 1 / on.size if reduction == "mean" else 1
        self.module = shardemb.EmbeddingCollection(
            self.tables,
            self.random_sharding(),
            device=on.device,
            seed=seed,
            grad_reduction=reduction,
            static_shapes=static,
        )
        # What a test calls, which it may replace by a wrapper of the module.
        self.model = self.module
        self.reference = Reference(self.tables, self.module)
        self.weights = list(self.reference.weights.values())
        if len(self.tables) > 1 and rng.random() < 0.25:
            shardemb.table_parameters(self.module)[0].requires_grad_(False)
            self.weights[0].requires_grad_(False)
        self.decay = 0 if "torch" in kind or kind == "ftrl" else rng.choice([0, 0.1])
        decay = {"weight_decay": self.decay} if self.decay else {}
        self.optimizer = ours(shardemb.table_parameters(self.module), **options, **decay)
        self.reference_optimizer = theirs(self.weights, **options)

    def random_sharding(self):
        return {t.name: random_sharding(self.rng, t, self.on.size) for t in self.tables}

    def backward(self, every_output=False):
        on, rng = self.on, self.rng
        sizes = [random.Random(self.seed * 10 + r) if self.static else None for r in range(on.size)]
        batches = [random_features(rng, self.tables, shapes, self.singles) for shapes in sizes]
        own_rng = random.Random(rng.random() + on.rank)
        batch, leaves = as_input(own_rng, batches[on.rank], on.device, self.learns)
        out = self.model(self.module.prefetch(batch) if rng.random() < 0.2 else batch)
        results = self.reference.look_up(batches)
        expected, expected_leaves = results[on.rank]
        for name, rows in expected.items():
            assert out[name].dtype == rows.dtype
            assert_close(out[name].flatten(0, -2), rows, self.dtype)

        # The last table is never frozen, so the loss always has a gradient.
        names = list(expected)
        used = [name for name in names[:-1] if every_output or rng.random() < 0.85] + names[-1:]
        sum(loss_of(out[name]) for name in used).backward()
        total = sum(loss_of(rows[name]) for rows, _ in results for name in used)
        (total * self.scale).backward()
        for name in (name for name in used if name in leaves and self.learns):
            assert_close(leaves[name].grad, expected_leaves[name].grad / self.scale, self.dtype)

    def step(self, **options):
        rng = self.rng
        for _ in range(rng.choice([1, 1, 1, 2, 3, 10])):
            self.backward(**options)
            if rng.random() < 0.25:
                limit, order = rng.choice([0.5, 1000.0]), rng.choice([2.0, 2.0, 1.0, float("inf")])
                norm = shardemb.clip_grad_norm_(self.module.parameters(), limit, order)
                assert_close(norm, self.reference.clip(limit, order), self.dtype)
        if self.decay:
            add_weight_decay(self.weights, self.decay)
        self.optimizer.step()
        with torch.sparse.check_sparse_tensor_invariants(False):
            self.reference_optimizer.step()
        rng.choice([self.optimizer, self.module]).zero_grad()
        self.reference_optimizer.zero_grad()
        self.reference.assert_equals(self.module, self.dtype)
