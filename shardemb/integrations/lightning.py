"""Sharded tables under Lightning. See docs/trainers.md."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
from collections import UserDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardemb.checkpoint import folder
from shardemb.checkpoint.contents import options_of
from shardemb.checkpoint.load import load, read_extra
from shardemb.checkpoint.names import named_tables
from shardemb.integrations import common, hooked, unsharded
from shardemb.layout.sharding import Sharding
from shardemb.nn.data_parallel import data_parallel, hide_sharded_from_ddp
from shardemb.nn.holder import ParametersOnly
from shardemb.optim.clip import clip_grad_norm_
from shardemb.runtime.group import Group
from shardemb.table.sharded_table import ShardedTable
from shardemb.tensor.operands import checksum

__all__ = ["ShardedStrategy"]

# The key, in the `extra` of shardemb's checkpoint, of all that Lightning itself would save.
_LIGHTNING_STATE = "lightning"
# The key that `load_checkpoint` adds to what it returns, so that the later hooks find the folder.
_FOLDER = "shardemb_checkpoint"


class _Unread(UserDict[Any, Any]):
    """A part of a checkpoint that lies in shards. It is read whole only if a hook uses it."""

    def __init__(self, source: Any) -> None:  # `UserDict`'s own methods give it a dict
        setattr(self, "read" if callable(source) else "data", source)

    data = functools.cached_property(lambda self: self.read())  # type: ignore[assignment]


class ShardedStrategy(DDPStrategy):
    """A `DDPStrategy` that shards the module's tables in place, and trains the rest under DDP.

    `sharding` and `fuse` are those of `shardemb.parallelize`, and the other arguments are the
    `DDPStrategy`'s. A checkpoint is a folder. It raises ValueError for a `start_method` other than
    "popen", after which the main process would get only rank 0's shards.

    Example:
        lightning.Trainer(strategy=ShardedStrategy(sharding="row"), devices=2).fit(module, loader)
    """

    strategy_name = "shardemb"
    model: Any

    def __init__(
        self, *args: Any, sharding: Sharding = "auto", fuse: bool = False, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        common.require_attributes(
            DDPStrategy, ["_setup_model", "_register_ddp_hooks"], "lightning==2.6.6"
        )
        attributes = "_ddp_kwargs", "_start_method", "_model_averaging_period"
        common.require_attributes(self, attributes, "lightning==2.6.6")
        if self._start_method != "popen":
            raise ValueError(
                f"with start_method={self._start_method!r}, the main process would get only rank "
                "0's shards back. Leave it out, and run the program as a script."
            )
        self.sharding, self.fuse = sharding, fuse

    def setup(self, trainer: Trainer) -> None:
        for callback in trainer.callbacks:
            if isinstance(callback, (WeightAveraging, StochasticWeightAveraging)):
                raise ValueError(
                    f"{type(callback).__name__} keeps a copy of the module that is neither sharded "
                    "nor saved with it. Make an AveragedModel a part of the module instead."
                )
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ValueError(
                f"{type(self.checkpoint_io).__name__} would be passed over, since each rank writes "
                "its own shards to a folder. Leave this CheckpointIO plugin out."
            )
        if self._model_averaging_period is not None:
            raise ValueError(
                "post-localSGD lets the ranks' models differ, but they share one copy of each "
                "table. Leave model_averaging_period and its ddp_comm_state out."
            )
        self._convert()
        plugin = self.precision_plugin
        if getattr(plugin.clip_grad_by_norm, "__func__", None) is Precision.clip_grad_by_norm:
            plugin.clip_grad_by_norm = self._clip
        super().setup(trainer)

    def _clip(self, optimizer: Optimizer, clip_val: float) -> None:
        """Unlike torch's, shardemb's takes sparse gradients, and clips many tables at once."""
        clip_grad_norm_(self.precision_plugin.main_params(optimizer), clip_val)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            unsharded.cut_state(optimizer)

    def _convert(self) -> None:
        """Collective. Lightning may load a checkpoint before `setup`, so both call this."""
        module = self.precision_plugin.convert_module(self.lightning_module)
        common.convert(module, self.sharding, self.fuse, self.root_device)
        # Outside `fit`, Lightning copies rank 0's Parameters to all, unless DDP ignores them.
        hide_sharded_from_ddp(module)
        self.model_to_device()

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return data_parallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        if isinstance(self.model, DistributedDataParallel):  # there is none if only tables train
            super()._register_ddp_hooks()

    def on_train_start(self) -> None:
        _require_equal_batches("training", self.lightning_module.trainer.num_training_batches)

    def on_validation_start(self) -> None:
        _require_equal_batches("validation", self.lightning_module.trainer.num_val_batches)

    def on_test_start(self) -> None:
        _require_equal_batches("test", self.lightning_module.trainer.num_test_batches)

    def on_predict_start(self) -> None:
        _require_equal_batches("prediction", self.lightning_module.trainer.num_predict_batches)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict(destination=ParametersOnly())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        ids, groups = itertools.count(), optimizer.param_groups
        groups = [options_of(g) | {"params": [next(ids) for _ in g["params"]]} for g in groups]
        return {"state": _Unread(_refuse_state), "param_groups": groups}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("ShardedStrategy writes to a folder, and takes no storage_options")
        state, checkpoint = checkpoint.get("state_dict", {}), checkpoint | {"state_dict": {}}
        saved, optimizers = checkpoint.get("optimizer_states", ()), []
        if any(_is_unread(own.get("state")) for own in saved):
            saved = [{k: part for k, part in own.items() if not _is_unread(part)} for own in saved]
            checkpoint["optimizer_states"], optimizers = saved, self.optimizers
        common.refuse_saved_shards(
            [checkpoint, [value for value in state.values() if not torch.is_tensor(value)]],
            "what a callback or a hook has put in the checkpoint",
            "make that a part of the module",
        )
        group, stream = Group(), io.BytesIO()
        group.together(lambda: torch.save(checkpoint, stream))
        extra = {_LIGHTNING_STATE: torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)}
        # All ranks use rank 0's path, since Lightning's tuner gives each a different one.
        if not isinstance(path := folder.location(self.broadcast(filepath)), Path):
            raise ValueError(
                f"a trainer's checkpoint must be a folder that all ranks see, not {path}"
            )
        # If an unsharded run left a file of this name, it stays until the folder is complete.
        is_file = self.broadcast(path.is_file())
        target = path.with_name(f"{path.name}.partial") if is_file else path
        hooked.save_state(target, self.lightning_module, state, optimizers, **extra)
        if is_file:
            group.together(lambda: _replace(path, target) if group.rank == 0 else None)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        if not os.path.isdir(checkpoint_path := self.broadcast(checkpoint_path)):
            return super().load_checkpoint(checkpoint_path, weights_only)
        extra = read_extra(checkpoint_path)
        if _LIGHTNING_STATE not in extra:
            raise ValueError(
                f"{checkpoint_path} was not written under Lightning: give it to shardemb.load"
            )
        stream = io.BytesIO(extra[_LIGHTNING_STATE].numpy().tobytes())
        checkpoint = torch.load(stream, map_location="cpu", weights_only=weights_only)
        for own in checkpoint.get("optimizer_states", ()):
            own.setdefault("state", _Unread(_refuse_state))
        path = Path(checkpoint_path)
        return checkpoint | {_FOLDER: path, "state_dict": _Unread(lambda: hooked.read_state(path))}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._convert()
        module, state, self._loaded = self.lightning_module, checkpoint["state_dict"], {}
        # As in DDP, rank 0's values count, whatever hooks have done on the others.
        if self.broadcast(_is_unread(state)):
            # A module's own `load_state_dict` decides what becomes of keys that don't match.
            decides = type(module).load_state_dict is not nn.Module.load_state_dict
            with contextlib.suppress(*[KeyError] if decides else []):
                load(checkpoint[_FOLDER], module, strict=strict or decides)
                self._loaded = {t: _fingerprint(t) for t in named_tables(module).values()}
                return
        state = getattr(state, "data", state)  # the dict within has the modules' versions
        unsharded.load_model(module, lambda plain: plain.load_state_dict(state, strict))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = list(zip(self.optimizers, checkpoint["optimizer_states"], strict=False))
        if any(_is_unread(saved["state"]) for _, saved in pairs):
            # Hooks have run since the tables were loaded, and what they have written must stay.
            same = {table for table, was in self._loaded.items() if _fingerprint(table) == was}
            given = [optimizer for optimizer, _ in pairs]
            hooked.load_optimizers(checkpoint[_FOLDER], self.lightning_module, given, same)
        for optimizer, saved in pairs:
            if not _is_unread(saved["state"]):
                unsharded.load_optimizer(optimizer, saved)
                continue
            groups = saved.get("param_groups", ())
            for group, new in zip(optimizer.param_groups, groups, strict=False):
                for name, value in options_of(new).items():
                    if torch.is_tensor(group.get(name)):  # compiled code knows it by its address
                        value = group[name].copy_(torch.as_tensor(value))
                    group[name] = value


def _is_unread(part: object) -> bool:
    return isinstance(part, _Unread) and "data" not in vars(part)


def _refuse_state() -> dict[Any, Any]:
    raise ValueError(
        'a hook has used a "state" in checkpoint["optimizer_states"], which lies in shards. Use '
        "trainer.optimizers instead: after a load, in on_train_start."
    )


def _fingerprint(table: ShardedTable) -> object:
    """Unlike a tensor's version, it also shows a write through `.data`."""
    return table.summary(), [checksum(band) for band in table.local.view(-1).split(1 << 23)]


def _require_equal_batches(stage: str, batches: object) -> None:
    counts = Group().gather_objects(batches)
    if any(count != counts[0] for count in counts):
        raise ValueError(
            f"the ranks have {counts} {stage} batches, but each lookup needs them all. Choose a "
            "batch size that gives all the same number, or pad the data."
        )


def _replace(file: Path, checkpoint: Path) -> None:
    file.unlink()
    checkpoint.rename(file)
