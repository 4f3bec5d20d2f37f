"""No CPU kernel reads or writes past either end of a tensor, whatever the width of its rows."""

import faulthandler
import functools

import torch
import torch.distributed as dist
from op_cases import retrieve, train_keyed, train_offloaded
from protected import AgainstProtectedPages, kernel_ops
from reference import OwnAdam
from workers import on_ranks

import shardemb
from shardemb import _C, EmbeddingCollection, Table, optim

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# They leave a part of a 128-, 256- or 512-bit register, alone and after one or many whole ones.
WIDTHS = [1, 3, 5, 9, 17, 31, 70, 133]
OPTIMIZERS = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.SparseAdam]
OPTIMIZERS += [optim.RowwiseAdam, optim.FTRL, functools.partial(OwnAdam, eps=0.1)]
ROWS = 4


def batch_for(tables):
    """It has each shard's first and last row, and its last bag is not empty."""
    ids, offsets = torch.tensor([3, 0, 1, 2, 0, 3, 3]), torch.tensor([0, 1, 1, 4])
    batch = {}
    for table in tables:
        weights = torch.linspace(1, 2, len(ids), dtype=table.dtype).requires_grad_()
        forms = {"sum": (ids, offsets, weights), "mean": (ids.int(), offsets.int()), None: ids}
        batch[table.name] = forms[table.pooling]
    return batch


def backward(module, tables):
    rows = [rows for _, rows in module(batch_for(tables)).items()]
    torch.autograd.backward(rows, [torch.ones_like(part) for part in rows])
    return rows


def jobs_for(dtype, group, sharding):
    """Training of a collection with every width, and a lookup of each width alone.

    Each table and each state is a tensor of its own, so the first tries every update. But features
    share buffers, where only the last lies at the end.
    """
    columns = dist.get_world_size(group) if sharding == "column" else 1
    together, alone = [], []
    for number, width in enumerate(width * columns for width in WIDTHS):
        together.append(Table(f"t{width}", ROWS, width, "mean", dtype=dtype, max_norm=1.0))
        pooling = None if columns > 1 and number % 2 else "sum"
        tables = [Table("t", ROWS, width, pooling, dtype=dtype, sparse=number % 3 == 0)]
        wire = torch.bfloat16 if sharding == "row" and number % 2 else None
        module = EmbeddingCollection(tables, sharding, group=group, comm_dtype=wire)
        alone.append(functools.partial(look_up, module, tables))
    if sharding == "row":
        return alone
    module = EmbeddingCollection(together, sharding, group=group)
    return [functools.partial(train, module, together), *alone]


def train(module, tables):
    module.reset_parameters()
    for kind in OPTIMIZERS:
        optimizer = kind(
            module.parameters(), lr=0.1, **{"l1" if kind is optim.FTRL else "weight_decay": 0.1}
        )
        backward(module, tables)
        shardemb.clip_grad_norm_(module.parameters(), 1.0)
        if kind is optim.SGD:
            backward(module, tables)  # which merges the clipped gradients
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().clone() for parameter in module.parameters()]


def look_up(module, tables):
    module.zero_grad()
    return backward(module, tables) + [p.grad.to_dense() for p in module.parameters()]


def replicas(dtype):
    """Static shapes, summed replicas, and features that only one rank's loss has."""
    tables = [Table(f"t{width}", ROWS, width, dtype=dtype) for width in WIDTHS]
    module = EmbeddingCollection(tables, "replicate", static_shapes=True)

    def run():
        module.zero_grad()
        out = module(batch_for(tables))
        sum(out[table.name].sum() for table in tables[dist.get_rank() :: 2]).backward()
        return [parameter.grad for parameter in module.parameters()]

    return run


def pack(dtype):
    results = []
    for width in WIDTHS:
        shards = [torch.arange(3.0 * width).view(3, width).to(dtype)]
        shards += [shards[0].T.contiguous().T, shards[0]]
        for cast in (dtype, torch.float32):
            results.append(shardemb.pack(shards, dtype=cast)[0])
            buffer = torch.empty(3, 4, width + 1, dtype=cast)
            _, layout = shardemb.pack(shards, (4, width + 1), dtype=cast, out=buffer)
            out = [torch.empty_like(shard) for shard in shards]
            results += [buffer, *shardemb.unpack(buffer, layout, dtype=dtype, out=out)]
    return results


@on_ranks(2, kernels=["cpu"])
def test_kernels_stay_within_their_tensors(on):
    """Rank 0's tensors end at a protected page, and rank 1's start after one."""
    faulthandler.enable(2)
    alone, _ = dist.new_subgroups(1)
    mode = AgainstProtectedPages(at_end=on.rank == 0)
    for dtype in DTYPES:
        jobs = [functools.partial(pack, dtype), replicas(dtype)]
        jobs.append(functools.partial(retrieve, "cpu", dtype))
        jobs += [functools.partial(f, "cpu", dtype, alone) for f in (train_keyed, train_offloaded)]
        for group, sharding in ((alone, "table"), (None, "column"), (None, "row")):
            jobs += jobs_for(dtype, group, sharding)
        for instruction_set in _C.instruction_sets():
            _C.use_kernels(instruction_set)
            mode.reached.clear()
            with mode:
                results = [tensor for job in jobs for tensor in job()]
            assert mode.reached == kernel_ops() != set(), kernel_ops() - mode.reached
    # Moving the tensors changes nothing, so the kernels above had real work.
    assert all(map(torch.equal, results, [tensor for job in jobs for tensor in job()]))
