"""The products of `projections.py` for weights in block FP8.

The kernels read the FP8 bytes, and widen them in registers. Activations stay in bf16, whereas
SGLang's own product quantises them too, in a launch of its own. The plain version of each function
here is the one in `projections.py`, on `BlockFp8.dequantized`. The kernels are in
`fp8_projection_kernels.py`.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from rocm_rl.config.settings.engine import FP8_BLOCK_SIZES
from rocm_rl.engine.kernels import launching
from rocm_rl.engine.kernels.fp8_projection_kernels import split_inputs_kernel, split_outputs_kernel
from rocm_rl.engine.kernels.projections import RmsNorm
from rocm_rl.models.fp8_tensors import dequantize

DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
# With more tokens the arithmetic takes longer than the reading, and FP8 activations halve that.
MAX_TOKENS = 256
MIN_TOKEN_TILE = 8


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
    """A program computes `block_n` outputs of at most `block_m` tokens.

    It reads `block_k` inputs at once, or so many for each warp if it `splits_inputs`.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    splits_inputs: bool = True


# By the most tokens that they serve. These are estimates for a layer of Qwen3-1.7B on an H200.
TILINGS = {
    16: {
        "normed": Tiling(block_m=16, block_n=16, block_k=128, num_warps=4, num_stages=3),
        "gated": Tiling(block_m=16, block_n=16, block_k=128, num_warps=2, num_stages=4),
        "residual": Tiling(block_m=16, block_n=16, block_k=128, num_warps=4, num_stages=5),
    },
    32: {
        "normed": Tiling(block_m=32, block_n=32, block_k=64, num_warps=4, num_stages=5),
        "gated": Tiling(32, 64, 128, num_warps=4, num_stages=4, splits_inputs=False),
        "residual": Tiling(block_m=16, block_n=32, block_k=128, num_warps=4, num_stages=4),
    },
    MAX_TOKENS: {
        "normed": Tiling(32, 64, 128, num_warps=4, num_stages=4, splits_inputs=False),
        "gated": Tiling(64, 64, 128, num_warps=4, num_stages=3, splits_inputs=False),
        "residual": Tiling(block_m=32, block_n=32, block_k=64, num_warps=4, num_stages=5),
    },
}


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
    return int(max(launching.smallest_tile(MIN_TOKEN_TILE), triton.next_power_of_2(num_tokens)))


def _project(
    kind: str,
    x: Tensor,
    weight: BlockFp8,
    out: Tensor,
    norm: RmsNorm | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Launch one of the two kernels on contiguous tensors. `kind` is a key of the tilings."""
    num_tokens, num_outputs = out.shape
    most_tokens = min(limit for limit in TILINGS if limit >= num_tokens)
    tiling = TILINGS[most_tokens][kind]
    block_m = min(tiling.block_m, padded_tokens(num_tokens))
    common = {
        "weight_ptr": weight.values,
        "scale_ptr": weight.scales,
        "bias_ptr": bias,
        "out_ptr": out,
        "num_tokens": num_tokens,
        "N": num_outputs,
        "K": x.shape[1],
        "SCALE_BLOCK": weight.block_size,
        "IS_GATED": kind == "gated",
        "ADDS_TO_OUTPUT": kind == "residual",
        "BLOCK_M": block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_K": min(tiling.block_k, weight.block_size),  # so that a tile has one scale
        "NUM_STAGES": launching.pipeline_stages(tiling.num_stages),
        "num_warps": tiling.num_warps,
    }
    grid = (triton.cdiv(num_tokens, block_m), num_outputs // tiling.block_n)

    if tiling.splits_inputs:
        split_inputs_kernel[grid](
            x,
            norm_ptr=norm.weight if norm else None,
            eps=norm.eps if norm else 0.0,
            SPLIT_K=tiling.num_warps,
            **common,
        )
    else:
        split_outputs_kernel[grid](norm(x) if norm else x, **common)
    return out


def norm_project(x: Tensor, norm: RmsNorm, weight: BlockFp8, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), len(weight.values))
    return _project("normed", x, weight, out, norm=norm, bias=bias)


def norm_project_gated(x: Tensor, norm: RmsNorm, weight: BlockFp8) -> Tensor:
    out = x.new_empty(len(x), len(weight.values) // 2)
    return _project("gated", x, weight, out, norm=norm)


def add_projection(residual: Tensor, x: Tensor, weight: BlockFp8) -> Tensor:
    return _project("residual", x, weight, residual)
