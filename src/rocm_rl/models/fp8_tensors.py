"""Quantise weights to block-wise FP8 and back, in plain torch.

The trainer, the engines and the export must all get the same bytes from the same weights, on any
device. `trainer/kernels/fp8.py` has `plain_quantize` as a Triton kernel.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_rl.config.settings.engine import FP8_BLOCK_SIZES
from rocm_rl.models.fp8 import SCALE_SUFFIX, Fp8Format

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-10  # so that a block of zeros has a scale
MANTISSA_BITS = 0x007FFFFF  # of an fp32 number

NamedTensors = Iterable[tuple[str, Tensor]]
Quantize = Callable[[Tensor, Fp8Format], tuple[Tensor, Tensor]]


def _as_blocks(weight: Tensor, block: int) -> Tensor:
    """Return fp32 [..., block rows, block, block columns, block]. Zeros fill the edge blocks."""
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight.float(), (0, -columns % block, 0, -rows % block))
    return padded.unflatten(-1, (-1, block)).unflatten(-3, (-1, block))


def _as_matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    padded = blocks.flatten(-2).flatten(-3, -2)
    return padded[..., : shape[-2], : shape[-1]].contiguous()


def plain_quantize(weight: Tensor, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
    """Return a matrix, or a stack of them, in e4m3fn, and the fp32 scale of each block."""
    blocks = _as_blocks(weight, fp8.block)
    amax = blocks.abs().amax(dim=(-3, -1)).clamp(min=MIN_AMAX)
    # On a GPU, torch divides by a Python number through its reciprocal, which rounds differently.
    scales = amax / torch.full_like(amax, FP8_MAX)
    if fp8.power_of_two_scales:  # round up
        scales = ((scales.view(torch.int32) + MANTISSA_BITS) & ~MANTISSA_BITS).view(torch.float32)
    scaled = (blocks / scales[..., None, :, None]).clamp(-FP8_MAX, FP8_MAX)
    return _as_matrix(scaled, weight.shape).to(FP8), scales


def _block_size(weight: Tensor, scales: Tensor) -> int:
    for block in FP8_BLOCK_SIZES:
        if scales.shape[-2:] == tuple(math.ceil(size / block) for size in weight.shape[-2:]):
            return block
    raise ValueError(f"{list(scales.shape)} scales do not fit a {list(weight.shape)} FP8 weight")


def dequantize(weight: Tensor, scales: Tensor) -> Tensor:
    """Return the fp32 values of a quantised matrix, or of a stack of them."""
    block = _block_size(weight, scales)
    blocks = _as_blocks(weight, block) * scales.float()[..., None, :, None]
    return _as_matrix(blocks, weight.shape)


def _matrices(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield a tensor's matrices. FP8 checkpoints store each expert by itself, never stacked."""
    if tensor.dim() == 2:
        yield name, tensor
        return
    experts, _, module = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if module == "gate_up_proj" else (module,)
    for index, expert in enumerate(tensor):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{experts}.{index}.{part}.weight", matrix


def quantized(
    tensors: NamedTensors, fp8: Fp8Format, quantize: Quantize = plain_quantize
) -> Iterator[tuple[str, Tensor]]:
    """Yield a model's tensors as an FP8 checkpoint holds them. Each scale follows its weight."""
    for name, tensor in tensors:
        if not fp8.quantizes(name):
            yield name, tensor
            continue
        for matrix_name, matrix in _matrices(name, tensor):
            weight, scales = quantize(matrix, fp8)
            yield matrix_name, weight
            yield matrix_name + SCALE_SUFFIX, scales


def dequantized(tensors: NamedTensors, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors with FP8 undone. A weight and its scales may come far apart."""
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if tensor.dtype != FP8 and not name.endswith(SCALE_SUFFIX):
            yield name, tensor
            continue
        waiting[name] = tensor
        weight_name = name.removesuffix(SCALE_SUFFIX)
        scale_name = weight_name + SCALE_SUFFIX
        if weight_name in waiting and scale_name in waiting:
            weight = waiting.pop(weight_name).to(device)
            yield weight_name, dequantize(weight, waiting.pop(scale_name).to(device))
