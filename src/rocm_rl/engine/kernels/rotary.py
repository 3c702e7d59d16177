"""From a decode step's QKV projection to its attention: QK norm, rotary and the KV cache's write.

`qkv` is [tokens, heads + 2 * KV heads, head_dim], and the pools are [slots, KV heads, head_dim].
Row p of `cos_sin` has position p's cosines and then its sines. Value i of a head is rotated with
value i + head_dim / 2. The rows that pad a batch have slot 0, which is never written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rocm_rl.engine.kernels import early_launch
from rocm_rl.engine.kernels.early_launch import wait_for_inputs
from rocm_rl.engine.kernels.projections import RmsNorm


def plain_rotate_and_store(
    qkv: Tensor,
    qk_norms: tuple[RmsNorm, RmsNorm] | None,
    cos_sin: Tensor,
    positions: Tensor,
    pools: tuple[Tensor, Tensor],
    slots: Tensor,
) -> Tensor:
    """Write the keys and values into their slots of the pools, and return the queries."""
    k_pool, v_pool = pools
    num_kv_heads = k_pool.shape[1]
    q, k, v = qkv.split([qkv.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], dim=1)
    if qk_norms:
        q_norm, k_norm = qk_norms
        q, k = q_norm(q), k_norm(k)
    cos, sin = cos_sin[positions, None].float().chunk(2, dim=-1)

    def rotated(heads: Tensor) -> Tensor:
        x1, x2 = heads.float().chunk(2, dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1).to(qkv.dtype)

    is_real = slots != 0
    k_pool[slots[is_real]] = rotated(k)[is_real]
    v_pool[slots[is_real]] = v[is_real]
    return rotated(q)


@triton.jit
def _rotate_head(in_ptr, out_ptr, norm_ptr, cos_sin_ptr, eps, HEAD_DIM: tl.constexpr):
    first_half = tl.arange(0, HEAD_DIM // 2)
    second_half = first_half + HEAD_DIM // 2
    x1 = tl.load(in_ptr + first_half).to(tl.float32)
    x2 = tl.load(in_ptr + second_half).to(tl.float32)
    cos = tl.load(cos_sin_ptr + first_half).to(tl.float32)
    sin = tl.load(cos_sin_ptr + second_half).to(tl.float32)
    if norm_ptr is not None:
        weight1 = tl.load(norm_ptr + first_half).to(tl.float32)
        weight2 = tl.load(norm_ptr + second_half).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2) / HEAD_DIM + eps)
        x1 *= inverse_rms * weight1
        x2 *= inverse_rms * weight2
    tl.store(out_ptr + first_half, x1 * cos - x2 * sin)
    tl.store(out_ptr + second_half, x2 * cos + x1 * sin)


@triton.jit
def _rotate_and_store_kernel(
    qkv_ptr,
    q_ptr,
    k_pool_ptr,
    v_pool_ptr,
    q_norm_ptr,
    k_norm_ptr,
    cos_sin_ptr,
    positions_ptr,
    slots_ptr,
    q_eps,
    k_eps,
    stride_kv,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LAUNCHED_EARLY: tl.constexpr,
):
    """Handle one query head, or one key head with its value head. The grid is (tokens, heads)."""
    wait_for_inputs(LAUNCHED_EARLY)
    token = tl.program_id(0)
    head = tl.program_id(1)
    head_ptr = qkv_ptr + (token * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_DIM
    cos_sin_ptr += tl.load(positions_ptr + token) * HEAD_DIM
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if head < NUM_HEADS:
        q_head_ptr = q_ptr + (token * NUM_HEADS + head) * HEAD_DIM
        _rotate_head(head_ptr, q_head_ptr, q_norm_ptr, cos_sin_ptr, q_eps, HEAD_DIM)
    elif slot != 0:
        offs_d = tl.arange(0, HEAD_DIM)
        v = tl.load(head_ptr + NUM_KV_HEADS * HEAD_DIM + offs_d)
        pool_offset = slot * stride_kv + (head - NUM_HEADS) * HEAD_DIM
        _rotate_head(head_ptr, k_pool_ptr + pool_offset, k_norm_ptr, cos_sin_ptr, k_eps, HEAD_DIM)
        tl.store(v_pool_ptr + pool_offset + offs_d, v)


def rotate_and_store(
    qkv: Tensor,
    qk_norms: tuple[RmsNorm, RmsNorm] | None,
    cos_sin: Tensor,
    positions: Tensor,
    pools: tuple[Tensor, Tensor],
    slots: Tensor,
) -> Tensor:
    """Compute `plain_rotate_and_store` in one kernel."""
    k_pool, v_pool = pools
    _, num_kv_heads, head_dim = k_pool.shape
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    q = qkv.new_empty(len(qkv), num_heads, head_dim)
    norm_weights = [norm.weight for norm in qk_norms] if qk_norms else [None, None]
    norm_eps = [norm.eps for norm in qk_norms] if qk_norms else [0.0, 0.0]
    _rotate_and_store_kernel[len(qkv), num_heads + num_kv_heads](
        qkv,
        q,
        k_pool,
        v_pool,
        *norm_weights,
        cos_sin,
        positions,
        slots,
        *norm_eps,
        stride_kv=k_pool.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        num_warps=1,
        **early_launch.launch_options(qkv.device),
    )
    return q
