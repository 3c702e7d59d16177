"""The Triton kernels of `fp8_projections.py`.

Both compute the transposed product, [outputs, tokens]: a matrix core takes its left operand from
registers, where the weights are widened, and its right one may be as narrow as eight tokens.
A program has BLOCK_N outputs of BLOCK_M tokens, and its neighbours read the same weights.

The weight is [N, K], or [2 * N, K] if it is gated. A tile of it lies within one block of
SCALE_BLOCK, and so has one scale. The loops name their stages, or Triton would not prefetch that.
"""

import triton
import triton.language as tl


@triton.jit
def _scaled_product(weight, scale_ptrs, x):
    # On Hopper, the way from FP8 to bf16 through fp32 avoids an instruction of a low rate.
    widened = weight.to(tl.float32).to(x.dtype)
    return tl.dot(widened, x, input_precision="ieee") * tl.load(scale_ptrs)


@triton.jit
def _add_squares(squares, weight, x):
    """Add the sum of each token's squares, as a product with ones.

    Triton lays `x` out for a product by the type that the other operand was loaded in, and does not
    prefetch it for two layouts. So the ones are made from the weight's bytes, which costs nothing.
    """
    ones = (weight.to(tl.int8, bitcast=True).to(tl.int16) >> 8 | 1) & 1
    return tl.dot(ones.to(x.dtype), x * x, squares, input_precision="ieee")


@triton.jit
def _store_outputs(
    out, bias_ptr, out_ptr, offs_n, offs_m, num_tokens, N: tl.constexpr, ADDS: tl.constexpr
):
    if bias_ptr is not None:
        out += tl.load(bias_ptr + offs_n)[:, None].to(tl.float32)
    out_ptrs = out_ptr + offs_m[None, :] * N + offs_n[:, None]
    is_token = offs_m[None, :] < num_tokens
    if ADDS:
        out += tl.load(out_ptrs, mask=is_token).to(tl.float32)
    tl.store(out_ptrs, out, mask=is_token)


@triton.jit(do_not_specialize=["num_tokens"])
def split_inputs_kernel(
    x_ptr,
    norm_ptr,
    eps,
    weight_ptr,
    scale_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    ADDS_TO_OUTPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """Compute a small tile, with its norm. The first axis gives each warp inputs of its own."""
    first_n = tl.program_id(1) * BLOCK_N
    offs_n = first_n + tl.arange(0, BLOCK_N)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_k = tl.arange(0, BLOCK_K)
    warp_offsets = tl.arange(0, SPLIT_K)[:, None, None] * BLOCK_K
    x_ptrs = x_ptr + offs_m[None, None, :] * K + offs_k[None, :, None]
    weight_ptrs = weight_ptr + offs_n[None, :, None] * K + offs_k[None, None, :]
    scale_ptr += first_n // SCALE_BLOCK * (K // SCALE_BLOCK)

    acc = tl.zeros((SPLIT_K, BLOCK_N, BLOCK_M), tl.float32)
    up_acc = tl.zeros((SPLIT_K, BLOCK_N, BLOCK_M), tl.float32)
    squares = tl.zeros((SPLIT_K, BLOCK_N, BLOCK_M), tl.float32)
    for start_k in tl.range(0, K, SPLIT_K * BLOCK_K, num_stages=NUM_STAGES):
        warp_k = start_k + warp_offsets
        is_loaded = offs_m[None, None, :] < num_tokens
        if K % (SPLIT_K * BLOCK_K):
            # A warp that is past the last input multiplies the first weights by zeros.
            is_loaded &= warp_k < K
            warp_k = tl.where(warp_k < K, warp_k, 0)
        x = tl.load(x_ptrs + warp_k, mask=is_loaded, other=0)
        weight = tl.load(weight_ptrs + warp_k)
        if norm_ptr is not None:
            squares = _add_squares(squares, weight, x)
            x *= tl.load(norm_ptr + warp_k + offs_k[None, :, None])

        scale_ptrs = scale_ptr + warp_k // SCALE_BLOCK
        acc += _scaled_product(weight, scale_ptrs, x)
        if IS_GATED:
            up_scale_ptrs = scale_ptrs + N // SCALE_BLOCK * (K // SCALE_BLOCK)
            up_weight = tl.load(weight_ptrs + N * K + warp_k)
            up_acc += _scaled_product(up_weight, up_scale_ptrs, x)

    out = tl.sum(acc, 0)
    if norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(squares, 0) / K + eps)
        out *= inverse_rms
    if IS_GATED:
        out *= tl.sigmoid(out) * tl.sum(up_acc, 0) * inverse_rms
    _store_outputs(out, bias_ptr, out_ptr, offs_n, offs_m, num_tokens, N, ADDS_TO_OUTPUT)


@triton.jit(do_not_specialize=["num_tokens"])
def split_outputs_kernel(
    x_ptr,
    weight_ptr,
    scale_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    ADDS_TO_OUTPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """Compute a tile that is large enough for its warps to share, from inputs that are normed."""
    first_n = tl.program_id(1) * BLOCK_N
    offs_n = first_n + tl.arange(0, BLOCK_N)
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_k = tl.arange(0, BLOCK_K)
    # Past the last token, that one is read again and is not stored.
    x_ptrs = x_ptr + tl.minimum(offs_m, num_tokens - 1)[None, :] * K + offs_k[:, None]
    weight_ptrs = weight_ptr + offs_n[:, None] * K + offs_k[None, :]
    scale_ptr += first_n // SCALE_BLOCK * (K // SCALE_BLOCK)

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up_acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start_k in tl.range(0, K, BLOCK_K, num_stages=NUM_STAGES):
        x = tl.load(x_ptrs + start_k)
        scale_ptrs = scale_ptr + start_k // SCALE_BLOCK
        acc += _scaled_product(tl.load(weight_ptrs + start_k), scale_ptrs, x)
        if IS_GATED:
            up_scale_ptrs = scale_ptrs + N // SCALE_BLOCK * (K // SCALE_BLOCK)
            up_weight = tl.load(weight_ptrs + N * K + start_k)
            up_acc += _scaled_product(up_weight, up_scale_ptrs, x)

    if IS_GATED:
        acc *= tl.sigmoid(acc) * up_acc
    _store_outputs(acc, bias_ptr, out_ptr, offs_n, offs_m, num_tokens, N, ADDS_TO_OUTPUT)
