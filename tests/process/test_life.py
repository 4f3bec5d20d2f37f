"""Interrupts, forks, and process groups that come and go."""

import copy
import datetime
import gc
import io
import multiprocessing
import random
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from workers import TIMEOUT_SECONDS, on_ranks

import shardemb


def test_ctrl_c_is_always_raised_and_training_goes_on(monkeypatch):
    swallowed = []
    monkeypatch.setattr(sys, "unraisablehook", swallowed.append)
    # Python drops an interrupt that lands in a collector's callback, such as Hypothesis has, or in
    # the clean-up after an earlier test.
    gc.collect()
    callbacks, gc.callbacks[:] = gc.callbacks.copy(), []
    table = shardemb.Embedding(64, 256)
    optimizer, ids = shardemb.optim.SGD(table.parameters(), lr=1.0), torch.arange(1024) % 64

    def step():
        optimizer.zero_grad()
        shardemb.all_gather(table(ids), async_op=True).wait().sum().backward()
        optimizer.step()

    step()
    rng, previous = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(120):
            # Torch's own `no_grad` is not safe from an interrupt.
            with torch.enable_grad(), pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 2e-3))
                while not swallowed:
                    step()
                pytest.fail(f"{swallowed[0].object} swallowed the interrupt")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.callbacks[:] = callbacks
    table.reset_parameters()
    before = table.full_weight().detach()
    step()
    assert torch.equal(table.full_weight(), before - 16)


def in_a_fork(function):
    """What `function` returns or raises in a child of this process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        torch.set_num_threads(1)  # as in a DataLoader's worker; OpenMP doesn't survive a fork
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(error)

    process = context.Process(target=child)
    process.start()
    try:
        assert ours.poll(30), "the child hangs"
        return ours.recv()
    finally:
        process.kill()
        process.join()


def numbered(rows=8):
    """Row i holds i."""
    weight = torch.arange(float(rows))[:, None]
    return shardemb.Embedding.from_pretrained(weight, freeze=False, sharding="row")


@pytest.mark.filterwarnings("ignore:.*fork")
@on_ranks(1, 2, kernels=["cpu"])
def test_a_forked_child_is_right_alone_and_refused_among_ranks(on):
    table, ids = numbered(), torch.full((1 << 18,), 7)
    held = table(ids)
    for call in (lambda: table(ids - 6).max().item(), lambda: len(shardemb.all_gather(ids[:1]))):
        result = in_a_fork(call)
        assert result == 1 if on.size == 1 else "forked from a rank" in str(result)
    assert (held == 7).all() and (table(ids) == 7).all()


@on_ranks(2, kernels=["cpu"])
def test_a_process_group_that_is_made_again(on, tmp_path):
    def remake(name, rank=None, size=2):
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        if rank is not None:
            timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
            dist.init_process_group("gloo", f"file://{tmp_path}/{name}", timeout, size, rank)

    table, ids = numbered(), torch.tensor([0, 7])
    uses = [
        lambda: table(ids),
        table.full_weight,
        lambda: shardemb.save(tmp_path / "checkpoint", table),
        lambda: shardemb.data_parallel(table),
    ]
    try:
        for name, rank, size, message in [
            ("swapped", 1 - on.rank, 2, "for rank 1 of 2, but are used by rank 0 of 2"),
            (f"survivor {on.rank}", 0, 1, "of 2, but are used by rank 0 of 1"),
            ("gone", None, 1, "of 2, but are used by rank 0 of 1"),
        ]:
            remake(name.replace(" ", "-"), rank, size)
            for use in uses:
                with pytest.raises(RuntimeError, match=message):
                    use()
        early = shardemb.parallelize(nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1)), "row")
    finally:
        remake("as-before", on.rank)
    assert not (tmp_path / "checkpoint").exists()
    assert table(ids).flatten().tolist() == [0, 7]
    for use in (lambda: shardemb.data_parallel(early), lambda: early(ids % 4)):
        with pytest.raises(RuntimeError, match="Build them after init_process_group"):
            use()


@on_ranks(2, kernels=["cpu"])
def test_a_model_is_pickled_only_if_this_rank_has_all_of_it(on):
    file, files, ids = io.BytesIO(), [None, None], torch.arange(4)
    with pytest.raises(RuntimeError, match=r"shardemb\.save, or .*full_state_dict"):
        torch.save(table := numbered(4), io.BytesIO())
    shardemb.reshard(table, "replicate")
    torch.save(table, file)
    dist.all_gather_object(files, file.getvalue())
    first, own = (torch.load(io.BytesIO(files[r]), weights_only=False) for r in (0, on.rank))
    with pytest.raises(RuntimeError, match=r"shardemb\.save"):
        first(ids)
    assert copy.deepcopy(own)(ids).flatten().tolist() == [0, 1, 2, 3]


# gloo's thread is made the last holder of a tensor, and is still freeing it when the script ends.
ENDING = """
import sys, threading, time, weakref
import torch, torch.distributed as dist, shardemb

rank, folder = int(sys.argv[1]), sys.argv[2]
store = dist.FileStore(folder + "/store", 2)
dist.init_process_group("gloo", store=store, world_size=2, rank=rank)
shardemb.Embedding(8, 2, sharding="row")(torch.arange(8)).sum().backward()
freeing = threading.Event()

def slowly(_):
    assert threading.current_thread() is not threading.main_thread()
    freeing.set()
    time.sleep(0.01)
    print("freed")

if rank == 0:
    watch = weakref.ref(last := torch.ones(1), slowly)
    dist.all_reduce(last, async_op=True)
    del last
    store.set("dropped", "")
    assert freeing.wait(30)
else:
    store.wait(["dropped"])
    dist.all_reduce(torch.ones(1))
"""


def test_a_script_may_end_right_after_a_collective(tmp_path):
    commands = [[sys.executable, "-c", ENDING, rank, tmp_path] for rank in "01"]
    ranks = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    printed = [rank.communicate(timeout=TIMEOUT_SECONDS)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0] and printed == ["freed\n", ""]
