"""Train DistMult on a knowledge graph, with its embeddings sharded by one line.

torchrun --standalone --nproc-per-node 2 examples/distmult.py [--data FOLDER]
"""

import argparse
import copy
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from checkpoint import Checkpoint
from launch import World, common_options, launch, positive
from report import largest_difference, print_layout, progress, weights_digest
from torch import nn
from triples import Graph, generate_graph, read_graph

import shardemb

LEARNING_RATE = 0.01


class DistMult(nn.Module):
    def __init__(self, entities: int, relations: int, dim: int) -> None:
        super().__init__()
        self.entities = nn.Embedding(entities, dim)
        self.relations = nn.Embedding(relations, dim)
        for table in (self.entities, self.relations):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, triples: torch.Tensor) -> torch.Tensor:
        """Every entity's logit as the tail of each triple, then as the head of each."""
        heads, relations, tails = triples.unbind(1)
        relation = self.relations(relations)
        queries = torch.cat([self.entities(heads) * relation, self.entities(tails) * relation])
        if isinstance(self.entities, shardemb.Embedding):
            return self.entities.scores(queries)  # No rank has the whole weight.
        return queries @ self.entities.weight.T


def answers(triples: torch.Tensor) -> torch.Tensor:
    return torch.cat([triples[:, 2], triples[:, 0]])


def train_epoch(
    model: DistMult,
    optimizer: torch.optim.Optimizer,
    triples: torch.Tensor,
    batch_size: int,
    epoch: int,
    world: World,
) -> float:
    """Returns the mean loss."""
    # Seeded by the epoch, so that all ranks, and a resumed run, shuffle alike.
    order = torch.randperm(len(triples), generator=torch.Generator().manual_seed(epoch))
    total = torch.zeros((), device=world.device)
    for batch in triples[order].to(world.device).split(batch_size):
        mine = batch[world.share(len(batch))]
        loss = F.cross_entropy(model(mine), answers(mine), reduction="sum") / 2
        optimizer.zero_grad()
        # Gradients are averaged over ranks, so this gives those of the whole batch's mean loss,
        # however unevenly it was split.
        (loss * world.size / len(batch)).backward()
        optimizer.step()
        total += loss.detach()
    return sum(world.gather(total.item())) / len(triples)


@torch.no_grad()
def filtered_mrr(model: DistMult, graph: Graph, batch_size: int, world: World) -> float:
    """The test answers' mean reciprocal rank among the entities that aren't also true answers."""
    true_tails, true_heads = defaultdict(list), defaultdict(list)
    for head, relation, tail in torch.cat([graph.train, graph.valid, graph.test]).tolist():
        true_tails[head, relation].append(tail)
        true_heads[relation, tail].append(head)
    total = 0.0
    for batch in graph.test.split(batch_size):
        mine = batch[world.share(len(batch))]
        logits = model(mine.to(world.device)).cpu()
        target = logits.gather(1, answers(mine)[:, None])
        known = [true_tails[head, relation] for head, relation, _ in mine.tolist()]
        known += [true_heads[relation, tail] for _, relation, tail in mine.tolist()]
        for row, entities in zip(logits, known, strict=True):
            row[entities] = -torch.inf
        ranks = 1 + (logits > target).sum(1) + (logits == target).sum(1) / 2
        total += ranks.double().reciprocal().sum().item()
    return sum(world.gather(total)) / (2 * len(graph.test))


def shards_of(model: DistMult) -> dict[str, list]:
    return {name: table.local_shards() for name, table in model.named_children()}


def main(args: argparse.Namespace, world: World) -> None:
    graph = read_graph(args.data) if args.data else generate_graph()
    world.print(
        f"{graph.entities:,} entities, {graph.relations:,} relations, "
        f"{len(graph.train):,} training and {len(graph.test):,} test triples"
    )
    torch.manual_seed(args.seed)
    model = DistMult(graph.entities, graph.relations, args.dim).to(world.device)
    unsharded = copy.deepcopy(model) if args.compare and world.rank == 0 else None

    shardemb.parallelize(model, args.sharding)

    print_layout(shards_of(model), world)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    settings = {"--seed": args.seed, "--batch-size": args.batch_size, "triples": len(graph.train)}
    checkpoint = Checkpoint(args.checkpoint, model, [optimizer], settings)
    done = checkpoint.resume()
    if done:
        world.print(f"Resumed after epoch {done}")
    epochs = range(done, args.epochs)
    with progress(epochs, world, initial=done, total=args.epochs, unit="epoch") as bar:
        for epoch in bar:
            loss = train_epoch(model, optimizer, graph.train, args.batch_size, epoch, world)
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            done += 1
            if done % args.save_every == 0 or done == args.epochs:
                checkpoint.save(done)
    mrr = filtered_mrr(model, graph, args.batch_size, world)
    world.print(f"Filtered test MRR: {mrr:.4f}")
    world.print(f"Weights digest: {weights_digest(model, shards_of(model), world)}")

    state = shardemb.full_state_dict(model, rank0_only=True) if args.compare else {}
    if unsharded is not None:
        alone = World(world.device)
        optimizer = torch.optim.Adam(unsharded.parameters(), LEARNING_RATE)
        for epoch in progress(range(done), alone, desc="unsharded", unit="epoch"):
            train_epoch(unsharded, optimizer, graph.train, args.batch_size, epoch, alone)
        expected = filtered_mrr(unsharded, graph, args.batch_size, alone)
        world.print(f"Unsharded MRR: {expected:.4f}")
        world.print(f"MRR difference: {abs(mrr - expected):.1e}")
        world.print(f"Largest weight difference: {largest_difference(state, unsharded):.1e}")


def options() -> argparse.ArgumentParser:
    parser = common_options(__doc__, sharding="column")
    add = parser.add_argument
    add("--data", type=Path, help="a folder of train, valid and test triples (default: generated)")
    add("--epochs", type=positive, default=100, help="stop after this epoch (default: 100)")
    add("--batch-size", type=positive, default=512, help="over all ranks (default: 512)")
    add("--dim", type=positive, default=32, help="the tables' width (default: 32)")
    add("--seed", type=int, default=0, help="of the initial weights")
    add("--save-every", type=positive, default=10, help="epochs between saves (default: 10)")
    add("--no-compare", dest="compare", action="store_false", help="skip the unsharded run")
    return parser


if __name__ == "__main__":
    launch(main, options().parse_args())
