"""A save that is killed, or runs out of disk, leaves a whole checkpoint."""

import itertools
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import ROOT
from workers import on_ranks

import shardemb


def filled(value, **options):
    weight = torch.full((4000, 8), float(value))
    return shardemb.Embedding.from_pretrained(weight, **options)


def saved_value(path, **options):
    model = filled(-1, **options)
    value = shardemb.load(path, model)["value"]
    assert model.full_weight().unique().tolist() == [value]
    return value


def save_and_die(path, value, moment):
    """In a forked process: halfway through the data, or before the n-th use of the file system."""
    calls = itertools.count(1)

    def audit(event, arguments):
        if event.startswith(("open", "os.", "shutil.")) and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    if moment == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    model = filled(value)
    sys.addaudithook(audit)
    shardemb.save(path, model, extra={"value": value})
    os._exit(0)


def kill_at_every_moment(path):
    torch.set_num_threads(1)
    outcomes = set()
    for moment in itertools.count():
        shardemb.save(path, filled(1), extra={"value": 1})
        assert len(os.listdir(path)) == 2, "what the killed save left is cleared away"
        child = os.fork() or save_and_die(path, 2, moment)
        status = os.waitpid(child, 0)[1]
        outcomes.add((os.WIFSIGNALED(status), saved_value(path)))
        if not os.WIFSIGNALED(status):
            break
    assert outcomes == {(True, 1), (True, 2), (False, 2)}


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=240)


@on_ranks(2, kernels=("cpu",))
def test_a_full_disk_on_one_rank_leaves_the_old_checkpoint(on, tmp_path):
    shardemb.save(tmp_path, filled(1, sharding="row"), extra={"value": 1})
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    if on.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"rank 1: can't save to {tmp_path}: .*too large"):
            shardemb.save(tmp_path, filled(2, sharding="row"), extra={"value": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_value(tmp_path, sharding="column") == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_other_files_at_the_path_are_never_touched(tmp_path):
    notes = tmp_path / "run" / "shardemb-notes" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    for value in (1, 2):
        shardemb.save(tmp_path / "run", filled(value), extra={"value": value})
    assert saved_value(tmp_path / "run") == 2
    with pytest.raises(FileExistsError, match="notes.txt"):
        shardemb.save(notes, filled(1))
    assert notes.read_text() == "mine"

    foreign = tmp_path / "foreign"
    dcp.save({"weight": torch.ones(4000, 8)}, checkpoint_id=foreign)
    before = {file: file.read_bytes() for file in foreign.iterdir()}
    with pytest.raises(FileExistsError, match="is not shardemb's"):
        shardemb.save(foreign, filled(1))
    assert shardemb.load(foreign, model := filled(3)) is None and (model.weight == 1).all()
    assert {file: file.read_bytes() for file in foreign.iterdir()} == before


if __name__ == "__main__":
    kill_at_every_moment(sys.argv[1])
