"""Random collections and batches on one rank, with what plain torch makes of them in float64.

A table with one cell is looked up in place. With any other grid, its ids, rows and gradients go
through the messages that ranks exchange, so one rank reaches nearly all of the kernels' code.
"""

import functools
import random
import tempfile
from itertools import pairwise

import torch
import torch.nn.functional as F
from support import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from shardemb import (
    Batch,
    Embedding,
    EmbeddingCollection,
    Grid,
    KeyedTable,
    Table,
    clip_grad_norm_,
    full_state_dict,
    optim,
    track_changes,
)
from shardemb.tensor.sharded import ShardedTensor

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
WIDTHS = [1, 2, 3, 4, 8, 12, 16, 17, 32, 33, 48, 64, 100, 128, 136, 260]


def sum_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def coarsest(*dtypes):
    return max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def grid(rows, columns):
    return Grid(rows, columns, [[0] * len(columns)] * len(rows))


def whole(module, name, like=None):
    """A table as one float64 matrix; or `like`, which is sharded as it is, or is local values."""
    cells = module.local_shards(name)
    like = module.weight(name) if like is None else like
    flat = getattr(like, "_local", like).to_dense().cpu().flatten()
    matrix = torch.zeros(cells[-1].rows.stop, cells[-1].columns.stop, dtype=torch.float64)
    for cell, values in zip(cells, flat.split([c.values.numel() for c in cells]), strict=True):
        matrix[block_of(cell)] = values.view(cell.values.shape)
    return matrix


def block_of(cell):
    return slice(cell.rows.start, cell.rows.stop), slice(cell.columns.start, cell.columns.stop)


def unaligned(tensor):
    """A copy that is aligned to its elements, but to nothing wider."""
    if isinstance(tensor, ShardedTensor):
        return ShardedTensor(unaligned(tensor._local), tensor._place)
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


