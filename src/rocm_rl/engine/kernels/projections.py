"""A layer's matrix products for a few tokens, each fused with the small steps around it.

With few tokens a product takes as long as reading its weight, and a norm or an activation in a
kernel of its own adds a third to that. `x` is [tokens, inputs], and `weight` is [outputs, inputs].
"""

from dataclasses import dataclass

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rocm_rl.engine.kernels import launching

# Every program reads all of `x`. With more tokens that costs more than the fusion saves.
MAX_TOKENS = 32
BF16_BYTES = 2


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


@dataclass(frozen=True)
class Tiling:
    """A program computes `block_n` outputs. Each warp reads `block_k` bf16 inputs at once."""

    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


# These are within 1% of the fastest that we found on an H200, for a layer of Qwen3-1.7B.
NORMED_TILING = Tiling(block_n=16, block_k=64, num_warps=2, num_stages=5)
GATED_TILING = Tiling(block_n=16, block_k=64, num_warps=1, num_stages=7)
RESIDUAL_TILING = Tiling(block_n=16, block_k=128, num_warps=4, num_stages=4)


def plain_norm_project(x: Tensor, norm: RmsNorm, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(norm(x), weight, bias)


def plain_project_gated(x: Tensor, weight: Tensor) -> Tensor:
    """Return SwiGLU's output. The gate's rows are the first half of `weight`."""
    gate, up = F.linear(x, weight).chunk(2, dim=-1)
    return F.silu(gate) * up


def plain_norm_project_gated(x: Tensor, norm: RmsNorm, weight: Tensor) -> Tensor:
    return plain_project_gated(norm(x), weight)


def plain_add_projection(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Add the product to `residual` in place, and return that."""
    return residual.addmm_(x, weight.T)


@triton.jit(do_not_specialize=["num_tokens"])
def _project_kernel(
    x_ptr,
    weight_ptr,
    norm_ptr,
    bias_ptr,
    out_ptr,
    num_tokens,
    eps,
    N: tl.constexpr,
    K: tl.constexpr,
    IS_GATED: tl.constexpr,
    ADDS_TO_OUTPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
):
    """Compute BLOCK_N outputs of every token.

    The tiles are too small to share among warps. So their first axis splits the inputs, and each
    warp sums over a part of its own. A norm's division comes last, since it is one factor a token.
    """
    offs_m = tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, SPLIT_K)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    is_token = offs_m < num_tokens
    x_ptrs = x_ptr + offs_m[None, :, None] * K + offs_k[:, None, :]
    # Past the last output the first ones are read again, and are not stored.
    weight_ptrs = weight_ptr + (offs_n % N)[None, None, :] * K + offs_k[:, :, None]

    acc = tl.zeros((SPLIT_K, BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((SPLIT_K, BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((SPLIT_K, BLOCK_M, BLOCK_N), tl.float32)
    ones = tl.full((SPLIT_K, BLOCK_K, BLOCK_N), 1, tl.float32).to(x_ptr.dtype.element_ty)
    for start_k in range(0, K, SPLIT_K * BLOCK_K):
        is_input = offs_k < K - start_k
        x = tl.load(x_ptrs + start_k, mask=is_token[None, :, None] & is_input[:, None, :], other=0)
        if norm_ptr is not None:
            norm_ptrs = norm_ptr + start_k + offs_k[:, None, :]
            norm_weight = tl.load(norm_ptrs, mask=is_input[:, None, :], other=0)
            # As a product with ones, the sum needs no second copy of x in another layout.
            squares = tl.dot(x * x, ones, squares, input_precision="ieee")
            x *= norm_weight
        weight = tl.load(weight_ptrs + start_k, mask=is_input[:, :, None], other=0)
        acc = tl.dot(x, weight, acc, input_precision="ieee")
        if IS_GATED:
            up_weight = tl.load(weight_ptrs + N * K + start_k, mask=is_input[:, :, None], other=0)
            up_acc = tl.dot(x, up_weight, up_acc, input_precision="ieee")

    out = tl.sum(acc, 0)
    if norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(squares, 0) / K + eps)
        out *= inverse_rms
    if IS_GATED:
        out = out * tl.sigmoid(out) * tl.sum(up_acc, 0) * inverse_rms
    if bias_ptr is not None:
        out += tl.load(bias_ptr + offs_n % N)[None, :].to(tl.float32)

    out_ptrs = out_ptr + offs_m[:, None] * N + offs_n[None, :]
    is_output = is_token[:, None] & (offs_n < N)[None, :]
    if ADDS_TO_OUTPUT:
        out += tl.load(out_ptrs, mask=is_output).to(tl.float32)
    tl.store(out_ptrs, out, mask=is_output)


def padded_tokens(num_tokens: int) -> int:
    """Return the tokens that a program computes. Each such number is a kernel of its own."""
    return int(max(16, triton.next_power_of_2(num_tokens)))


def _project(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    tiling: Tiling,
    norm: RmsNorm | None = None,
    bias: Tensor | None = None,
    adds_to_output: bool = False,
) -> Tensor:
    """Launch the kernel on contiguous tensors. A weight of twice the outputs is a gated one."""
    num_tokens, num_outputs = out.shape
    _project_kernel[(triton.cdiv(num_outputs, tiling.block_n),)](
        x,
        weight,
        norm.weight if norm else None,
        bias,
        out,
        num_tokens,
        eps=norm.eps if norm else 0.0,
        N=num_outputs,
        K=x.shape[1],
        IS_GATED=len(weight) == 2 * num_outputs,
        ADDS_TO_OUTPUT=adds_to_output,
        BLOCK_M=padded_tokens(num_tokens),
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k * BF16_BYTES // x.element_size(),
        SPLIT_K=tiling.num_warps,
        num_warps=tiling.num_warps,
        num_stages=launching.pipeline_stages(tiling.num_stages),
    )
    return out


def norm_project(x: Tensor, norm: RmsNorm, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `plain_norm_project` in one kernel."""
    out = x.new_empty(len(x), len(weight))
    return _project(x, weight, out, NORMED_TILING, norm=norm, bias=bias)


def norm_project_gated(x: Tensor, norm: RmsNorm, weight: Tensor) -> Tensor:
    """Compute `plain_norm_project_gated` in one kernel."""
    out = x.new_empty(len(x), len(weight) // 2)
    return _project(x, weight, out, GATED_TILING, norm=norm)


def add_projection(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Compute `plain_add_projection` in one kernel."""
    return _project(x, weight, residual, RESIDUAL_TILING, adds_to_output=True)
