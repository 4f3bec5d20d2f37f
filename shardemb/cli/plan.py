"""Make a plan for the tables that are listed in a CSV file."""

from __future__ import annotations

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from shardemb.cli.table_file import read_tables
from shardemb.layout.units import parse_memory
from shardemb.planner.cost import OPTIMIZER_STATE
from shardemb.planner.make_plan import make_plan

_PICTURE_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "tables",
        help="a CSV file, or - for standard input, with the columns name, rows and dim, and "
        "optionally ids_per_sample, pooling, dtype, features, max_norm and keyed",
    )
    add("--encoding", default="utf-8", help="of that file (default: %(default)s)")
    add("--ranks", type=int, required=True, metavar="N", help="the world size")
    add("--memory", metavar="SIZE", help="for the tables on each rank, such as 80GB or 16GiB")
    add("--host-memory", metavar="SIZE", help="per rank, for the tables that don't fit in --memory")
    add("--batch-size", type=int, default=1024, metavar="N", help="per rank (default: %(default)s)")
    add("--ranks-per-node", type=int, metavar="N", help="ranks that share fast links (default: 8)")
    add(
        "--optimizer",
        choices=list(OPTIMIZER_STATE),
        default="rowwise_adagrad",
        help="decides the size of the optimizer's state (default: %(default)s)",
    )
    add("--output", type=Path, metavar="FILE", help="save the plan as JSON, for Plan.load")
    add("--picture", type=Path, metavar="FILE", help="draw the plan as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    try:
        print(_plan(arguments), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has closed the pipe. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"error: {place}{error.strerror or error}", file=sys.stderr)
        return 1
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _plan(arguments: argparse.Namespace) -> str:
    """Make the plan, write the files, and return the text to print."""
    _check_arguments(arguments)
    memory = None if arguments.memory is None else parse_memory(arguments.memory)
    source = arguments.tables
    content = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    try:
        tables, notes = read_tables(content, arguments.encoding)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    for note in notes:
        print(f"note: {source}: {note}", file=sys.stderr)
    plan = make_plan(
        tables,
        arguments.ranks,
        batch_size=arguments.batch_size,
        memory=memory,
        host_memory=arguments.host_memory,
        ranks_per_node=arguments.ranks_per_node,
        optimizer=arguments.optimizer,
    )
    if arguments.output:
        plan.save(arguments.output)
    if arguments.picture:
        from shardemb.cli.picture import draw

        for note in draw(plan, arguments.picture, memory):
            print(f"note: {arguments.picture}: {note}", file=sys.stderr)
    encoding = sys.stdout.encoding or "utf-8"
    return str(plan).encode(encoding, "backslashreplace").decode(encoding)


def _check_arguments(arguments: argparse.Namespace) -> None:
    for name in ("ranks", "batch_size", "ranks_per_node"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
    files = [Path(path) for path in (arguments.tables, arguments.output, arguments.picture) if path]
    if len({os.path.realpath(path) for path in files}) < len(files):
        raise ValueError("the table file, --output and --picture must be different files")
    if arguments.picture:
        if arguments.picture.suffix.lower() not in _PICTURE_FORMATS:
            raise ValueError(f"--picture must end in .png, .svg or .pdf: {arguments.picture}")
        if find_spec("matplotlib") is None:
            raise ValueError("--picture needs matplotlib: pip install matplotlib")
