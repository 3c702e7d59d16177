"""Tiny random models of unrelated architectures, none of which the product's code names."""

import json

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
    "gpt_oss": {
        **EXPERTS,
        "num_local_experts": 4,
        "sliding_window": 8,
        "head_dim": 64,
        "swiglu_limit": 7.0,
    },
    "olmo3": {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {"head_dim": 16},
    "granite": {"head_dim": 16, "logits_scaling": 4.0, "attention_multiplier": 0.3},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 512},
    "phi": {"head_dim": 16},  # its head has a bias, which starts at zero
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


def save_as_mxfp4(folder):
    """Save gpt-oss with random MXFP4 experts, in the form in which it is published."""
    save(folder, "gpt_oss")
    generator = torch.Generator().manual_seed(0)

    def quantize_experts(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = (experts, outputs, inputs // 32)
            options = {"generator": generator, "dtype": torch.uint8}
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), **options)
            tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, **options)

    tiny_models.change_tensors(folder, quantize_experts)
    tiny_models.change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


# Its experts are separate modules, and so many that a micro-batch leaves some without a gradient.
REMOTE_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class NovelConfig(LlamaConfig):
    model_type = "novel"


class RareExperts(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(48))

    def forward(self, hidden):
        choices = hidden[..., : len(self.experts)].argmax(-1)
        out = torch.zeros_like(hidden)
        for index in choices.unique().tolist():
            out[choices == index] = self.experts[index](hidden[choices == index])
        return out


class NovelForCausalLM(LlamaForCausalLM):
    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = RareExperts(config)
        self.post_init()
"""


def save_with_own_code(folder):
    """Save a model that transformers has no class for, with experts that are often unused."""
    folder.mkdir()
    (folder / "novel.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelForCausalLM"}
    config = SIZES | {"model_type": "novel", "auto_map": classes, "intermediate_size": 8}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=True)
    return tiny_models.save(folder, model)
