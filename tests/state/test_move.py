"""Whole tables on their way to and from shards, and moves that are disturbed."""

import contextlib
import copy
import itertools
import signal
import sys
from unittest import mock

import pytest
import torch
from support import assert_close
from torch import nn
from workers import on_ranks

import shardemb
from shardemb import Grid
from shardemb.tensor import move, whole

CPU = ("cpu", "simulated", "cuda")


def at_an_odd_address(values):
    data = bytearray(1) + values.numpy().tobytes()
    return torch.frombuffer(data, dtype=values.dtype, offset=1).view(values.shape)


@on_ranks(1, 2, kernels=CPU)
def test_a_whole_table_may_have_any_address_strides_and_dtype(on):
    values = torch.arange(35.0).view(7, 5)
    for given, sharding in itertools.product(
        (at_an_odd_address(values), values.T.contiguous().T, values[:1].expand(7, 5)),
        ("row", "column", "replicate"),
    ):
        options = {"sharding": sharding, "device": on.device}
        pretrained = shardemb.Embedding.from_pretrained(given, **options)
        converted = shardemb.parallelize(nn.Embedding.from_pretrained(given), **options)
        loaded = [shardemb.Embedding(7, 5, dtype=d, **options) for d in (None, torch.bfloat16)]
        for model in loaded:
            shardemb.load_full_state_dict(model, {"weight": given})
        with mock.patch.object(whole, "BUFFER_BYTES", 50):  # rounds that end within a row
            for model in (pretrained, converted, *loaded):
                assert model.full_weight().tolist() == given.tolist()


class Noting(nn.Sequential):
    note = 0

    def get_extra_state(self):
        return 1 / self.note

    def set_extra_state(self, state):
        pass


@on_ranks(2, kernels=CPU)
def test_an_unexpected_error_on_one_rank_reaches_the_other(on, tmp_path):
    model = Noting(shardemb.Embedding(8, 4, sharding="row", device=on.device))
    model.note = 1
    state = shardemb.full_state_dict(model)
    calls = [
        lambda: shardemb.full_state_dict(model),
        lambda: shardemb.load_full_state_dict(model, state),
        lambda: shardemb.save(tmp_path, model),
        lambda: shardemb.load(tmp_path, model),
    ]
    for call in calls:
        call()
        model.note = 1 - on.rank
        with pytest.raises(ZeroDivisionError, match="rank 1"):
            call()
        model.note = 1
    with pytest.raises(Exception, match="rank 0: .*pickle"):
        shardemb.load_full_state_dict(model, state | {"_extra_state": lambda: None})
    with pytest.raises(ValueError, match="ranks differ in rank0_only"):
        shardemb.full_state_dict(model, rank0_only=on.rank == 0)

    for call, effects in itertools.product(
        (*calls[:2], lambda: shardemb.reshard(model, "column")),
        ([MemoryError("packing")], [mock.DEFAULT, MemoryError("unpacking")]),
    ):
        failing = mock.patch.object(move, "_copy", wraps=move._copy, side_effect=effects)
        with (
            failing if on.rank else contextlib.nullcontext(),
            pytest.raises(MemoryError, match="rank 1: .*packing"),
        ):
            call()
    torch.testing.assert_close(shardemb.full_state_dict(model), state)


@contextlib.contextmanager
def ctrl_c(moment):
    """Before the n-th line of those that change the model."""
    lines, sent = itertools.count(), []

    def trace(frame, event, _):
        if frame.f_code.co_name not in ("allocate", "adopt", "set_state"):
            return None
        if event == "line" and next(lines) == moment:
            sent.append(moment)
            signal.raise_signal(signal.SIGINT)
        return trace

    handler, before = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        yield sent
        assert not sent, "Ctrl-C was swallowed"
    except KeyboardInterrupt:
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        sys.settrace(before)
        signal.signal(signal.SIGINT, handler)


@on_ranks(1, 2, kernels=["cpu"])
def test_ctrl_c_in_reshard_leaves_one_layout_whole(on):
    grids = [Grid([2], columns, [[0, on.size - 1]]) for columns in ([2, 2], [1, 3])]
    reference = nn.Embedding(2, 4, dtype=torch.float64)
    model = shardemb.parallelize(copy.deepcopy(reference), grids[1])
    runs = [
        (model, shardemb.optim.Adagrad(model.parameters(), 0.1)),
        (reference, torch.optim.Adagrad(reference.parameters(), 0.1)),
    ]
    interrupted = 0
    for moment in range(40):
        with ctrl_c(moment if on.rank == on.size - 1 else None) as sent:
            shardemb.reshard(model, grids[moment % 2], runs[0][1])
        interrupted += len(sent)
        for module, optimizer in runs:
            module(torch.tensor([0, 1])).pow(3).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(model.full_weight(), reference.weight)
    assert on.rank < on.size - 1 or 10 < interrupted < 40, "each line had its turn"
