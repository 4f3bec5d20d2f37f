"""The raw ops, with arguments and messages that must not crash the process.

These tests also run under ASan, where a stray access ends it. docs/kernels.md says what is trusted.
"""

import contextlib
import random
import runpy
from functools import partial

import pytest
import torch
from op_cases import (
    Case,
    Intercepted,
    grid,
    native_ops,
    retrieve,
    run_op,
    train_keyed,
    train_offloaded,
)
from reference import OwnAdam
from support import ROOT
from torch._C import DispatchKey, DispatchKeySet

from shardemb import _C, Batch, Embedding, EmbeddingCollection, Table, clip_grad_norm_, optim
from shardemb.lookup.handle import Handle


def train(device, sharding, static=False, **options):
    """Steps that make every call that the layout allows."""
    tables = [Table(name, 12, 8, sparse=name == "b", **options) for name in "ab"]
    module = EmbeddingCollection(tables, sharding, device=device, static_shapes=static)
    ids, lengths = torch.tensor([1, 8, 3, 5, 0, 11, 3]), torch.tensor([2, 0, 1, 1, 3, 0])
    batch = Batch(["a", "b"], ids, lengths, torch.rand(7, requires_grad=True)).to(device)
    module(batch).values.sum().backward()
    module.zero_grad()
    for kind in (optim.RowwiseAdagrad, optim.SparseAdam, partial(OwnAdam, eps=0.1)):
        optimizer = kind(module.parameters(), torch.tensor(0.1, device=device))
        module(batch).values.sum().backward()
        clip_grad_norm_(module.parameters(), 1.0)
        module(batch).values.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    if not static:
        given = ids.to(device), lengths[2:4].cumsum(0).to(device) - 1
        module({"a": given, "b": ids[:6].view(2, 3).to(device)})["a"].sum().backward()


def packing_calls(device):
    def zeros(*shape):
        return torch.zeros(shape, device=device)

    def shards():
        return [zeros(2, 3), zeros(4, 2).t(), zeros(0, 2), zeros(3, 6)[:, ::2]]

    return {
        "carve": (zeros(14), [2, 1, 2], [2, 3, 8, 0, 2]),
        "pack": (shards(), zeros(4, 3, 5), True),
        "pack_and_measure": (shards(), zeros(23)),
        "unpack": (zeros(23), shards(), False),
    }


def sort_ahead(device, calls):
    """Only a GPU's modules make these calls, and only its kernels take the last."""
    torch.ops.shardemb.list_ids(calls["list_gradients"][0]["lookup"])
    summing = calls["sum_replicas"][0]
    description = summing["host_shards"], summing["shards"]
    jobs = torch.ops.shardemb.list_replica_rows(*description)
    with contextlib.suppress(ValueError):
        torch.ops.shardemb.sort_ahead(
            [*description, torch.tensor([24, 0, 1, 1, 0]), None, None, jobs]
        )


def recorded_calls(device):
    """Valid calls of each op. They keep alive all that their jobs point into."""
    calls = {}

    def record(name, arguments):
        calls.setdefault(name, []).append(arguments)
        return run_op(name, arguments)

    pretend_ranks = runpy.run_path(str(ROOT / "benchmarks/pretend.py"))["pretend_ranks"]
    with Intercepted(record):
        train(device, "table")
        train(device, grid([5, 7], [4, 4]), max_norm=1.0)
        train(device, grid([5, 7], [8]), static=True)
        with pretend_ranks(2):
            train(device, "replicate")
        retrieve(device)
        sort_ahead(device, calls)
        train_keyed(device)
        train_offloaded(device)
        for name, arguments in packing_calls(device).items():
            getattr(torch.ops.shardemb, name)(*arguments)
    return calls


WILD = [-(2**63), -2, -1, 0, 1, 2, 3, 5, 100, 2**24, 2**31 - 2, 2**31, 2**32, 2**62, 2**63 - 1]
# The engine's own workspaces, of which only the dtype and the size are checked.
OPAQUE = {"host_route", "route", "host_shards", "shards", "lookup", "sum", "out_order", "report"}
# What describes them: only the length of a list is checked, and the dtype of a tensor.
TRUSTED = {"room", "out_ids", "first_counts"}


def damage(rng, op, name, value):
    if isinstance(value, list):
        value = list(value)
        if name in ("lookup", "sum") and rng.random() < 0.2:  # a handle that ends early
            return value[: rng.randrange(1, len(value))]
        if value and rng.random() < 0.8:
            at = rng.randrange(len(value))
            value[at] = damage(rng, op, name, value[at])
            return value
        may_grow = name in ("used", "chosen", "places", "key_bags") and not value
        return [rng.choice(WILD), rng.choice(WILD)] if may_grow else value[1:]
    if name in TRUSTED:
        return value.half() if torch.is_tensor(value) else value
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice(WILD)
    if isinstance(value, float):
        return rng.choice([0.0, -1.0, float("nan"), float("inf")])
    if isinstance(value, str):
        return rng.choice(["", "sgd", "adagrad", "rowwise_adagrad", "adam", "rowwise_adam", "ftrl"])
    if value is None or not value.numel():
        return value
    return damage_tensor(rng, name in OPAQUE and op not in PACKING, name, value.detach())


