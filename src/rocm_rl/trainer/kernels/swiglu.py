"""silu(gate) x up, where a row holds its gates and then its ups. Only the input is kept for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _forward(x, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = columns < width, 2 * width * row + columns
    gate, up = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + width, inside).to(tl.float32)
    tl.store(out + width * row + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _backward(x, d_out, d_x, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = columns < width, 2 * width * row + columns
    gate, up = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + width, inside).to(tl.float32)
    d, sigmoid = tl.load(d_out + width * row + columns, inside).to(tl.float32), tl.sigmoid(gate)
    tl.store(d_x + at, d * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(d_x + at + width, d * gate * sigmoid, inside)


def _grid(out: Tensor) -> tuple[int, int]:
    return out.numel() // out.shape[-1], -(-out.shape[-1] // BLOCK)


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
        _forward[_grid(out)](x, out, out.shape[-1], BLOCK)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensor:
        (x,), d_out = ctx.saved_tensors, gradients[0].contiguous()
        d_x = torch.empty_like(x)
        _backward[_grid(d_out)](x, d_out, d_x, d_out.shape[-1], BLOCK)
        return d_x
