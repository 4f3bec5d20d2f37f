"""Any sequence of calls on keyed tables, beside a fixed one, equals a Python dict of rows."""

import copy
import os
import pickle
import random

import pytest
import torch
from keyed_oracle import EDGES, KEYS, RULES, Oracle, initial_rows, optimizer_for
from safetensors.torch import load_file
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, Grid, KeyedTable, Table

DTYPE = torch.float64


class Program:
    """All ranks draw the same choices, and each other's batches."""

    def __init__(self, on, seed, folder):
        self.on, self.folder = on, folder
        rng = self.rng = random.Random(seed)
        self.keyed = [
            KeyedTable(
                name,
                rng.choice([1, 5, 20]),
                pooling=rng.choice(["sum", "sum", "mean", None]),
                features=[f"{name}{n}" for n in range(rng.randint(1, 2))],
                min_count=rng.choice([1, 1, 3, 7]),
                expected_keys=2000,
                dtype=DTYPE,
            )
            for name in "ab"
        ]
        self.specs = [self.keyed[0], Table("fixed", 9, 4, dtype=DTYPE), self.keyed[1]]
        self.rule, self.decay = rng.choice(RULES), rng.choice([0.0, 0.1])
        self.module, self.optimizer = self.build(seed)
        initial = [initial_rows(self.module, spec) for spec in self.keyed]
        self.oracles = [
            Oracle(*own, self.rule, self.decay) for own in zip(self.keyed, initial, strict=True)
        ]
        self.module.weight("fixed").requires_grad_(False)
        self.ahead = None
        # A plain copy from an earlier move, and a background save with the oracles of its time.
        self.served, self.saved = shardemb.unshard(self.module), None

    def layout(self):
        choices, last = {"fixed": self.rng.choice(["row", "replicate"])}, self.on.size - 1
        for spec in self.keyed:
            uneven = Grid([300, 0, 1700], [spec.dim], [[last], [0], [0]]) if last else "row"
            choices[spec.name] = self.rng.choice(["row", "column", "table", "auto", uneven])
        return choices

    def build(self, seed, layout=None):
        self.sharding = layout or self.layout()
        module = EmbeddingCollection(self.specs, self.sharding, seed=seed, device=self.on.device)
        return module, optimizer_for(self.rule, module.parameters(), self.decay)

    def draw(self):
        """By feature: its oracle, and each rank's bags with their weights."""
        rng, features = self.rng, {}
        counts = [rng.choice([0, 3, 12]) for _ in range(self.on.size)]
        for oracle in self.oracles:
            pooling, pool = (
                oracle.spec.pooling,
                rng.sample(KEYS, rng.choice([2, 12])) + EDGES[: rng.randint(0, 4)],
            )
            for name in oracle.spec.features:
                lengths = rng.choice([(1,), (0, 1), (0, 1, 4)]) if pooling else (1,)
                weighted = pooling == "sum" and rng.random() < 0.4
                bags = [
                    [rng.choices(pool, k=rng.choice(lengths)) for _ in range(n)] for n in counts
                ]
                features[name] = (
                    oracle,
                    weighted,
                    [
                        [
                            (bag, [rng.choice([0.0, 0.5, 2.0]) for _ in bag] if weighted else None)
                            for bag in own
                        ]
                        for own in bags
                    ],
                )
        return features, counts

    def batch(self, features, counts):
        def tensor(values, dtype=torch.int64):
            return torch.tensor(values, dtype=dtype).to(self.on.device)

        batch, learned = {"fixed": tensor([3] * counts[self.on.rank])}, self.rng.random() < 0.5
        for name, (oracle, weighted, everyone) in features.items():
            bags = everyone[self.on.rank]
            ids, lengths = (
                tensor([key for bag, _ in bags for key in bag]),
                tensor([len(bag) for bag, _ in bags]),
            )
            batch[name] = (ids, lengths.cumsum(0) - lengths) if oracle.spec.pooling else ids
            if weighted:
                batch[name] += (
                    tensor([w for _, own in bags for w in own], DTYPE).requires_grad_(learned),
                )
        return batch

    def look_up(self):
        features, counts = self.draw()
        batch = sent = self.batch(features, counts)
        if self.ahead:
            (features, batch, sent), self.ahead = self.ahead, None
        out = self.module(sent)
        self.check_rows(features, out, self.module.training)
        return features, batch, out

    def check_rows(self, features, out, training):
        for name, (oracle, _, everyone) in features.items():
            rows = [oracle.look_up(*bag, training) for bag in everyone[self.on.rank]]
            torch.testing.assert_close(out[name].cpu(), torch.stack([oracle.initial[0], *rows])[1:])

    def prefetch(self):
        if not self.ahead:
            features, counts = self.draw()
            batch = self.batch(features, counts)
            self.ahead = features, batch, self.module.prefetch(batch)

    def evaluate(self):
        self.module.eval()
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            self.look_up()
        self.module.train()

    def backward(self):
        """Each rank's loss leaves out some features."""
        features, batch, out = self.look_up()
        generator = torch.Generator().manual_seed(self.rng.randrange(99))
        outputs, gradients, dots = [], [], {}
        for rank in range(self.on.size):
            for name in self.rng.sample(list(features), self.rng.choice([1, len(features)])):
                oracle, weighted, everyone = features[name]
                bags, oracle.has_gradient = everyone[rank], True
                gradient = torch.randn(len(bags), oracle.spec.dim, generator=generator, dtype=DTYPE)
                for bag, row in zip(bags, gradient, strict=True):
                    oracle.add_gradient(*bag, row / self.on.size)
                if rank == self.on.rank:
                    outputs.append(out[name])
                    gradients.append(gradient.to(self.on.device))
                    if weighted and batch[name][2].requires_grad:
                        pairs = zip(bags, gradient, strict=True)
                        dots[name] = [
                            float(oracle.row(k) @ row) for (bag, _), row in pairs for k in bag
                        ]
        torch.autograd.backward(outputs, gradients)
        for name, expected in dots.items():
            assert batch[name][2].grad.tolist() == pytest.approx(expected)

    def clip(self):
        gradients = [g for oracle in self.oracles for g in oracle.gradients.values()]
        norm = sum(float(gradient.square().sum()) for gradient in gradients) ** 0.5
        assert shardemb.clip_grad_norm_(self.module.parameters(), 2.0).item() == pytest.approx(norm)
        for gradient in gradients:
            gradient *= min(1, 2 / (norm + 1e-6))

    def step(self):
        """Without `zero_grad`, so the next one counts the same occurrences again."""
        self.optimizer.step()
        for oracle in self.oracles:
            oracle.step()

    def zero_grad(self):
        for owner in (self.optimizer, *self.oracles):
            owner.zero_grad()

    def train(self):
        for move in (self.backward, self.step, self.zero_grad):
            move()

    def evict(self):
        oracle = self.rng.choice(self.oracles)
        idle, keep = {"idle_steps": self.rng.randint(0, 3)}, {"keep": self.rng.randint(0, 12)}
        options = self.rng.choice([idle, keep, idle | keep])
        assert self.module.evict(oracle.spec.name, **options) == oracle.evict(**options)
        assert self.module.num_keys(oracle.spec.name) == len(oracle.rows)

    def settle(self):
        if self.ahead:
            self.backward()
        self.step()
        self.zero_grad()

    def reshard(self):
        self.settle()
        self.sharding = self.layout()
        shardemb.reshard(
            self.module, self.sharding, self.optimizer, max_bytes=self.rng.choice([999, 10**6])
        )

    def go_on_with(self, module, optimizer):
        self.module, self.optimizer = module, optimizer
        module.weight("fixed").requires_grad_(False)

    def restart(self):
        self.settle()
        shardemb.save(self.folder, self.module, self.optimizer)
        self.go_on_with(*self.build(seed=-1))
        shardemb.load(self.folder, self.module, self.optimizer)

    def save_in_the_background(self):
        future = shardemb.async_save(self.folder.with_name("later"), self.module, self.optimizer)
        self.saved = future, copy.deepcopy(self.oracles)

    def go_back(self):
        """To the background save, which has no gradients, and nothing of the moves since."""
        if self.saved:
            self.settle()
            shardemb.load(self.folder.with_name("later"), self.module, self.optimizer)
            (future, self.oracles), self.saved = self.saved, None
            future.result()
            self.zero_grad()

    def unshard(self):
        self.served = shardemb.unshard(self.module)
        self.serve()

    def export(self):
        """The earlier copy loads the file, though keys have come and gone."""
        path = self.folder.with_name("model.safetensors")
        shardemb.export(path, self.module)
        self.served.load_state_dict(load_file(path))
        self.serve()

    def upsert(self):
        oracle = self.rng.choice(self.oracles)
        keys, value = self.rng.sample(KEYS, 3), self.rng.random()
        rows = torch.full((3, oracle.spec.dim), value, dtype=DTYPE)
        self.module.upsert(oracle.spec.name, torch.tensor(keys), rows)
        for key, row in zip(keys, rows, strict=True):
            oracle.rows[key], oracle.last[key] = row, oracle.steps
            oracle.states.pop(key, None)
            oracle.counts.pop(key, None)

    def send_a_delta(self):
        base, delta = (self.folder.with_name(name) for name in ("base", "delta"))
        shardemb.track_changes(self.module)
        self.served = shardemb.unshard(self.module)
        shardemb.export(base, self.module)
        for move in self.rng.choices(["train", "step", "evict", "upsert", "reshard"], k=3):
            getattr(self, move)()
        shardemb.export(delta, self.module, since=base)
        shardemb.apply_delta(self.served, delta)
        features, counts = self.draw()
        out = self.served.to(self.on.device)(self.batch(features, counts))
        self.check_rows(features, out, training=False)

    def serve(self):
        features, counts = self.draw()
        out = self.served.to(self.on.device)(self.batch(features, counts))
        self.check_rows(features, out, training=False)
        for oracle in self.oracles:
            oracle.check({k: v.cpu() for k, v in self.served.state_dict().items()}, 1e-7)

    def retrieve(self):
        """A keyed table has no softmax, and the refusal disturbs nothing under way."""
        weight = self.module.full_weight("fixed")
        query, target = (
            weight[: self.on.rank + 1],
            torch.arange(self.on.rank + 1).to(self.on.device),
        )
        scores, oracle = query @ weight.T, self.rng.choice(self.oracles)
        name, ones = oracle.spec.name, query.new_ones(1, oracle.spec.dim)
        with pytest.raises(TypeError, match="is keyed"):
            self.module.cross_entropy(name, ones, target[:1])
        best = sorted(oracle.rows, key=lambda key: (-oracle.rows[key].sum(), key))
        assert self.module.topk(name, ones, 3)[1].tolist() == [[*best, -1, -1, -1][:3]]
        order = scores.argsort(descending=True)
        assert torch.equal(self.module.topk("fixed", query, 9)[1], order)
        assert torch.equal(self.module.rank("fixed", query, target), order.argsort().diag() + 1)
        expected = torch.nn.functional.cross_entropy(scores, target)
        torch.testing.assert_close(self.module.cross_entropy("fixed", query, target), expected)

    def load_state_dicts(self):
        self.settle()
        layout = dict(
            shardemb.Plan(
                {t.table.name: t.table.grid for t in self.module.held_tables()}, self.on.size
            )
        )
        states = [owner.state_dict() for owner in (self.module, self.optimizer)]
        self.go_on_with(*self.build(-2, layout))
        for owner, state in self.rng.sample(
            list(zip((self.module, self.optimizer), states, strict=True)), 2
        ):
            owner.load_state_dict(state)

    def load_the_full_state(self):
        """The slots change, and the optimizer's state must stay with its keys."""
        state = shardemb.full_state_dict(self.module, rank0_only=True)
        self.module.reset_parameters()
        shardemb.load_full_state_dict(self.module, state)

    def go_on_with_a_copy(self):
        self.settle()
        both = self.module, self.optimizer
        pickles = self.on.device.type == "cpu" and self.rng.random() < 0.5
        if pickles and self.on.size > 1:
            with pytest.raises(RuntimeError, match=r"shardemb\.save"):
                pickle.dumps(both)
            pickles = False
        self.go_on_with(*(pickle.loads(pickle.dumps(both)) if pickles else copy.deepcopy(both)))

    def check(self):
        state = shardemb.full_state_dict(self.module)
        for oracle in self.oracles:
            oracle.check(state, 1e-7)


