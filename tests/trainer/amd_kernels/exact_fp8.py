"""Make Triton's interpreter cast FP8 as a GPU does. Its own rounding loses the carry."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5: torch.float8_e5m2,
}


def cast_with_torch(builder, source, target_type, rounding_mode):
    target = TORCH_TYPES[target_type.scalar]
    values = torch.from_numpy(np.array(source.data)).view(TORCH_TYPES[source.dtype.scalar])
    cast = values.to(target)
    stored = cast.view(torch.uint8) if target.itemsize == 1 else cast
    return interpreter.TensorHandle(stored.numpy(), target_type.scalar)


def install():
    interpreter.InterpreterBuilder.create_fp_to_fp = cast_with_torch
    tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8  # it lacks gfx942's type
