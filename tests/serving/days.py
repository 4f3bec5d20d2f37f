"""A model that trains, and two servers that follow it by deltas: a plain copy and a dict."""

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table

ROWS, DIM = 400, 8
UNSERVED = "waiting_keys", "waiting_counts", "waiting_last_steps"


class Model(nn.Module):
    def __init__(self, device, sharding, offload=None, **options):
        super().__init__()
        torch.manual_seed(0)
        tables = [
            Table("item", ROWS, DIM, offload=offload),
            Table("half", ROWS, DIM, dtype=torch.bfloat16, offload=offload),
            KeyedTable("user", DIM, min_count=2, offload=offload),
        ]
        self.tables = EmbeddingCollection(tables, sharding, seed=1, device=device, **options)
        self.words = nn.Embedding(ROWS, DIM, max_norm=2.0).to(device)
        self.top = nn.Linear(DIM, 1).to(device)
        shardemb.parallelize(self, {"words": sharding})

    def forward(self, ids):
        out = self.tables({"item": ids, "half": ids, "user": ids * 2**40 - 1})
        return self.top(out["item"] + out["half"] + out["user"] + self.words(ids))


def served(state):
    return {key: value for key, value in state.items() if not key.endswith(UNSERVED)}


class Days:
    def __init__(self, on, folder, sharding="row", quantize=None, **options):
        self.on, self.folder, self.quantize, self.files = on, folder, quantize, []
        self.generator = torch.Generator().manual_seed(on.rank)
        self.start(sharding, **options)

    def start(self, sharding, **options):
        """As a new job does."""
        self.model = Model(self.on.device, sharding, **options)
        self.optimizer = shardemb.optim.Adagrad(shardemb.table_parameters(self.model), lr=0.1)

    def train(self, steps=1):
        for _ in range(steps):
            ids = torch.randint(ROWS, (6,), generator=self.generator).repeat(2)
            self.model(ids.to(self.on.device)).sin().sum().backward()
            self.optimizer.step()
            self.model.zero_grad()
            with torch.no_grad():
                self.model.top.bias += 1

    def export(self, since=None):
        self.files.append(path := self.folder / f"{len(self.files)}.safetensors")
        shardemb.export(path, self.model, quantize=self.quantize, since=since)
        return path

    def serve(self):
        """Starts both servers from a whole export."""
        self.copy = shardemb.unshard(self.model, quantize=self.quantize)
        self.last = self.export()
        self.dict = safetensors.torch.load_file(self.last)

    def follow(self):
        """Sends both a delta, checks them against a whole export, and returns its tensors."""
        delta = self.export(since=self.last)
        shardemb.apply_delta(self.copy, delta)
        shardemb.apply_delta(self.dict, delta, onto=self.last)
        self.last = delta
        self.assert_served(safetensors.torch.load_file(self.export()))
        return safetensors.torch.load_file(delta)

    def assert_served(self, whole):
        for state in (self.dict, self.copy.state_dict()):
            torch.testing.assert_close(served(state), served(whole), rtol=0, atol=0)

    def wait(self):
        if self.on.size > 1:
            dist.barrier()
