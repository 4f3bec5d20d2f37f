"""Train a two-tower retrieval model with keyed users and items, and export it.

torchrun --standalone --nproc-per-node 2 examples/two_tower.py [--data FILE] [--export FILE]

Each sample's negatives are the items of all ranks' other samples. Each user's last item is the
test, and is looked for among all stored items but those that the user has seen.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from histories import Histories, Packed, generate_histories, read_histories
from launch import LAYOUTS, World, launch, positive
from report import print_keys, progress
from textfile import InputError
from torch import nn

import shardemb

CUTOFF = 10
RECENT = 5  # the items that the user's tower sees beside the last one
CHECKED_USERS = 256  # on the exported copy


def key_of(numbers: torch.Tensor) -> torch.Tensor:
    """Stands in for raw ids, which are spread over all 64 bits."""
    return (numbers + 1) * 0x1E3779B97F4A7C15


class TwoTower(nn.Module):
    """The item's tower is its row, so that `topk` can search the table itself."""

    def __init__(self, dim: int, sharding: str, device: torch.device) -> None:
        super().__init__()
        uses = {"last": "sum", "recent": "mean", "target": None}
        tables = [
            shardemb.KeyedTable("user", dim, init_std=0.01),
            shardemb.KeyedTable("item", dim, features=uses, init_std=0.05),
        ]
        self.tables = shardemb.EmbeddingCollection(tables, sharding, device=device)
        self.tower = nn.Sequential(nn.Dropout(0.5), nn.Linear(3 * dim, dim)).to(device)

    def forward(self, sparse: dict) -> tuple[torch.Tensor, torch.Tensor]:
        """Each sample's query, and its target's row."""
        out = self.tables(sparse)
        return self.tower(out.values), out["target"]


def batch_of(data: Histories, samples: torch.Tensor) -> dict:
    """`samples` has a user and a place in their history for each. The batch is on the CPU."""
    cpu, pairs = torch.device("cpu"), [(data.of_users[user], at) for user, at in samples.tolist()]
    recent = Packed.of([history[max(0, at - RECENT) : at] for history, at in pairs], cpu)
    last, target = (
        torch.tensor([h[at - 1 : at + 1] for h, at in pairs]).long().view(-1, 2).unbind(1)
    )
    sparse = {"user": key_of(samples[:, 0]), "last": key_of(last), "target": key_of(target)}
    return {"sparse": sparse | {"recent": (key_of(recent.items), recent.starts())}, "items": target}


def batches(data: Histories, samples: torch.Tensor, size: int, world: World) -> Iterator[dict]:
    for some in samples.split(size):
        own = world.share(len(some))
        yield batch_of(data, some[own]) | {"first": own.start, "count": len(some)}


def loss_of(model: nn.Module, batch: dict, log_frequency: torch.Tensor) -> torch.Tensor:
    """This rank's part of the mean loss over all ranks' samples."""
    queries, rows = model(batch["sparse"])
    # The gradient of each row comes back to the rank that brought it.
    candidates, items = shardemb.all_gather(rows), shardemb.all_gather(batch["items"])
    places = batch["first"] + torch.arange(len(queries), device=queries.device)
    # Popular items are negatives more often, which their frequency corrects.
    scores = queries @ candidates.T - log_frequency[items]
    is_repeat = (batch["items"][:, None] == items).scatter(1, places[:, None], False)
    scores = scores.masked_fill(is_repeat, -torch.inf)
    return F.cross_entropy(scores, places, reduction="sum") / batch["count"]


@torch.no_grad()
def best_items(model: TwoTower, data: Histories, users: list[int], world: World) -> tuple:
    """The users' batch, the scores and keys of their best unseen items, and those that are seen."""
    ends = torch.tensor([[user, len(data.of_users[user]) - 1] for user in users]).long().view(-1, 2)
    sparse, seen = (
        batch_of(data, ends)["sparse"],
        Packed.of([data.of_users[u][:-1] for u in users], world.device),
    )
    exclude = key_of(seen.items), seen.starts()
    return sparse, *model.tables.topk("item", model(sparse)[0], CUTOFF, exclude=exclude), seen


