"""Reads an export and the deltas after it, with only torch and safetensors."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

State = dict[str, torch.Tensor]


def read(path: Path) -> tuple[State, dict[str, str]]:
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118


def follow(export: Path, deltas: Sequence[Path]) -> tuple[State, dict[str, str]]:
    """The tensors and the metadata after the last delta."""
    state, metadata = read(export)
    if "base" in metadata:
        raise ValueError(f"{export} is a delta: start from a whole export")
    for path in deltas:
        delta, following = read(path)
        if following.get("shardemb") != "delta 1":
            raise ValueError(f"{path} is not a delta of version 1")
        if following["base"] != metadata.get("state"):
            raise ValueError(f"{path} doesn't follow the file before it")
        for table in json.loads(following["tables"]):
            apply(state, table, delta)
        state, metadata = state | delta, following
    return state, metadata


def apply(state: State, table: str, delta: State) -> None:
    """Takes a table's parts out of `delta`. What is left there replaces whole tensors."""
    ids, rows = delta.pop(f"{table}/ids"), delta.pop(f"{table}/rows")
    if f"{table}/removed" not in delta:
        state[table][ids] = rows
        return
    prefix = table.removesuffix("weight")
    new = {"keys": ids, "weight": rows, "last_steps": delta.pop(f"{table}/last_steps")}
    stays = ~torch.isin(state[f"{prefix}keys"], torch.cat([ids, delta.pop(f"{table}/removed")]))
    merged = {name: torch.cat([state[prefix + name][stays], own]) for name, own in new.items()}
    order = merged["keys"].argsort()
    state |= {prefix + name: values[order] for name, values in merged.items()}
