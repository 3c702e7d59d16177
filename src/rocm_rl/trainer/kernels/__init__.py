"""Fused operations, in Triton or torch. Their plain versions run on a CPU, and wherever Triton is not installed."""

import importlib.util

from torch import Tensor

HAS_TRITON = importlib.util.find_spec("triton") is not None
enabled = True  # --no-fused-kernels turns this off, for the whole process


def fused(tensor: Tensor) -> bool:
    return enabled and HAS_TRITON and tensor.is_cuda
