"""Runs a test on several real processes, which are started once and reused."""

import atexit
import datetime
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from strict import Strict, Violation, compare_logs
from support import backends, device_of, kernels_of

from shardemb.runtime.shared_memory import transport_of

TIMEOUT_SECONDS = 240
# The simulated device runs the emulator's kernels, so a test needs no run on the bare emulator.
EVERYWHERE = ("cpu", "simulated", "cuda")
GPUS = ("simulated", "cuda")


class Rank(NamedTuple):
    rank: int
    size: int
    device: torch.device


class _Skipped(NamedTuple):
    reason: str


def on_ranks(*sizes, kernels=EVERYWHERE):
    """Run the test on each of a group of `sizes` ranks, on each backend in `kernels`.

    Its first argument is a `Rank`; the others come from pytest and must pickle. One rank means this
    process, without a process group.
    """

    def decorate(body):
        def test(size, backend, **arguments):
            job = body.__module__, body.__name__, backend, kernels_of(backend), arguments
            if size == 1:
                _run(0, 1, *job)
            else:
                _pool.run(size, job)

        names = ["size", "backend", *list(inspect.signature(body).parameters)[1:]]
        keyword = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(n, keyword) for n in names])
        test.__name__, test.body = body.__name__, body
        test.pytestmark = list(getattr(body, "pytestmark", []))
        emulated = ("emulator", "simulated")
        cases = [
            pytest.param(
                size,
                backend,
                id=f"{size}ranks-{backend}",
                marks=[pytest.mark.ranks] * (size > 1)
                + [pytest.mark.larger] * _is_larger(size, sizes, backend)
                + [pytest.mark.sanitize] * (size == 1 and backend in emulated),
            )
            for size in sizes
            for backend in backends()
            if backend in _kernels_for(size, sizes, kernels)
        ]
        return pytest.mark.parametrize(("size", "backend"), cases)(test)

    return decorate


def _is_larger(size, sizes, backend=None):
    """Whether the test has a smaller group. One rank counts only on the slow simulated device."""
    least = 1 if backend == "simulated" else 2
    return any(least <= other < size for other in sizes)


def _kernels_for(size, sizes, kernels):
    """The simulated device is slow, so the emulator stands in on a test's larger groups."""
    if not _is_larger(size, sizes):
        return kernels
    return ["emulator" if backend == "simulated" else backend for backend in kernels]


def needs_nccl(on):
    if on.device.type == "cuda" and on.size > 1 and "nccl" not in dist.get_backend_config():
        pytest.skip("these ranks talk over gloo")


def _transport(size):
    """What joins ranks that have real GPUs. By default NCCL, if each has one of its own."""
    default = "nccl" if torch.cuda.device_count() >= size else "gloo"
    transport = os.environ.get("SHARDEMB_TEST_TRANSPORT") or default
    if transport not in ("nccl", "gloo"):
        raise ValueError(f"SHARDEMB_TEST_TRANSPORT must be nccl or gloo, not {transport!r}")
    return transport


def _choose_gpu(rank):
    host, index = divmod(rank, torch.cuda.device_count())
    torch.cuda.set_device(index)
    if os.environ.get("SHARDEMB_TEST_TRANSPORT") == "nccl":
        # NCCL refuses two ranks on one GPU of one host, so those that share a GPU claim to be on
        # different hosts, and talk through sockets.
        os.environ["NCCL_HOSTID"] = f"shardemb-tests-{host}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _run(rank, size, module, name, backend, kernels, arguments):
    body = getattr(importlib.import_module(module), name).body
    with device_of(backend, kernels, rank) as device:
        body(Rank(rank, size, device), **arguments)


def _serve(rank, connection):
    torch.set_num_threads(1)
    # Only collectives can be held to NCCL's rules. `make test-shared` takes the other transport.
    os.environ.setdefault("SHARDEMB_TRANSPORT", "collectives")
    importlib.import_module("torch._dynamo")  # as the first optimizer would
    gc.freeze()
    joined = None
    while True:
        try:
            size, store, job = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            nccl = job[2] == "cuda" and _transport(size) == "nccl"
            if store != joined:
                if dist.is_initialized():
                    gc.collect()  # NCCL would wait for the CUDA graphs of earlier tests
                    dist.destroy_process_group()
                    _forget_meshes()
                if job[2] == "cuda":
                    _choose_gpu(rank)
                dist.init_process_group(
                    "nccl" if nccl else "gloo",
                    f"file://{store}",
                    datetime.timedelta(seconds=TIMEOUT_SECONDS),
                    world_size=size,
                    rank=rank,
                )
                joined = store
                transport_of(None)  # so that no test counts these collectives
            with Strict(only_logs=nccl or job[2] == "simulated").enforced() as strict:
                _run(rank, size, *job)
            connection.send(strict.log)
        except pytest.skip.Exception as skipped:
            connection.send(_Skipped(skipped.msg))
        except BaseException:
            connection.send(traceback.format_exc())


def _forget_meshes():
    """DTensor caches by equal meshes, so it would go on using that of a group which is gone."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        debug._clear_sharding_prop_cache()


class _Pool:
    def __init__(self):
        self._workers = []
        self._folder = tempfile.TemporaryDirectory()
        self._group, self._groups = None, 0
        atexit.register(self.stop)

    def run(self, size, job):
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(len(self._workers), theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if self._group != (size, job[2] == "cuda"):
            self._group, self._groups = (size, job[2] == "cuda"), self._groups + 1
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:size])}
        for pipe in waiting:
            pipe.send((size, f"{self._folder.name}/{self._groups}", job))
        failures, logs = [], [None] * size
        while waiting:
            # After one rank fails, the others may wait for it for ever.
            ready = multiprocessing.connection.wait(waiting, 1 if failures else TIMEOUT_SECONDS)
            if not ready:
                failures.append(f"no answer from ranks {sorted(waiting.values())}")
                break
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    logs[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    logs[rank] = "the process died"
                if isinstance(logs[rank], str):
                    failures.append(f"rank {rank}: {logs[rank]}")
        if failures:
            # Ranks that all answered are idle, and need only a new process group.
            self._group = None
            if waiting or "the process died" in logs:
                self.stop()
            pytest.fail("\n".join(failures), pytrace=False)
        if isinstance(logs[0], _Skipped):
            pytest.skip(logs[0].reason)
        try:
            compare_logs(logs)
        except Violation as violation:
            pytest.fail(str(violation), pytrace=False)

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._group = [], None


_pool = _Pool()
