"""Give every `config.json` the same keys, since publishers name a model's sizes differently.

The common keys are those that GLM's configs use.
"""

from typing import Any

from rocm_rl.models.families import CONFIG_DEFAULTS, FAMILIES

SYNONYMS = {
    "num_hidden_layers": ("num_layers", "n_layers", "n_layer"),
    "hidden_size": ("d_model", "n_embd"),
    "num_attention_heads": ("n_heads", "n_head"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner", "moe_intermediate_size"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "rms_norm_eps": ("layernorm_epsilon", "layer_norm_epsilon", "layer_norm_eps", "norm_eps"),
    "n_routed_experts": ("num_experts", "num_local_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "moe_topk"),
}


def _expert_defaults(text: dict[str, Any]) -> dict[str, Any]:
    """Return the MoE settings that follow from the config's other keys."""
    # Mixtral and similar models state only one width, which is an expert's.
    width = text.get("moe_intermediate_size") or text["intermediate_size"]
    shared_width = text.get("shared_expert_intermediate_size", 0)
    defaults = {
        "moe_intermediate_size": width,
        "n_shared_experts": shared_width // width,
    }
    if "intermediate_size_mlp" in text:
        # Llama 4 has a shared expert of that width.
        defaults["n_shared_experts"] = 1

    layer_pattern = text.get("moe_layer_freq")
    if isinstance(layer_pattern, list):
        defaults["first_k_dense_replace"] = layer_pattern.count(0)
    elif "num_experts" in text or "num_local_experts" in text:
        defaults["first_k_dense_replace"] = 0
    return defaults


def with_common_keys(config: dict[str, Any], family: str) -> dict[str, Any]:
    """Return the config of the text model, under the common keys and without null values."""
    stated = config.get("text_config") or config
    text = {key: value for key, value in stated.items() if value is not None}
    text = CONFIG_DEFAULTS.get(config["model_type"], {}) | text
    for key, synonyms in SYNONYMS.items():
        for synonym in synonyms:
            if key not in text and text.get(synonym):
                text[key] = text[synonym]

    if family not in FAMILIES:
        # For such a model, only the plan's estimates depend on these values.
        text.setdefault("rms_norm_eps", 1e-5)
        text.setdefault("max_position_embeddings", 1 << 17)
        text.setdefault("intermediate_size", 4 * text["hidden_size"])
        if isinstance(text["intermediate_size"], list):  # one for each layer
            text["intermediate_size"] = max(text["intermediate_size"])
        if "layers_block_type" in text:
            text.setdefault("num_hidden_layers", len(text["layers_block_type"]))
    if "n_routed_experts" in text:
        text = _expert_defaults(text) | text
    # Llama 4 has a key of its own for the width of a dense MLP.
    text["intermediate_size"] = text.get("intermediate_size_mlp", text["intermediate_size"])
    # Latent attention without this rank has full queries.
    text["has_query_latent"] = bool(text.get("q_lora_rank"))
    text["q_lora_rank"] = text.get("q_lora_rank") or text["hidden_size"]
    return text
