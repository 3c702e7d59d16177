"""Refuse each of Megatron's model flags that contradicts the model's config.json."""

from collections.abc import Iterator
from math import isclose

from rocm_rl.config.flags import Flags, option
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.shape import ModelShape

# On both backends routing stays as it was pretrained: no balancing loss, and a frozen bias.
ROUTING_VALUES: dict[str, float | None] = {
    "moe_aux_loss_coeff": 0,
    "moe_router_bias_update_rate": 0,
}


def model_values(shape: ModelShape) -> dict[str, float | None]:
    """Return the number that each flag must have. A flag with None, or no entry, is not checked."""
    values: dict[str, float | None] = {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "ffn_hidden_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "vocab_size": shape.vocab,
        "norm_epsilon": shape.norm_eps,
        "rotary_base": shape.rope_theta,
        "rotary_percent": shape.rotary_percent,
        "mtp_num_layers": shape.mtp_layers,
        **ROUTING_VALUES,
    }
    latent = shape.latent
    if latent:
        values["q_lora_rank"] = latent.q_lora_rank
        values["kv_lora_rank"] = latent.kv_lora_rank
        values["qk_head_dim"] = latent.qk_nope_head_dim
        values["qk_pos_emb_head_dim"] = latent.qk_rope_head_dim
        values["v_head_dim"] = latent.v_head_dim
        values["mscale"] = shape.rope.get("mscale")
        values["mscale_all_dim"] = shape.rope.get("mscale_all_dim")
    else:
        values["kv_channels"] = shape.head_dim
    experts = shape.experts
    if experts:
        values["num_experts"] = experts.n_routed_experts
        values["moe_ffn_hidden_size"] = experts.moe_intermediate_size
        values["moe_shared_expert_intermediate_size"] = experts.shared_size
        values["moe_router_topk"] = experts.num_experts_per_tok
        values["moe_router_topk_scaling_factor"] = experts.routed_scaling_factor
        values["moe_router_num_groups"] = experts.n_group
        values["moe_router_group_topk"] = experts.topk_group
    return values


def model_features(shape: ModelShape) -> dict[str, bool]:
    """Return whether the model has the feature that each switch turns on."""
    traits = shape.traits
    is_latent = bool(shape.latent)
    return {
        "add_qkv_bias": shape.qkv_bias or is_latent,  # Megatron's latent attention ignores it
        "apply_layernorm_1p": bool(shape.delta_net),
        "qk_layernorm": traits.qk_norm or is_latent,
        "attention_output_gate": traits.output_gate,
        "use_gated_attention": traits.output_gate,
        "untie_embeddings_and_output_weights": not shape.tied,
        "rotary_interleaved": traits.interleaved_rope or is_latent,
        "post_self_attn_layernorm": traits.sandwich_norms,
        "post_mlp_layernorm": traits.sandwich_norms,
        "multi_latent_attention": is_latent,
        # No family has sinks or a sliding window.
        **dict.fromkeys(("softmax_type", "window_size", "window_attn_skip_freq"), False),
        "moe_shared_expert_gate": bool(traits.moe and traits.moe.shared_gate),
    }


def model_choices(shape: ModelShape) -> dict[str, str]:
    """Return the word that each flag must have."""
    choices = {
        "normalization": "RMSNorm",
        "position_embedding_type": "rope",
        "moe_router_dtype": "fp32",
    }
    if shape.traits.moe:
        choices["moe_router_score_function"] = shape.traits.moe.score
    return choices


def _is_number(words: list[str], expected: float) -> bool:
    try:
        return isclose(float(" ".join(words)), expected)
    except ValueError:
        return False


def model_flag_problems(flags: Flags, shape: ModelShape) -> Iterator[str]:
    # Without a family we know too little of the model. The plan lists its flags as unused.
    has_family = shape.family in FAMILIES
    values = model_values(shape) if has_family else ROUTING_VALUES
    features = model_features(shape) if has_family else {}
    choices = model_choices(shape) if has_family else {}
    for name, words in flags.items():
        value = values.get(name)
        if value is not None and not _is_number(words, value):
            model_has = f"{value:g}"
        elif name in features and not features[name]:
            model_has = "no such feature"
        elif name in choices and words != [choices[name]]:
            model_has = choices[name]
        else:
            continue
        typed = " ".join([option(name), *words])
        yield f"{typed} contradicts the model, which has {model_has}. Drop the flag."
