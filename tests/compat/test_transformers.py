"""Language models whose output layer is tied to their vocabulary."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from task import twin_tasks, with_and_without_fuse
from transformers import initialization
from twins import ids_for, train_both
from workers import on_ranks

import shardemb
from shardemb.tensor import whole

TOKENS = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
T5 = {"d_ff": 24, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
MODELS = {
    "GPT2LMHeadModel": SIZES | {"n_positions": 20},
    "T5ForConditionalGeneration": SIZES | T5,
    "Gemma3ForCausalLM": DECODER,
    "LlamaForCausalLM": DECODER,
    "BertForMaskedLM": SIZES | {"intermediate_size": 24},
    "OPTForCausalLM": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16},
}


def build(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**TOKENS, **MODELS[name], tie_word_embeddings=True))


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def assert_same_text(on, plain, sharded, **options):
    """The ranks' prompts differ, so they are told to go on until all have finished."""
    prompt = 3 + ids_for(on, on.rank, 9)
    options |= {"max_new_tokens": 5, "attention_mask": torch.ones_like(prompt)}
    expected = plain.generate(prompt, **options)
    assert torch.equal(sharded.generate(prompt, synced_gpus=True, **options), expected)


@pytest.mark.parametrize("name", MODELS)
@with_and_without_fuse
@on_ranks(2, kernels=["cpu"])
def test_training_and_generating(on, name, sharding, fuse):
    tasks = twin_tasks(on, functools.partial(build, name), language_loss, sharding, fuse)
    train_both(on, *tasks)
    plain, model = (task.model for task in tasks)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for beams in (1, 2) if plain.can_generate() else ():
        assert_same_text(on, plain, model, num_beams=beams)


@on_ranks(2, kernels=["cpu"])
def test_resizing_is_refused_and_an_unsharded_copy_is_saved_whole(on, tmp_path):
    make = functools.partial(build, "GPT2LMHeadModel")
    plain, model = (task.model for task in twin_tasks(on, make, language_loss, "row", False))
    with pytest.raises(RuntimeError, match="resize first"):
        model.resize_token_embeddings(40, mean_resizing=False)
    model.tie_weights()
    if copy := shardemb.unshard(model, rank0_only=True):
        copy.save_pretrained(tmp_path)
        torch.testing.assert_close(plain.from_pretrained(tmp_path).state_dict(), plain.state_dict())


@pytest.mark.parametrize("sharding", ["row", "column"])
@on_ranks(2, kernels=["cpu"])
def test_its_own_initializer_draws_a_table_shard_by_shard(on, sharding):
    """It puts functions of its own in the place of `nn.init`'s, and passes them other arguments."""

    def initialize(rows):
        table = shardemb.Embedding(rows, 64, sharding=sharding)
        torch.manual_seed(1)
        with initialization.guard_torch_init_functions(), without_gathering():
            initialization.normal_(table.weight, mean=3.0, std=0.5)
        return table.full_weight().detach()

    def without_gathering():
        return mock.patch.object(whole, "gather", side_effect=AssertionError("it is gathered"))

    small = initialize(12)
    torch.manual_seed(1)
    assert torch.equal(small, torch.empty(12, 64).normal_(3.0, 0.5))
    # One that is too large to be drawn at once doesn't come from rank 0 either.
    with mock.patch.object(whole, "scatter", side_effect=AssertionError("it is drawn whole")):
        large = initialize(140_000)
    for part in large.chunk(4):
        assert (part.mean(), part.std()) == pytest.approx((3.0, 0.5), abs=0.01)


@pytest.mark.download
@pytest.mark.parametrize("fuse", [False, True])
@on_ranks(2, kernels=["cpu"])
def test_a_pretrained_model(on, fuse):
    def make():
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    tasks = twin_tasks(on, make, language_loss, "row", fuse)
    train_both(on, *tasks, lambda task: torch.optim.SGD(task.parameters(), lr=1e-3))
    assert_same_text(on, *(task.model for task in tasks), pad_token_id=0)
