"""Score Criteo's held-out rows with an exported DLRM, using only torch and safetensors.

python examples/score.py model.safetensors CRITEO_FILE ... [--deltas FILE ...]
"""

import argparse
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from criteo_file import CATEGORIES, as_tensors, rows_of
from dlrm_model import DLRM
from follow import follow
from metrics import auc
from safetensors import SafetensorError
from textfile import InputError
from torch import nn

BATCH_SIZE = 4096
UNPACK = {
    "int8": torch.ops.quantized.embedding_bag_byte_unpack,
    "int4": torch.ops.quantized.embedding_bag_4bit_unpack,
}


class ExportedTables(nn.Module):
    """Only the rows that are looked up are expanded."""

    def __init__(self, state: dict[str, torch.Tensor], quantize: str | None) -> None:
        super().__init__()
        self.weights = [state[f"tables.{name}.weight"] for name in CATEGORIES]
        self.keys = [state.get(f"tables.{name}.keys") for name in CATEGORIES]
        self.expand = UNPACK.get(quantize, torch.Tensor.float)

    def forward(self, categories: torch.Tensor) -> SimpleNamespace:
        rows = map(self.look_up, categories, self.weights, self.keys)
        return SimpleNamespace(values=torch.cat(list(rows), 1))

    def look_up(
        self, ids: torch.Tensor, weight: torch.Tensor, keys: torch.Tensor | None
    ) -> torch.Tensor:
        if keys is None:
            return self.expand(weight[ids])
        # An unknown key reads as zeros, which is also what a row of zero bytes expands to.
        stored, is_known = weight.new_zeros(len(ids), weight.shape[1]), torch.isin(ids, keys)
        stored[is_known] = weight[torch.searchsorted(keys, ids[is_known])]
        return self.expand(stored)


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    try:
        state, metadata = follow(args.model, args.deltas)
        tables = ExportedTables(state, metadata.get("quantize"))
    except ValueError as error:
        raise InputError(error) from None
    except (OSError, KeyError, SafetensorError) as error:
        files = " with ".join(map(str, [args.model, *args.deltas]))
        raise InputError(
            f"{files} is not a DLRM that was exported from Criteo files: {error}"
        ) from None
    model = DLRM(tables, len(CATEGORIES), len(state["bottom.2.bias"]))
    model.load_state_dict({k: v for k, v in state.items() if not k.startswith("tables.")})
    max_rows = len(tables.weights[0]) if tables.keys[0] is None else None
    rows, scored = rows_of(args.data, held_out=True), [torch.empty(2, 0)]
    while batch := list(itertools.islice(rows, BATCH_SIZE)):
        numbers, categories, labels = as_tensors(batch, max_rows)
        scored.append(torch.stack([model(numbers, categories), labels]))
    logits, labels = torch.cat(scored, 1)
    if len(labels.unique()) < 2:
        raise InputError("there are too few held-out rows for an AUC")
    print(f"Held-out loss: {F.binary_cross_entropy_with_logits(logits, labels):.4f}")
    print(f"Held-out AUC: {auc(logits, labels):.4f} ({len(labels):,} samples)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an export of dlrm.py or daily.py")
    parser.add_argument("data", type=Path, nargs="+", help="Criteo files")
    parser.add_argument("--deltas", type=Path, nargs="+", default=[], help="to apply, in order")
    try:
        main(parser.parse_args())
    except InputError as error:
        sys.exit(f"error: {error}")
