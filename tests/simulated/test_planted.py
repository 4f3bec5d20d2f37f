"""Faults that the simulated device must catch, each beside the correct code that it must pass."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from support import backends, device_of, kernels_of
from workers import on_ranks

import shardemb
import simulated
from shardemb import _C
from simulated import Hazard
from simulated.coverage import missed_branches

pytestmark = pytest.mark.skipif("simulated" not in backends(), reason="not among the backends")


def gpu():
    return device_of("simulated", kernels_of("simulated"))


def ones(**options):
    return torch.ones(4, device="cuda", **options)


def plant(program, fault, error, message):
    """`program(None)` is correct, and `program(fault)` is not."""
    with gpu():
        program(None)
    with pytest.raises(error, match=message), gpu():
        program(fault)


def test_tensors_say_where_they_are():
    with gpu() as device:
        assert device == torch.device("cuda:0")
        host = torch.ones(4, requires_grad=True)
        there = host.cuda()
        there.square()[1:].sum().backward()
        file = io.BytesIO()
        torch.save(there.detach(), file)
        file.seek(0)
        with torch.device("cuda"):
            by_default = torch.zeros(1)
        made = [there, there[1:], there.new_zeros(1), torch.zeros_like(there), by_default]
        made += [torch.tensor([1], device=0), copy.deepcopy(ones()), torch.load(file)]
        made += [torch.nn.Linear(1, 1).to(device).weight, ones().to_sparse()]
        assert {tensor.device for tensor in made} == {device}
        assert all(
            t.is_cpu for t in (there.cpu(), torch.zeros_like(there, device="cpu"), host.grad)
        )
        assert host.grad.tolist() == [0, 2, 2, 2] and ones().to("cuda:1").device.index == 1
    assert there.is_cpu and not simulated.is_active()


def test_our_ops_run_the_emulator_for_its_tensors_alone(monkeypatch):
    chosen, use_kernels = [], _C.use_kernels
    with gpu():
        monkeypatch.setattr(
            _C, "use_kernels", lambda name: (chosen.append(name), use_kernels(name))
        )
        shardemb.pack([torch.ones(2)])
        assert not chosen
        assert shardemb.pack([ones(), ones()])[0].tolist() == [1] * 8
        assert "emulator" in chosen[0] and "emulator" not in _C.kernels_in_use()


MIXED = {
    "sum": lambda other: ones() + other,
    "cat": lambda other: torch.cat([ones(), other]),
    "in place": lambda other: other[0].add_(ones()[0]),
    "index": lambda other: other[ones().long()],
    "gradient": lambda other: setattr(ones(requires_grad=True), "grad", other),
    "numpy": lambda other: (ones() if other.is_cpu else other.cpu()).numpy(),
    "our op": lambda other: torch.ops.shardemb.pack.default._op([other], ones(), False),
}


@pytest.mark.parametrize("use", MIXED)
def test_mixed_devices(use):
    def program(fault):
        MIXED[use](torch.ones(4) if fault else ones())

    plant(program, True, (RuntimeError, TypeError, ValueError), "same device|assign|to numpy")


def test_two_gpus_mix_no_better():
    plant(lambda index: ones() + ones().cuda(index), 1, RuntimeError, "cuda:0 and cuda:1")


READS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "equal": lambda x: torch.equal(x, x),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "repeat": lambda x: x.repeat_interleave(x.long()),
    "list as index": lambda x: x[[0, 1]],
    "upload": lambda x: torch.tensor([1.0], device=x.device),
    "into pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}


def without_reads(x):
    x[x.long()] = x * torch.tensor(2.0)
    x.repeat_interleave(torch.ones_like(x).long(), output_size=4).to("cpu", non_blocking=True)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_host_read(read, inference):
    def program(fault):
        with torch.inference_mode(inference):
            x = ones()
            torch.cuda.set_sync_debug_mode("error")
            READS.get(fault, without_reads)(x)

    plant(program, read, RuntimeError, "synchronizing")


def test_host_waits_tell_a_stall_from_a_wait_for_old_work():
    with gpu(), simulated.host_waits() as waits:
        x = ones()
        event = torch.cuda.current_stream().record_event()
        x.add_(1).add_(1)
        event.synchronize()
        x[0].item()
    assert [wait.queued for wait in waits] == [2, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("read early", "nothing orders aten::mul .* after aten::add_"),
        ("event too early", "nothing orders aten::add .* after aten::mul"),
        ("write early", "nothing orders aten::zero_ .* after aten::mul"),
        ("our op early", "nothing orders shardemb::pack"),
        ("no record_stream", "freed while another stream uses it"),
    ],
)
def test_streams(fault, message):
    def program(fault):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        x, y = ones().add_(1), ones()
        if fault != "read early":
            side.wait_stream(main)
        with torch.cuda.stream(side):
            early = side.record_event()
            doubled = x * 2
            done = side.record_event()
            y.sum()
        if fault == "write early":
            x.zero_()
        if fault == "our op early":
            shardemb.pack([doubled])
        main.wait_event(early if fault == "event too early" else done)
        doubled + x
        doubled.record_stream(main)
        if fault != "no record_stream":
            y.record_stream(side)

    plant(program, fault, Hazard, message)


def test_fresh_memory_may_still_be_in_use_on_its_own_stream():
    def program(fault):
        side = torch.cuda.Stream()
        ones()
        fresh = torch.empty(4, device="cuda")
        if not fault:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            fresh.zero_()
        torch.cuda.synchronize()

    plant(program, True, Hazard, "after its allocation")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("refill", "fill_ .* uses a pinned buffer before the end"),
        ("refill through numpy", "pinned buffer was overwritten"),
        ("read", "tolist .* uses a pinned buffer before the end"),
        ("poll once", "tolist .* uses a pinned buffer before the end"),
    ],
)
def test_pinned_buffers(fault, message):
    def program(fault):
        stream, pinned = torch.cuda.current_stream(), torch.ones(4, pin_memory=True)
        array = pinned.numpy()
        x = pinned.to("cuda", non_blocking=True)
        if fault == "refill":
            pinned.fill_(2)
        if fault == "refill through numpy":
            array[0] = 2
        stream.synchronize()
        pinned.fill_(3)
        back, copied = x.to("cpu", non_blocking=True), stream.record_event()
        while fault != "read" and not copied.query() and fault != "poll once":
            pass
        assert back.tolist() == [1] * 4

    plant(program, fault, Hazard, message)


def test_a_capture_runs_nothing_and_a_replay_uses_the_same_memory():
    with gpu():
        total, step, frozen, graph = ones(), ones(), torch.tensor(2.0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            assert torch.cuda.is_current_stream_capturing()
            total += step * frozen
            result = shardemb.pack([total[:1], step[:1]])[0]
        assert total.tolist() == [1] * 4 and result.tolist() != [3, 1]
        step.fill_(5), frozen.fill_(100)
        graph.replay(), graph.replay()
        assert result.tolist() == [21, 5]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        *((read, RuntimeError, "not permitted when a stream is capturing") for read in READS),
        ("pageable upload", RuntimeError, "not from pinned memory"),
        ("query", RuntimeError, "Event.query is not permitted"),
        ("older event", RuntimeError, "uncaptured work"),
        ("no fork", Hazard, "has not joined the capture"),
        ("no join", RuntimeError, "unjoined work"),
        ("event after", RuntimeError, "recorded in a capture"),
        ("freed", Hazard, "replays on memory .* that was freed"),
        ("replay early", Hazard, "nothing orders a replay"),
    ],
)
def test_graphs(fault, error, message):
    def program(fault):
        x, side, graph = ones(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        older = side.record_event()
        with torch.cuda.graph(graph):
            main = torch.cuda.current_stream()
            READS.get(fault, torch.neg)(x)
            if fault == "pageable upload":
                torch.ones(4).to("cuda", non_blocking=True)
            if fault == "query":
                older.query()
            if fault == "older event":
                main.wait_event(older)
            if fault != "no fork":
                side.wait_stream(main)
            with torch.cuda.stream(side):
                x.add_(1)
            inside = main.record_event()
            if fault not in ("no join", "no fork"):
                main.wait_stream(side)
        if fault == "event after":
            inside.synchronize()
        if fault == "freed":
            x = ones()
        if fault == "replay early":
            with torch.cuda.stream(side):
                x.sum()
        graph.replay()

    plant(program, fault, error, message)


class Apart(torch.autograd.Function):
    """Leaves its gradient in a list, where autograd doesn't see it."""

    @staticmethod
    def forward(ctx, leaf, kept):
        ctx.kept = kept
        return leaf * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.kept.append((gradient * 2, torch.cuda.current_stream()))
        return None, None


