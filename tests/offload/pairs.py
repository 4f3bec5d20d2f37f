"""The same collection twice: on its device, and offloaded. They must agree in every bit."""

import dataclasses

import pytest
import torch

import shardemb
from shardemb import EmbeddingCollection, Grid, KeyedTable, Table

ROWS, DIM, BAGS = 90, 12, 7
HOMES = "cpu", "disk"


def offload_for(on, home, folder):
    if home == "cpu" and on.device.type == "cpu":
        pytest.skip("a module on the CPU is on the host already")
    return "cpu" if home == "cpu" else folder


def every_table(on):
    """Each with its layout. The grid gives a rank two cells of different widths."""
    last = on.size - 1
    return {
        Table("row", ROWS, DIM, "mean", padding_idx=3): "row",
        Table("column", ROWS, DIM, None, dtype=torch.bfloat16, max_norm=3.0): "column",
        Table("table", ROWS, 5, dtype=torch.float16): "table",
        Table("small", 20, DIM): "replicate",
        Table("grid", ROWS, DIM): Grid([31, 59], [4, 8], [[0, last], [last, 0]]),
        KeyedTable("keys", DIM, min_count=2): "column",
    }


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Pair:
    def __init__(self, on, offload, cache=None, optimizer="Adagrad", layouts=None, **options):
        self.on, self.layouts = on, layouts or every_table(on)
        self._generator = torch.Generator().manual_seed(on.rank)
        self.models = [
            EmbeddingCollection(
                [dataclasses.replace(table, offload=own, cache=cache) for table in self.layouts],
                {table.name: layout for table, layout in self.layouts.items()},
                device=on.device,
                seed=1,
                **options,
            )
            for own in (None, offload)
        ]
        self.plain, self.offloaded = self.models
        kind = getattr(shardemb.optim, optimizer)
        self.optimizers = [kind(m.parameters(), lr=0.1, weight_decay=0.01) for m in self.models]

    def __iter__(self):
        return zip(self.models, self.optimizers, strict=True)

    def batch(self):
        """Low ids are frequent, so that a cache has hits as well as misses."""
        batch = {}
        for table in self.layouts:
            ids = torch.rand((BAGS, 3), generator=self._generator) ** 2 * min(table.rows, ROWS)
            batch[table.name] = ids.long().to(self.on.device)
        return batch

    def loss(self, model, batch):
        out = model(batch)
        return sum(out[table.name].float().sin().sum() for table in self.layouts)

    def train(self, steps, passes=1):
        for _ in range(steps):
            batches, losses = [self.batch() for _ in range(passes)], []
            for model, optimizer in self:
                for batch in batches:
                    (loss := self.loss(model, batch)).backward()
                losses.append([loss.detach(), shardemb.clip_grad_norm_(model.parameters(), 4.0)])
                optimizer.step()
                optimizer.zero_grad()
            assert_same_bits(*losses)

    def assert_same(self):
        assert_same_bits(*(dict(shardemb.full_state_dict(model)) for model in self.models))
        states = [optimizer.state_dict()["state"].values() for optimizer in self.optimizers]
        for theirs, ours in zip(*states, strict=True):
            local = [
                {name: getattr(values, "_local", values).clone() for name, values in own.items()}
                for own in (ours, theirs)
            ]
            assert_same_bits(*local)
