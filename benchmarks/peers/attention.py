"""Register `torch_varlen`, an attention for transformers that needs no flash-attn package.

It calls the FlashAttention-2 kernel inside torch. verl gives it samples that are packed into one
row, and TRL a padded batch. A run of padding counts as a sequence of its own, so nothing is copied.
"""

from functools import lru_cache

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask


@lru_cache(maxsize=1)  # tensors hash by identity, and all layers of a pass get the same ones
def _sequences(position_ids: Tensor, mask: Tensor | None, rows: int) -> tuple[Tensor, int]:
    """Return where each sequence starts in the flattened batch, and the longest one's length."""
    is_start = (position_ids == 0).expand(rows, -1)
    if mask is not None:
        is_start = is_start | (mask != mask.roll(1, dims=1))
    starts = is_start.flatten().nonzero().flatten()
    cu_seqlens = torch.cat([starts, starts.new_tensor([is_start.numel()])]).int()
    return cu_seqlens, int(cu_seqlens.diff().max())


def flash_varlen(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, longest: int, scale: float
) -> Tensor:
    """Run causal attention without dropout. Tensors are [tokens, heads, head size]."""
    inputs = (query.bfloat16(), key.bfloat16(), value.bfloat16())
    output, *_ = torch.ops.aten._flash_attention_forward(
        *inputs, cu_seqlens, cu_seqlens, longest, longest, 0.0, True, False, scale=scale
    )
    return output


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    position_ids: Tensor,
    **unused: object,
) -> tuple[Tensor, None]:
    """Take [rows, heads, tokens, head size], and return [rows, tokens, heads, head size]."""
    rows, _, tokens, _ = query.shape
    cu_seqlens, longest = _sequences(position_ids, attention_mask, rows)
    flattened = [states.transpose(1, 2).flatten(0, 1) for states in (query, key, value)]
    output = flash_varlen(*flattened, cu_seqlens, longest, scaling)
    return output.unflatten(0, (rows, tokens)), None


AttentionInterface.register("torch_varlen", attend)
AttentionMaskInterface.register("torch_varlen", flash_attention_mask)
