"""The families that can be trained, by `model_type`.

A family that is made of known blocks needs an entry in `FAMILIES`, and perhaps in the tables
after it. No other source file has to change.
"""

from typing import Any

from rocm_rl.models.parts import FamilySpec, Moe, Mtp

GLM_MOE = Moe(score="sigmoid")
GLM_MTP = Mtp(
    prefix="model.layers.{layers}.",
    embedding_norm="enorm",
    hidden_norm="hnorm",
    projection="eh_proj",
    final_norm="shared_head.norm",
    copies_tables=True,
)
MIMO_MTP = Mtp(
    prefix="model.mtp_layers.0.",
    embedding_norm="token_layernorm",
    hidden_norm="hidden_layernorm",
    projection="input_proj",
    final_norm="final_layernorm",
    hidden_first=True,
)
QWEN_MTP = Mtp(
    prefix="mtp.",
    embedding_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    projection="fc",
    final_norm="norm",
    block="layers.0.",
)
# What Qwen3.5's dense and MoE models have in common.
QWEN3_5: dict[str, Any] = {
    "qk_norm": True,
    "output_gate": True,
    "rotary_percent": 0.25,
    "zero_centred_norms": True,
    "mtp": QWEN_MTP,
}
# DeepSeek-V3 and Kimi-K2 name their experts and their MTP layer as GLM does.
DEEPSEEK_V3 = FamilySpec(architecture="DeepseekV3ForCausalLM", moe=GLM_MOE, mtp=GLM_MTP)

FAMILIES = {
    "llama": FamilySpec(architecture="LlamaForCausalLM"),
    "qwen2": FamilySpec(architecture="Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": FamilySpec(architecture="Qwen3ForCausalLM", qk_norm=True),
    "qwen3_moe": FamilySpec(
        architecture="Qwen3MoeForCausalLM",
        qk_norm=True,
        moe=Moe(score="softmax"),
    ),
    "qwen3_5": FamilySpec(architecture="Qwen3_5ForConditionalGeneration", **QWEN3_5),
    "qwen3_5_moe": FamilySpec(
        architecture="Qwen3_5MoeForConditionalGeneration",
        moe=Moe(score="softmax", shared="shared_expert", shared_gate=True, stacked=True),
        **QWEN3_5,
    ),
    "glm4": FamilySpec(
        architecture="Glm4ForCausalLM",
        qkv_bias=True,
        interleaved_rope=True,
        rotary_percent=0.5,
        sandwich_norms=True,
        fused_gate_up=True,
    ),
    "glm4_moe": FamilySpec(
        architecture="Glm4MoeForCausalLM",
        rotary_percent=0.5,
        moe=GLM_MOE,
        mtp=GLM_MTP,
    ),
    "glm4_moe_lite": FamilySpec(architecture="Glm4MoeLiteForCausalLM", moe=GLM_MOE, mtp=GLM_MTP),
    "mimo": FamilySpec(architecture="MiMoForCausalLM", qkv_bias=True, mtp=MIMO_MTP),
    "deepseek_v3": DEEPSEEK_V3,
    "kimi_k2": DEEPSEEK_V3,
}

# transformers lacks these families. Each one's trunk is that of another `model_type`.
TRANSFORMERS_EQUIVALENTS = {"mimo": "qwen2", "kimi_k2": "deepseek_v3"}

DEEPSEEK_V3_DEFAULTS = {
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
}
# transformers' default for a key that a config leaves out, where it differs from ours.
CONFIG_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"norm_topk_prob": False},
    "glm4_moe_lite": {"routed_scaling_factor": 1.8},
    "deepseek_v3": DEEPSEEK_V3_DEFAULTS,
    "kimi_k2": DEEPSEEK_V3_DEFAULTS,
}

# In these families `attention_bias` also gives the output projection a bias. The trainer's layers
# have none, so the setting is refused.
BIASED_OUTPUT = (
    "llama",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "glm4_moe_lite",
    "deepseek_v3",
    "kimi_k2",
)
