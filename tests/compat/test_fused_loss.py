"""`ShardedTrainer(fused_loss=True)` against the stock `Trainer`."""

import peft
import pytest
import torch
import transformers
from language_models import LAYER, MLP, MODELS, TOKENS, build, saved, texts
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import assert_same, launched, state_of, without_gathering
from transformers import AutoModelForCausalLM as Auto
from transformers import Trainer, TrainingArguments
from workers import on_ranks

from shardemb.integrations.transformers import ShardedTrainer, from_pretrained

DATA = [{"input_ids": ids, "labels": own} for ids, own in zip(*texts(16).values(), strict=True)]


def trainer_of(kind, model, folder, settings=(), **options):
    steps = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    logs = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    rule = {"learning_rate": 0.01, "adam_epsilon": 1e-3}
    arguments = TrainingArguments(folder, **steps | logs | quiet | rule | dict(settings))
    return kind(model, arguments, train_dataset=DATA, eval_dataset=DATA, **options)


def losses_of(trainer):
    trainer.train()
    logs = trainer.state.log_history
    return torch.tensor([log[key] for log in logs for key in ("loss", "eval_loss") if key in log])


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2, kernels=["cpu"])
def test_from_folder_to_folder_with_the_stock_trainers_losses_and_weights(on, name, tmp_path):
    source = saved(on, name, tmp_path / "source")
    with launched(on):
        stock = trainer_of(Trainer, Auto.from_pretrained(source), tmp_path)
        expected = losses_of(stock)
    with launched(on), without_gathering():
        ours = trainer_of(ShardedTrainer, from_pretrained(Auto, source), tmp_path, fused_loss=True)
        assert_same(losses_of(ours), expected)
        ours.save_model(tmp_path / "tuned")
    tuned, ids = Auto.from_pretrained(tmp_path / "tuned"), texts(2)["input_ids"]
    assert_same(dict(tuned.state_dict()), dict(stock.model.state_dict()))
    assert_same(ours.model.eval()(ids).logits, tuned(ids).logits)


@pytest.mark.parametrize("case", ["bf16", "adapter", "checkpointing"])
@on_ranks(2, kernels=["cpu"])
def test_with_other_options(on, case, tmp_path):
    results = []
    for kind, options in ((Trainer, {}), (ShardedTrainer, {"fused_loss": True, "fuse": True})):
        model = build("gemma4")
        if case == "adapter":
            model = peft.get_peft_model(
                model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
            )
        settings = {"bf16": case == "bf16", "gradient_checkpointing": case == "checkpointing"}
        with launched(on):
            results.append(
                (losses_of(trainer_of(kind, model, tmp_path, settings, **options)), state_of(model))
            )
    assert_same(*results, 1e-2 if case == "bf16" else 2e-5)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if type(result) is torch.Tensor else 0)
        return result


@on_ranks(2, kernels=["cpu"])
def test_a_step_makes_no_logits_and_sends_bytes_for_tokens_times_width(on, tmp_path):
    rows, batch = 20_000, texts(64)
    with launched(on):
        model = build("llama", vocab_size=rows)
        trainer = trainer_of(ShardedTrainer, model, tmp_path, fused_loss=True)
        trainer.current_gradient_accumulation_steps, table = 1, model.model.embed_tokens
        table.statistics(reset=True)
        with Largest() as largest:
            trainer.training_step(model, batch)
    tokens = batch["labels"].numel()
    assert rows * 8 <= largest.elements < tokens * rows // 10
    assert tokens * 16 < max(table.statistics().bytes_sent) < tokens * 16 * 4 * 6


class Clamped(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **options):
        logits = self.lm_head(self.model(input_ids)[0]).clamp(-20, 20)
        return transformers.modeling_outputs.CausalLMOutput(self.loss_function(logits, labels, 67))


class Penalised(transformers.LlamaForCausalLM):
    always = True

    def forward(self, input_ids, labels=None, **options):
        out = super().forward(input_ids, labels=labels, **options)
        if self.always or self.training:
            out["loss"] = out.loss + 1e-4 * out.logits.logsumexp(-1).square().mean()
        return out


class PenalisedInTraining(Penalised):
    always = False


class Tempered(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **options):
        logits = self.lm_head(self.model(input_ids)[0]) / (1 + self.training)
        return transformers.modeling_outputs.CausalLMOutput(self.loss_function(logits, labels, 67))


class OwnLoss(ShardedTrainer):
    def compute_loss(self, *args, **options):
        return super().compute_loss(*args, **options)


@on_ranks(2, kernels=["cpu"])
def test_what_would_give_another_loss_is_refused_by_name(on, tmp_path):
    def refused(message, model=None, kind=ShardedTrainer, settings=(), **options):
        model = model or build("llama")
        before = {key: values.clone() for key, values in model.state_dict().items()}
        with launched(on), pytest.raises(ValueError, match=f"fused_loss can't.*{message}"):
            trainer_of(kind, model, tmp_path, settings, fused_loss=True, **options).train()
        torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)

    config = build("llama").config
    refused("more than a scale and a soft cap", Clamped(config))
    refused("on a small batch", Penalised(config))
    refused("in training it reads its logits", PenalisedInTraining(config))
    refused("in training it changes its logits", Tempered(config))
    (hooked := build("llama")).lm_head.register_forward_hook(lambda *_: None)
    refused("a forward hook", hooked)
    refused("label_smoothing_factor", settings={"label_smoothing_factor": 0.1})
    refused("compute_loss_func", compute_loss_func=print)
    refused("a compute_loss of its own", kind=OwnLoss)
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**TOKENS, **LAYER, **MLP))
    refused("loss_function", bert)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"])
    refused("with its own forward", peft.get_peft_model(build("phi"), lora))
