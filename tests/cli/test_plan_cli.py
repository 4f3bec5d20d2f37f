import argparse
import io
import sys
import warnings
from pathlib import Path

import pytest

from shardemb.cli import plan as command
from shardemb.layout.plan import Plan
from shardemb.layout.table import Table
from shardemb.planner.tables import plan_tables

CSV = "name,rows,dim,team\nitem,40000000,128,ads\n$\\国$,46,32,ads\nnone,0,8,ads\n"
TABLES = [Table("item", 40_000_000, 128), Table("$\\国$", 46, 32), Table("none", 0, 8)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tables.csv").write_text(CSV, encoding="utf-8")
    Path("bad.csv").write_text("name,rows,dim\na,many,8")

    def run(arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        return command.run(parser.parse_args(arguments.split())), *capsys.readouterr()

    return run


def test_prints_and_saves_the_plan(run):
    status, out, err = run(
        "tables.csv --ranks 8 --memory 80GB --batch-size 64 --ranks-per-node 2 --optimizer adam "
        "--output plan.json"
    )
    plan = plan_tables(TABLES, 8, batch_size=64, memory="80GB", ranks_per_node=2, optimizer="adam")
    assert (status, out, err) == (0, f"{plan}\n", "note: tables.csv: ignored the column 'team'\n")
    assert Plan.load("plan.json") == plan


def test_reads_standard_input(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV.encode("utf-16"))))
    assert run("- --ranks 2 --encoding utf-16")[:2] == (
        0,
        f"{plan_tables(TABLES, 2, batch_size=1024)}\n",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv --ranks 2", "missing.csv: No such file"),
        ("bad.csv --ranks 2", "bad.csv: line 2: rows"),
        ("tables.csv --ranks 2 --encoding morse", "unknown encoding: morse"),
        ("tables.csv --ranks 0", "--ranks must be"),
        ("tables.csv --ranks 2 --memory lots", "'lots'"),
        ("tables.csv --ranks 2 --memory 1GB", "GB more"),
        ("tables.csv --ranks 2 --output nowhere/plan.json", "plan.json: No such file"),
        ("tables.csv --ranks 2 --output ./tables.csv", "different files"),
        ("tables.csv --ranks 2 --picture layout.doc", "must end in .png"),
    ],
)
def test_an_error_is_one_line(run, arguments, message):
    status, out, err = run(arguments)
    (line,) = (line for line in err.splitlines() if not line.startswith("note:"))
    assert (status, out) == (1, "")
    assert line.startswith("error: ")
    assert message in line


def test_names_the_extra_that_pictures_need(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = run("tables.csv --ranks 2 --picture layout.png")
    assert status == 1
    assert "pip install matplotlib" in err


def test_draws_the_plan(run, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    from matplotlib.font_manager import fontManager

    # Of matplotlib's own fonts, none has the Chinese name, and only STIX has the Japanese one.
    own = [font for font in fontManager.ttflist if matplotlib.get_data_path() in font.fname]
    monkeypatch.setattr(fontManager, "ttflist", own)
    Path("tables.csv").write_text(f"{CSV}の,9,4,ads", encoding="utf-8")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        status, _, err = run("tables.csv --ranks 4 --memory 80GB --picture layout.svg")
    (note,) = (line for line in err.splitlines() if "layout.svg" in line)
    assert status == 0 and "no installed font has" in note and "国" in note
    picture = Path("layout.svg").read_text(encoding="utf-8")
    for text in ("4 tables on 4 ranks", "replicated", "limit", "の", r"\u56fd"):
        assert text in picture
    assert run("tables.csv --ranks 200 --picture layout.png")[0] == 0
    assert Path("layout.png").read_bytes().startswith(b"\x89PNG")


def test_shows_where_each_table_lives(run):
    pytest.importorskip("matplotlib")
    status, out, _ = run("tables.csv --ranks 2 --memory 2GB --host-memory 1TB --picture layout.svg")
    assert status == 0 and "On the host: 1 table, up to 10.3 GB per rank" in out
    picture = Path("layout.svg").read_text(encoding="utf-8")
    assert all(text in picture for text in ("on the host", "on the device", "host memory"))
