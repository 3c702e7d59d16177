"""Dequantise MXFP4 weights, in which gpt-oss's experts are published.

A byte holds two E2M1 values, the low nibble first. A power of two scales each block of 32.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

BLOCKS = "_blocks"
SCALES = "_scales"
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # a nibble's fourth bit is the sign
EXPONENT_BIAS = 127


def dequantize(blocks: Tensor, scales: Tensor) -> Tensor:
    """Map [experts, outputs, blocks, 16] bytes to [experts, inputs, outputs]. bf16 is exact."""
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=blocks.device)
    values = torch.cat([magnitudes, -magnitudes])
    matrices = []
    for expert_blocks, expert_scales in zip(blocks, scales, strict=True):
        nibbles = torch.stack([expert_blocks & 0x0F, expert_blocks >> 4], dim=-1).flatten(-2)
        exponents = expert_scales.int()[..., None] - EXPONENT_BIAS
        matrix = torch.ldexp(values[nibbles.int()], exponents).flatten(-2)
        matrices.append(matrix.T.bfloat16())
    return torch.stack(matrices)


def dequantized(
    tensors: Iterable[tuple[str, Tensor]], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors, with each pair of blocks and scales as one weight."""
    waiting: dict[str, Tensor] = {}  # either one may come first
    for name, tensor in tensors:
        if not name.endswith((BLOCKS, SCALES)):
            yield name, tensor
            continue
        waiting[name] = tensor.to(device)
        weight = name.rpartition("_")[0]
        if weight + BLOCKS in waiting and weight + SCALES in waiting:
            yield weight, dequantize(waiting.pop(weight + BLOCKS), waiting.pop(weight + SCALES))
