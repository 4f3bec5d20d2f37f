"""`from_pretrained` and `save_pretrained` against transformers' own."""

import copy
import os
from unittest import mock

import peft
import pytest
import torch
import transformers
from language_models import LARGE_TABLES, build, saved, texts
from safetensors.torch import load_file, save_file
from support import peak_memory
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from trainers import assert_same, state_of, without_gathering
from transformers import AutoModelForCausalLM as Auto
from workers import on_ranks

import shardemb
from shardemb.integrations.transformers import from_pretrained, save_pretrained
from shardemb.table import storage
from shardemb.tensor import whole


def files_in(folder):
    return {
        path.name: load_file(path) if path.suffix == ".safetensors" else path.read_text()
        for path in folder.iterdir()
    }


def assert_same_model(model, plain):
    torch.testing.assert_close(state_of(model), dict(plain.state_dict()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert [name for name, _ in model.named_parameters()] == [
        name for name, _ in plain.named_parameters()
    ]
    assert type(model) is type(plain) and not model.training


@pytest.mark.parametrize("name", LARGE_TABLES)
@on_ranks(2, kernels=["cpu"])
def test_the_model_and_the_saved_files_are_those_of_transformers(on, name, tmp_path):
    source = saved(on, name, tmp_path / "source", max_shard_size=3000)
    plain = Auto.from_pretrained(source, dtype=torch.bfloat16)
    with without_gathering(), mock.patch.object(storage, "BAND_BYTES", 200):
        model = from_pretrained(Auto, source, "column", dtype=torch.bfloat16)
        for size in ("1GB", 2000):  # the second must remove the first one's file
            save_pretrained(model, tmp_path / "ours", size)
    assert_same_model(model, plain)
    if on.rank == 0:
        plain.save_pretrained(tmp_path / "theirs", max_shard_size=2000)
        ours, theirs = (files_in(tmp_path / side) for side in ("ours", "theirs"))
        assert "model.safetensors" not in ours and len(ours) > 5
        assert all(ours[name] == theirs[name] for name in theirs if name.endswith("config.json"))
        tensors = [
            {k: v for own in side.values() if isinstance(own, dict) for k, v in own.items()}
            for side in (ours, theirs)
        ]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
        assert name != "qwen4_exp" or any("ngram_embedding.shard_11" in key for key in tensors[0])
    assert_same_model(Auto.from_pretrained(tmp_path / "ours"), plain)


@pytest.mark.parametrize("name", LARGE_TABLES)
@on_ranks(2, kernels=["cpu"])
def test_from_folder_to_folder_under_fsdp2_with_mixed_precision(on, name, tmp_path):
    source, batch = saved(on, name, tmp_path / "source"), texts(4, on.rank)
    plain = Auto.from_pretrained(source)
    model = from_pretrained(Auto, source, {"lm_head": "row"}, output_dtype=torch.bfloat16)
    before, policy = (
        copy.deepcopy(plain.state_dict()),
        MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    losses = []
    for own, ignored in ((plain, set()), (model, set(shardemb.table_parameters(model)))):
        fully_shard(own.train(), mp_policy=policy, ignored_params=ignored)
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
        for _ in range(2):
            (loss := own(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[2:] == pytest.approx(losses[:2], rel=0.01) and losses[1] < losses[0]
    with without_gathering():
        save_pretrained(model, tmp_path / "tuned")
    tuned, expected = Auto.from_pretrained(tmp_path / "tuned").state_dict(), state_of(plain)
    torch.testing.assert_close(dict(tuned), state_of(model), rtol=0, atol=0)
    for key, values in model.state_dict().items():
        if any(key == own for own, p in model.named_parameters() if any(p is t for t in ignored)):
            change = (expected[key] - before[key]).norm()
            assert (
                values.dtype == torch.float32
                and (tuned[key] - expected[key]).norm() <= 0.1 * change
            )


@pytest.mark.parametrize("name", LARGE_TABLES)
@on_ranks(2, kernels=["cpu"])
def test_a_model_from_the_meta_device_initialises_itself_without_gathering(on, name):
    with torch.device("meta"):
        model = build(name)
    with mock.patch.object(whole, "gather", wraps=whole.gather) as gather:
        shardemb.parallelize(model, {"lm_head": "row"}).to_empty(device="cpu").init_weights()
    assert all(call.args[0].numel() <= 1 for call in gather.call_args_list)  # as for `any()`
    plain = build(name)
    assert [key for key, _ in model.named_parameters()] == [
        key for key, _ in plain.named_parameters()
    ]
    for key, table in model.named_parameters():
        if any(table is own for own in shardemb.table_parameters(model)):
            expected = plain.get_parameter(key).std().item()
            assert torch.cat([table]).std().item() == pytest.approx(expected, rel=0.2)
            assert table[0].any() == plain.get_parameter(key)[0].any()  # the padding, if any
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    batch = texts(3)
    assert_same(model(**batch).loss, shardemb.unshard(model)(**batch).loss)


@pytest.mark.parametrize(
    "case", ["both equal", "both unequal", "head alone", "no prefix", "pickle"]
)
@on_ranks(2, kernels=["cpu"])
def test_ties_and_keys_as_files_really_have_them(on, case, tmp_path):
    saved(on, "llama", tmp_path)
    if on.rank == 0:
        state = load_file(file := tmp_path / "model.safetensors")
        table = state["model.embed_tokens.weight"]
        state["lm_head.weight"] = table if case == "pickle" else table + (case == "both unequal")
        if case == "head alone":
            del state["model.embed_tokens.weight"]
        if case == "no prefix":
            state = {key.removeprefix("model."): v for key, v in state.items() if "lm_" not in key}
        file.unlink()
        torch.save(state, tmp_path / "pytorch_model.bin") if case == "pickle" else save_file(
            state, file
        )
    torch.distributed.barrier()
    model, info = from_pretrained(transformers.LlamaForCausalLM, tmp_path, output_loading_info=True)
    assert_same_model(model, Auto.from_pretrained(tmp_path))
    assert not info["missing_keys"] and (
        model.lm_head.weight is model.model.embed_tokens.weight
    ) == (case != "both unequal")


@on_ranks(2, kernels=["cpu"])
def test_a_table_of_another_size_is_refused_or_drawn_anew(on, tmp_path):
    saved(on, "llama", tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(Auto, tmp_path, vocab_size=500)
    model = from_pretrained(Auto, tmp_path, vocab_size=500, ignore_mismatched_sizes=True)
    assert model.model.embed_tokens.full_weight().std().item() == pytest.approx(0.02, rel=0.1)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    up = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(model.get_parameter(up), build("llama").get_parameter(up))
    with pytest.warns(UserWarning, match="grown from 67 to 500"):
        shardemb.load(tmp_path, model, strict=False)
    assert torch.equal(model.lm_head.weight[:67].clone(), build("llama").lm_head.weight)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ],
)
@on_ranks(2, kernels=["cpu"])
def test_an_adapter_that_wraps_a_table_loads_and_is_saved_only_once_merged(on, options, tmp_path):
    base, ids = saved(on, "phi", tmp_path / "base"), texts(2)["input_ids"]
    config = peft.LoraConfig(init_lora_weights=False, **options)
    if on.rank == 0:
        peft.get_peft_model(Auto.from_pretrained(base), config).save_pretrained(tmp_path / "lora")
    torch.distributed.barrier()
    expected = Auto.from_pretrained(tmp_path / "lora")(ids).logits
    assert_same(from_pretrained(Auto, tmp_path / "lora")(ids).logits, expected)
    adapted = peft.PeftModel.from_pretrained(
        model := from_pretrained(Auto, base), tmp_path / "lora"
    )
    with pytest.raises(TypeError, match="without adapters"):
        save_pretrained(model, tmp_path / "merged")
    save_pretrained(adapted.merge_and_unload(), tmp_path / "merged")
    assert_same(Auto.from_pretrained(tmp_path / "merged")(ids).logits, expected)


@on_ranks(1, kernels=["cpu"])
def test_experts_and_tables_pass_without_a_second_copy(on, tmp_path):
    sizes = {"moe_intermediate_size": 1 << 14, "num_experts": 64, "vocab_size": 2_000_000}
    with torch.device("meta"):
        plain = build(
            "qwen4_exp",
            num_hidden_layers=1,
            layer_types=["linear_attention"],
            tie_word_embeddings=True,
            **sizes,
        )
    plain.to_empty(device="cpu").tie_weights()
    plain.save_pretrained(tmp_path)
    weights = sum(parameter.nbytes for parameter in plain.parameters())
    del plain
    with peak_memory() as loading:
        model = from_pretrained(Auto, tmp_path)
    with peak_memory() as saving:
        save_pretrained(model, tmp_path)
    assert weights > 300e6 and loading() < weights + 60e6 and saving() < 100e6


@on_ranks(2, kernels=["cpu"])
def test_what_cannot_be_loaded_or_saved_is_named_and_old_files_stay(on, tmp_path):
    model = from_pretrained(Auto, saved(on, "llama", tmp_path))
    with pytest.raises(ValueError, match="doesn't take device_map"):
        from_pretrained(Auto, tmp_path, device_map="auto")
    with pytest.raises(TypeError, match="takes a PreTrainedModel"):
        save_pretrained(torch.nn.Sequential(model), tmp_path)
    before = sorted(os.listdir(tmp_path))
    torch.distributed.barrier()
    if on.rank == 0:  # as a killed job leaves it
        (tmp_path / ".shardemb.partial/model.safetensors").mkdir(parents=True)
    full = mock.patch(
        "shardemb.checkpoint.safetensors_file.Writer.append", side_effect=OSError("full")
    )
    with full, pytest.raises(OSError, match="full"):
        save_pretrained(model, tmp_path, 1000)
    torch.distributed.barrier()
    assert sorted(os.listdir(tmp_path)) == before
    assert_same_model(model, Auto.from_pretrained(tmp_path))
    torch.distributed.barrier()
    if on.rank == 0:
        os.truncate(tmp_path / "model.safetensors", 3000)
    torch.distributed.barrier()
    with pytest.raises(ValueError, match="truncated"):
        from_pretrained(Auto, tmp_path)


@on_ranks(1, kernels=["cpu"])
def test_a_model_whose_code_is_in_its_folder(on, tmp_path):
    code = "import transformers\nclass Mine(transformers.LlamaForCausalLM):\n    pass\n"
    build("llama", auto_map={"AutoModelForCausalLM": "mine.Mine"}).save_pretrained(tmp_path)
    (tmp_path / "mine.py").write_text(code)
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")):
        model = from_pretrained(Auto, tmp_path, trust_remote_code=True)
        assert type(model).__name__ == "Mine" and shardemb.table_parameters(model)
    torch.testing.assert_close(state_of(model), dict(build("llama").state_dict()))
