"""Flags of Miles, slime and Relax that need no setting here, so that their command lines carry over."""

from collections.abc import Callable, Mapping
from math import isclose
from typing import Any

from rocm_rl.config.shape import ModelShape
from rocm_rl.errors import UsageError

# None of these touches numerics, memory or placement.
WITHOUT_EFFECT = {
    "megatron_to_hf_mode": "one weight mapping serves every layer implementation",
    "use_miles_router": "requests always go to the engine with the fewest in flight",
    "num_data_storage_units": "samples travel through Ray's object store",
    "use_health_check": "services are always watched",
    "use_fault_tolerance": "--max-restarts bounds restarts, which are on by default",
    "use_clearml": "metrics go to metrics.jsonl, TensorBoard and W&B",
    "use_metrics_service": "the driver writes every metric",
    "use_persistent_ckpt_worker": "background saves always use one long-lived thread",
}

# Megatron's description of the model. config.json is the only source; a number that contradicts it is an error.
MODEL_VALUES: dict[str, Callable[[ModelShape], Any]] = {
    "num_layers": lambda shape: shape.layers,
    "hidden_size": lambda shape: shape.hidden,
    "ffn_hidden_size": lambda shape: shape.ffn,
    "num_attention_heads": lambda shape: shape.heads,
    "num_query_groups": lambda shape: shape.kv_heads,
    "kv_channels": lambda shape: None if shape.latent else shape.head_dim,
    "vocab_size": lambda shape: shape.vocab,
    "norm_epsilon": lambda shape: shape.norm_eps,
    "rotary_base": lambda shape: shape.rope_theta,
    "rotary_percent": lambda shape: shape.rotary_percent,
    "mtp_num_layers": lambda shape: shape.mtp_layers,
    "q_lora_rank": lambda shape: shape.latent and shape.latent.q_lora_rank,
    "kv_lora_rank": lambda shape: shape.latent and shape.latent.kv_lora_rank,
    "qk_head_dim": lambda shape: shape.latent and shape.latent.qk_nope_head_dim,
    "qk_pos_emb_head_dim": lambda shape: shape.latent and shape.latent.qk_rope_head_dim,
    "v_head_dim": lambda shape: shape.latent and shape.latent.v_head_dim,
    "num_experts": lambda shape: shape.experts and shape.experts.n_routed_experts,
    "moe_ffn_hidden_size": lambda shape: shape.experts and shape.experts.moe_intermediate_size,
    "moe_shared_expert_intermediate_size": lambda shape: shape.experts and shape.experts.shared_size,
    "moe_router_topk": lambda shape: shape.experts and shape.experts.num_experts_per_tok,
    "moe_router_topk_scaling_factor": lambda shape: shape.experts and shape.experts.routed_scaling_factor,
    # Routing stays as it was pretrained: no balancing loss, and a frozen bias.
    "moe_aux_loss_coeff": lambda shape: 0,
    "moe_router_bias_update_rate": lambda shape: 0,
}
MODEL_SWITCHES = {
    *("spec", "group_query_attention", "make_vocab_size_divisible_by", "max_position_embeddings", "swiglu"),
    *("disable_bias_linear", "add_qkv_bias", "normalization", "apply_layernorm_1p", "qk_layernorm"),
    *("attention_output_gate", "use_gated_attention", "untie_embeddings_and_output_weights"),
    *("position_embedding_type", "use_rotary_position_embeddings", "no_position_embedding", "rotary_interleaved"),
    *("post_self_attn_layernorm", "post_mlp_layernorm", "multi_latent_attention", "moe_layer_freq"),
    *("moe_router_score_function", "moe_router_pre_softmax", "moe_router_enable_expert_bias"),
    *("moe_router_load_balancing_type", "moe_router_dtype"),
}


def check_model_flags(flags: Mapping[str, list[str]], shape: ModelShape) -> None:
    for name, read in MODEL_VALUES.items():
        if name not in flags or (expected := read(shape)) is None:
            continue
        given = " ".join(flags[name])
        try:
            agrees = isclose(float(given), expected)
        except ValueError:
            agrees = False
        if not agrees:
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"{flag} {given} contradicts the model, which has {expected:g}. Drop the flag.")
