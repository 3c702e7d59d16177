"""Quantise a bucket for FP8 engines.

Every GPU gets a checkpoint's format. What gfx942 and AITER need is the engine's business, and
`engine/compat/fp8_updates.py` sees to it.
"""

import torch
from torch import Tensor

from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.fp8_tensors import plain_quantize, quantized
from rocm_rl.trainer import kernels
from rocm_rl.trainer.protocol import Bucket

TORCH_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def quantize_bucket(bucket: Bucket, fp8: Fp8Format, dtype: str) -> Bucket:
    """Return the bucket with its matrices in FP8, each beside its scales.

    The matrices travel as uint8, because neither pickle nor Gloo takes FP8.
    """

    def quantize(matrix: Tensor, fp8: Fp8Format) -> tuple[Tensor, Tensor]:
        # An untrained tensor comes from its file, where it may have more bits than the model has.
        matrix = matrix.to(TORCH_TYPES[dtype])
        if kernels.use_fused_kernel(matrix):
            from rocm_rl.trainer.kernels import fp8 as fp8_kernel  # it imports Triton

            values, scales = fp8_kernel.quantize(matrix, fp8)
        else:
            values, scales = plain_quantize(matrix, fp8)
        return values.view(torch.uint8), scales

    return list(quantized(bucket, fp8, quantize))
