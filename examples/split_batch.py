"""Three models that nn.DataParallel cuts wrongly, sharded, with one process's loss and gradients.

torchrun --standalone --nproc-per-node 2 examples/split_batch.py
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from launch import World, launch
from torch import nn

import shardemb

WORDS, WIDTH, BATCH = 50, 16, 32


class MaskedAttention(nn.Module):
    """The tokens are [L, N], but their padding mask is [N, L]."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=2)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens)
        return self.attention(x, x, x, key_padding_mask=mask)[0].square().sum()

    def example(self) -> tuple[dict, dict]:
        mask = torch.arange(7) >= torch.randint(1, 8, (BATCH, 1))
        return {"tokens": torch.randint(WORDS, (7, BATCH)), "mask": mask}, {"tokens": 1, "mask": 0}


class Translator(nn.Module):
    """Source and target are [L, N] and [M, N], and the causal mask has no batch dimension."""

    def __init__(self) -> None:
        super().__init__()
        self.source, self.target = nn.Embedding(WORDS, WIDTH), nn.Embedding(WORDS, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0)
        encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 32, dropout=0, custom_encoder=encoder)
        self.logits = nn.Linear(WIDTH, WORDS)

    def forward(self, src: torch.Tensor, trg: torch.Tensor, causal: torch.Tensor) -> torch.Tensor:
        hidden = self.transformer(self.source(src), self.target(trg[:-1]), tgt_mask=causal)
        logits = self.logits(hidden).flatten(0, 1)
        return F.cross_entropy(logits, trg[1:].flatten(), reduction="sum")

    def example(self) -> tuple[dict, dict]:
        batch = {
            "src": torch.randint(WORDS, (7, BATCH)),
            "trg": torch.randint(WORDS, (10, BATCH)),
            "causal": torch.ones(9, 9, dtype=torch.bool).triu(1),
        }
        return batch, {"src": 1, "trg": 1, "causal": None}


class SharedTable(nn.Module):
    """A learnable 500 x 128 table is passed beside the batch, and every rank needs all of it."""

    def __init__(self) -> None:
        super().__init__()
        self.classes = nn.Embedding(500, 128)
        self.project = nn.Linear(128, 128)

    def forward(self, x: torch.Tensor, labels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.project(x) @ table.T, labels, reduction="sum")

    def example(self) -> tuple[dict, dict]:
        sharded = isinstance(self.classes, shardemb.Embedding)
        batch = {
            "x": torch.randn(BATCH, 128, dtype=torch.float64),
            "labels": torch.randint(500, (BATCH,)),
            "table": self.classes.full_weight() if sharded else self.classes.weight,
        }
        return batch, {"x": 0, "labels": 0, "table": None}


def compare(kind: type[nn.Module], sharding: str, world: World) -> tuple[float, float, float]:
    """The loss in one process, the loss over all ranks, and the largest error in a gradient."""

    def example(model: nn.Module) -> tuple[dict, dict]:
        torch.manual_seed(1)  # every rank has the whole batch, as nn.DataParallel's caller does
        batch, dims = model.example()
        return {name: tensor.to(world.device) for name, tensor in batch.items()}, dims

    torch.manual_seed(0)
    single = kind().to(world.device, torch.float64)
    model = shardemb.parallelize(copy.deepcopy(single), sharding)
    parallel = shardemb.data_parallel(model)

    expected = single(**example(single)[0]) / BATCH
    expected.backward()

    batch, dims = example(model)
    mine = shardemb.split_batch(batch, dims)
    # Gradients are averaged over ranks, so this weighs all samples alike even if shares differ.
    loss = parallel(**mine) / BATCH * world.size
    loss.backward()

    # A step of size 1 subtracts the gradients, and so shows them for whole tables.
    for each in single, model:
        torch.optim.SGD(each.parameters(), lr=1).step()
    state = shardemb.full_state_dict(model)
    error = max(
        (state[key] - value.cpu()).abs().max() for key, value in single.state_dict().items()
    )
    return expected.item(), shardemb.all_gather(loss.detach()[None]).mean().item(), error.item()


def main(args: argparse.Namespace, world: World) -> None:
    for kind in MaskedAttention, Translator, SharedTable:
        expected, loss, error = compare(kind, args.sharding, world)
        world.print(
            f"{kind.__name__}: loss {expected:.6f} in one process and {loss:.6f} on {world.size}; "
            f"gradients differ by at most {error:.0e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    layouts = ["auto", "column", "row", "table", "replicate"]
    parser.add_argument("--sharding", choices=layouts, default="column")
    parser.add_argument("--timeout", type=int, default=300, help="seconds to wait for another rank")
    launch(main, parser.parse_args())
