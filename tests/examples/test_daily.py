"""Days of clicks as separate jobs, through a bucket, with a scorer that follows by deltas."""

import json
import random
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from bucket import configured, server  # noqa: F401
from example_runs import EXAMPLES, example, figure, output_of, printed, run_here, torchrun
from support import data_path
from workers import on_ranks

import shardemb

WITHOUT_SHARDEMB = (
    "import runpy, sys; sys.modules['shardemb'] = None; sys.argv.pop(0);"
    f"sys.path.insert(0, {str(EXAMPLES)!r}); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def generated():
    draw = random.Random(0)
    cells = ([draw.randrange(2), *(draw.randrange(90) for _ in range(39))] for _ in range(900))
    return [",".join(map(str, row)) for row in cells]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["generated", "criteo_2000.csv"])
def test_a_scorer_follows_jobs_on_different_ranks(source, server, tmp_path, monkeypatch):  # noqa: F811
    lines = generated() if source == "generated" else data_path(source).read_text().splitlines()
    header = [] if source == "generated" else [lines.pop(0)]
    monkeypatch.setenv("FSSPEC_S3", json.dumps(server.options))
    home, files = f"s3://bucket/{source}", []
    for day, (ranks, sharding) in enumerate([(2, "row"), (3, "column"), (1, "table")]):
        data = tmp_path / f"day_{day}.csv"
        data.write_text("\n".join(header + lines[day::3]))
        options = ["--sharding", sharding, "--max-keys", 80, *["--first"] * (day == 0)]
        trained = output_of(torchrun(ranks, "daily.py", home, data, *options))
        files.append(tmp_path / printed(trained, "Published"))
        server.store.get(f"{home}/{files[-1].name}", str(files[-1]))

    command = [sys.executable, "-c", WITHOUT_SHARDEMB, EXAMPLES / "score.py", files[0], data]
    scored = subprocess.check_output([*command, "--deltas", *files[1:]], text=True)
    for label in ("Held-out loss", "Held-out AUC"):
        assert figure(scored, label) == figure(trained, label)
    with pytest.raises(ValueError, match="doesn't follow"):
        example("follow").follow(files[0], files[2:])

    state, _ = example("follow").follow(files[0], files[1:])
    specs = [shardemb.KeyedTable(name, 16) for name in example("criteo_file").CATEGORIES]
    model = example("dlrm_model").DLRM(shardemb.EmbeddingCollection(specs), 26, 16)
    with configured(server.options):
        assert shardemb.load(f"{home}/checkpoint", model) == {"day": 2}
    torch.testing.assert_close(state, dict(shardemb.full_state_dict(model)), rtol=0, atol=0)
    assert len(safetensors.torch.load_file(files[2])["tables.C3.weight/removed"])


@on_ranks(1, kernels=["cpu"])
def test_a_day_without_a_base_publishes_the_whole_model(on, tmp_path):
    (data := tmp_path / "day.csv").write_text("\n".join(generated()[:40]))
    days = ["--first"], ["--quantize", "int8"], ["--quantize", "int8"]
    outputs = [run_here("daily", on, tmp_path, data, *options) for options in days]
    assert "must be like its base" in outputs[1] and "(a whole export)" in outputs[1]
    assert "day-2.safetensors (a delta)" in outputs[2]
