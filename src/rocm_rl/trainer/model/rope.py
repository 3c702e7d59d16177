"""Apply YaRN or linear scaling to Megatron's rotary embedding.

Both slow the rotation down. YaRN also multiplies the rotated part of each query and key by its
attention factor. See https://arxiv.org/abs/2309.00071.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rocm_rl.models.shape import ModelShape


def scaled_frequencies(frequencies: Tensor, shape: ModelShape) -> Tensor:
    """Return the angle per position of each rotated pair, from the unscaled ones."""
    rope = shape.rope
    if rope["rope_type"] == "linear":
        return frequencies / rope["factor"]
    if rope["rope_type"] != "yarn":
        return frequencies

    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        """Return the index of the pair that makes so many turns over the original context."""
        positions_per_radian = rope["original_max_position_embeddings"] / (2 * math.pi * turns)
        return pairs * math.log(positions_per_radian) / math.log(shape.rope_theta)

    # Fast pairs stay as they are, slow ones are scaled in full, and a ramp joins the two.
    ramp_start = max(math.floor(pair_with(rope.get("beta_fast") or 32)), 0)
    ramp_end = min(math.ceil(pair_with(rope.get("beta_slow") or 1)), 2 * pairs - 1)
    ramp_length = (ramp_end - ramp_start) or 0.001
    indices = torch.arange(pairs, device=frequencies.device)
    scaled_share = ((indices - ramp_start) / ramp_length).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / rope["factor"], scaled_share)


def set_attention_factor(config: Any, shape: ModelShape) -> None:
    """Put YaRN's attention factor into Megatron's config. Latent attention has its own rule."""
    if shape.rope["rope_type"] != "yarn" or shape.latent:
        return
    factor = shape.rope["factor"]
    if shape.rotary_percent == 1:
        # Whole heads are multiplied, so the softmax can do it, and any rotary kernel can run.
        attention_factor = 0.1 * math.log(factor) + 1
        config.softmax_scale = attention_factor**2 / math.sqrt(shape.head_dim)
        return
    config.yarn_rotary_scaling_factor = factor
    # For packed input, Transformer Engine's fused kernel is never told of the attention factor.
    config.apply_rope_fusion = False
