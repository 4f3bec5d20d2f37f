"""Train a DLRM click model on sharded tables.

torchrun --standalone --nproc-per-node 2 examples/dlrm.py [--data CRITEO_FILE ...]
"""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from checkpoint import Checkpoint
from clicks import Clicks, Field, GeneratedClicks
from criteo import CriteoClicks
from dlrm_model import DLRM
from dlrm_unsharded import PlainRowwiseAdagrad, PlainTables
from launch import World, common_options, launch, positive
from metrics import auc
from report import (
    largest_difference,
    print_keys,
    print_layout,
    print_waits,
    progress,
    weights_digest,
)
from textfile import InputError
from torch import nn
from torch.optim import Adam, Optimizer

import shardemb

TABLE_LR, TABLE_EPS, DENSE_LR = 0.03, 1e-5, 0.003
GENERATED_STEPS, COMPARED_STEPS, PROFILED_STEPS = 400, 10, 20

Data = GeneratedClicks | CriteoClicks


def describe(field: Field, args: argparse.Namespace) -> shardemb.Table:
    options = {"init_std": 0.02, "ids_per_sample": (field.longest_bag + 1) // 2}
    options["offload"] = args.offload
    if args.keyed:
        return shardemb.KeyedTable(field.name, args.dim, min_count=args.min_count, **options)
    return shardemb.Table(field.name, field.rows, args.dim, **options)


def build(
    args: argparse.Namespace, data: Data, world: World
) -> tuple[DLRM, nn.Module, list[Optimizer]]:
    """The model, the wrapper to train it through, and its optimizers."""
    torch.manual_seed(args.seed)
    try:
        tables = [describe(field, args) for field in data.fields]
        collection = shardemb.EmbeddingCollection(
            tables, args.sharding, device=world.device, static_shapes=args.static_shapes
        )
    except OSError as error:
        raise InputError(error) from None
    except (MemoryError, ValueError) as error:
        advice = "" if args.keyed else " (lower --max-rows or --dim)"
        raise InputError(f"{error}{advice}") from None
    model = DLRM(collection, len(tables), args.dim).to(world.device)
    optimizers = [
        shardemb.optim.RowwiseAdagrad(shardemb.table_parameters(model), TABLE_LR, eps=TABLE_EPS),
        Adam(shardemb.dense_parameters(model), DENSE_LR),
    ]
    compiled = torch.compile(model, fullgraph=True) if args.compile else model
    return model, shardemb.data_parallel(compiled), optimizers


def prefetched(batches: Iterable[Clicks], model: DLRM) -> Iterator[Clicks]:
    """Sends each batch's ids while the batch before it computes."""
    sent = (batch._replace(categories=model.tables.prefetch(batch.categories)) for batch in batches)
    return (batch for batch, _ in pairwise(chain(sent, [None])))


def backward(model: nn.Module, batch: Clicks, world: World) -> torch.Tensor:
    """Replace the gradients. Returns a loss whose mean over the ranks is the whole batch's."""
    numbers = batch.numbers.to(world.device, non_blocking=True)
    labels = batch.labels.to(world.device, non_blocking=True)
    logits = model(numbers, batch.categories)
    loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
    loss = loss * world.size / batch.total  # Shares may be uneven, and gradients are averaged.
    model.zero_grad()
    loss.backward()
    return loss.detach()


def step(
    model: nn.Module, optimizers: Sequence[Optimizer], batch: Clicks, world: World
) -> torch.Tensor:
    loss = backward(model, batch, world)
    for optimizer in optimizers:
        optimizer.step()
    return loss


def shards_of(model: DLRM, data: Data) -> dict[str, list]:
    return {field.name: model.tables.local_shards(field.name) for field in data.fields}


def train(args: argparse.Namespace, data: Data, world: World) -> DLRM:
    model, wrapped, optimizers = build(args, data, world)
    if not args.keyed:
        print_layout(shards_of(model, data), world)
    files = " ".join(path.name for path in args.data or []) or "(generated)"
    settings = {"--data": files, "--batch-size": args.batch_size}
    checkpoint = Checkpoint(args.checkpoint, model, optimizers, settings, args.background_saves)
    done = saved = checkpoint.resume()
    if done:
        world.print(f"Resumed after step {done}")

    # A pass without an update. It compiles, and DDP settles the order of its sums in it, so that a
    # resumed run's first step rounds as that step of an unbroken run does.
    first = next(prefetched(islice(data.batches(world), 1), model), None)
    if first is None:
        raise InputError("--static-shapes needs a full batch: lower --batch-size")
    began = time.perf_counter()
    backward(wrapped, first, world)
    if args.compile:
        world.print(f"Compile time: {time.perf_counter() - began:.1f} s")

    last = args.steps or (None if args.data else GENERATED_STEPS)
    batches = prefetched(islice(data.batches(world, done), last and max(0, last - done)), model)
    losses, seconds, samples, evicted = deque(maxlen=20), [], 0, 0
    with progress(batches, world, initial=done, total=last, unit="step") as bar:
        began = time.perf_counter()
        for batch in bar:
            losses.append(step(wrapped, optimizers, batch, world))
            done, samples = done + 1, samples + batch.total
            if done % losses.maxlen == 0:  # Reading a loss waits for the device, so do it rarely.
                bar.set_postfix(loss=f"{sum(losses) / len(losses):.4f}", refresh=False)
            seconds.append(time.perf_counter() - began)
            if args.evict_after and done % args.evict_after == 0:
                evicted += sum(
                    model.tables.evict(f.name, idle_steps=args.evict_after) for f in data.fields
                )
            if done % args.save_every == 0:
                checkpoint.save(saved := done)
            began = time.perf_counter()
    model.tables.check()
    if done > saved:
        checkpoint.save(done)
    checkpoint.wait()
    if args.keyed:
        world.print(f"Evicted keys: {evicted:,}")
        print_keys(model.tables, world)
    if seconds:
        loss = statistics.mean(world.gather(float(sum(losses) / len(losses))))
        world.print(f"Samples per second: {samples / sum(seconds):,.0f}")
        world.print(f"Median step time: {1000 * statistics.median(seconds):.1f} ms")
        world.print(f"Training loss: {loss:.4f} (last {len(losses)} of {done} steps)")
    return model


@torch.no_grad()
def evaluate(model: DLRM, batches: Iterable[Clicks], world: World) -> None:
    model.eval()
    mine = [
        torch.stack([model(batch.numbers.to(world.device), batch.categories).cpu(), batch.labels])
        for batch in prefetched(batches, model)
    ]
    logits, labels = torch.cat([torch.empty(2, 0), *chain(*world.gather(mine))], 1)
    if len(labels.unique()) < 2:
        world.print("Too few held-out samples for an AUC")
        return
    world.print(f"Held-out loss: {F.binary_cross_entropy_with_logits(logits, labels):.4f}")
    world.print(f"Held-out AUC: {auc(logits, labels):.4f} ({len(labels):,} samples)")


def compare(args: argparse.Namespace, data: Data, world: World) -> None:
    """Take the first steps again, sharded and then on rank 0 in plain torch."""
    model, wrapped, optimizers = build(args, data, world)
    initial = shardemb.full_state_dict(model, rank0_only=True)
    batches = prefetched(islice(data.batches(world), COMPARED_STEPS), model)
    mine = [step(wrapped, optimizers, batch, world).item() for batch in batches]
    losses = torch.tensor(world.gather(mine)).mean(0)
    final = shardemb.full_state_dict(model, rank0_only=True)
    if world.rank != 0:
        return
    plain = DLRM(PlainTables(data.fields, args.dim), len(data.fields), args.dim)
    plain.load_state_dict(initial, assign=True)
    optimizers = [
        PlainRowwiseAdagrad(plain.tables.parameters(), TABLE_LR, TABLE_EPS),
        Adam([*plain.bottom.parameters(), *plain.top.parameters()], DENSE_LR),
    ]
    alone = World(torch.device("cpu"))
    batches = islice(data.batches(alone), COMPARED_STEPS)
    expected = torch.stack([step(plain, optimizers, batch, alone) for batch in batches])
    world.print(f"Against the unsharded model in plain torch, up to step {len(losses)}:")
    world.print(f"  Largest loss difference: {(losses - expected).abs().max():.1e}")
    world.print(f"  Largest weight difference: {largest_difference(final, plain):.1e}")


def profile(args: argparse.Namespace, data: Data, world: World) -> None:
    """Trace the first steps again, and say how long they waited for the other ranks."""
    model, wrapped, optimizers = build(args, data, world)
    batches = prefetched(islice(data.batches(world), PROFILED_STEPS + 2), model)
    for batch in islice(batches, 2):  # DDP regroups its buckets in these
        step(wrapped, optimizers, batch, world)
    with torch.profiler.profile() as profiler:
        for batch in batches:
            step(wrapped, optimizers, batch, world)
    if world.rank == 0:
        profiler.export_chrome_trace(str(args.profile))
    print_waits(profiler.events(), PROFILED_STEPS, world)


def main(args: argparse.Namespace, world: World) -> None:
    if args.keyed and (args.compare or args.static_shapes):
        raise InputError("--keyed goes with neither --compare nor --static-shapes")
    if not args.keyed and (args.evict_after or args.min_count > 1):
        raise InputError("--min-count and --evict-after need --keyed")
    shape = args.batch_size, args.static_shapes
    if args.data:
        data = CriteoClicks(args.data, None if args.keyed else args.max_rows or 100_000, *shape)
    else:
        data = GeneratedClicks(args.max_rows or 1_000_000, *shape)
    model = train(args, data, world)
    evaluate(model, islice(data.batches(world, held_out=True), args.test_batches), world)
    shards = {} if args.keyed else shards_of(model, data)
    world.print(f"Weights digest: {weights_digest(model, shards, world)}")
    if args.export:
        try:
            shardemb.export(args.export, model, quantize=args.quantize, progress=True)
        except (OSError, ValueError) as error:
            raise InputError(error) from None
    if args.compare:
        compare(args, data, world)
    if args.profile:
        profile(args, data, world)


def options() -> argparse.ArgumentParser:
    parser = common_options(__doc__, sharding="auto")
    add = parser.add_argument
    add("--data", type=Path, nargs="+", help="Criteo files (default: generated clicks)")
    add("--steps", type=positive, help=f"last step (default: {GENERATED_STEPS}, or all of --data)")
    add("--batch-size", type=positive, default=1024, help="over all ranks (default: 1024)")
    add("--dim", type=positive, default=16, help="the tables' width (default: 16)")
    add("--max-rows", type=positive, help="of a table (default: 1000000, or 100000 with --data)")
    add("--test-batches", type=positive, default=20, help="held-out batches (default: 20)")
    add("--seed", type=int, default=0, help="of the initial weights")
    add("--save-every", type=positive, default=100, help="steps between saves (default: 100)")
    add("--background-saves", action="store_true", help="train on while a checkpoint is written")
    add("--export", type=Path, help="write the trained model to this safetensors file")
    add("--quantize", choices=["float16", "bfloat16", "int8", "int4"], help="the exported tables")
    add("--keyed", action="store_true", help="key the tables by the categories' own values")
    add("--min-count", type=positive, default=1, help="uses until a key is stored (default: 1)")
    add("--evict-after", type=positive, help="every so many steps, evict the keys idle as long")
    add("--offload", metavar="cpu|FOLDER", help="keep the tables in host memory, or on a disk")
    add("--compare", action="store_true", help="check the first steps against plain torch")
    add("--profile", type=Path, help="write rank 0's trace of the first steps to this file")
    add("--compile", action="store_true", help="use torch.compile(fullgraph=True)")
    add("--static-shapes", action="store_true", help="use only full bags and full batches")
    return parser


if __name__ == "__main__":
    launch(main, options().parse_args())
