"""A layer's matrix products for weights in block FP8, with the small steps that follow them.

The kernels read the FP8 bytes, and widen them in registers. Activations keep 16 bits, whereas
SGLang's own product quantises them too, in a launch of its own. The plain versions take
`BlockFp8.dequantized`. The kernels are in `fp8_projection_kernels.py`.

In a model of Qwen3-1.7B's size, only the gated projection has enough rows to fill a GPU. So the
others use split-K: each part of the inputs gives a partial sum, in the model's type. The next
kernel adds those up, which is that of the rotary embedding or of the norm.

A norm's output is kept in fp16, to which a weight widens in a quarter of the instructions that bf16
takes. That output is at most the norm's weight times the root of the hidden size, so only a weight
of many hundreds could make it overflow.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from rocm_rl.config.settings.engine import FP8_BLOCK_SIZES
from rocm_rl.engine.kernels import launching, projections
from rocm_rl.engine.kernels.fp8_projection_kernels import add_parts_and_norm_kernel, product_kernel
from rocm_rl.engine.kernels.projections import RmsNorm
from rocm_rl.models.fp8_tensors import dequantize

DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
# With more tokens the arithmetic takes longer than the reading, and FP8 activations halve that.
MAX_TOKENS = 256
MIN_TOKEN_TILE = 8
BLOCK_ROWS = 64  # of the weight, in one program
MAX_PARTS = 8
MIN_PART_INPUTS = 512


@dataclass(frozen=True)
class BlockFp8:
    """A matrix in FP8, and the fp32 factor of each of its square blocks."""

    values: Tensor
    scales: Tensor
    block_size: int

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.values, self.scales).to(dtype)


@dataclass(frozen=True)
class Tiling:
    block_m: int  # the tokens of a program
    num_stages: int


# Each key is the largest batch that its tilings serve. They are the fastest that we found on an
# H200, for Qwen3-1.7B. Time others within whole layers: alone, a kernel finds its scales cached.
TILINGS = {
    8: {"gated": Tiling(8, 6), "parts": Tiling(8, 4)},
    16: {"gated": Tiling(8, 5), "parts": Tiling(16, 4)},
    32: {"gated": Tiling(32, 4), "parts": Tiling(32, 3)},
    64: {"gated": Tiling(64, 4), "parts": Tiling(64, 3)},
    MAX_TOKENS: {"gated": Tiling(128, 3), "parts": Tiling(128, 3)},
}


def plain_project_in_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return [parts, tokens, outputs], whose sum over the parts is the projection."""
    return F.linear(x, weight, bias)[None]


plain_project_gated = projections.plain_project_gated


def plain_add_projection_and_norm(
    residual: Tensor, x: Tensor, weight: Tensor, norm: RmsNorm
) -> Tensor:
    """Add the product to `residual` in place, and return the norm of that."""
    return norm(projections.plain_add_projection(residual, x, weight))


def is_supported(weight: BlockFp8) -> bool:
    """Say whether the kernels can read this weight. They take only whole blocks."""
    if weight.values.dtype not in DTYPES or weight.scales.dtype != torch.float32:
        return False
    if not (weight.values.is_contiguous() and weight.scales.is_contiguous()):
        return False
    covered_shape = tuple(blocks * weight.block_size for blocks in weight.scales.shape)
    return weight.block_size in FP8_BLOCK_SIZES and weight.values.shape == covered_shape


def padded_tokens(num_tokens: int) -> int:
    """Return the size that a batch is rounded up to. Batches of one size run the same kernels."""
    return int(max(MIN_TOKEN_TILE, triton.next_power_of_2(num_tokens)))


def normed_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the products take a norm's output."""
    return torch.float16 if model_dtype == torch.bfloat16 else model_dtype


def _multiply(
    kind: str, x: Tensor, weight: BlockFp8, part_inputs: int, bias: Tensor | None = None
) -> Tensor:
    """Return [parts, tokens, outputs], from contiguous tensors. `kind` is a key of the tilings."""
    num_tokens, num_inputs = x.shape
    num_rows = len(weight.values)
    num_outputs = num_rows // 2 if kind == "gated" else num_rows
    num_parts = triton.cdiv(num_inputs, part_inputs)
    most_tokens = min(limit for limit in TILINGS if limit >= num_tokens)
    tiling = TILINGS[most_tokens][kind]
    block_m = max(tiling.block_m, launching.smallest_tile(MIN_TOKEN_TILE))

    # No model in fp16 gets here, so an input in fp16 is a bf16 model's normed one.
    model_dtype = torch.bfloat16 if x.dtype == torch.float16 else x.dtype
    out = x.new_empty(num_parts, num_tokens, num_outputs, dtype=model_dtype)
    grid = (triton.cdiv(num_tokens, block_m), num_rows // BLOCK_ROWS, num_parts)
    product_kernel[grid](
        x,
        weight.values,
        weight.scales,
        bias,
        out,
        num_tokens,
        N=num_outputs,
        K=num_inputs,
        PART_K=part_inputs,
        SCALE_BLOCK=weight.block_size,
        IS_GATED=kind == "gated",
        BLOCK_M=block_m,
        BLOCK_ROWS=BLOCK_ROWS,
        NUM_STAGES=launching.pipeline_stages(tiling.num_stages),
    )
    return out


def project_in_parts(x: Tensor, weight: BlockFp8, bias: Tensor | None) -> Tensor:
    """Split the inputs into at most `MAX_PARTS` parts of whole blocks. The last may be shorter."""
    blocks_in_part = triton.cdiv(x.shape[1] // weight.block_size, MAX_PARTS)
    part_inputs = max(MIN_PART_INPUTS, blocks_in_part * weight.block_size)
    return _multiply("parts", x, weight, part_inputs, bias)


def project_gated(x: Tensor, weight: BlockFp8) -> Tensor:
    return _multiply("gated", x, weight, part_inputs=x.shape[1])[0]


def add_projection_and_norm(residual: Tensor, x: Tensor, weight: BlockFp8, norm: RmsNorm) -> Tensor:
    parts = project_in_parts(x, weight, bias=None)
    num_tokens, hidden_size = residual.shape
    normed = torch.empty_like(residual, dtype=normed_dtype(residual.dtype))
    add_parts_and_norm_kernel[(num_tokens,)](
        parts,
        residual,
        norm.weight,
        norm.eps,
        normed,
        NUM_PARTS=len(parts),
        N=hidden_size,
        BLOCK_N=triton.next_power_of_2(hidden_size),
        num_warps=8,
    )
    return normed
