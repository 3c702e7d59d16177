"""What differs between vendors in the launch of a decode step's kernels."""

import torch

AMD_STAGES = 2  # a deeper pipeline's tiles would not fit an MI300X's 64 KiB of LDS
AMD_SMALLEST_TILE = 16  # the rows or columns of a product that the matrix cores take


def pipeline_stages(on_nvidia: int) -> int:
    return AMD_STAGES if torch.version.hip else on_nvidia


def smallest_tile(on_nvidia: int) -> int:
    return AMD_SMALLEST_TILE if torch.version.hip else on_nvidia
