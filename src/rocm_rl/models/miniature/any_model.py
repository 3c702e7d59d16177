"""Shrink the config of a model that has no family here, going by the names of its keys.

As for a family, the size of a head and the number of experts that a token takes stay. The miniature
has one layer of each kind. It has no vision tower, since a tower's processor cannot be shrunk so.
"""

import re
from math import gcd, lcm
from typing import Any

from rocm_rl.models.blocks.base import MiniatureSplits
from rocm_rl.models.blocks.moe import EXPERT_ALIGNMENT
from rocm_rl.models.config_keys import SYNONYMS
from rocm_rl.models.shape import Config, ModelShape

MIN_LAYERS = 2
MAX_LAYERS = 6
WINDOW = 8  # shorter than the task's samples, so that it takes effect
# Keys of the same meaning as a common one, which the planner does not read.
MORE_SYNONYMS = {
    "hidden_size": ("word_embed_proj_dim", "embedding_size"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv"),
    "vocab_size": ("vocab_size_per_layer_input", "unpadded_vocab_size"),
}
FIXED_VALUES = {
    r".*_(interval|period)|_?sliding_window_pattern": MIN_LAYERS,
    r".*_layer_offset|first_k_dense_replace|num_dense_layers|(mamba_)?n_groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_modules": 0,
    r"mamba_chunk_size|chunk_size": 16,
}
EXPERT_WIDTHS = r".*(moe|expert|shared).*_(intermediate|hidden)_size"
MLP_WIDTHS = r".*(intermediate|ffn_hidden)_size.*|.*ff_dim|d_ff|dff"
EXPERT_COUNTS = r"(moe_)?num_(local_)?experts|n_routed_experts"
MAMBA_HEADS = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
LAYER_INDICES = r".*_(idxs|indices|ids|layers)"


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _keep_each_kind_of_layer(text: Config, layers: int) -> int:
    """Cut the keys that describe each layer, and return how many layers are left."""
    per_layer = {}
    for key, value in text.items():
        is_listing = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
        if is_listing and len(value) == layers and key != "architectures":
            per_layer[key] = value

    first_of_kind: dict[str, int] = {}
    for index in range(layers):
        kind = repr([values[index] for values in per_layer.values()])
        first_of_kind.setdefault(kind, index)
    kept = list(first_of_kind.values())[:MAX_LAYERS]
    kept += [0] * (MIN_LAYERS - len(kept))

    for key, value in text.items():
        if key in per_layer:
            values = [value[index] for index in kept]
            text[key] = "".join(values) if isinstance(value, str) else values
        elif re.fullmatch(LAYER_INDICES, key) and isinstance(value, list) and value:
            text[key] = [len(kept) - 1]
        elif key == "per_layer_config" and value:
            by_layer = {int(index): settings for index, settings in value.items()}
            text[key] = {str(new): by_layer[old] for new, old in enumerate(kept) if old in by_layer}
    return len(kept)


def _new_sizes(text: Config, shape: ModelShape, splits: MiniatureSplits) -> dict[str, int]:
    """Return the miniature's sizes, by patterns of the keys. The first one that matches counts."""
    top_k = shape.experts.num_experts_per_tok if shape.experts else 1
    groups = shape.experts.n_group if shape.experts else 1
    sizes = {
        EXPERT_WIDTHS: EXPERT_ALIGNMENT * splits.engine_tp,
        MLP_WIDTHS: 64 * splits.heads,
        EXPERT_COUNTS: lcm(8, 2 * top_k, 4 * max(1, groups)),
        "linear_num_key_heads": splits.heads,
        "linear_num_value_heads": 2 * splits.heads,
    }
    if text.get("layer_types"):  # SGLang applies a window only to the layers that this names
        sizes["sliding_window|attention_chunk_size"] = WINDOW
    return sizes | FIXED_VALUES


def _common_sizes(shape: ModelShape, splits: MiniatureSplits) -> dict[str, int]:
    # Many models derive the size of a head from the hidden size.
    derives_head_size = shape.heads > 1 and shape.head_dim * shape.heads == shape.hidden
    kv_heads = gcd(shape.kv_heads, lcm(2, splits.tp))
    return {
        "hidden_size": splits.heads * (shape.head_dim if derives_head_size else 32),
        "intermediate_size": 64 * splits.heads,
        "num_attention_heads": splits.heads,
        "num_key_value_heads": splits.heads if shape.kv_heads == shape.heads else kv_heads,
    }


def _resize_mamba(text: Config, scale: float) -> None:
    """Give Mamba's layers fewer heads of the same size, in step with the hidden size."""
    for key in MAMBA_HEADS:
        if _is_size(text.get(key)):
            text[key] = max(1, round(text[key] * scale))
    if _is_size(text.get("mamba_d_ssm")) and _is_size(text.get("mamba_d_head")):
        text["mamba_d_ssm"] = text["mamba_n_heads"] * text["mamba_d_head"]


def shrink_text_config(
    text: Config, shape: ModelShape, splits: MiniatureSplits, vocab: int, positions: int
) -> Config:
    """Return the miniature's config. `text` must state all of the text model's settings."""
    text = dict(text)
    layers = _keep_each_kind_of_layer(text, shape.layers)
    new_sizes = _new_sizes(text, shape, splits)
    for key, value in text.items():
        matching = [size for pattern, size in new_sizes.items() if re.fullmatch(pattern, key)]
        if matching and _is_size(value):
            text[key] = matching[0]
        elif re.search(r"_token_(id|index)$", key) and _is_size(value):
            text[key] = min(value, vocab - 1)

    common = _common_sizes(shape, splits)
    common |= {"num_hidden_layers": layers, "vocab_size": vocab}
    common["max_position_embeddings"] = positions
    for common_key, size in common.items():
        for key in (common_key, *SYNONYMS.get(common_key, ()), *MORE_SYNONYMS.get(common_key, ())):
            if _is_size(text.get(key)) and not re.fullmatch(EXPERT_WIDTHS, key):
                text[key] = size
    _resize_mamba(text, scale=common["hidden_size"] / shape.hidden)
    if "max_window_layers" in text:
        text["max_window_layers"] = 1
    return text