class Case:
    """What isn't given is drawn: `cuts` is the numbers of row blocks and of column blocks.

    With `exact`, or a `comm_dtype`, all values are small multiples of 1/4, which any dtype holds.
    """

    def __init__(
        self, seed, device, *, tables=None, rows=None, width=None, dtype=None, cuts=None,
        comm_dtype=None, static=False, exact=False, **options,
    ):  # fmt: skip
        rng = self.rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.device, self.comm_dtype, self.exact = device, comm_dtype, exact or comm_dtype
        self.tables, grids = [], {}
        for name in (f"t{number}" for number in range(tables or rng.randint(1, 3))):
            shape = rows or rng.randint(1, 70), width or rng.choice(WIDTHS)
            drawn = {
                "pooling": rng.choice(["sum", "sum", "mean", None]),
                "features": [name, f"{name}b"][: rng.randint(1, 2)],
                "dtype": dtype or rng.choice(DTYPES),
                "padding_idx": rng.choice([None, None, rng.randrange(shape[0])]),
            }
            self.tables.append(Table(name, *shape, **drawn | options))
            blocks = cuts or rng.choice([(1, 1), (1, 1), (4, 1), (1, 2), (2, 3)])
            grids[name] = grid(*map(self._cut, shape, blocks))
        self.module = EmbeddingCollection(
            self.tables, grids, device=device, seed=0, comm_dtype=comm_dtype, static_shapes=static
        )
        self.weights = {}
        for table in self.tables:
            if rng.random() < 0.25:
                parameter = self.module.weight(table.name)
                parameter.data = unaligned(parameter.data)
                assert parameter._local.storage_offset() == 1
            values = self.values((table.rows, table.dim), table.dtype)
            for cell in self.module.local_shards(table.name):
                cell.values.copy_(values[block_of(cell)])
            self.weights[table.name] = values.double().clone().requires_grad_()
        self.touched = {t.name: torch.zeros(t.rows, dtype=torch.bool) for t in self.tables}

    def _cut(self, size, blocks):
        """Half of the cuts are at multiples of 4, which keeps rows aligned. Some are empty."""
        step = self.rng.choice([1, 4])
        inner = [step * self.rng.randint(1, size // step or 1) for _ in range(blocks - 1)]
        edges = [0, *sorted(min(edge, size - 1) for edge in inner), size]
        return [end - begin for begin, end in pairwise(edges)]

    def values(self, shape, dtype):
        values = torch.randn(shape, dtype=torch.float64, generator=self.generator)
        return ((4 * values).round() / 4 if self.exact else values).to(dtype)

    def look_up(self, *, bags=None, longest=None, hot=None, weighted=None):
        """Draws a batch, in any form. Returns each feature's table, its rows, and torch's."""
        rng, drawn = self.rng, {}
        shared = rng.random() < 0.4
        if bags is None and (shared or rng.random() < 0.7):
            bags = rng.choice([0, 1, 7, 40, 40])
        for table in self.tables:
            for name in table.features:
                count = rng.choice([0, 1, 7, 40]) if bags is None else bags
                most = longest or rng.choice([1, 2, 11])
                lengths = torch.randint(most + 1, (count,), generator=self.generator)
                ids = torch.randint(table.rows, (int(lengths.sum()),), generator=self.generator)
                share = rng.choice([0, 0, 0.6]) if hot is None else hot
                ids[torch.rand(len(ids), generator=self.generator) < share] = table.rows // 2
                drawn[name] = table, ids, lengths
        self.learned = []
        batch, factors = (self._as_batch if shared else self._as_dict)(drawn, weighted)
        out = self.module(batch)
        return [
            (table, out[name], self._expected(table, ids, lengths, factors.get(name)))
            for name, (table, ids, lengths) in drawn.items()
        ]

    def backward(self, results):
        """Gives both sides the same random gradients."""
        _, ours, theirs = zip(*results, strict=True)
        gradients = [self.values(rows.shape, rows.dtype) for rows in ours]
        torch.autograd.backward(ours, [gradient.to(self.device) for gradient in gradients])
        torch.autograd.backward(theirs, [gradient.double() for gradient in gradients])

    def check(self, **batch):
        """Compares a lookup, and the gradients that it gives a torch optimizer and its weights."""
        results = self.look_up(**batch)
        for table, ours, theirs in results:
            assert ours.dtype == table.dtype
            assert_close(ours, theirs, coarsest(table.dtype, self.comm_dtype))
        self.backward(results)
        for ours, theirs, dtype in self.learned:
            assert_close(ours.grad, theirs.grad, coarsest(ours.dtype, dtype))
        for table in self.tables:
            gradient = self.module.weight(table.name).grad
            assert gradient.is_sparse == table.sparse
            ours = whole(self.module, table.name, gradient)
            assert_close(ours, self.weights[table.name].grad, table.dtype)
            assert not ours[~self.touched[table.name]].any()

    def _integers(self, values):
        values = values.to(self.device, self.rng.choice([torch.int32, torch.int64]))
        return unaligned(values) if self.rng.random() < 0.3 else values

    def _factors(self, tables, count, weighted):
        """Per-sample weights for both sides, where they are allowed."""
        wanted = self.rng.random() < 0.5 if weighted is None else weighted
        if not wanted or any(table.pooling != "sum" for table in tables):
            return None, None
        dtype = coarsest(*(sum_dtype(table.dtype) for table in tables))
        widest = torch.float64 if any(t.dtype == torch.float64 for t in tables) else dtype
        values = self.values((count,), self.rng.choice([widest, *DTYPES[:3]]))
        both = values.to(self.device, copy=True), values.to(torch.float64, copy=True)
        self.learned.append((*(side.requires_grad_() for side in both), dtype))
        return both

    def _as_dict(self, drawn, weighted):
        batch, factors = {}, {}
        for name, (table, ids, lengths) in drawn.items():
            ours, factors[name] = self._factors([table], len(ids), weighted)
            offsets = self._integers(lengths.cumsum(0) - lengths)
            batch[name] = self._integers(ids), offsets, *([] if ours is None else [ours])
            if table.pooling is None and self.rng.random() < 0.7:
                batch[name] = batch[name][0]
        return batch, factors

    def _as_batch(self, drawn, weighted):
        keys = self.rng.sample(list(drawn), len(drawn))
        _, ids, lengths = zip(*(drawn[key] for key in keys), strict=True)
        counts = [len(own) for own in ids]
        ours, theirs = self._factors(self.tables, sum(counts), weighted)
        factors = {} if ours is None else dict(zip(keys, theirs.split(counts), strict=True))
        return Batch(keys, *(self._integers(torch.cat(t)) for t in (ids, lengths)), ours), factors

    def _expected(self, table, ids, lengths, factors):
        weight, padding = self.weights[table.name], table.padding_idx
        if table.max_norm is not None:
            torch.embedding_renorm_(weight.detach(), ids, table.max_norm, table.norm_type)
        self.touched[table.name][ids if padding is None else ids[ids != padding]] = True
        if table.pooling is None:
            return F.embedding(ids, weight, padding)
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        options = {"per_sample_weights": factors, "padding_idx": padding, "mode": table.pooling}
        return F.embedding_bag(ids, weight, offsets, include_last_offset=True, **options)


@functools.cache
def native_ops():
    """The names of the ops that the extension defines."""
    return {
        name.removeprefix("shardemb::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("shardemb::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    }


def run_op(name, arguments):
    return getattr(torch.ops.shardemb, name).default(*arguments.values())


class Intercepted(TorchDispatchMode):
    """Calls `handle(name, arguments by name)` in place of each native op. See `run_op`."""

    def __init__(self, handle):
        super().__init__()
        self._handle, self._names = handle, native_ops()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name().removeprefix("shardemb::")
        if name not in self._names:
            return func(*args, **kwargs or {})
        schema = func._schema.arguments
        args = *args, *(argument.default_value for argument in schema[len(args) :])
        return self._handle(name, {own.name: arg for own, arg in zip(schema, args, strict=True)})


def retrieve(device, dtype=torch.float32):
    """Calls each op on scores, with lines that end within a vector."""
    weight = torch.arange(21.0 * 3).view(21, 3).sin().to(device, dtype)
    table, ids = Embedding.from_pretrained(weight, False), torch.tensor([0, 20], device=device)
    loss = table.cross_entropy(weight[:2], ids)
    loss.backward()
    excluded = ids.flip(0)[:, None]
    best = table.topk(weight[:2], 3, exclude=excluded)
    return [loss, table.weight.grad._local, *best, table.rank(weight[:2], ids, exclude=excluded)]


def train_keyed(device, dtype=torch.float32, alone=None):
    """Calls each op on keys, with stored, waiting and new ones."""
    tables = EmbeddingCollection(
        [KeyedTable("t", 19, dtype=dtype, min_count=3)], device=device, seed=0, group=alone
    )
    optimizer = optim.Adagrad(tables.parameters())
    keys, offsets = torch.tensor([-1, 5, -1, 2**62, 5, -1]), torch.tensor([0, 0, 2])
    for _ in range(2):
        weights = torch.ones(6, dtype=dtype, device=device, requires_grad=True)
        for _ in range(2):
            tables({"t": (keys.to(device), offsets.to(device), weights)}).values.sum().backward()
            clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    tables.evict("t", idle_steps=9)  # which finds the state's slots again
    return [weights.grad, *full_state_dict(tables).values()]


def train_offloaded(device, dtype=torch.float32, alone=None):
    """Calls each op on a table on a disk, whose changes are tracked."""
    spec = Table("t", 12, 19, dtype=dtype, offload=tempfile.gettempdir())
    tables = EmbeddingCollection([spec], device=device, seed=0, group=alone)
    optimizer, ids = optim.Adagrad(tables.parameters()), torch.tensor([0, 11, 0], device=device)
    track_changes(tables)
    tables(tables.prefetch({"t": ids})).values.sum().backward()
    optimizer.step()
    torch.ops.shardemb.ask_for_rows(torch.zeros(12, 19), ids.cpu())  # else beneath any mode
    return [tables.local_shards("t")[0].values[ids]]