MOVES = [
    *("train", "train", "train", "backward", "backward", "clip", "step", "zero_grad", "evict"),
    *("prefetch", "evaluate", "reshard", "restart", "load_state_dicts", "load_the_full_state"),
    *("go_on_with_a_copy", "save_in_the_background", "go_back", "unshard", "export", "retrieve"),
    *("train", "backward", "evict", "upsert", "send_a_delta"),
]


@pytest.mark.parametrize("part", range(15 if os.environ.get("SHARDEMB_TEST_LONG") else 1))
@on_ranks(1, 2, 3)
def test_any_sequence_of_calls_equals_a_dict_of_rows(on, tmp_path, part):
    programs = 8 if on.device.type == "cpu" else 2
    first = 1000 * (int(os.environ.get("SHARDEMB_TEST_SEED", 0)) * 10 + on.size) + part * programs
    for seed in range(first, first + programs):
        program = Program(on, seed, tmp_path / "run")
        moves = [*program.rng.choices(MOVES, k=16), "settle", "train"]
        for number, name in enumerate(
            [*moves, "go_back", "train"] if "save_in_the_background" in moves else moves
        ):
            try:
                getattr(program, name)()
                if number % 6 == 5 or number >= len(moves):
                    program.check()
            except Exception as error:
                raise AssertionError(f"seed {seed}, move {number}: {name}") from error
