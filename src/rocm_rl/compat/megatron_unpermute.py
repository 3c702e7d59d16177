"""Sum each token's experts in a fixed order.

Without fused permutation, megatron-core 0.16.1 adds them atomically in bf16. From three experts on, the order then
changes the result, and two passes over the same tokens disagree.
"""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor


def unpermute(rows: Tensor, tokens: Tensor, restore_shape: torch.Size, **options: Any) -> Tensor:
    """`tokens` says whose each row is. The dispatcher sorted the rows by expert."""
    if options.get("fused"):
        return moe_utils.unpermute(rows, tokens, restore_shape, **options)
    if "drop_and_pad" not in options:  # DeepEP's dispatcher, in which a rank holds only some of a token's experts
        return rows.new_zeros(restore_shape).index_put((tokens,), rows, accumulate=True)
    count, hidden = restore_shape
    by_token = rows.index_select(0, tokens.argsort(stable=True))
    return by_token.view(count, -1, hidden).sum(1)  # no token is dropped, so each has as many rows


def install() -> None:
    token_dispatcher.unpermute = unpermute
