"""Runs a test on several real processes, which are started once and reused."""

import atexit
import datetime
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from strict import Strict, Violation, compare_logs
from support import backends, kernels_of

from shardemb import _C

TIMEOUT_SECONDS = 240


class Rank(NamedTuple):
    rank: int
    size: int
    device: torch.device


class _Skipped(NamedTuple):
    reason: str


def on_ranks(*sizes, kernels=None):
    """Run the test on each of a group of `sizes` ranks, on each backend (or on those in `kernels`).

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
        cases = [
            pytest.param(
                size,
                backend,
                id=f"{size}ranks-{backend}",
                marks=[pytest.mark.sanitize] if size == 1 and backend == "emulator" else [],
            )
            for size in sizes
            for backend in backends()
            if kernels is None or backend in kernels
        ]
        return pytest.mark.parametrize(("size", "backend"), cases)(test)

    return decorate


def needs_nccl(on):
    if on.device.type == "cuda" and on.size > torch.cuda.device_count():
        pytest.skip("these ranks share a GPU over gloo")


def _device(backend, rank):
    if backend != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _run(rank, size, module, name, backend, kernels, arguments):
    body = getattr(importlib.import_module(module), name).body
    _C.use_kernels(kernels)
    torch.manual_seed(0)
    try:
        body(Rank(rank, size, _device(backend, rank)), **arguments)
    finally:
        _C.use_kernels(_C.instruction_sets()[0])


def _serve(rank, connection):
    torch.set_num_threads(1)
    joined = None
    while True:
        try:
            size, store, job = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            if store != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                _device(job[2], rank)
                # NCCL needs a GPU for each rank; over gloo they can share one.
                nccl = job[2] == "cuda" and torch.cuda.device_count() >= size
                dist.init_process_group(
                    "nccl" if nccl else "gloo",
                    f"file://{store}",
                    datetime.timedelta(seconds=TIMEOUT_SECONDS),
                    world_size=size,
                    rank=rank,
                )
                joined = store
            with Strict(_device(job[2], rank)).enforced() as strict:
                _run(rank, size, *job)
            connection.send(strict.log)
        except pytest.skip.Exception as skipped:
            connection.send(_Skipped(skipped.msg))
        except BaseException:
            connection.send(traceback.format_exc())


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
