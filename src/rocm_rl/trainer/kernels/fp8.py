"""Quantises a matrix to block-wise FP8 in one pass. A program handles one block.

It gives the same bytes as `plain_quantize` in `models/fp8_tensors.py`. It rounds with integers,
because the GPU's own conversion is to e4m3fnuz on gfx942.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.fp8_tensors import FP8, FP8_MAX, MANTISSA_BITS, MIN_AMAX


@triton.jit
def _e4m3fn_bytes(x):
    """Round fp32 values, of size 448 at most, to the nearest e4m3fn. A tie goes to the even one."""
    bits = x.to(tl.int32, bitcast=True)
    sign = (bits >> 24) & 0x80
    magnitude = bits & 0x7FFFFFFF

    # A normal number keeps 3 of its 23 mantissa bits, and its exponent's bias goes from 127 to 7.
    is_odd = (magnitude >> 20) & 1
    normal = ((magnitude + 0x7FFFF + is_odd) >> 20) - ((127 - 7) << 3)
    # Below 2^-6 the step is 2^-9. That is fp32's step at 2^14, so adding 2^14 does the rounding.
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (sign | tl.where(tl.abs(x) < 0.015625, subnormal, normal)).to(tl.uint8)


@triton.jit
def _quantize_kernel(
    weight_ptr,
    out_ptr,
    scales_ptr,
    num_rows,
    num_cols,
    min_amax,
    fp8_max,
    ROUNDED_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = rows[:, None].to(tl.int64) * num_cols + cols[None, :]
    mask = (rows[:, None] < num_rows) & (cols[None, :] < num_cols)
    weight = tl.load(weight_ptr + offsets, mask=mask, other=0.0).to(tl.float32)

    # Triton's `/` is approximate, and `div_rn` rounds as torch does.
    amax = tl.maximum(tl.max(tl.abs(weight)), min_amax)
    scale_bits = tl.div_rn(amax, fp8_max).to(tl.int32, bitcast=True)
    scale = ((scale_bits + ROUNDED_BITS) & ~ROUNDED_BITS).to(tl.float32, bitcast=True)
    scaled = tl.minimum(tl.maximum(tl.div_rn(weight, scale), -fp8_max), fp8_max)

    tl.store(out_ptr + offsets, _e4m3fn_bytes(scaled), mask=mask)
    tl.store(scales_ptr + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), scale)


def quantize(weight: Tensor, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
    """Return a matrix in e4m3fn, and the fp32 scale of each block."""
    num_rows, num_cols = weight.shape
    grid = (triton.cdiv(num_rows, fp8.block), triton.cdiv(num_cols, fp8.block))
    out = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = weight.new_empty(grid, dtype=torch.float32)
    _quantize_kernel[grid](
        weight.contiguous(),
        out,
        scales,
        num_rows,
        num_cols,
        MIN_AMAX,
        FP8_MAX,
        ROUNDED_BITS=MANTISSA_BITS if fp8.power_of_two_scales else 0,
        BLOCK=fp8.block,
        num_warps=8,
    )
    return out.view(FP8), scales
