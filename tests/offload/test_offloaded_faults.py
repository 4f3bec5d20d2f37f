"""What can't be offloaded gets a clear error on every rank, and changes nothing."""

import contextlib
import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pairs import DIM, ROWS, Pair
from support import kernels_of
from torch import nn
from workers import on_ranks

import shardemb
from shardemb import EmbeddingCollection, KeyedTable, Table


@contextlib.contextmanager
def files_of_at_most(size, applies=True):
    """To the code under test, this looks like a disk that fills up."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size if applies else limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def scratch_files(folder):
    """Those that this process has mapped or open."""
    gc.collect()
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    lines = [*Path("/proc/self/maps").read_text().splitlines(), *links]
    return [line for line in lines if str(folder) in line]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"offload": True}, TypeError, 'offload must be None, "cpu" or a folder'),
        ({"offload": ""}, ValueError, 'offload must be None, "cpu" or a folder'),
        ({"cache": -1}, ValueError, "cache must be None, a number of bytes"),
        ({"cache": 0.1}, ValueError, "cache must be None, a number of bytes"),
        ({"cache": "lots"}, ValueError, "cache must be None, a number of bytes"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=f"table 'a': {words}"):
        Table("a", 4, 4, **options)


@pytest.mark.parametrize(
    ("folder", "error", "words"),
    [
        ("missing", FileNotFoundError, "no scratch file can be made"),
        ("/proc", OSError, "no scratch file can be made"),
        ("", OSError, "4.50 PB can't be reserved .* the disk has only"),
    ],
)
@on_ranks(2, kernels=("cpu",))
def test_one_ranks_folder_is_no_good(on, folder, error, words, tmp_path):
    own = tmp_path / folder if on.rank == 1 else tmp_path
    large = Table("b", *((4, 4) if folder else (2**30, 2**20)), offload=own)
    layouts = {"a": "row", "b": shardemb.Grid([large.rows], [large.dim], [[1]])}
    with pytest.raises(error, match=f"rank 1: .*table '[ab]': {words}"):
        EmbeddingCollection([Table("a", ROWS, DIM, offload=own), large], layouts)
    assert scratch_files(tmp_path) == []


@on_ranks(2, kernels=("cpu",))
def test_a_model_that_cannot_be_offloaded_stays_as_it_is(on, tmp_path):
    model = nn.Sequential(nn.Embedding(ROWS, DIM))
    with files_of_at_most(100, on.rank == 1), pytest.raises(OSError, match="rank 1: .*reserved"):
        shardemb.parallelize(model, "row", offload=tmp_path)
    with pytest.raises(ValueError, match="offload names 'x', which matches no table"):
        shardemb.parallelize(model, offload={"x": tmp_path})
    with pytest.raises(ValueError, match="ranks differ in the offloading of table '0'"):
        shardemb.parallelize(model, offload=[tmp_path, None][on.rank])
    assert type(model[0]) is nn.Embedding


@on_ranks(2, kernels=("cpu", "simulated"))
def test_a_short_disk_stops_an_optimizer_growth_or_a_reshard_and_training_goes_on(on, tmp_path):
    layouts = {Table("a", ROWS, DIM): "row", KeyedTable("b", DIM): "row"}
    pair = Pair(on, tmp_path, "1kB", layouts=layouts)
    pair.train(1)

    @contextlib.contextmanager
    def refused():
        with (
            files_of_at_most(100, on.rank == 1),
            pytest.raises(OSError, match="rank 1: .*reserved"),
        ):
            yield

    with refused():
        shardemb.optim.SparseAdam(pair.offloaded.parameters())
    with refused():
        shardemb.reshard(pair.offloaded, "column")
    batch = pair.batch() | {"b": torch.arange(210, device=on.device).view(7, 30)}
    for model in pair.models:
        pair.loss(model, batch).backward()
    with refused():
        pair.optimizers[1].step()
    pair.assert_same()
    for optimizer in pair.optimizers:
        optimizer.step()
    pair.assert_same()


@on_ranks(2, kernels=("simulated",))
def test_host_memory_that_cannot_be_pinned(on):
    driver = ctypes.CDLL(kernels_of("simulated"))
    driver.emulator_pinned_bytes.restype = ctypes.c_int64
    gc.collect()
    before = driver.emulator_pinned_bytes()
    tables = [Table(name, ROWS, DIM, offload="cpu") for name in "ab"]
    driver.emulator_limit_pinned(ctypes.c_int64(before + 3000 if on.rank else 2**62))
    try:
        with pytest.raises(MemoryError, match="rank 1: .*'b' .* can't pin 2.16 kB of host memory"):
            EmbeddingCollection(tables, "row", device=on.device)
    finally:
        driver.emulator_limit_pinned(ctypes.c_int64(2**62))
    with pytest.raises(MemoryError, match="can't pin .* PB of host memory, since only .* are free"):
        shardemb.Embedding(2**31, 2**20, device=on.device, offload="cpu", sharding="row")
    gc.collect()
    assert driver.emulator_pinned_bytes() == before


@on_ranks(2, kernels=("cpu",))
def test_torchs_dense_gradient_is_refused(on, tmp_path):
    table = shardemb.Embedding(ROWS, DIM, offload=tmp_path)
    with pytest.raises(
        RuntimeError, match="'embedding' is offloaded.* shardemb.optim.*sparse=True"
    ):
        table(torch.tensor([1])).sum().backward()
    assert table.weight.grad is None


def test_the_files_go_with_their_table(tmp_path):
    tables = [Table("a", ROWS, DIM, offload=tmp_path), KeyedTable("b", DIM, offload=tmp_path)]
    model = EmbeddingCollection(tables)
    optimizer = shardemb.optim.Adagrad(model.parameters())
    model(dict.fromkeys("ab", torch.tensor([[1]]))).values.sum().backward()
    optimizer.step()
    assert scratch_files(tmp_path)
    del model, optimizer
    assert scratch_files(tmp_path) == []


@pytest.mark.slow
def test_a_killed_job_leaves_no_files(tmp_path):
    script = (
        "import os, sys, shardemb; table = shardemb.Embedding(1000, 8, offload=sys.argv[1]); "
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_a_keyed_table_gives_its_old_files_back(tmp_path):
    model = EmbeddingCollection([KeyedTable("a", DIM, offload=tmp_path)])
    optimizer, held = shardemb.optim.RowwiseAdagrad(model.parameters()), []
    for _ in range(3):
        # The first step finds a table without keys.
        for ids in (torch.arange(0), torch.arange(500)):
            model({"a": ids[:, None]}).values.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        held.append(len(scratch_files(tmp_path)))
        model.evict("a", keep=1)
        model.load_state_dict(model.state_dict())
    assert held[0] == held[1] == held[2]


def test_shared_memory_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="offloaded table can't be moved to shared memory"):
        shardemb.Embedding(ROWS, DIM, offload=tmp_path).share_memory()
