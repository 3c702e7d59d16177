"""The Triton kernels of `fp8_projections.py`.

The product is transposed, as [outputs, tokens]: a matrix core takes its left operand from
registers, where the weights are widened, and its right one may be as narrow as eight tokens.

The weight is [N, K], or [2 * N, K] if it is gated. A tile's rows lie within one block of
SCALE_BLOCK, or within one of the gate and one of the up projection. So a scale applies to a whole
product. The loop names its stages, or Triton would not prefetch the scales.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_tokens"])
def product_kernel(
    x_ptr,
    weight_ptr,
    scale_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    PART_K: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    """Multiply BLOCK_ROWS of the weight's rows by PART_K of the inputs, for BLOCK_M tokens.

    The grid is (tokens, rows, parts), and the output is [parts, tokens, N].
    """
    BLOCK_N: tl.constexpr = BLOCK_ROWS // 2 if IS_GATED else BLOCK_ROWS
    first_n = tl.program_id(1) * BLOCK_N
    offs_rows = tl.arange(0, BLOCK_ROWS)
    if IS_GATED:
        # On NVIDIA, one thread holds rows i and i + 8 of each 16. So the tile has eight rows of the
        # gate and then the same eight of the up projection, and SwiGLU needs no other thread.
        is_up = offs_rows // 8 % 2
        outputs = offs_rows // 16 * 8 + offs_rows % 8  # 0 to 7, 0 to 7, 8 to 15, 8 to 15, ...
        rows = first_n + outputs + is_up * N
    else:
        rows = first_n + offs_rows
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_k = tl.arange(0, SCALE_BLOCK)
    part = tl.program_id(2)
    x_ptrs = x_ptr + offs_m[None, :] * K + offs_k[:, None]
    weight_ptrs = weight_ptr + rows[:, None] * K + offs_k[None, :]
    scale_ptr += first_n // SCALE_BLOCK * (K // SCALE_BLOCK)
    up_scale_ptr = scale_ptr + N // SCALE_BLOCK * (K // SCALE_BLOCK)

    acc = tl.zeros((BLOCK_ROWS, BLOCK_M), tl.float32)
    first_block = part * (PART_K // SCALE_BLOCK)
    end_block = tl.minimum(first_block + PART_K // SCALE_BLOCK, K // SCALE_BLOCK)
    for block in tl.range(first_block, end_block, num_stages=NUM_STAGES):
        x = tl.load(x_ptrs + block * SCALE_BLOCK, mask=offs_m[None, :] < num_tokens, other=0)
        weight = tl.load(weight_ptrs + block * SCALE_BLOCK)
        scale = tl.load(scale_ptr + block)
        if IS_GATED:
            scale = tl.where(is_up[:, None] == 1, tl.load(up_scale_ptr + block), scale)
        if x.dtype == tl.bfloat16:
            # On Hopper, the way through fp32 avoids an instruction of a low rate.
            weight = weight.to(tl.float32)
        acc += tl.dot(weight.to(x.dtype), x, input_precision="ieee") * scale

    if IS_GATED:
        by_half = acc.reshape(BLOCK_ROWS // 16, 2, 8, BLOCK_M)  # axis 1 is the gate, and then up
        gate, up = tl.split(by_half.permute(0, 2, 3, 1))
        out = (gate * tl.sigmoid(gate) * up).reshape(BLOCK_N, BLOCK_M)
    else:
        out = acc
    offs_n = first_n + tl.arange(0, BLOCK_N)
    if bias_ptr is not None:  # only the first part has it
        out += tl.load(bias_ptr + offs_n, mask=part == 0, other=0)[:, None]
    out_ptrs = out_ptr + (part * num_tokens + offs_m[None, :]) * N + offs_n[:, None]
    tl.store(out_ptrs, out, mask=offs_m[None, :] < num_tokens)


@triton.jit
def add_parts_and_norm_kernel(
    parts_ptr,
    residual_ptr,
    norm_ptr,
    eps,
    out_ptr,
    NUM_PARTS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Add one token's parts to its residual, and store that and its norm."""
    offs_n = tl.arange(0, BLOCK_N)
    exists = offs_n < N
    offsets = tl.program_id(0) * N + offs_n
    total = tl.load(residual_ptr + offsets, mask=exists, other=0).to(tl.float32)
    norm_weight = tl.load(norm_ptr + offs_n, mask=exists)
    for part in tl.static_range(NUM_PARTS):
        total += tl.load(parts_ptr + part * tl.num_programs(0) * N + offsets, mask=exists, other=0)
    inverse_rms = tl.rsqrt(tl.sum(total * total) / N + eps)
    tl.store(residual_ptr + offsets, total, mask=exists)
    tl.store(out_ptr + offsets, total * inverse_rms * norm_weight, mask=exists)
