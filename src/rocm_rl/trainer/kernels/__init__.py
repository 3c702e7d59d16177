"""Fused operations, in Triton or torch, each beside its plain version. The plain one runs on a CPU."""

from torch import Tensor

enabled = True  # --no-fused-kernels turns this off, for the whole process


def fused(tensor: Tensor) -> bool:
    return enabled and tensor.is_cuda
