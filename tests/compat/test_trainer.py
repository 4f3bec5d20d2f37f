"""`ShardedTrainer` against the `Trainer` of transformers, on a GPT-2 with a tied vocabulary."""

import contextlib
import pickle
from unittest import mock

import peft
import pytest
import torch
import trainers
import transformers
from trainers import assert_same, launched, optimizer_for, state_of, with_each_optimizer
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from workers import on_ranks

import shardemb
from shardemb.integrations.transformers import ShardedTrainer

TEXTS = torch.randint(3, 37, (48, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": ids, "labels": ids} for ids in TEXTS]


def gpt2(tied=True):
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 20}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, **tokens, tie_word_embeddings=tied))


def with_adapter(**options):
    options |= {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    return peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", **options))


def arguments(on, folder, kind=TrainingArguments, **options):
    """A step takes 12 samples over all ranks."""
    batches = dict.fromkeys(
        ["per_device_train_batch_size", "per_device_eval_batch_size"], 6 // on.size
    )
    steps = {"max_steps": 6, "gradient_accumulation_steps": 2, "max_grad_norm": 0.1}
    rule = {"learning_rate": 0.02, "adam_epsilon": 1e-4, "weight_decay": 0.1}
    logs = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return kind(folder, **batches | steps | rule | logs | quiet | options)


def train(on, folder, model, sharding=None, fuse=False, kind="adamw", resume=None, **options):
    """Returns the trainer, and then its last logs and its weights."""
    if kind == "table alone":
        trainers.freeze_all_but_tables(model)
    if sharding and kind in ("ours", "table alone"):
        shardemb.parallelize(model, sharding, fuse=fuse)
    optimizer = None if kind == "adamw" else optimizer_for(kind, model, bool(sharding))
    given = {"train_dataset": DATA, "eval_dataset": DATA[:12], "optimizers": (optimizer, None)}
    given |= {"sharding": sharding, "fuse": fuse} if sharding else {}
    with launched(on):
        args = arguments(on, folder, **options)
        trainer = (ShardedTrainer if sharding else Trainer)(model=model, args=args, **given)
        trainer.train(resume and str(resume))
    assert bool(shardemb.table_parameters(model)) == bool(sharding)
    names = "loss", "grad_norm", "learning_rate", "eval_loss", "total_flos"
    logs = [
        {n: float(v) for n, v in log.items() if n in names} for log in trainer.state.log_history
    ]
    return trainer, (logs, state_of(model))


@with_each_optimizer
@pytest.mark.parametrize("bf16", [False, True])
@on_ranks(2, kernels=["cpu"])
def test_training_equals_the_unsharded_run(on, kind, sharding, fuse, bf16, tmp_path):
    _, expected = train(on, tmp_path, gpt2(), kind=kind, bf16=bf16)
    model, dtypes = gpt2(), set()
    model.lm_head.register_forward_hook(lambda *given: dtypes.add(given[2].dtype))
    _, actual = train(on, tmp_path, model, sharding, fuse, kind, bf16=bf16)
    assert_same(actual, expected, 2e-2 if bf16 else 2e-5)
    assert dtypes == {torch.bfloat16 if bf16 else torch.float32}


@pytest.mark.parametrize(
    "options",
    [{"activation_checkpointing": True}, {"neftune_noise_alpha": 5}, {"max_grad_norm": 0}],
    ids=str,
)
@on_ranks(2, kernels=["cpu"])
def test_other_options_with_an_adapter_on_the_table(on, options, tmp_path):
    def make():
        config = peft.LoraConfig(r=2, target_modules=["wte", "c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(gpt2(), config)

    _, expected = train(on, tmp_path, make(), **options)
    assert_same(train(on, tmp_path, make(), "row", True, **options)[1], expected)


MODELS = {
    "whole": gpt2,
    "lora": with_adapter,
    "lora and table": lambda: with_adapter(modules_to_save=["wte"], ensure_weight_tying=True),
}


@on_ranks(2, kernels=["cpu"])
def begin(on, name, kind, sharding, folder):
    _, expected = train(on, folder, MODELS[name](), kind=kind)
    guard = trainers.without_gathering() if sharding else contextlib.nullcontext()
    with guard, mock.patch(f"{__name__}.state_of"):
        train(on, folder, MODELS[name](), sharding, kind=kind, save_strategy="steps", save_steps=3)
    if on.rank == 0:
        torch.save(expected, folder / "expected")


@on_ranks(2, kernels=["cpu"])
def resume(on, name, kind, folder):
    checkpoint = folder / "checkpoint-3"
    _, actual = train(on, folder, MODELS[name](), "column", True, kind, resume=checkpoint)
    assert_same(actual, torch.load(folder / "expected"))


@pytest.mark.parametrize(
    ("name", "kind"), [("whole", "ours"), *((name, "adamw") for name in MODELS)]
)
@pytest.mark.parametrize("sharding", ["row", None])
def test_a_checkpoint_resumes_in_another_layout_on_other_ranks(name, kind, sharding, tmp_path):
    trainers.on(2, begin, name=name, kind=kind, sharding=sharding, folder=tmp_path)
    trainers.on(3, resume, name=name, kind=kind, folder=tmp_path)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("save_only_model", [False, True])
@on_ranks(2, kernels=["cpu"])
def test_the_best_model_is_kept_and_saved_for_from_pretrained(on, name, save_only_model, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "save_only_model": save_only_model}
    # The highest loss counts as the best, so that the last model is not.
    options |= {"metric_for_best_model": "eval_loss", "greater_is_better": True}
    _, expected = train(on, tmp_path / "plain", plain := MODELS[name](), **options)
    trainer, actual = train(on, tmp_path / "run", MODELS[name](), "row", **options)
    assert_same(actual, expected)
    assert trainer.state.best_global_step < 6
    if name != "lora":
        with pytest.raises(RuntimeError, match="To store a model, use shardemb.save"):
            trainer.model.save_pretrained(tmp_path / "refused")
    folder = str(tmp_path / "saved")
    if save_only_model or name == "lora and table":
        trainer.save_model(folder)
    elif name == "lora":  # the adapter holds no table, so it is saved as a plain model's is
        trainer.model.save_pretrained(folder, is_main_process=on.rank == 0)
        trainer.accelerator.wait_for_everyone()
    else:  # as people do it under accelerate
        state = trainer.accelerator.get_state_dict(trainer.model)
        trainer.model.save_pretrained(folder, state_dict=state, is_main_process=on.rank == 0)
        trainer.accelerator.wait_for_everyone()
    if name == "whole":
        saved = GPT2LMHeadModel.from_pretrained(folder)
        assert saved.lm_head.weight is saved.transformer.wte.weight
    else:
        saved = peft.PeftModel.from_pretrained(gpt2(), folder)
    assert_same(saved.eval()(TEXTS).logits, plain.eval()(TEXTS).logits)


@on_ranks(2, kernels=["cpu"])
def test_evaluating_first_and_a_new_model_for_each_run(on, tmp_path):
    _, (_, expected) = train(on, tmp_path, gpt2(), data_seed=1)
    for given in ({"model": gpt2()}, {"model_init": lambda: gpt2()}):
        with launched(on):
            args = arguments(on, tmp_path, data_seed=1)
            trainer = ShardedTrainer(
                args=args, train_dataset=DATA, eval_dataset=DATA[:12], sharding="row", **given
            )
            trainer.evaluate()
            trainer.train()
        assert shardemb.table_parameters(trainer.model)
        assert_same(state_of(trainer.model), expected)


@on_ranks(2, kernels=["cpu"])
def test_ranks_whose_texts_end_early_go_on_with_the_others(on, tmp_path):
    with launched(on):
        args = arguments(on, tmp_path, eval_strategy="no")
        model = ShardedTrainer(model=gpt2(), args=args, sharding="row").model
    prompt, options = TEXTS[on.rank :][:1], {"max_new_tokens": 2 + 5 * on.rank}
    expected = gpt2().generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options), expected)
    if plain := shardemb.unshard(model, rank0_only=True):
        for copy in (plain, pickle.loads(pickle.dumps(plain))):
            assert torch.equal(copy.generate(prompt, **options), expected)


@on_ranks(2, kernels=["cpu"])
def test_predicting_with_generate(on, tmp_path):
    class Sharded(ShardedTrainer, transformers.Seq2SeqTrainer):
        pass

    def predict(kind, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 37, "d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        with launched(on):
            own = transformers.Seq2SeqTrainingArguments
            args = arguments(on, tmp_path, own, predict_with_generate=True)
            model = transformers.T5ForConditionalGeneration(config)
            trainer = kind(model=model, args=args, eval_dataset=DATA, **options)
            return trainer.predict(DATA[:11], max_length=5).predictions

    assert_same(predict(Sharded, sharding="row"), predict(transformers.Seq2SeqTrainer), 0)


@pytest.mark.parametrize("sharding", ["row", "column"])
@on_ranks(2, kernels=["cpu"])
def test_its_own_adafactor_which_works_on_whole_matrices(on, sharding, tmp_path):
    # In float64, since it scales a gradient that is only rounding up to a whole step.
    plain, model = gpt2().double(), gpt2().double()
    train(on, tmp_path, plain, optim="adafactor")
    train(on, tmp_path, model, sharding, optim="adafactor")
    assert_same(model(TEXTS).logits, plain(TEXTS).logits, 1e-6)


@on_ranks(2, kernels=["cpu"])
def test_refusals(on, tmp_path):
    with pytest.raises(RuntimeError, match="a trainer from shardemb.integrations"):
        train(on, tmp_path, shardemb.parallelize(gpt2(), "row"))
    with launched(on):
        args = arguments(on, tmp_path, eval_strategy="no")
        refused = pytest.raises(ValueError, match="don't work with DeepSpeed")
        with mock.patch.object(args, "deepspeed", "config.json"), refused:
            ShardedTrainer(model=gpt2(), args=args)
        with mock.patch.object(Trainer, "_load_best_model"):
            del Trainer._load_best_model
            with pytest.raises(RuntimeError, match="_load_best_model.*pip install transformers=="):
                ShardedTrainer(model=gpt2(), args=args)
        (tmp_path / "file").touch()
        with pytest.raises(NotADirectoryError):
            ShardedTrainer(model=gpt2(), args=args).save_model(str(tmp_path / "file/model"))
