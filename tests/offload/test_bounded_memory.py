import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "keyed"])
def test_each_rank_needs_less_than_a_quarter_of_its_shard_and_state(kind, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = [Path(__file__).with_name("bounded_job.py"), tmp_path, kind]
    done = subprocess.run([*launch, *job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (tmp_path / "export").unlink()
    shutil.rmtree(tmp_path / "checkpoint")
