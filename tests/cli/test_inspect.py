import re
import subprocess
import sys

import pytest
import torch
from support import ROOT

import shardemb
from shardemb.__main__ import main


@pytest.fixture
def folder(tmp_path):
    specs = [shardemb.Table("größe", 1200, 8), shardemb.KeyedTable("user", 4, min_count=2)]
    tables = shardemb.EmbeddingCollection(specs)
    model = torch.nn.ModuleDict({"tables": tables, "top": torch.nn.Linear(4, 2)})
    optimizer = shardemb.optim.RowwiseAdagrad(tables.parameters())
    tables.upsert("user", torch.arange(5), torch.ones(5, 4))
    shardemb.track_changes(model)
    shardemb.export(tmp_path / "whole", model, quantize="int8")
    ids = torch.tensor([7, 7, 8])
    tables({"größe": ids, "user": ids}).values.sum().backward()
    optimizer.step()
    tables.evict("user", keys=torch.arange(2))
    shardemb.export(tmp_path / "delta", model, quantize="int8", since=tmp_path / "whole")
    shardemb.save(tmp_path / "run", model, optimizer, extra={"day": "Montag"})
    return tmp_path


def inspect(capsys, *arguments):
    code, printed = main(["inspect", *map(str, arguments)]), capsys.readouterr()
    return code, re.sub(" +", " ", printed.out + printed.err)


LINES = {
    "run": [
        "tables.größe 1,200 rows x 8 float32 38.4 kB",
        "tables.user 4 keys x 4, and 1 waiting",
        "Optimizer 0: shardemb.optim.RowwiseAdagrad",
        "Extra: {'day': 'Montag'}",
    ],
    "whole": ["An export of format 2", "in int8", "tables.user 5 keys x 12 uint8"],
    "delta": ["A delta of format 1", "2 rows changed", "1 key changed or new, 2 removed"],
}


def test_it_lists_and_verifies_each_kind_of_file(folder, capsys):
    for name, lines in LINES.items():
        code, text = inspect(capsys, folder / name, "--verify")
        assert code == 0 and text.endswith(" right\n")
        assert [line for line in [*lines, "Dense: 2 tensors, 10 values"] if line not in text] == []


def test_only_verifying_finds_a_changed_byte(folder, capsys):
    (data,) = folder.glob("run/*/*.distcp")
    for name, file in {"run": data, "whole": folder / "whole"}.items():
        damaged = bytearray(file.read_bytes())
        damaged[len(damaged) // 2] ^= 1
        file.write_bytes(damaged)
        assert inspect(capsys, folder / name)[0] == 0
        code, text = inspect(capsys, folder / name, "--verify")
        assert code == 1 and re.search("error: .*damaged", text)


def test_other_paths_get_a_message(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("these are no tensors")
    for path in (tmp_path, tmp_path / "missing", tmp_path / "notes.txt", "nowhere://a/b"):
        code, text = inspect(capsys, path)
        assert code == 1 and text.startswith("error: ") and str(path) in text


def test_the_first_format_from_the_command_line():
    command = [sys.executable, "-m", "shardemb", "inspect", ROOT / "tests/data/checkpoint_v1"]
    assert "A checkpoint of format 1" in subprocess.check_output(command, text=True)