def test_backward_orders_streams_only_along_its_gradients():
    def program(fault):
        main, side, leaf, kept = torch.cuda.current_stream(), torch.cuda.Stream(), ones(), []
        old_loss = leaf.requires_grad_().sum()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            loss = (Apart.apply(leaf, kept) + leaf * 3).sum()
            apart = Apart.apply(leaf, kept).sum()
        main.wait_stream(side)
        (loss + old_loss).backward()
        assert leaf.grad.tolist() == [4] * 4
        apart.backward()
        gradient, stream = kept[-1]
        assert stream is side
        if not fault:
            main.wait_stream(side)
        gradient.tolist()

    plant(program, True, Hazard, "nothing orders a copy to the host .* after aten::mul")


@pytest.mark.parametrize(
    ("fault", "message"), [("no gradient", "uncaptured work"), ("default", "default stream")]
)
def test_an_old_loss_keeps_the_stream_of_a_leaf(fault, message):
    def program(fault):
        leaf = ones(requires_grad=True)
        with torch.cuda.stream(None if fault == "default" else torch.cuda.Stream()):
            torch.cuda.synchronize()
            old_loss = leaf.sum()
            old_loss.backward()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            (Apart.apply(leaf, []) if fault == "no gradient" else leaf * 2).sum().backward()

    plant(program, fault, RuntimeError, message)


