"""`python -m shardemb`."""

import argparse
import sys

from shardemb.cli import info, inspect, plan


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m shardemb")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print versions and kernels").set_defaults(run=info.run)
    planner = commands.add_parser("plan", help="lay out the tables of a CSV file on some ranks")
    plan.add_arguments(planner)
    planner.set_defaults(run=plan.run)
    lister = commands.add_parser("inspect", help="list what a checkpoint, export or delta holds")
    inspect.add_arguments(lister)
    lister.set_defaults(run=inspect.run)
    arguments = parser.parse_args(words)
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
