"""Sharded tables in the models and the `Trainer` of transformers. See docs/trainers.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from shardemb.checkpoint.load import load
from shardemb.checkpoint.save import save
from shardemb.integrations import common, unsharded
from shardemb.integrations.accelerate import (
    SUBFOLDER,
    ShardedAccelerator,
    refusal,
    uses_deepspeed,
)
from shardemb.integrations.fused_loss import FusedLoss, head_of, language_model
from shardemb.integrations.fused_loss import refusal as unlike
from shardemb.integrations.pretrained import from_pretrained
from shardemb.integrations.saved_folder import is_saved_whole, save_pretrained
from shardemb.layout.sharding import Sharding
from shardemb.nn.convert import parallelize, table_parameters
from shardemb.nn.convertible import find
from shardemb.runtime import wrappers
from shardemb.runtime.group import Group
from shardemb.serving.unshard import unshard
from shardemb.table.sharded_table import table_of

__all__ = ["ShardedTrainer", "from_pretrained", "save_pretrained"]

_STOCK_SHARD_SIZE = "50GB"
_OVERRIDDEN = (
    *("create_accelerator_and_postprocess", "call_model_init", "_save_checkpoint"),
    *("_save_optimizer_and_scheduler", "_load_from_checkpoint", "_load_optimizer_and_scheduler"),
    *("_load_best_model", "_save"),
)


class ShardedTrainer(Trainer):
    """A `Trainer` that shards its model's tables in place, and trains the rest under DDP.

    `sharding` and `fuse` are those of `shardemb.parallelize`, and the other arguments are the
    `Trainer`'s. All ranks must call `save_model`. It raises ValueError for DeepSpeed and FSDP.

    With `fused_loss`, a causal language model's loss comes from `cross_entropy`, and no logits are
    made. A model or an option whose loss would then be another raises ValueError.

    Example:
        trainer = ShardedTrainer(model=model, args=args, train_dataset=texts, sharding="row")
        trainer.train()
        trainer.save_model("tuned")
    """

    model: Any
    _fused: FusedLoss | None

    def __init__(
        self,
        *args: Any,
        sharding: Sharding = "auto",
        fuse: bool = False,
        fused_loss: bool = False,
        **options: Any,
    ) -> None:
        common.require_attributes(Trainer, _OVERRIDDEN, common.TRANSFORMERS)
        self._sharding, self._fuse, self._is_checkpointing = sharding, fuse, False
        self._fuses_loss, self._fused = fused_loss, None
        super().__init__(*args, **options)
        if fused_loss:
            self._refuse_other_losses()
            self._fused_loss()

    def _refuse_other_losses(self) -> None:
        for is_set, name in (
            (self.args.label_smoothing_factor, "label_smoothing_factor"),
            (self.compute_loss_func is not None, "compute_loss_func"),
            (type(self).compute_loss is not Trainer.compute_loss, "a compute_loss of its own"),
        ):
            if is_set:
                raise unlike(self.model, f"the trainer has {name}, which needs the logits")

    def _fused_loss(self) -> FusedLoss:
        """`model_init` makes a new model for each run."""
        if self._fused is None or self._fused.model is not language_model(self.model):
            self._fused, self._is_first_step = FusedLoss(self.model), True
        return self._fused

    def _convert(self, model: nn.Module) -> nn.Module:
        """Collective. For `fused_loss`, the output layer becomes a table too."""
        if not self._fuses_loss:
            return self.accelerator._convert(model)
        head, given = head_of(model), self._sharding
        self.accelerator.sharding = common.with_head_by_row(model, given)
        self.accelerator._convert(model)
        plain = find(model, ())
        if not table_of(head.weight) and all(
            own.weight is not head.weight for own in plain.values()
        ):
            path = next(path for path, module in model.named_modules() if module is head)
            layout = given.get(path, "row") if isinstance(given, Mapping) else "row"
            tables = [table for own in table_parameters(model) if (table := table_of(own))]
            dtype = tables[0].output_dtype if tables else None
            device = self.accelerator.device
            parallelize(model, {path: layout}, device=device, ignore=plain, output_dtype=dtype)
        return model

    def training_step(self, model: nn.Module, *args: Any, **options: Any) -> torch.Tensor:
        if not self._fuses_loss:
            return super().training_step(model, *args, **options)
        step = functools.partial(super().training_step, model, *args, **options)
        with (fused := self._fused_loss()).installed():
            loss = fused.check_training(step) if self._is_first_step else step()
        self._is_first_step = False
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **options: Any
    ) -> Any:
        """Metrics need the logits, so only an evaluation of the loss alone is fused."""
        is_fused = self._fuses_loss and prediction_loss_only and inputs.get("labels") is not None
        with self._fused_loss().installed() if is_fused else contextlib.nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **options)

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.deepspeed or uses_deepspeed():
            raise refusal("DeepSpeed")
        if self.args.fsdp:
            raise refusal("FSDP")
        if self.args.enable_jit_checkpoint and self.args.world_size > 1:
            raise ValueError(
                "with enable_jit_checkpoint, each rank saves when its own timer ends, but all must "
                "save their shards at the same step. Turn it off, and set save_steps."
            )
        super().create_accelerator_and_postprocess()
        # The Trainer can't be given an accelerator, and already holds methods of the one that it
        # made. So that object changes its class, instead of being replaced.
        self.accelerator.__class__ = ShardedAccelerator
        self.accelerator._set_up(self._sharding, self._fuse)
        if self.model is not None:  # before the Trainer moves whole tables to the GPU
            self._convert(self.model)

    def call_model_init(self, *args: Any, **options: Any) -> nn.Module:
        return self._convert(super().call_model_init(*args, **options))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. Write a folder for `from_pretrained`."""
        if self._is_checkpointing:  # `_save_checkpoint` calls this too, and needs no gathering
            assert output_dir is not None
            optimizers = [] if self.args.save_only_model else [self.optimizer]
            save(Path(output_dir, SUBFOLDER), self.model, optimizers)
            # The Hub is sent the plain files, and a subclass may write files of its own.
            is_pushed = self.args.push_to_hub and self.args.hub_strategy != "end"
            if not is_pushed and type(self)._save is Trainer._save:
                Group().together(lambda: self._save_all_but_weights(output_dir))
                return
        is_usual = type(self)._save is Trainer._save and not self.args.save_on_each_node
        if is_usual and is_saved_whole(wrappers.inside(self.model)):
            folder = output_dir or self.args.output_dir
            save_pretrained(self.model, folder, _STOCK_SHARD_SIZE)
            Group().together(lambda: self._save_all_but_weights(folder))
        else:
            self._save_gathered(output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_gathered(self, output_dir: str | None) -> None:
        sharded, write = self.model, super().save_model
        self.model = unshard(sharded, rank0_only=not self.args.save_on_each_node)
        try:
            Group().together(lambda: self.args.should_save and write(output_dir, True))
        finally:
            self.model = sharded

    def _save_all_but_weights(self, folder: str) -> None:
        if self.args.should_save:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            configs = (getattr(self.model, name, None) for name in ("config", "generation_config"))
            for part in (tokenizer, *configs):
                if part is not None and hasattr(part, "save_pretrained"):
                    part.save_pretrained(folder)
            torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        self._is_checkpointing = True
        try:
            super()._save_checkpoint(*args, **options)
        finally:
            self._is_checkpointing = False
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Save only the scheduler, since `save_model` has saved the optimizer with the model."""
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder, load_plain = Path(resume_from_checkpoint), super()._load_from_checkpoint
        if not (folder / SUBFOLDER).exists():
            unsharded.load_model(self.model, lambda plain: load_plain(str(folder), plain))
        elif not (self.is_in_train and (folder / SCHEDULER_NAME).exists()):
            # In the other case, `_load_optimizer_and_scheduler` loads the model with the optimizer.
            load(folder / SUBFOLDER, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, SCHEDULER_NAME).exists():
            return
        if Path(checkpoint, SUBFOLDER).exists():
            load(Path(checkpoint, SUBFOLDER), self.model, self.optimizer)
        else:
            path = Path(checkpoint, OPTIMIZER_NAME)
            Group().together(
                lambda: unsharded.load_optimizer(self.optimizer, unsharded.read_optimizer(path))
            )
        saved = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(saved)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if (best / SUBFOLDER).exists():
            load(best / SUBFOLDER, self.model)
        else:
            self._load_from_checkpoint(str(best))
