"""Flags of Miles, slime and Relax that need no setting here, so that their command lines carry over."""

from collections.abc import Callable, Mapping
from math import isclose
from typing import Any

from rocm_rl.config.shape import FAMILIES, ModelShape
from rocm_rl.errors import UsageError

# None of these touches numerics, memory or placement.
WITHOUT_EFFECT = {
    "megatron_to_hf_mode": "one weight mapping serves every layer implementation",
    "use_miles_router": "requests always go to the engine with the fewest in flight",
    "use_session_server": "an agent always gets a session of its own",
    "tito_model": "how turns are joined is read from the chat template",
    "num_data_storage_units": "samples travel through Ray's object store",
    "use_health_check": "services are always watched",
    "use_fault_tolerance": "--max-restarts bounds restarts, which are on by default",
    "use_clearml": "metrics go to metrics.jsonl, TensorBoard and W&B",
    "use_metrics_service": "the driver writes every metric",
    "use_persistent_ckpt_worker": "background saves always use one long-lived thread",
    "use_distributed_optimizer": "the optimizer is always distributed",
}
# Flags that we lack, where the nearest name would mislead.
INSTEAD = {"num_steps_per_rollout": "Give --global-batch-size: a rollout's samples over its steps."}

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
# So is a feature that the model lacks, or another choice than every family here makes.
FEATURES: dict[str, Callable[[ModelShape], Any]] = {
    "add_qkv_bias": lambda shape: shape.qkv_bias or shape.latent,  # Megatron's latent attention ignores it
    "apply_layernorm_1p": lambda shape: shape.delta_net,
    "qk_layernorm": lambda shape: shape.traits.qk_norm or shape.latent,
    "attention_output_gate": lambda shape: shape.traits.output_gate,
    "use_gated_attention": lambda shape: shape.traits.output_gate,
    "untie_embeddings_and_output_weights": lambda shape: not shape.tied,
    "rotary_interleaved": lambda shape: shape.traits.interleaved_rope or shape.latent,
    "post_self_attn_layernorm": lambda shape: shape.traits.sandwich_norms,
    "post_mlp_layernorm": lambda shape: shape.traits.sandwich_norms,
    "multi_latent_attention": lambda shape: shape.latent,
}
CHOICES = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "moe_router_score_function": "sigmoid",
    "moe_router_dtype": "fp32",
}
MODEL_SWITCHES = {
    *FEATURES,
    *CHOICES,
    *("spec", "group_query_attention", "make_vocab_size_divisible_by", "max_position_embeddings", "swiglu"),
    *("disable_bias_linear", "use_rotary_position_embeddings", "no_position_embedding", "moe_layer_freq"),
    *("moe_router_pre_softmax", "moe_router_enable_expert_bias", "moe_router_load_balancing_type"),
}


def _contradiction(name: str, words: list[str], model_has: str) -> UsageError:
    given = " ".join(["--" + name.replace("_", "-"), *words])
    return UsageError(f"{given} contradicts the model, which has {model_has}. Drop the flag.")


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
            raise _contradiction(name, flags[name], f"{expected:g}")
    for name, words in flags.items() if shape.family in FAMILIES else ():
        if name in FEATURES and not FEATURES[name](shape):
            raise _contradiction(name, words, "no such feature")
        if name in CHOICES and words != [CHOICES[name]]:
            raise _contradiction(name, words, CHOICES[name])