def damage_tensor(rng, opaque, name, value):
    holds_ids = name in ("tensors", "ids") and value.dtype in (torch.int32, torch.int64)
    if holds_ids and rng.random() < 0.8:
        value = value.clone()
        value.view(-1)[rng.randrange(value.numel())] = torch.tensor(rng.choice(WILD)).to(value)
        return value
    dtype = rng.choice(
        [torch.bool, torch.int16, torch.int32, torch.half, torch.double, torch.cfloat]
    )
    freed, flat = value.clone(), value.flatten()
    freed.untyped_storage().resize_(0)
    unit = 32 if value.dtype == torch.uint8 else 1
    choices = [flat[: rng.randrange(0, len(flat), unit)].clone(), flat[:0], value.to(dtype), freed]
    if not opaque and value.dtype != torch.uint8:
        choices += [flat[1:], flat[::2], flat[:1].expand(50), flat[:1].expand(value.shape or 1)]
        choices += [value[None], flat[0], value.transpose(0, -1)]
    return rng.choice(choices)


PACKING = list(packing_calls("cpu"))


def test_damaged_arguments_are_refused_or_harmless(device):
    calls, trials = recorded_calls(device), 150
    assert set(calls) == native_ops()
    for op, valid_calls in calls.items():
        rng, refused = random.Random(op), 0
        for _ in range(trials):
            valid = rng.choice(valid_calls)
            names = rng.sample(list(valid), min(len(valid), rng.choice([1, 1, 2])))
            try:
                run_op(op, valid | {name: damage(rng, op, name, valid[name]) for name in names})
            except ValueError:
                refused += 1
        # The first takes only descriptions, and the CPU's kernels refuse the second.
        only_refuses = op in ("list_replica_rows", "sort_ahead")
        assert trials // 10 < refused < trials + only_refuses, op


# The layout of csrc/engine/wire.h, in 32-bit words.
PREAMBLE, SEGMENT, ROOM, FLAGS = 8, 14, 10, 12


def damaging_messages(change):
    """Calls `change(words, segments)` on each message of ids, before its owner reads it."""

    def handle(name, arguments):
        result = run_op(name, arguments)
        if name == "pack_ids":
            words = arguments["received"].view(torch.int32)
            header = Handle(*arguments["lookup"]).host_report[-_C.wire.HEADER_WORDS :]
            count = int(header[_C.wire.SEGMENTS])
            change(words, words[PREAMBLE : PREAMBLE + SEGMENT * count].view(count, SEGMENT))
        return result

    return Intercepted(handle)


def test_damaged_messages_reach_nothing_outside_the_tensors(device):
    rng, changed, trials = random.Random(0), 0, 40

    def change(words, segments):
        for _ in range(rng.randint(1, 4)):
            part = rng.choice([segments.view(-1), segments.view(-1), words])
            if rng.random() < 0.3:
                part = part.view(torch.int64)
            value = rng.choice([*WILD, 8, 16, 32, 64])
            part[rng.randrange(len(part))] = torch.tensor(value).to(part.dtype)
        segments[:, FLAGS] &= 0x01010101  # four bools

    def step(seed):
        case = Case(seed, device, tables=2, rows=12, width=8, cuts=(1 + seed % 3, 2), exact=True)
        optimizer = optim.Adagrad(case.module.parameters())
        case.backward(case.look_up(bags=7))
        clip_grad_norm_(case.module.parameters(), 1.0)
        optimizer.step()
        return torch.cat([p.detach().double() for p in case.module.parameters()])

    clean = [step(seed) for seed in range(6)]
    for trial in range(trials):
        # A damaged message may announce more ids than its header did.
        with damaging_messages(change), contextlib.suppress(ValueError):
            changed += not torch.equal(step(trial % 6), clean[trial % 6])
    assert changed > trials // 4


def test_a_segment_that_understates_its_room_gets_no_more_entries_than_were_counted(device):
    """The buffers for norms, and for a static merge, have room for as many as were counted."""
    module = Embedding(12, 8, sharding=grid([6, 6], [4, 4]), device=device)
    counted = []

    def note(name, arguments):
        result = run_op(name, arguments)
        if name == "serve":
            counted.append(int(arguments["entries"].sum()))
        return result

    with Intercepted(note), damaging_messages(lambda _, segments: segments[:, ROOM].fill_(1)):
        module(torch.arange(12, device=device))
    assert counted[0] >= module.statistics().ids_served[0]


def test_a_message_buffer_of_an_odd_size_is_refused():
    """This rank's own message lies at the buffer's end, where a GPU would fault on misalignment."""

    def lengthen(name, arguments):
        if name == "pack_gradients":
            size = len(arguments["received"]) + 1
            arguments = arguments | {"received": torch.zeros(size, dtype=torch.uint8)}
        return run_op(name, arguments)

    rows = Embedding(12, 8, sharding=grid([5, 7], [8]))(torch.arange(12))
    with Intercepted(lengthen), pytest.raises(ValueError, match="message buffer"):
        rows.sum().backward()


def test_a_build_without_cuda_says_how_to_rebuild():
    if _C.cuda_architectures is not None:
        pytest.skip("this build has CUDA; tools/check_install.py runs this on one that has not")
    with pytest.raises(RuntimeError, match="built without CUDA.*pip install"):
        torch.ops.shardemb.initialize.default.redispatch(
            DispatchKeySet(DispatchKey.CUDA), torch.zeros(2, 2), 0, 0, 0, 1.0
        )
