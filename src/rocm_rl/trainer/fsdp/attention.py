"""Our attention over packed sequences, registered with transformers in the place of a model's own.

transformers builds no mask for it. It gets the sequences' bounds from `set_sequences`, because not
every model passes further arguments on to its layers. A model names its sliding window, its
soft-capping and its sinks in the call, as it does for FlashAttention.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rocm_rl.trainer.kernels import HAS_TRITON, use_fused_kernel

if HAS_TRITON:
    from rocm_rl.trainer.kernels.packed_attention import select_attention_kernel

NAME = "rocm_rl"
QUERY_BLOCK = 512  # scores are held for this many queries at once


@dataclass
class Sequences:
    """The sequences of a forward pass, in the order of its flattened rows."""

    lengths: list[int]
    cu_seqlens: Tensor
    backend: str | None  # the value of --attention-backend
    windows_seen: set[int | None]  # those that the layers have asked for


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into scores."""

    scale: float
    window: int | None  # the keys that a query sees, with its own
    softcap: float | None
    sinks: Tensor | None  # for each head, a logit that only joins the softmax's denominator


_sequences: Sequences


def set_sequences(lengths: list[int], device: torch.device, backend: str | None) -> Sequences:
    """Describe the next forward pass. That also holds for what its backward pass recomputes."""
    global _sequences
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    _sequences = Sequences(lengths, cu_seqlens.to(device, non_blocking=True), backend, set())
    return _sequences


def _attend_block(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Attend from queries that are the last tokens of the keys' sequence."""
    grouped_q = q.unflatten(1, (k.shape[1], -1))
    # q: query, k: key, g: KV head, h: query head within that KV head's group, d: head_dim.
    scores = torch.einsum("qghd,kgd->ghqk", grouped_q, k).float() * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()

    positions = torch.arange(len(k), device=k.device)
    distances = positions[-len(q) :, None] - positions
    is_visible = (distances >= 0) & (distances < (scoring.window or len(k)))
    scores = scores.masked_fill(~is_visible, -torch.inf)
    log_sum = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        log_sum = log_sum.logaddexp(scoring.sinks.float().view(k.shape[1], -1, 1, 1))
    probs = (scores - log_sum).exp().to(v.dtype)
    return torch.einsum("ghqk,kgd->qghd", probs, v).flatten(1, 2)


def _attend_by_blocks(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Attend within one sequence. The backward pass computes each block's scores again."""
    outputs = []
    for start in range(0, len(q), QUERY_BLOCK):
        end = start + QUERY_BLOCK
        first_key = max(0, start + 1 - scoring.window) if scoring.window else 0
        block = (q[start:end], k[first_key:end], v[first_key:end])
        outputs.append(checkpoint(_attend_block, *block, scoring, use_reentrant=False))
    return torch.cat(outputs)


def _attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Attend within one sequence, in a layer that has no window, soft-capping or sinks."""
    heads_per_kv_head = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(heads_per_kv_head, dim=1)  # not every fused kernel takes grouped heads
    v = v.repeat_interleave(heads_per_kv_head, dim=1)
    q = q.transpose(0, 1)[None]
    k = k.transpose(0, 1)[None]
    v = v.transpose(0, 1)[None]
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scoring.scale)
    return out[0].transpose(0, 1)


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Attend within each sequence. Tensors are [tokens, heads, head_dim]."""
    lengths = _sequences.lengths
    longest = max(lengths)
    has_window = scoring.window is not None and scoring.window < longest
    is_plain = not (has_window or scoring.softcap) and scoring.sinks is None

    if is_plain and use_fused_kernel(q) and k.shape == v.shape:
        kernel = select_attention_kernel(_sequences.backend, q, k)
        if kernel:
            q = q.contiguous()
            k = k.contiguous()
            v = v.contiguous()
            return kernel(q, k, v, _sequences.cu_seqlens, longest, scoring.scale, None)
    attend_one = _attend_with_sdpa if is_plain else _attend_by_blocks
    sequences = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([attend_one(*sequence, scoring) for sequence in sequences])


@torch.compiler.disable
def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Map [rows, heads, tokens, head_dim] to [rows, tokens, heads, head_dim]."""
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError(f"{type(module).__name__} has a mask of its own")
    _sequences.windows_seen.add(sliding_window)
    rows, _, tokens, head_dim = query.shape
    scoring = Scoring(scaling or head_dim**-0.5, sliding_window, softcap, sinks=s_aux)
    q = query.transpose(1, 2).flatten(0, 1)
    k = key.transpose(1, 2).flatten(0, 1)
    v = value.transpose(1, 2).flatten(0, 1)
    return _attend_packed(q, k, v, scoring).unflatten(0, (rows, tokens)).contiguous(), None


AttentionInterface.register(NAME, attend)
