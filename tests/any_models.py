"""Tiny random models of unrelated architectures, none of which the product's code names."""

import torch
import transformers

from tests import tiny_models

# Weights this large make a window, soft-capping or a sink change the results by much.
SIZES = tiny_models.SIZES | {"initializer_range": 0.15}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64}
ARCHITECTURES = {
    "qwen3": {},
    "gemma2": {
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 32,
        "sliding_window": 16,
    },
    "mistral": {"sliding_window": 8},
    "qwen3_next": {
        **EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {**EXPERTS, "num_local_experts": 4, "sliding_window": 8, "head_dim": 64},
    "olmo2": {"head_dim": 16},
    "granite": {"head_dim": 16, "logits_scaling": 4.0, "attention_multiplier": 0.3},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 512},
    "bloom": {"n_head": 4, "n_layer": 2},  # ALiBi, in an attention of its own
}
WITH_OTHER_KEYS = ("gpt2", "bloom")


def config_of(model_type, **changes):
    sizes = SIZES
    if model_type in WITH_OTHER_KEYS:
        shared_keys = ("vocab_size", "initializer_range", "eos_token_id", "bos_token_id")
        sizes = {key: SIZES[key] for key in shared_keys}
    settings = sizes | ARCHITECTURES[model_type] | changes
    return transformers.AutoConfig.for_model(model_type, **settings)


def save(folder, model_type, seed=0, **changes):
    """Save a model whose fp32 weights lose nothing in bf16."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config_of(model_type, **changes))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return tiny_models.save(folder, model)
