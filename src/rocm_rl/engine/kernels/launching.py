"""What differs between vendors in the launch of a decode step's kernels.

A step is some two hundred kernels of a few microseconds each, so the gaps between them add up.
NVIDIA's GPUs can launch a kernel while the one before it still runs, which they call programmatic
dependent launch. On AMD GPUs the kernels are launched as usual.
"""

import functools

import torch
import triton
import triton.language as tl

HOPPER = (9, 0)
AMD_STAGES = 2  # a deeper pipeline's tiles would not fit an MI300X's 64 KiB of LDS


def pipeline_stages(on_nvidia: int) -> int:
    return AMD_STAGES if torch.version.hip else on_nvidia


@functools.cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """Return the arguments for a kernel that calls `wait_for_inputs(LAUNCHED_EARLY)`."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and torch.cuda.get_device_capability(device) >= HOPPER:
        return {"LAUNCHED_EARLY": True, "launch_pdl": True}
    return {"LAUNCHED_EARLY": False}


@triton.jit
def wait_for_inputs(LAUNCHED_EARLY: tl.constexpr):
    """Wait for the kernel before to end, and let the next one be launched.

    Until then a kernel may write nothing, and read only what was written before the step began.
    """
    if LAUNCHED_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
