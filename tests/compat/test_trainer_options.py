"""The options of the `Trainer` of transformers that touch weights or checkpoints."""

import os
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from test_trainer import DATA, TEXTS, arguments, gpt2, train
from trainers import assert_same, launched, state_of
from transformers import ByT5Tokenizer, GPT2LMHeadModel, Trainer
from workers import on_ranks

import shardemb
from shardemb.integrations.transformers import ShardedTrainer

SHORT = {"max_steps": 2, "eval_strategy": "no"}
SAVING = SHORT | {"save_strategy": "steps", "save_steps": 1}


def trainer_for(on, kind, folder, model, given=(), **options):
    args = arguments(on, folder, **options)
    layout = {"sharding": "row"} if issubclass(kind, ShardedTrainer) else {}
    return kind(model=model, args=args, train_dataset=DATA, **layout, **dict(given))


@on_ranks(2, kernels=["cpu"])
def test_a_checkpoint_has_the_tokenizer_the_config_and_the_arguments(on, tmp_path):
    files = []
    for kind in (Trainer, ShardedTrainer):
        with launched(on):
            folder, given = tmp_path / kind.__name__, {"processing_class": ByT5Tokenizer()}
            trainer = trainer_for(on, kind, folder, gpt2(), given, **SAVING)
            trainer.train()
            trainer.accelerator.wait_for_everyone()
        files.append(set(os.listdir(folder / "checkpoint-2")))
    assert files[0] - files[1] == {"model.safetensors", "optimizer.pt"}
    with pytest.raises(OSError, match="model.safetensors"):
        GPT2LMHeadModel.from_pretrained(folder / "checkpoint-2")


@pytest.mark.parametrize("reason", ["hub", "subclass"])
@on_ranks(2, kernels=["cpu"])
def test_a_checkpoint_has_the_plain_files_if_they_are_needed(on, reason, tmp_path):
    class Own(ShardedTrainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "own").touch()

    train(on, tmp_path / "plain", plain := gpt2(), **SHORT)
    kind, pushes = (ShardedTrainer, True) if reason == "hub" else (Own, False)
    offline = mock.patch.multiple(kind, init_hf_repo=mock.Mock(), _push_from_checkpoint=mock.Mock())
    with launched(on), offline:
        trainer_for(on, kind, tmp_path, gpt2(), push_to_hub=pushes, **SAVING).train()
    saved = GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-2")
    assert_same(saved.state_dict(), plain.state_dict())
    assert (tmp_path / "checkpoint-2/own").exists() == (reason == "subclass")


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor", "sgd", "adagrad", "rmsprop"])
@on_ranks(2, kernels=["cpu"])
def test_each_optim_that_needs_no_other_package_resumes(on, optim, tmp_path):
    # In float64, since most scale a gradient that is only rounding up to a whole step.
    plain, first, second = (gpt2().double() for _ in range(3))
    train(on, tmp_path, plain, optim=optim, **SHORT)
    train(on, tmp_path, first, "row", optim=optim, **SAVING)
    train(on, tmp_path, second, "column", optim=optim, resume=tmp_path / "checkpoint-1", **SHORT)
    assert_same(second(TEXTS).logits, plain(TEXTS).logits, 1e-6)


@on_ranks(2, kernels=["cpu"])
def test_the_vocabulary_is_resized_before_the_trainer_is_built(on, tmp_path):
    results = []
    for kind in (Trainer, ShardedTrainer):
        model = gpt2()
        model.resize_token_embeddings(41)
        with launched(on):
            trainer_for(on, kind, tmp_path, model, **SHORT).train()
        results.append(state_of(model))
    assert_same(*results)
    with pytest.raises(RuntimeError, match="resize first"):
        model.resize_token_embeddings(43)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["wte"]}, {"target_modules": ["wte"]}], ids=str
)
@on_ranks(2, kernels=["cpu"])
def test_an_adapter_is_added_to_a_sharded_model(on, options, tmp_path):
    results = []
    for sharding in (None, "row"):
        model = shardemb.parallelize(gpt2(False), sharding) if sharding else gpt2(False)
        torch.manual_seed(1)
        config = peft.LoraConfig(**{"target_modules": ["c_attn"], "fan_in_fan_out": True} | options)
        results.append(
            train(on, tmp_path, peft.get_peft_model(model, config), sharding, **SHORT)[1]
        )
    assert_same(*results)


@on_ranks(2, kernels=["cpu"])
def test_evaluating_in_bfloat16(on, tmp_path):
    losses = []
    for kind in (Trainer, ShardedTrainer):
        with launched(on):
            trainer = trainer_for(on, kind, tmp_path, gpt2(), bf16_full_eval=True, **SHORT)
            losses.append(trainer.evaluate(DATA[:6])["eval_loss"])
        assert trainer.model.lm_head.weight.dtype == torch.bfloat16
    assert_same(*losses, 1e-3)


@on_ranks(2, kernels=["cpu"])
def test_a_checkpoint_on_each_ranks_own_timer_is_refused(on, tmp_path):
    with launched(on), pytest.raises(ValueError, match="enable_jit_checkpoint.*set save_steps"):
        trainer_for(on, ShardedTrainer, tmp_path, gpt2(), enable_jit_checkpoint=True, **SHORT)
