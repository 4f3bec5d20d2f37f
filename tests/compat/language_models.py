"""Tiny configurations of language models whose tables dwarf the rest."""

import torch
import transformers

TOKENS = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = TOKENS | LAYER | {"num_key_value_heads": 1, "head_dim": 8}
MLP = {"intermediate_size": 24}
PER_LAYER = MLP | {"vocab_size_per_layer_input": 67, "hidden_size_per_layer_input": 4}
CAPPED = {
    "final_logit_softcapping": 0.5,
    "num_kv_shared_layers": 0,
    "layer_types": ["full_attention"],
}
BYTES = LAYER | MLP | {"vocab_size": 67}
LOCAL = BYTES | {"hidden_size_global": 32}
MODELS = {
    "qwen4_exp": (
        "Qwen4ExpForCausalLM",
        DECODER
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
        | {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "hc_count": 2, "hc_lowrank": 4}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"num_experts": 2, "num_experts_per_tok": 2, "output_router_logits": True}
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        | {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
        | {"make_ngram_vocab_size_divisible_by": 12, "split_ngram_parts": 12}
        | {"indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": 8}
        | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    ),
    "gemma3n": (
        "Gemma3nForCausalLM",
        DECODER | PER_LAYER | CAPPED | {"laurel_rank": 2, "altup_num_inputs": 2},
    ),
    "gemma4": ("Gemma4ForCausalLM", DECODER | PER_LAYER | CAPPED | {"global_head_dim": 8}),
    "blt": (
        "BltForCausalLM",
        TOKENS
        | {"encoder_hash_byte_group_vocab": 31, "encoder_hash_byte_group_size": [2, 3]}
        | {"encoder_config": LOCAL, "decoder_config": LOCAL, "patcher_config": BYTES}
        | {"global_config": LAYER | MLP | {"hidden_size": 32}, "use_cache": False},
    ),
    "cohere": ("CohereForCausalLM", DECODER | MLP | {"logit_scale": 7.0}),
    "granite": ("GraniteForCausalLM", DECODER | MLP | {"logits_scaling": 0.2}),
    "phi": ("PhiForCausalLM", DECODER | MLP),  # its head has a bias
    "llama": ("LlamaForCausalLM", DECODER | MLP | {"tie_word_embeddings": True}),
}
LARGE_TABLES = list(MODELS)[:4]


def build(name, **changes):
    kind, options = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    return kind(kind.config_class(**options | changes))


def saved(on, name, folder, **options):
    """The folder, once rank 0 has saved such a model there."""
    if on.rank == 0:
        build(name).save_pretrained(folder, **options)
    if on.size > 1:
        torch.distributed.barrier()
    return folder


def texts(count, seed=0):
    """Some labels are ignored, and one text has none."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 67, (count, 8), generator=generator)
    labels = ids.masked_fill(torch.rand(count, 8, generator=generator) < 0.3, -100)
    labels[1] = -100
    return {"input_ids": ids, "labels": labels}
