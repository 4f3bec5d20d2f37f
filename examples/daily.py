"""One day's job: go on from yesterday's checkpoint, and publish what has changed.

torchrun --standalone --nproc-per-node 2 examples/daily.py s3://bucket/clicks CRITEO_FILE ...
"""

import argparse
from pathlib import Path

import torch
from criteo import CriteoClicks
from criteo_file import CATEGORIES
from dlrm import DENSE_LR, TABLE_EPS, TABLE_LR, evaluate, prefetched, step
from dlrm_model import DLRM
from launch import LAYOUTS, World, launch, positive
from textfile import InputError

import shardemb

DIM = 16


def train_a_day(args: argparse.Namespace, world: World) -> None:
    data = CriteoClicks(args.data, None, args.batch_size)
    torch.manual_seed(0)
    tables = [
        shardemb.KeyedTable(name, DIM, init_std=0.02, max_keys=args.max_keys) for name in CATEGORIES
    ]
    collection = shardemb.EmbeddingCollection(tables, args.sharding, device=world.device)
    model = DLRM(collection, len(tables), DIM).to(world.device)
    optimizers = [
        shardemb.optim.RowwiseAdagrad(shardemb.table_parameters(model), TABLE_LR, eps=TABLE_EPS),
        torch.optim.Adam(shardemb.dense_parameters(model), DENSE_LR),
    ]
    checkpoint = f"{args.home}/checkpoint"
    day = 0 if args.first else shardemb.load(checkpoint, model, optimizers)["day"] + 1
    shardemb.track_changes(model)

    wrapped = shardemb.data_parallel(model)
    for batch in prefetched(data.batches(world), model):
        step(wrapped, optimizers, batch, world)
    collection.statistics(reset=True)
    evaluate(model, data.batches(world, held_out=True), world)
    served = collection.statistics()
    unknown = sum(map(sum, served.unknown_by_table.values()))
    world.print(f"Unknown keys: {unknown / max(1, sum(served.ids_served)):.1%}")

    # The checkpoint comes first, so that no server gets a state that the next job doesn't have.
    shardemb.save(checkpoint, model, optimizers, extra={"day": day})
    today, yesterday = (f"{args.home}/day-{number}.safetensors" for number in (day, day - 1))
    if not (args.first or args.whole):
        try:
            shardemb.export(today, model, quantize=args.quantize, since=yesterday)
            return world.print(f"Published: day-{day}.safetensors (a delta)")
        except (FileNotFoundError, ValueError) as error:  # as when the last job died after its save
            world.print(f"There can be no delta: {error}")
    shardemb.export(today, model, quantize=args.quantize)
    world.print(f"Published: day-{day}.safetensors (a whole export)")


def main(args: argparse.Namespace, world: World) -> None:
    try:
        train_a_day(args, world)
    except (ImportError, KeyError, OSError, ValueError) as error:
        raise InputError(error) from None


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("home", help="a folder or a URL, for the checkpoint and the published files")
    add("data", type=Path, nargs="+", help="the day's Criteo files")
    add("--first", action="store_true", help="start a new model, in the place of any earlier one")
    add("--whole", action="store_true", help="publish a whole export, and no delta")
    add("--quantize", choices=["float16", "bfloat16", "int8", "int4"], help="the published tables")
    add("--max-keys", type=positive, default=1_000_000, help="of a table (default: %(default)s)")
    add("--batch-size", type=positive, default=128, help="over all ranks (default: %(default)s)")
    add("--sharding", choices=LAYOUTS, default="auto", help="default: %(default)s")
    add("--timeout", type=positive, default=300, help="seconds to wait for another rank")
    return parser


if __name__ == "__main__":
    launch(main, options().parse_args())
