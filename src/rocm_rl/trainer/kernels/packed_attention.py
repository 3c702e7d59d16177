"""Causal attention over all the sequences of a packed micro-batch in one call: of our flash kernel, or of torch's."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import TritonError

from rocm_rl.trainer.kernels.flash import Flash

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, float | None], Tensor]
SHORT = 4096  # tokens of a sequence, up to which ours was the faster on an H100. At 16,384 they were level


def plain_packed_attention(q: Tensor, k: Tensor, v: Tensor, edges: Tensor, scale: float | None = None) -> Tensor:
    """[tokens, heads, size] in and out. `edges` are the sequences' starts, and the last one's end."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    sequences = zip(*(x.transpose(0, 1).split(edges.diff().tolist(), 1) for x in (q, k, v)), strict=True)
    return torch.cat(
        [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in sequences], 1
    ).transpose(0, 1)


def torch_flash(q: Tensor, k: Tensor, v: Tensor, edges: Tensor, longest: int, scale: float | None) -> Tensor:
    return torch.ops.aten._flash_attention_forward(
        q, k, v, edges, edges, longest, longest, 0.0, True, False, scale=scale
    )[0]


def kernel_for(q: Tensor, k: Tensor, longest: int) -> Kernel | None:
    suits_ours = longest <= SHORT and q.shape[2] in (64, 128) and q.dtype == torch.bfloat16
    candidates: list[Kernel] = [Flash.apply, torch_flash] if suits_ours else [torch_flash]
    return next((kernel for kernel in candidates if is_sound(kernel, q.shape[1], *k.shape[1:], q.dtype)), None)


@cache
def is_sound(kernel: Kernel, heads: int, groups: int, size: int, dtype: torch.dtype) -> bool:
    """Tried once against the plain version: torch's operator is private, and each backend takes other shapes."""
    edges, rng = torch.tensor([0, 37, 208], dtype=torch.int32, device="cuda"), torch.Generator("cuda").manual_seed(0)
    inputs = [torch.randn(208, n, size, device="cuda", generator=rng).requires_grad_() for n in (heads, groups, groups)]
    with torch.enable_grad():
        try:
            q, k, v = (x.to(dtype) for x in inputs)
            outs = (
                kernel(q, k, v, edges, 171, None).float(),
                plain_packed_attention(inputs[0], inputs[1], inputs[2], edges),
            )
            ours, plain = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outs)
        except (RuntimeError, TritonError):
            return False
    return all((one - other).norm() < 0.03 * other.norm() for one, other in zip(ours, plain, strict=True))