@on_ranks(2, kernels=["simulated"])
def collectives(on, fault):
    output, given = torch.zeros(4, device=on.device), ones()
    both = dist.new_group(backend="cpu:gloo,cuda:nccl")
    dist.all_reduce(torch.ones(1), group=None if fault == "host tensor" else both)
    with torch.cuda.device(2 if fault == "current device" else on.device):
        dist.all_gather_object([None, None], on.rank)

    handle = dist.all_to_all_single(output, given, [2, 2], [2, 2], async_op=True)
    if fault == "read":
        output.sum()
    if fault == "write":
        given.mul_(1)
    with torch.cuda.stream(torch.cuda.Stream() if fault == "other stream" else None):
        handle.wait()
    assert output.tolist() == [1] * 4

    groups = [None, both][:: -1 if fault == "order" and on.rank else 1]
    for handle in [dist.all_reduce(ones(), group=group, async_op=True) for group in groups]:
        handle.wait()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        handle = dist.all_reduce(given, async_op=True)
        if fault != "unwaited in capture":
            handle.wait()
    graph.replay(), graph.replay()
    assert given.tolist() == [4] * 4

    if fault == "count":
        both._get_sequence_number_for_group()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(given, group=both)
    if fault != "live graph":
        graph.reset()
    dist.destroy_process_group(both)


def test_correct_collectives_pass():
    collectives(size=2, backend="simulated", fault=None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("host tensor", "No backend type associated with device type cpu"),
        ("current device", "Duplicate GPU detected"),
        ("read", "nothing orders aten::sum .* after c10d::alltoall"),
        ("write", "nothing orders aten::mul_ .* after c10d::alltoall"),
        ("other stream", "nothing orders a copy to the host .* after c10d::alltoall"),
        ("order", "differ in the order of their collectives across groups"),
        ("unwaited in capture", "unjoined work"),
        ("count", "not every backend counts"),
        ("live graph", "graph that outlives its process group"),
    ],
)
def test_collectives(fault, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        collectives(size=2, backend="simulated", fault=fault)


def test_coverage_lists_what_a_function_for_gpus_missed():
    source = """
def wait(x):
    if x.is_cuda:
        x.wait()
    if x.ready:
        x.clear()
    return x

def add(x):
    "Not for CUDA."
    return x + 1
"""
    measured = {"missing_lines": [4, 11], "missing_branches": [[3, 4], [5, 7]]}
    assert [line for line, *_ in missed_branches(source, measured)] == [4, 5]
