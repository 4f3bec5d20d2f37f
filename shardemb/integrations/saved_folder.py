"""`save_pretrained` for sharded tables: transformers' own folder, written a band at a time."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    revert_weight_conversion,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from shardemb.checkpoint.contents import Contents
from shardemb.checkpoint.drift import checksums_of, refuse_drift
from shardemb.checkpoint.names import finish_lookups, group_of, is_spread, whole_of
from shardemb.checkpoint.safetensors_file import Writer, replacing
from shardemb.integrations.folder_plan import FolderPlan
from shardemb.runtime import wrappers
from shardemb.table.sharded_table import ShardedTable
from shardemb.table.storage import Form

_UNFINISHED = ".shardemb.partial"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], max_shard_size: int | str = "5GB"
) -> None:
    """Collective. Rank 0 writes a folder that transformers' own `from_pretrained` reads.

    It has the config, and the keys that the model's own `save_pretrained` gives. No rank holds a
    whole table. The folder's earlier files stay as they are until all new ones have been written.

    Args:
        model: One of transformers' models, which DDP, FSDP2 or `torch.compile` may have wrapped.
        folder: It is made if it isn't there. Only rank 0 must see it.
        max_shard_size: Of a file, in bytes or as text. A larger tensor gets a file of its own.

    Raises:
        OSError, TypeError, ValueError: On every rank, if the folder can't be written, if the model
            has an adapter or a keyed table, or if ranks differ in a dense Parameter.

    Example:
        save_pretrained(model, "tuned")
    """
    group = group_of(model)
    group.enter("save_pretrained")
    finish_lookups(model)
    job, facts = _Saving(wrappers.inside(model)), dict[str, object]()
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as opened:
        checksums = group.together(lambda: job.inspect(facts), facts)
        refuse_drift(job.contents, checksums)
        job.on_rank_0(lambda: job.open(opened, Path(folder), max_shard_size))
        for keys in job.plan.groups:
            job.write(keys)
        job.on_rank_0(lambda: job.finish(Path(folder)))


def is_saved_whole(model: nn.Module) -> bool:
    """Whether it is a model of transformers' whose own `save_pretrained` writes all its weights."""
    has_adapter = bool(getattr(model, "peft_config", None))
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    return isinstance(model, PreTrainedModel) and not has_adapter and not is_quantized


class _Uncopied(torch.Tensor):
    """Its parts stay views when transformers splits it, as it does a layer's experts."""

    def contiguous(self, *_: Any, **__: Any) -> torch.Tensor:
        return self


class _Saving:
    def __init__(self, model: Any) -> None:
        self.model, self.group = model, group_of(model)
        self.contents: Contents
        self.plan: FolderPlan
        self.files, self.writers = contextlib.ExitStack(), dict[str, Writer]()

    def inspect(self, facts: dict[str, object]) -> dict[str, int]:
        if not is_saved_whole(self.model):
            raise TypeError(
                f"save_pretrained takes a PreTrainedModel without adapters or quantization, unlike "
                f"this {type(self.model).__name__}: merge them, or use shardemb.save"
            )
        self.contents = Contents(self.model)
        facts.update(self.contents.facts())
        self.plan = FolderPlan(self.model, self.contents.values)
        return checksums_of(self.contents)

    def on_rank_0(self, work: Callable[[], object]) -> None:
        """Collective, so that all ranks raise its error."""
        self.group.together(lambda: work() if self.group.rank == 0 else None)

    def open(self, opened: contextlib.ExitStack, folder: Path, max_shard_size: int | str) -> None:
        forms = {name: Form(own.dtype, own.shape) for name, own in self.plan.stored.items()}
        split = split_state_dict_into_shards_factory(
            forms,
            get_storage_size=lambda form: form.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_size,
        )
        new = folder / _UNFINISHED
        shutil.rmtree(new, ignore_errors=True)  # what a killed job left
        new.mkdir(parents=True)
        opened.callback(shutil.rmtree, new, ignore_errors=True)
        self.model.save_pretrained(new, state_dict={})
        if split.is_sharded:
            about = {"total_parameters": self.model.num_parameters(), **split.metadata}
            index = {"metadata": about, "weight_map": split.tensor_to_filename}
            (new / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
        opened.enter_context(self.files)
        for file, names in split.filename_to_tensors.items():
            own = {name: forms[name] for name in names}
            writer = Writer(self.files.enter_context(replacing(new / file)), own, {"format": "pt"})
            self.writers |= dict.fromkeys(names, writer)

    def write(self, keys: list[str]) -> None:
        """Collective. These keys are converted together."""
        values = {key: self.contents.values[key] for key in keys}
        if not isinstance(table := values[keys[0]], ShardedTable):
            wholes = {key: whole_of(own) if is_spread(own) else own for key, own in values.items()}
            return self.on_rank_0(lambda: self._write_dense(wholes))
        first = 0
        for band in table.bands():
            self.on_rank_0(functools.partial(self._write_rows, keys[0], first, band["weight"]))
            first += len(band["weight"])

    def _write_dense(self, wholes: Mapping[str, torch.Tensor]) -> None:
        (key, *_) = wholes
        if key in self.plan.converted:
            kind = _Uncopied if key in self.plan.only_split else torch.Tensor
            wholes = revert_weight_conversion(
                self.model, {k: v.as_subclass(kind) for k, v in wholes.items()}
            )
        else:
            wholes = dict.fromkeys(self.plan.names_of(key), wholes[key])
        for name, values in wholes.items():
            self.writers[name].append(name, values.as_subclass(torch.Tensor))

    def _write_rows(self, key: str, first: int, band: torch.Tensor) -> None:
        for name in self.plan.names_of(key):
            part = self.plan.stored[name]
            start = part.storage_offset() // max(1, part.shape[1]) - first
            self.writers[name].append(name, band[max(0, start) : max(0, start + len(part))])

    def finish(self, folder: Path) -> None:
        self.files.close()
        written = os.listdir(new := folder / _UNFINISHED)
        # The index comes last, so that it never names a file that isn't there.
        for name in sorted(written, key=lambda name: name == SAFE_WEIGHTS_INDEX_NAME):
            os.replace(new / name, folder / name)
        for name in filter(_WEIGHTS.fullmatch, set(os.listdir(folder)).difference(written)):
            (folder / name).unlink()