def evaluate(model: TwoTower, data: Histories, size: int, world: World) -> list[float]:
    """The hit rate and the NDCG."""
    sums = torch.zeros(2, dtype=torch.float64)
    for some in torch.arange(len(data.of_users)).split(size):
        sparse, _, keys, _ = best_items(model, data, some[world.share(len(some))].tolist(), world)
        places = (keys.cpu() == sparse["target"][:, None]).nonzero()[:, 1]
        sums += torch.tensor([len(places), (1 / torch.log2(places + 2.0)).sum()])
    return (sum(world.gather(sums)) / len(data.of_users)).tolist()


@torch.no_grad()
def check_export(model: TwoTower, data: Histories, path: Path, world: World) -> None:
    """Rank 0 serves some users from the file, in plain torch, and compares their best scores."""
    users = list(range(min(CHECKED_USERS, len(data.of_users)))) * (world.rank == 0)
    sparse, expected, _, seen = best_items(model, data, users, world)
    plain = shardemb.unshard(model, rank0_only=True)
    try:
        shardemb.export(path, model)
    except OSError as error:
        raise InputError(error) from None
    if world.rank == 0:
        plain.load_state_dict(state := safetensors.torch.load_file(path))
        scores = plain(sparse)[0] @ state["tables.item.weight"].T
        columns = torch.searchsorted(state["tables.item.keys"], key_of(seen.items.cpu()))
        scores[torch.repeat_interleave(seen.lengths.cpu()), columns] = -torch.inf
        found = F.pad(scores, (0, CUTOFF), value=-torch.inf).topk(CUTOFF).values
        difference = (found - expected.cpu()).nan_to_num().abs().max()
        world.print(f"Exported MB: {path.stat().st_size / 1e6:.2f}")
        world.print(f"Largest score difference of the exported copy: {difference:.1e}")


def main(args: argparse.Namespace, world: World) -> None:
    data = read_histories(args.data) if args.data else generate_histories()
    samples = torch.tensor(
        [(u, at) for u, own in enumerate(data.of_users) for at in range(1, len(own) - 1)]
    )
    world.print(f"{len(data.of_users):,} users, {data.items:,} items, {len(samples):,} samples")
    counts = torch.bincount(batch_of(data, samples)["items"], minlength=data.items)
    log_frequency = (counts / len(samples)).log().to(world.device)

    torch.manual_seed(args.seed)
    model = TwoTower(args.dim, args.sharding, world.device)
    torch.manual_seed(args.seed + 1 + world.rank)  # for dropout
    wrapped = shardemb.data_parallel(model)
    optimizer = shardemb.optim.Combined(
        shardemb.optim.RowwiseAdam(shardemb.table_parameters(model), lr=args.lr),
        torch.optim.Adam(shardemb.dense_parameters(model), lr=args.lr),
    )
    with progress(range(args.epochs), world, unit="epoch") as bar:
        for epoch in bar:
            order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
            loader, losses = batches(data, samples[order], args.batch_size, world), []
            for batch in shardemb.prefetch(loader, model.tables, key="sparse"):
                loss = loss_of(wrapped, batch, log_frequency)
                (loss * world.size).backward()  # the ranks' gradients are averaged
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
            mean = sum(world.gather(torch.stack(losses).mean().item()))
            bar.set_postfix_str(f"loss {mean:.4f}", refresh=False)

    model.eval()
    world.print(f"Last epoch's loss: {mean:.4f}")
    print_keys(model.tables, world)
    hit_rate, ndcg = evaluate(model, data, args.batch_size, world)
    world.print(f"Test HR@{CUTOFF}: {hit_rate:.4f}\nTest NDCG@{CUTOFF}: {ndcg:.4f}")
    with tempfile.TemporaryDirectory() as folder:
        path = args.export or world.gather(Path(folder, "two_tower.safetensors"))[0]
        check_export(model, data, path, world)


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="a line for each user, then their items (default: generated)")
    add("--export", type=Path, help="keep the model in this safetensors file")
    add("--sharding", choices=[name for name in LAYOUTS if name != "replicate"], default="row")
    add("--epochs", type=positive, default=8, help="default: 8")
    add("--batch-size", type=positive, default=1024, help="samples, over all ranks (default: 1024)")
    add("--dim", type=positive, default=64, help="the tables' width (default: 64)")
    add("--lr", type=float, default=0.005, help="default: 0.005")
    add("--seed", type=int, default=0, help="of the initial weights and of dropout")
    add("--timeout", type=positive, default=300, help="seconds to wait for another rank")
    return parser


if __name__ == "__main__":
    launch(main, options().parse_args())
