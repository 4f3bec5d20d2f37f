"""A small collection in every layout on a GPU, which trains beside plain torch on the CPU."""

import torch
import torch.nn.functional as F
from support import assert_close
from workers import needs_nccl

import shardemb
from shardemb import Batch, EmbeddingCollection, Table

LAYOUTS = ("column", "row", "table", "replicate")
ROWS, DIM, LENGTHS = 12, 4, [1, 3, 0, 2]
RATE, LIMIT = 0.125, 2.0


def warm_up(on, step, times):
    """Steps on a side stream, as torch's manual asks for before a capture."""
    needs_nccl(on)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(times):
            step()
    torch.cuda.current_stream().wait_stream(side)


class Run:
    """`step` is the sharded model's step, and `follow` takes the same step in the unsharded one."""

    def __init__(
        self, on, optimizer="SGD", lr=None, static=True, dtype=torch.float32, seed=0, **options
    ):
        self.on, self._generator = on, torch.Generator().manual_seed(0)
        self.module = EmbeddingCollection(
            [Table(name, ROWS, DIM, dtype=dtype, **options) for name in LAYOUTS],
            {name: name for name in LAYOUTS},
            device=on.device,
            seed=seed,
            static_shapes=static,
        )
        self.lr = torch.tensor(RATE, device=on.device) if lr is None else lr
        self.optimizer = getattr(shardemb.optim, optimizer)(self.module.parameters(), lr=self.lr)
        state = shardemb.full_state_dict(self.module)
        self.weights = [state[f"{name}.weight"].requires_grad_() for name in LAYOUTS]
        self.reference = getattr(torch.optim, optimizer)(self.weights, lr=RATE)
        self.batch = self.host_batch(self.draw()).to(on.device)

    def draw(self):
        """Every rank's ids, by table."""
        shape = self.on.size, len(LAYOUTS), sum(LENGTHS)
        self.ids = torch.randint(ROWS, shape, generator=self._generator)
        return self.ids

    def host_batch(self, ids):
        lengths = torch.tensor(LENGTHS * len(LAYOUTS))
        return Batch(list(LAYOUTS), ids[self.on.rank].flatten().clone(), lengths)

    def refill(self):
        self.batch.ids.copy_(self.draw()[self.on.rank].flatten())

    def step(self, batch=None, passes=1):
        self.optimizer.zero_grad()
        for _ in range(passes):
            loss = self.module(self.batch if batch is None else batch).values.square().sum()
            loss.backward()
        shardemb.clip_grad_norm_(self.module.parameters(), LIMIT)
        self.optimizer.step()
        return loss.detach()

    def follow(self, ids=None, passes=1):
        """Returns this rank's loss."""
        offsets = torch.tensor([0, *LENGTHS[:-1]]).cumsum(0)
        losses = [
            sum(
                F.embedding_bag(own, weight, offsets, mode="sum", sparse=True).square().sum()
                for own, weight in zip(theirs, self.weights, strict=True)
            )
            for theirs in (self.ids if ids is None else ids)
        ]
        self.reference.zero_grad()
        (passes * sum(losses) / len(losses)).backward()
        norm = torch.stack([weight.grad.to_dense().norm() for weight in self.weights]).norm()
        for weight in self.weights:
            weight.grad *= min(1.0, LIMIT / (norm.item() + 1e-6))
        with torch.sparse.check_sparse_tensor_invariants(False):
            self.reference.step()
        return losses[self.on.rank]

    def assert_equals_unsharded(self):
        state = shardemb.full_state_dict(self.module)
        for name, weight in zip(LAYOUTS, self.weights, strict=True):
            assert_close(state[f"{name}.weight"], weight)
