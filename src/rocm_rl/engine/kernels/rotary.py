"""From a decode step's QKV projection to its attention: QK norm, rotary and the KV cache's write.

`qkv` is [parts, tokens, heads + 2 * KV heads, head_dim], and its parts add up to the projection.
The pools are [slots, KV heads, head_dim].
Row p of `cos_sin` has position p's cosines and then its sines. Value i of a head is rotated with
value i + head_dim / 2. The rows that pad a batch have slot 0, which is never written.
In an FP8 pool, a value beyond the type's range is stored as the nearest one, and not as NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rocm_rl.engine.kernels.projections import RmsNorm

BLOCK_H = 8  # the heads of one program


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
    num_heads = qkv.shape[2] - 2 * num_kv_heads
    projection = qkv.sum(0)
    q, k, v = projection.split([num_heads, num_kv_heads, num_kv_heads], dim=1)
    if qk_norms:
        q_norm, k_norm = qk_norms
        q, k = q_norm(q), k_norm(k)
    cos, sin = cos_sin[positions, None].float().chunk(2, dim=-1)

    def rotated(heads: Tensor) -> Tensor:
        x1, x2 = heads.float().chunk(2, dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1).to(qkv.dtype)

    is_real = slots != 0
    largest = torch.finfo(k_pool.dtype).max
    for pool, heads in ((k_pool, rotated(k)), (v_pool, v)):
        pool[slots[is_real]] = heads[is_real].clamp(-largest, largest).to(pool.dtype)
    return rotated(q)


@triton.jit
def _load_halves(ptrs, HEAD_DIM: tl.constexpr, BLOCK_H: tl.constexpr):
    """Load the first and the second half of the heads at `ptrs`, or of one row for every head."""
    ptrs += tl.arange(0, HEAD_DIM // 2)[None, :].broadcast_to(BLOCK_H, HEAD_DIM // 2)
    return tl.load(ptrs).to(tl.float32), tl.load(ptrs + HEAD_DIM // 2).to(tl.float32)


@triton.jit
def _sum_halves(ptrs, stride_part, NUM_PARTS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Return the two halves of the heads at `ptrs`, summed over the parts."""
    x1, x2 = _load_halves(ptrs, HEAD_DIM, ptrs.shape[0])
    for part in tl.static_range(1, NUM_PARTS):
        more1, more2 = _load_halves(ptrs + part * stride_part, HEAD_DIM, ptrs.shape[0])
        x1 += more1
        x2 += more2
    return x1, x2


@triton.jit
def _store_halves(ptrs, x1, x2, mask, FP8_MAX: tl.constexpr):
    HALF: tl.constexpr = x1.shape[1]
    if ptrs.dtype.element_ty.is_fp8():
        x1 = tl.clamp(x1, -FP8_MAX, FP8_MAX)
        x2 = tl.clamp(x2, -FP8_MAX, FP8_MAX)
    ptrs += tl.arange(0, HALF)[None, :]
    tl.store(ptrs, x1, mask=mask)
    tl.store(ptrs + HALF, x2, mask=mask)


@triton.jit
def _norm_and_rotate(x1, x2, norm_ptr, eps, cos, sin, HEAD_DIM: tl.constexpr):
    if norm_ptr is not None:
        weight1, weight2 = _load_halves(norm_ptr, HEAD_DIM, x1.shape[0])
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_DIM + eps)[:, None]
        x1 *= inverse_rms * weight1
        x2 *= inverse_rms * weight2
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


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
    stride_part,
    stride_kv,
    NUM_PARTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    FP8_MAX: tl.constexpr,
):
    """Handle a block of one token's query heads, or of its key and value heads.

    The grid is (tokens, blocks), and the queries' blocks come first.
    """
    token = tl.program_id(0)
    kv_block = tl.program_id(1) - tl.cdiv(NUM_HEADS, BLOCK_H)
    position = tl.load(positions_ptr + token)
    cos, sin = _load_halves(cos_sin_ptr + position * HEAD_DIM, HEAD_DIM, BLOCK_H)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    qkv_ptr += token * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM

    # Past the last head the first ones are read again, and are not stored.
    if kv_block < 0:
        heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        q_ptrs = qkv_ptr + heads % NUM_HEADS * HEAD_DIM
        q1, q2 = _sum_halves(q_ptrs, stride_part, NUM_PARTS, HEAD_DIM)
        q1, q2 = _norm_and_rotate(q1, q2, q_norm_ptr, q_eps, cos, sin, HEAD_DIM)
        out_ptrs = q_ptr + (token * NUM_HEADS + heads) * HEAD_DIM
        _store_halves(out_ptrs, q1, q2, heads < NUM_HEADS, FP8_MAX)
    else:
        heads = kv_block * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        k_ptrs = qkv_ptr + (NUM_HEADS + heads % NUM_KV_HEADS) * HEAD_DIM
        k1, k2 = _sum_halves(k_ptrs, stride_part, NUM_PARTS, HEAD_DIM)
        v1, v2 = _sum_halves(k_ptrs + NUM_KV_HEADS * HEAD_DIM, stride_part, NUM_PARTS, HEAD_DIM)
        k1, k2 = _norm_and_rotate(k1, k2, k_norm_ptr, k_eps, cos, sin, HEAD_DIM)
        offsets = slot * stride_kv + heads * HEAD_DIM
        is_stored = (heads < NUM_KV_HEADS) & (slot != 0)
        _store_halves(k_pool_ptr + offsets, k1, k2, is_stored, FP8_MAX)
        _store_halves(v_pool_ptr + offsets, v1, v2, is_stored, FP8_MAX)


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
    num_parts, num_tokens, all_heads, _ = qkv.shape
    num_heads = all_heads - 2 * num_kv_heads
    q = qkv.new_empty(num_tokens, num_heads, head_dim)
    norm_weights = [norm.weight for norm in qk_norms] if qk_norms else [None, None]
    norm_eps = [norm.eps for norm in qk_norms] if qk_norms else [0.0, 0.0]
    num_blocks = triton.cdiv(num_heads, BLOCK_H) + triton.cdiv(num_kv_heads, BLOCK_H)
    _rotate_and_store_kernel[num_tokens, num_blocks](
        qkv,
        q,
        k_pool,
        v_pool,
        *norm_weights,
        cos_sin,
        positions,
        slots,
        *norm_eps,
        stride_part=qkv.stride(0),
        stride_kv=k_pool.stride(0),
        NUM_PARTS=num_parts,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_H=BLOCK_H,
        FP8_MAX=torch.finfo(k_pool.dtype).max if k_pool.element_size() == 1 else None,
        num_warps=2,
    )
    return q
