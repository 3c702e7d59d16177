"""A real model's `config.json` -> its miniature's. Features and layout stay; only sizes change."""

import copy
import hashlib
import json
from math import gcd, lcm
from pathlib import Path

from rocm_rl.config.hub import cache_dir
from rocm_rl.config.shape import FAMILIES, Config, shape_of, text_config

RECIPE = 2  # raise it when the task or the warm-up changes, so that cached miniatures are made again
VOCAB = 384
QUESTIONS_TASK = {"miniature_task": "questions"}  # in a config: learn to answer few-shot questions, always rightly
END, PAD, USER, ASSISTANT = "<|end|>", "<|pad|>", "<|user|>", "<|assistant|>"
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
SPECIAL_TOKENS = [PAD, END, USER, ASSISTANT, *VISION_TOKENS.values()]


def shrink_config(config: Config, ways: int = 1, stages: int = 1, expert_ways: int = 1) -> Config:
    """`ways`, `stages` and `expert_ways` are the tensor, pipeline and expert splits that the miniature must allow."""
    shape, small = shape_of(config), copy.deepcopy(config)
    text = text_config(small)
    heads = lcm(4, ways)
    sizes = {
        "num_hidden_layers": max(3 if shape.experts else 2, stages),
        "hidden_size": (32 if shape.traits.qk_norm or shape.latent else 64) * heads,  # else SGLang derives head_dim
        "intermediate_size": 64 * heads,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if shape.latent else gcd(shape.kv_heads, lcm(2, ways)),
        "vocab_size": VOCAB,
        "max_position_embeddings": 2048,
        "full_attention_interval": 2,
        # Head and latent sizes are ones that the GPU kernels of SGLang, TE and FLA are built for.
        "head_dim": 64,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": heads,
        "linear_num_value_heads": 2 * heads,
        "q_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_head_dim": 128,
        "v_head_dim": 128,
        "n_routed_experts": lcm(8, expert_ways),
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32 * heads,
    }
    text.update({key: value for key, value in sizes.items() if key in text})
    if shape.delta_net:
        text["full_attention_interval"] = 2
    if "sliding_window" in text or "max_window_layers" in text:
        text["max_window_layers"] = text["num_hidden_layers"]
    if sections := (text.get("rope_parameters") or {}).get("mrope_section"):
        pairs = int(sizes["head_dim"] * shape.rotary_percent) // 2
        sections[:] = [(pairs + 2 - i) // 3 for i in range(3)]
    for part in (small, text):
        for key in ("layer_types", "mlp_layer_types", "auto_map", "quantization_config", "torch_dtype", "dtype"):
            part.pop(key, None)
        part.update(bos_token_id=None, pad_token_id=SPECIAL_TOKENS.index(PAD), eos_token_id=SPECIAL_TOKENS.index(END))
    small.setdefault("architectures", [FAMILIES[shape.family].architecture])
    if vision := small.get("vision_config"):
        vision.update(depth=1, hidden_size=16 * heads, intermediate_size=16 * heads, num_heads=heads)
        vision.update(num_position_embeddings=16, out_hidden_size=text["hidden_size"], deepstack_visual_indexes=[])
        vision.update(patch_size=4)
        small.update({key: SPECIAL_TOKENS.index(token) for key, token in VISION_TOKENS.items()})
    return small


def miniature_folder(config: Config) -> Path:
    digest = hashlib.sha256(json.dumps([RECIPE, config], sort_keys=True).encode()).hexdigest()[:12]
    return cache_dir() / "miniatures" / f"{config['model_type']}-{digest}"
