"""Causal attention over all the sequences of a packed micro-batch in one call of torch's flash kernel."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor


def plain_packed_attention(q: Tensor, k: Tensor, v: Tensor, edges: Tensor, scale: float | None = None) -> Tensor:
    """[tokens, heads, size] in and out. `edges` are the sequences' starts, and the last one's end."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    sequences = zip(*(x.transpose(0, 1).split(edges.diff().tolist(), 1) for x in (q, k, v)), strict=True)
    return torch.cat(
        [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in sequences], 1
    ).transpose(0, 1)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, edges: Tensor, longest: int, scale: float | None) -> Tensor:
    return torch.ops.aten._flash_attention_forward(
        q, k, v, edges, edges, longest, longest, 0.0, True, False, scale=scale
    )[0]


@cache
def is_sound(heads: int, groups: int, size: int, dtype: torch.dtype) -> bool:
    """The operator is private, and each backend takes other shapes, so it is tried once against the plain version."""
    edges, rng = torch.tensor([0, 37, 200], dtype=torch.int32, device="cuda"), torch.Generator("cuda").manual_seed(0)
    inputs = [torch.randn(200, n, size, device="cuda", generator=rng).requires_grad_() for n in (heads, groups, groups)]
    with torch.enable_grad():
        try:
            q, k, v = (x.to(dtype) for x in inputs)
            outs = (
                packed_attention(q, k, v, edges, 163, None).float(),
                plain_packed_attention(inputs[0], inputs[1], inputs[2], edges),
            )
            ours, plain = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outs)
        except RuntimeError:
            return False
    return all((one - other).norm() < 0.03 * other.norm() for one, other in zip(ours, plain, strict=True))
