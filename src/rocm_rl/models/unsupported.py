"""Find the settings in a `config.json` that the trainer would silently get wrong."""

from typing import Any

from rocm_rl.models.families import BIASED_OUTPUT, FAMILIES
from rocm_rl.models.parts import FamilySpec

# The values that the trainer supports for each key. A config may also leave the key out.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "use_sliding_window": (False,),
    "quantization_config": (),
    "rope_type": ("default", "llama3", "yarn", "linear"),
    "type": ("default", "llama3", "yarn", "linear"),
    "low_freq_factor": (1,),
    "high_freq_factor": (4,),
    "rope_interleave": (True,),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "mlp_bias": (False,),
    "attn_output_gate": (True,),
    "is_causal": (True,),
}
# The same, for the keys of one kind of RoPE scaling.
SUPPORTED_BY_ROPE_TYPE: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama3": {"original_max_position_embeddings": (8192,)},
    "yarn": {
        # Of transformers and SGLang, only one reads each of these three.
        "attention_factor": (),
        "attn_factor": (1,),
        "extrapolation_factor": (1,),
        "truncate": (True,),
    },
}
# The same, for the keys of a sigmoid router.
SUPPORTED_BY_SIGMOID_ROUTER: dict[str, tuple[Any, ...]] = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}


def _unsupported_factor(rope_type: str, factor: Any) -> list[str]:
    if rope_type not in ("yarn", "linear"):
        return []
    if not isinstance(factor, int | float) or factor < 1:
        return [f"factor={factor}"]
    if rope_type == "linear" and isinstance(factor, int):
        return [f"factor={factor} (SGLang needs it written as {factor}.0)"]
    return []


def _unsupported_groups(settings: dict[str, Any]) -> list[str]:
    """Return the setting of group-limited routing that Megatron would apply in another way.

    The models rank a group by its best two experts, and Megatron by its best top-k / `topk_group`.
    """
    num_groups = settings.get("n_group", 1)
    kept_groups = settings.get("topk_group", 1)
    if kept_groups >= num_groups:
        return []
    if settings["n_routed_experts"] % num_groups:
        return [f"n_group={num_groups}"]
    if not kept_groups or settings["num_experts_per_tok"] // kept_groups != 2:
        return [f"topk_group={kept_groups}"]
    return []


def _scales_only_the_softmax(settings: dict[str, Any]) -> bool:
    """Say whether this is DeepSeek's YaRN, the only scaling that our latent attention applies."""
    mscale_all_dim = settings.get("mscale_all_dim")
    return bool(mscale_all_dim) and settings.get("mscale") == mscale_all_dim


def unsupported_settings(
    family: str, traits: FamilySpec, settings: dict[str, Any]
) -> tuple[str, ...]:
    """Return the settings under which the trainer's model would differ from transformers'."""
    rope_type = settings.get("rope_type") or settings.get("type") or "default"
    supported = SUPPORTED_VALUES | SUPPORTED_BY_ROPE_TYPE.get(rope_type, {})
    if family in BIASED_OUTPUT:
        supported["attention_bias"] = (False,)
    if family in FAMILIES and traits.rotary_percent == 1:
        supported["partial_rotary_factor"] = (1,)
    is_latent = "kv_lora_rank" in settings
    if is_latent:
        rope_types = ("default", "yarn") if _scales_only_the_softmax(settings) else ("default",)
        supported["rope_type"] = rope_types
        supported["type"] = rope_types
    elif rope_type == "yarn":
        supported["mscale_all_dim"] = ()
    if "linear_num_key_heads" in settings:
        # SGLang has no linear scaling for Qwen3.5's multimodal RoPE.
        supported["rope_type"] = ("default", "yarn")
        supported["type"] = ("default", "yarn")

    unsupported = _unsupported_factor(rope_type, settings.get("factor"))
    if is_latent and not settings["has_query_latent"]:
        unsupported.append("q_lora_rank=null")
    if traits.moe and traits.moe.score == "sigmoid":
        supported |= SUPPORTED_BY_SIGMOID_ROUTER
        unsupported += _unsupported_groups(settings)
    else:
        supported["n_group"] = (1,)
    for key, values in supported.items():
        value = settings.get(key)
        if value is not None and value not in values:
            unsupported.append(f"{key}={value}")
    if "sliding_attention" in settings.get("layer_types", ()):
        unsupported.append("layer_types=sliding_attention")
    return tuple(unsupported)
