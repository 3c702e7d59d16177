"""Let a kernel be launched while the one before it still runs, on GPUs that can.

A decode step is some two hundred kernels of a few microseconds each, so the gaps between them add
up. NVIDIA calls this programmatic dependent launch. On AMD GPUs the kernels are launched as usual.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HOPPER = (9, 0)


@functools.cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """Return the arguments for a kernel that begins with `wait_for_inputs(LAUNCHED_EARLY)`."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and torch.cuda.get_device_capability(device) >= HOPPER:
        return {"LAUNCHED_EARLY": True, "launch_pdl": True}
    return {"LAUNCHED_EARLY": False}


@triton.jit
def wait_for_inputs(LAUNCHED_EARLY: tl.constexpr):
    """Wait for the kernel before to end, and let the next one be launched."""
    if LAUNCHED_EARLY:
        gdc_wait()
        gdc_launch_dependents()
